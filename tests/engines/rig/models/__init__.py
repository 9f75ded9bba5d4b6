"""Scripts that make the test models. They run in the vLLM environment, which has torch."""
