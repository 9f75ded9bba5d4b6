"""Says which of an assistant's turns a template renders the thinking of, and how a client will send one back."""

from dataclasses import dataclass
from enum import Enum

from middleware.steps import Delta
from middleware.types import Json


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


def rendered_turns(messages: list[Json], rendering: Rendering) -> list[int]:
    """Returns the index of each turn whose thinking the template would render."""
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

    turns = (at for at, message in enumerate(messages) if message.get("role") == "assistant")
    return [at for at in turns if position(at) in rendering.positions]


def lacks(message: Json, thought: str) -> bool:
    """Whole thinking from the client wins, whatever it says. A mere ending of ours counts as none."""
    given = message.get("reasoning_content")
    given = given.strip() if isinstance(given, str) else ""
    return len(given) < len(thought.strip()) and thought.rstrip().endswith(given)
