"""Describes how SGLang wants to be asked."""

import re
import uuid
from types import MappingProxyType

import orjson

from backends.dialects.base import Dialect
from middleware.errors import invalid
from middleware.packed import Packed
from middleware.types import Json


class Sglang(Dialect):
    name = "sglang"
    version_path = "/server_info"
    progress_path = "/health_generate"
    complete_since = "SGLang 0.5.20"
    checks_model = False
    batch_detokenize = True
    knows_special = True
    text_lags_with_stop = False
    echoes_broken_prompt = False
    appends_continuation = True
    always_cues = True
    parser_reads_prompt = False
    stop_field = "matched_stop"
    final_ids_field = "response_token_ids"
    stream_flags = MappingProxyType({"return_output_ids_in_sglext": True, "separate_reasoning": False})
    whole_flags = MappingProxyType({"return_token_ids": True, "separate_reasoning": False})
    whole_only = ("return_token_ids", "return_prompt_token_ids", "return_meta_info", "return_hidden_states")

    def prompt_ids(self, ids: list[int] | Packed) -> Json:
        return {"input_ids": ids}

    def own_grammar(self, body: Json) -> Json:
        body = dict(body)
        given = body.pop("structured_outputs", None) or {}
        body.update(
            {ours: given[theirs] for ours, theirs in (("regex", "regex"), ("ebnf", "grammar")) if given.get(theirs)}
        )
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

    def keep_parser(self, body: Json) -> None:
        body["separate_reasoning"] = True

    def prepare_for_cut(self, body: Json) -> None:
        # An abort matches by prefix, so all ids have one length.
        body.update(return_input_ids_in_sglext=True, rid=uuid.uuid4().hex)

    def prepare_for_abort(self, body: Json) -> bool:
        # Several choices get ids of the engine's own, and a client's id may begin another request's.
        if body.get("rid") is not None or body.get("n") not in (None, 1):
            return False
        body["rid"] = uuid.uuid4().hex
        return True

    def abort_for(self, body: Json) -> tuple[str, Json] | None:
        return None if body.get("rid") is None else ("/abort_request", {"rid": body["rid"]})


def _parsed(given: Json, name: str) -> object:
    """Returns a member of `structured_outputs`, which vLLM also takes as a string of JSON."""
    try:
        return orjson.loads(given[name]) if isinstance(given[name], str) else given[name]
    except orjson.JSONDecodeError:
        raise invalid(f"structured_outputs.{name}", "is not valid JSON") from None
