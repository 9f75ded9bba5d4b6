"""Describes how vLLM wants to be asked."""

from collections.abc import Sequence
from types import MappingProxyType

from backends.dialects.base import Dialect
from middleware.errors import invalid
from middleware.packed import Packed, fact_of, unpacked
from middleware.request.model import GUIDED_KINDS, text_of
from middleware.split.token_text import BROKEN, TokenText
from middleware.types import Json


class Vllm(Dialect):
    name = "vllm"
    version_path = "/version"
    progress_path = None
    complete_since = "vLLM 0.27"
    checks_model = True
    batch_detokenize = False
    knows_special = False
    text_lags_with_stop = True
    echoes_broken_prompt = True
    appends_continuation = False
    always_cues = False
    parser_reads_prompt = True
    stop_field = "stop_reason"
    final_ids_field = None
    stream_flags = whole_flags = MappingProxyType({"return_token_ids": True})
    whole_only = ("prompt_logprobs", "use_beam_search")

    def prompt_ids(self, ids: list[int] | Packed) -> Json:
        return {"kv_transfer_params": {"prompt_token_ids": ids}}

    def own_grammar(self, body: Json) -> Json:
        body = dict(body)
        given = {"regex": body.pop("regex", None), "grammar": body.pop("ebnf", None)}
        if given := {name: value for name, value in given.items() if value}:
            body["structured_outputs"] = {**(body.get("structured_outputs") or {}), **given}
        return body

    def avoid_echo(self, body: Json) -> bool:
        """Keeps the prompt out of the first delta, where vLLM puts all of it if the prompt's text ends in U+FFFD.

        vLLM looks past special tokens at the end unless they are kept, so they are kept. A continued message loses
        its broken character, which the model then writes anew.
        """
        if not fact_of(body["messages"], _have_broken_text):
            return False
        body["skip_special_tokens"] = False
        if body.get("continue_final_message"):
            messages = unpacked(body["messages"])
            body["messages"] = [*messages[:-1], _mended(messages[-1])]
        return True

    def check_echo(self, prompt: Sequence[int], token_text: TokenText) -> None:
        if token_text.of(prompt[-4:])[0].endswith(BROKEN):
            raise invalid("messages", "give a prompt that ends in U+FFFD, which this engine would echo")


def _have_broken_text(messages: list[Json]) -> bool:
    return any(BROKEN in text_of(message) or BROKEN in str(message.get("reasoning")) for message in messages)


def as_guided(body: Json) -> Json:
    """Moves `structured_outputs` into the fields that vLLM had before release 0.11."""
    given = body.pop("structured_outputs", None) or {}
    body.update({f"guided_{kind}": given[kind] for kind in GUIDED_KINDS if given.get(kind)})
    if given.get("json_object"):
        body["response_format"] = {"type": "json_object"}
    if given.get("structural_tag"):
        body["structural_tag"] = given["structural_tag"]
    return body


def _mended(message: Json) -> Json:
    """Returns the message without any broken characters at its end."""
    content = message.get("content")
    if isinstance(content, list) and content and isinstance(content[-1], dict):
        return {**message, "content": [*content[:-1], {**content[-1], **_mend(content[-1], "text")}]}
    return {**message, **_mend(message, "content")}


def _mend(fields: Json, name: str) -> Json:
    text = fields.get(name)
    if not isinstance(text, str):
        return {}
    # Templates trim whitespace, which would bring an earlier U+FFFD to the end.
    first_broken = text.find(BROKEN, len(text.rstrip(BROKEN + " \t\r\n")))
    return {name: text[:first_broken]} if first_broken >= 0 else {}
