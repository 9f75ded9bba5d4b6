"""The package that `SGLANG_EXTERNAL_MODEL_PACKAGE` names."""
