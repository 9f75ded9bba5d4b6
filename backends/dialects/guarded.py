"""Lists the fields that no client may send to an engine unless the operator allows it."""

# These reach past one request into the engine: its scheduler, its cache transfers, its code.
_GUARDED = frozenset({
    "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority",
    "custom_logit_processor", "lora_path", "rid", "input_ids", "session_params",
    "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank",
})  # fmt: skip


def is_guarded(field: str) -> bool:
    return field in _GUARDED or field.startswith("bootstrap_")
