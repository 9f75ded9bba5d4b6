"""How each engine wants to be asked."""

from collections.abc import Callable
from dataclasses import dataclass

from backends.dialects import grammars
from middleware.types import Json


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    version_path: str
    checks_model: bool  # refuses a model that it does not list
    batch_detokenize: bool
    knows_special: bool  # /detokenize can skip special tokens, which shows which they are
    text_lags_with_stop: bool
    echoes_broken_prompt: bool
    appends_continuation: bool  # a continued message follows the usual generation prompt, as text
    always_cues: bool  # its chat route ignores `add_generation_prompt`, which its /tokenize may refuse
    parser_reads_prompt: bool  # its grammar gate sees that a prompt has closed the thinking
    aborts_by_id: bool  # /abort_request ends a stream, which then gives its ids
    stop_field: str  # where a choice names the stop string that ended it
    ids_field: str  # where a whole reply has its ids
    prompt_ids: Callable[[list[int]], Json]  # the fields that give a chat request its prompt as ids
    stream_flags: Json  # ask for ids and raw text on a stream
    whole_flags: Json
    whole_only: tuple[str, ...]  # options that a stream refuses or answers in another shape
    own_grammar: Callable[[Json], Json]  # a copy of a body, with the other engine's grammar fields translated

    def unstreamable(self, body: Json) -> list[str]:
        # Not `in (None, False)`: zero is a real value of `prompt_logprobs`.
        return [name for name in self.whole_only if body.get(name) is not None and body[name] is not False]


VLLM = Dialect(
    name="vllm",
    version_path="/version",
    checks_model=True,
    batch_detokenize=False,
    knows_special=False,
    text_lags_with_stop=True,
    echoes_broken_prompt=True,
    appends_continuation=False,
    always_cues=False,
    parser_reads_prompt=True,
    aborts_by_id=False,
    stop_field="stop_reason",
    ids_field="token_ids",
    prompt_ids=lambda ids: {"kv_transfer_params": {"prompt_token_ids": ids}},
    stream_flags={"return_token_ids": True},
    whole_flags={"return_token_ids": True},
    whole_only=("prompt_logprobs", "use_beam_search"),
    own_grammar=grammars.for_vllm,
)

SGLANG = Dialect(
    name="sglang",
    version_path="/server_info",
    checks_model=False,
    batch_detokenize=True,
    knows_special=True,
    text_lags_with_stop=False,
    echoes_broken_prompt=False,
    appends_continuation=True,
    always_cues=True,
    parser_reads_prompt=False,
    aborts_by_id=True,
    stop_field="matched_stop",
    ids_field="response_token_ids",
    prompt_ids=lambda ids: {"input_ids": ids},
    stream_flags={"return_output_ids_in_sglext": True, "separate_reasoning": False},
    whole_flags={"return_token_ids": True, "separate_reasoning": False},
    whole_only=("return_token_ids", "return_prompt_token_ids", "return_meta_info", "return_hidden_states"),
    own_grammar=grammars.for_sglang,
)

# Fields that reach past one request into the engine: its scheduler, its cache transfers, its code.
_GUARDED = frozenset({
    "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority",
    "custom_logit_processor", "lora_path", "rid", "input_ids", "session_params",
    "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank",
})  # fmt: skip


def is_guarded(field: str) -> bool:
    return field in _GUARDED or field.startswith("bootstrap_")


def dialect_of(owner: object) -> Dialect | None:
    """By the `owned_by` of a listed model."""
    return next((dialect for dialect in (VLLM, SGLANG) if str(owner).startswith(dialect.name)), None)
