"""Recognises an assistant's turn when a client sends it back, however it has been rewritten on the way."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import orjson

from middleware.events import Delta, Json
from middleware.request import text_of


class Position(Enum):
    """Templates decide by these whether they render a turn's thinking."""

    PLAIN = "plain"
    EARLIER_CALL = "earlier_call"
    CURRENT_CALL = "current_call"  # after the last user message
    UNANSWERED_CALL = "unanswered_call"  # before it, but with no answer since
    TEXT_CALL = "text_call"  # a current call that is written in the content, as its result shows


CALLS = frozenset({Position.EARLIER_CALL, Position.CURRENT_CALL, Position.UNANSWERED_CALL})


@dataclass(frozen=True, slots=True)
class Rendering:
    """What a template does with earlier thinking, under one request's switches."""

    positions: frozenset[Position] = frozenset()
    lead: int = 0  # newlines that it writes itself, before the thinking and after
    trail: int = 0

    def fit(self, thought: str) -> str:
        """So that the prompt repeats what was generated, and the prefix cache holds."""
        start = min(len(thought) - len(thought.lstrip("\n")), self.lead)
        return thought[start : len(thought) - min(len(thought) - len(thought.rstrip("\n")), self.trail)]


class Answer:
    """A choice's deltas, joined into the message that its client will send back."""

    def __init__(self) -> None:
        self._content = bytearray()
        self._calls: dict[object, tuple[list[str], list[str], list[str]]] = {}

    def add(self, delta: Delta) -> None:
        if not delta.thinking:
            self._content += delta.text.encode()
        for call in delta.tool_calls:
            function = call.get("function") or {}
            parts = self._calls.setdefault(call.get("index", len(self._calls)), ([], [], []))
            for part, more in zip(
                parts, (call.get("id"), function.get("name"), function.get("arguments")), strict=True
            ):
                part.append(more or "")

    def message(self) -> Json:
        calls = [
            {"id": next(filter(None, ids), ""), "function": {"name": "".join(name), "arguments": "".join(arguments)}}
            for ids, name, arguments in self._calls.values()
        ]
        return {"content": self._content.decode(), "tool_calls": calls}


def question_of(messages: list[Json]) -> bytes:
    """Stands for the nearest user message before a turn."""
    message = next((each for each in reversed(messages) if each.get("role") == "user"), {})
    content = message.get("content")
    media = [p for p in content if isinstance(p, dict) and "text" not in p] if isinstance(content, list) else []
    return _digest([text_of(message).strip(), media])


def name_of(model: str, question: bytes, message: Json) -> str:
    """Neither the system prompt nor any tool's result is part of it, since agents change those."""
    calls = message.get("tool_calls")
    described = [_described(call) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    return _digest([model, question.hex(), text_of(message).strip(), described]).hex()


def rendered_turns(model: str, messages: list[Json], rendering: Rendering) -> Iterator[tuple[int, str]]:
    """The place and the name of each turn whose thinking the template would render."""
    last_user = max((at for at, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    answers = (at for at, each in enumerate(messages) if each.get("role") == "assistant" and not each.get("tool_calls"))
    last_answer = max(answers, default=-1)

    def position(at: int) -> Position:
        if not messages[at].get("tool_calls"):
            has_result = at + 1 < len(messages) and messages[at + 1].get("role") == "tool"
            return Position.TEXT_CALL if has_result and at > last_user else Position.PLAIN
        if at > last_user:
            return Position.CURRENT_CALL
        return Position.UNANSWERED_CALL if at > last_answer else Position.EARLIER_CALL

    asked, question = -1, None
    for at, message in enumerate(messages):
        if message.get("role") == "user":
            asked, question = at, None
        elif message.get("role") == "assistant" and position(at) in rendering.positions:
            question = question or question_of(messages[max(asked, 0) : asked + 1])
            yield at, name_of(model, question, message)


def lacks(message: Json, thought: str) -> bool:
    """Whole thinking from the client wins, whatever it says. A mere ending of ours counts as none."""
    given = message.get("reasoning_content")
    given = given.strip() if isinstance(given, str) else ""
    return len(given) < len(thought.strip()) and thought.rstrip().endswith(given)


def _described(call: Json) -> list[Any]:
    function = call.get("function") if isinstance(call.get("function"), dict) else {}
    arguments = (function or {}).get("arguments") or {}
    try:
        arguments = _plain(orjson.loads(arguments) if isinstance(arguments, str) else arguments, 64)
    except (orjson.JSONDecodeError, RecursionError):
        arguments = str(arguments).strip()
    return [call.get("id"), (function or {}).get("name"), arguments]


def _plain(value: Any, depth: int) -> Any:
    """JavaScript writes 1.0 back as 1."""
    if depth == 0:
        raise RecursionError
    if isinstance(value, dict):
        return {name: _plain(each, depth - 1) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth - 1) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _digest(value: object) -> bytes:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).digest()[:16]
