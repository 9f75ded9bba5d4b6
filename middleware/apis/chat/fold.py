"""Joins a stream's chunks into the body of a reply that is not streamed."""

from typing import Any

from middleware.packed import encoded
from middleware.types import Json


class _Text:
    """Holds the fragments of a string, which are joined once, at the end."""

    def __init__(self) -> None:
        self.fragments: list[str] = []


class Fold:
    """Takes chunks one at a time. It appends their deltas, and lets any other field replace an earlier value."""

    def __init__(self) -> None:
        self._reply: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        if earlier := chunk.get("sglext") and self._reply.get("sglext"):  # its members may come in different chunks
            chunk["sglext"] = {**earlier, **chunk["sglext"]}
        _overlay(self._reply, chunk)
        for part in chunk["choices"]:
            choice = self._choices.setdefault(part["index"], {"index": part["index"], "message": {}})
            delta, logprobs, ids = part.pop("delta"), part.pop("logprobs"), part.pop("token_ids", None)
            logprobs = logprobs and {"content": list(map(encoded, logprobs["content"]))}
            for call in delta.pop("tool_calls", ()):
                _add_call(choice["message"].setdefault("tool_calls", {}), call)
            _append(choice["message"], delta)
            _append(choice, {"logprobs": logprobs, "token_ids": ids} if ids else {"logprobs": logprobs})
            _overlay(choice, part)

    def reply(self, always: str | None) -> Json:
        """Returns the joined reply. `always` names a field that each message must have, if only as null."""
        choices = [_joined(self._choices[index]) for index in sorted(self._choices)]
        for choice in choices:
            message = choice["message"]
            if always:
                message.setdefault(always, None)
            if "tool_calls" in message:
                message["tool_calls"] = list(message["tool_calls"].values())
                message["content"] = message["content"] or None
        self._choices = {}  # they are freed as soon as the reply has been encoded
        return {**self._reply, "object": "chat.completion", "choices": choices}


def _add_call(calls: dict[Any, Json], part: Json) -> None:
    call = calls.setdefault(part.get("index", len(calls)), {"id": None, "type": "function", "function": {}})
    _append(call["function"], {"name": "", "arguments": ""})
    _append(call["function"], part.get("function") or {})
    _overlay(call, {name: value for name, value in part.items() if name not in ("index", "function")})


def _overlay(whole: Json, part: Json) -> None:
    for name, value in part.items():
        if value is not None or name not in whole:
            whole[name] = value


def _append(whole: Json, part: Json) -> None:
    for name, value in part.items():
        old = whole.get(name)
        if isinstance(value, str):
            if not isinstance(old, _Text):
                old = whole[name] = _Text()
            old.fragments.append(value)
        elif isinstance(value, list) and isinstance(old, list):
            old += value
        elif isinstance(value, dict):
            if not isinstance(old, dict):
                old = whole[name] = {}
            _append(old, value)
        elif value is not None or name not in whole:
            whole[name] = value


def _joined(fields: dict[Any, Any]) -> Json:
    for name, value in fields.items():
        if isinstance(value, _Text):
            fields[name] = "".join(value.fragments)
        elif isinstance(value, dict):
            _joined(value)
    return fields
