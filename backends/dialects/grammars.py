"""Each engine ignores the other's constraint fields, so they are translated."""

import re

import orjson

from middleware.errors import invalid
from middleware.request.model import GUIDED_KINDS
from middleware.types import Json

_SGLANG_TO_VLLM = {"regex": "regex", "ebnf": "grammar"}


def for_vllm(body: Json) -> Json:
    body = dict(body)
    if given := {ours: value for theirs, ours in _SGLANG_TO_VLLM.items() if (value := body.pop(theirs, None))}:
        body["structured_outputs"] = {**(body.get("structured_outputs") or {}), **given}
    return body


def for_sglang(body: Json) -> Json:
    body = dict(body)
    given = body.pop("structured_outputs", None) or {}
    body.update({ours: given[theirs] for ours, theirs in _SGLANG_TO_VLLM.items() if given.get(theirs)})
    if choices := given.get("choice"):
        if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
            raise invalid("structured_outputs.choice", "must be an array of strings")
        body["regex"] = "({})".format("|".join(re.sub(r"[][\\.^$*+?(){}|]", r"\\\g<0>", each) for each in choices))
    if given.get("json_object"):
        body["response_format"] = {"type": "json_object"}
    if given.get("json"):
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": _parsed(given, "json")},
        }
    if given.get("structural_tag"):
        body["response_format"] = _parsed(given, "structural_tag")
    return body


def as_guided(body: Json) -> Json:
    """Moves `structured_outputs` into the fields that vLLM had before release 0.11."""
    given = body.pop("structured_outputs", None) or {}
    body.update({f"guided_{kind}": given[kind] for kind in GUIDED_KINDS if given.get(kind)})
    if given.get("json_object"):
        body["response_format"] = {"type": "json_object"}
    if given.get("structural_tag"):
        body["structural_tag"] = given["structural_tag"]
    return body


def _parsed(given: Json, name: str) -> object:
    try:
        return orjson.loads(given[name]) if isinstance(given[name], str) else given[name]
    except orjson.JSONDecodeError:
        raise invalid(f"structured_outputs.{name}", "is not valid JSON") from None
