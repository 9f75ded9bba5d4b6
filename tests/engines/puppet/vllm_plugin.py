"""The puppet's entry points in vLLM."""


def platform():
    return f"{__package__}.vllm_platform.PuppetPlatform"


def register_models():
    """Registers an empty model under the real architectures' names, so that vLLM keeps its defaults for each."""
    import torch
    from vllm import ModelRegistry

    class EmptyModel(torch.nn.Module):
        """vLLM only inspects these methods. The worker never calls them."""

        def __init__(self, vllm_config, prefix=""): ...
        def embed_input_ids(self, input_ids): ...
        def forward(self, input_ids, positions): ...
        def compute_logits(self, hidden_states): ...

    for architecture in ("LlamaForCausalLM", "GptOssForCausalLM"):
        ModelRegistry.register_model(architecture, EmptyModel)
