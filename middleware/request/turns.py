"""Says which of an assistant's earlier turns a template renders with their thinking."""

from dataclasses import dataclass
from enum import StrEnum

from middleware.request.model import Request
from middleware.types import Json


class Position(StrEnum):
    """Says where a turn stands in a conversation. Templates decide by this whether they render its thinking."""

    PLAIN = "plain"
    EARLIER_CALL = "earlier_call"
    CURRENT_CALL = "current_call"  # after the last user message
    UNANSWERED_CALL = "unanswered_call"  # before it, but with no answer since
    TEXT_CALL = "text_call"  # a current call that is written in the content, as its result shows


CALLS = frozenset({Position.EARLIER_CALL, Position.CURRENT_CALL, Position.UNANSWERED_CALL})


@dataclass(frozen=True, slots=True)
class Rendering:
    """Describes what a template does with earlier thinking, under one request's switches."""

    positions: frozenset[Position] = frozenset()
    lead: int = 0  # newlines that it writes itself, before the thinking and after
    trail: int = 0

    def fit(self, thought: str) -> str:
        """Removes the newlines that the template adds itself, so that the prompt repeats what was generated."""
        start = min(len(thought) - len(thought.lstrip("\n")), self.lead)
        return thought[start : len(thought) - min(len(thought) - len(thought.rstrip("\n")), self.trail)]


def positions_to_store(request: Request, rendering: Rendering) -> frozenset[Position]:
    """Returns the positions at which a later request would have the reply to this one rendered with its thinking."""
    if request.continued:  # what is generated is only the end of a turn
        return frozenset()
    if request.has_tools or any(message.get("role") == "tool" for message in request.messages):
        return rendering.positions
    return rendering.positions - {Position.TEXT_CALL}  # otherwise every answer would be stored


def rendered_turns(messages: list[Json], rendering: Rendering) -> list[int]:
    """Returns the index of each turn whose thinking the template would render."""
    turns = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    if not (turns and rendering.positions):
        return []
    last_user = max([at for at, message in enumerate(messages) if message.get("role") == "user"], default=-1)
    last_answer = max([at for at in turns if not messages[at].get("tool_calls")], default=-1)

    def position(at: int) -> Position:
        if not messages[at].get("tool_calls"):
            has_result = at + 1 < len(messages) and messages[at + 1].get("role") == "tool"
            return Position.TEXT_CALL if has_result and at > last_user else Position.PLAIN
        if at > last_user:
            return Position.CURRENT_CALL
        return Position.UNANSWERED_CALL if at > last_answer else Position.EARLIER_CALL

    return [at for at in turns if position(at) in rendering.positions]


def lacks(message: Json, thought: str) -> bool:
    """Whether a message has no thinking, or only a suffix of the stored `thought`. Any other thinking is kept."""
    given = message.get("reasoning_content")
    given = given.strip() if isinstance(given, str) else ""
    return len(given) < len(thought.strip()) and thought.rstrip().endswith(given)
