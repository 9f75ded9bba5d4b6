"""The client's wire format: Chat Completions chunks."""

from collections.abc import Callable

import orjson

from middleware.request.model import View
from middleware.steps import Delta
from middleware.types import Json

DONE = b"data: [DONE]\n\n"
_IDENTITY = ("id", "object", "created", "model")


def frame(chunk: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(chunk)


def usage_report(engine: Json, prompt: int, completion: int, thinking: int, *, estimated: bool = False) -> Json:
    """Our counts over the engine's usage, whose other details are kept."""
    details = {**(engine.get("completion_tokens_details") or {}), "reasoning_tokens": thinking}
    if estimated:
        details["reasoning_tokens_estimated"] = True
    usage = {**engine, "prompt_tokens": prompt, "completion_tokens": completion}
    usage.update(total_tokens=prompt + completion, completion_tokens_details=details)
    if "reasoning_tokens" in usage:
        usage["reasoning_tokens"] = thinking
    return usage


class Writer:
    """Gives all chunks one identity: the engine's, or `identity` if a heartbeat has to go first."""

    def __init__(self, view: View, identity: Json, emit: Callable[[Json], None]) -> None:
        self.muted = False  # while it is told of what has been sent another way
        self._view = view
        self._identity = identity
        self._emit = emit
        self._fields: Json = {}  # top-level fields of the engine's that no chunk has carried yet
        self._begun: set[int] = set()
        self._in_tag: set[int] = set()

    def adopt(self, envelope: Json) -> None:
        for name, value in envelope.items():
            if isinstance(value, dict) and isinstance(self._fields.get(name), dict):
                self._fields[name].update(value)
            elif name not in _IDENTITY:
                if value is not None or name not in self._fields:
                    self._fields[name] = value
            elif not self._begun and name != "object" and value is not None:
                self._identity[name] = value

    def write(self, delta: Delta, usage: Json | None = None) -> None:
        if self.muted:
            return
        if delta.index not in self._begun:
            self._begin(delta.index)
        view, message = self._view, dict(delta.delta_fields)
        if text := self._inline(delta) if view.field == "inline" else delta.text:
            message[view.field if delta.thinking and view.field != "inline" else "content"] = text
        if delta.tool_calls:
            message["tool_calls"] = delta.tool_calls
        logprobs = {"content": delta.logprobs} if delta.logprobs else None
        choice = {"index": delta.index, "delta": message, "logprobs": logprobs, "finish_reason": delta.finish}
        choice.update(delta.choice_fields)
        if delta.ids:
            choice["token_ids"] = delta.ids
        if text or delta.finish or logprobs or delta.ids or _any_set(message) or _any_set(delta.choice_fields):
            self._chunk([choice], usage)

    def preview(self, envelope: Json, delta: Delta) -> Json:
        """The chunk that such a delta would make in the middle of a stream."""
        chunks: list[Json] = []
        twin = Writer(self._view, self._identity, chunks.append)
        twin._begun, twin._in_tag = {delta.index}, {delta.index} & self._in_tag
        twin.adopt(envelope)
        twin.write(delta)
        return chunks[0]

    def heartbeat(self, index: int) -> None:
        if index not in self._begun:
            self._begin(index)
        else:
            self._chunk([{"index": index, "delta": {}, "logprobs": None, "finish_reason": None}])

    def finish(self, usage: Json) -> None:
        if self._view.usage:
            self._chunk([], usage)
        # Some clients fail on empty `choices`, so a fingerprint alone does not earn a chunk.
        elif _any_set({**self._fields, "system_fingerprint": None}):
            self._chunk([])

    def checkpoint(self) -> Json:
        return {"identity": self._identity, "begun": sorted(self._begun)}

    def restore(self, checkpoint: Json) -> None:
        self._identity, self._begun = checkpoint["identity"], set(checkpoint["begun"])

    def _begin(self, index: int) -> None:
        self._begun.add(index)
        role = {"role": "assistant", "content": ""}
        self._chunk([{"index": index, "delta": role, "logprobs": None, "finish_reason": None}])

    def _inline(self, delta: Delta) -> str:
        opener, closer = ("<think>", "</think>") if self._view.exact_text else ("<think>\n", "\n</think>\n\n")
        text, inside = delta.text, delta.index in self._in_tag
        if text and delta.thinking != inside:
            text, inside = (opener if delta.thinking else closer) + text, delta.thinking
        # The tag is closed even after a cut, or a client's pattern would take the thinking for the answer.
        if inside and (delta.finish or delta.tool_calls):
            text, inside = text + closer.rstrip("\n"), False
        (self._in_tag.add if inside else self._in_tag.discard)(delta.index)
        return text

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> None:
        chunk = {**self._identity, "choices": choices, **self._fields}
        if usage:
            chunk["usage"] = usage
        self._fields = {}
        self._emit(chunk)


def _any_set(fields: Json) -> bool:
    return any(value is not None for value in fields.values())
