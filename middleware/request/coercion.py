"""Gives request fields the types that the engines would give them.

Both engines validate with pydantic in its lax mode, so `"100"` is an integer to them and `0` is a boolean.
The proxy reads these fields too, and must come to the same values.
"""

from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from middleware.errors import invalid
from middleware.types import Json

T = TypeVar("T")

# Integers are bounded, because a string can hold a larger one than the JSON encoder can write.
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
# Each type has a validator, and the words with which an error describes it.
_KINDS: dict[object, tuple[TypeAdapter[Any], str]] = {
    bool: (TypeAdapter(bool), "true or false"),
    int: (TypeAdapter(_Int64), "an integer"),
    float: (TypeAdapter(float), "a number"),
    str: (TypeAdapter(str), "a string"),
    dict: (TypeAdapter(dict), "an object"),
    list: (TypeAdapter(list), "an array"),
    list[int]: (TypeAdapter(list[_Int64]), "an array of integers"),
}

_INTEGERS = ("n", "max_tokens", "max_completion_tokens", "min_tokens", "seed", "top_logprobs", "prompt_logprobs")
_BOOLEANS = (
    "stream", "logprobs", "echo", "continue_final_message", "add_generation_prompt", "add_special_tokens",
    "parallel_tool_calls", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output",
    "no_stop_trim", "ignore_eos", "use_beam_search", "separate_reasoning", "stream_reasoning",
    "return_token_ids", "return_prompt_token_ids", "return_prompt_text", "return_tokens_as_token_ids",
    "return_meta_info", "return_hidden_states", "return_input_ids_in_sglext", "return_output_ids_in_sglext",
)  # fmt: skip
_OBJECTS = ("response_format", "structured_outputs", "chat_template_kwargs", "stream_options", "logit_bias")
_FIELDS: dict[str, type] = {
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(_BOOLEANS, bool),
    **dict.fromkeys(_OBJECTS, dict),
    "model": str,
    "tools": list,
    "stop_token_ids": list[int],
    "input_ids": list[int],
}
_STREAM_OPTIONS: dict[str, type] = {"include_usage": bool, "continuous_usage_stats": bool}


def coerced(value: object, kind: type[T]) -> T | None:
    """Returns the value as that type, or None if it cannot be read as one."""
    if type(value) is kind:
        return value
    try:
        result: T = _KINDS[kind][0].validate_python(value)
    except ValidationError:
        return None
    return result


def required(value: object, kind: type[T], name: str) -> T:
    """Returns the value as that type, or raises a 400 that names the field."""
    if (result := coerced(value, kind)) is None:
        raise invalid(name, f"must be {_KINDS[kind][1]}")
    return result


def with_proper_types(body: Json) -> Json:
    """Returns a copy in which each field that the proxy reads has its proper type, or is absent."""
    body = _converted(body, _FIELDS)
    if "stream_options" in body:
        body["stream_options"] = _converted(body["stream_options"], _STREAM_OPTIONS, "stream_options.")
    if stop := _without_empty_strings(body.pop("stop", None)):
        body["stop"] = stop
    return body


def _converted(fields: Json, kinds: dict[str, type], prefix: str = "") -> Json:
    """Converts the fields that `kinds` lists, and leaves out their nulls, which not every engine takes."""
    result = {}
    for name, value in fields.items():
        if name not in kinds or (name, value) == ("return_hidden_states", "last"):
            result[name] = value
        elif value is not None:
            result[name] = required(value, kinds[name], prefix + name)
    return result


def _without_empty_strings(stop: object) -> str | list[str] | None:
    """Drops empty stop strings, which come from forms with a blank entry."""
    if stop is None or isinstance(stop, str):
        return stop
    if not (isinstance(stop, list) and all(isinstance(each, str) for each in stop)):
        raise invalid("stop", "must be a string or an array of strings")
    return [each for each in stop if each]
