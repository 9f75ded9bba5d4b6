"""Rewrites system and developer messages that stand where a template would refuse or drop them.

Their text stays at its place in the conversation. Moving it to the front would change the start of the prompt and
lose the prefix cache. Making it a user message would end the turn, and most templates then drop the turn's thinking.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from middleware.request.model import text_of
from middleware.types import Json

After = Literal["nothing", "instructions", "user", "assistant", "tool"]

_ROLES = ("system", "developer")
_AFTER: dict[str, After] = {"assistant": "assistant", "tool": "tool", "function": "tool"}


class Placement(NamedTuple):
    """Where a system or developer message stands, as far as templates care."""

    role: str
    after: After  # the nearest earlier message of another kind, or "instructions" if there are only those
    first_role: str | None  # of the conversation's first message, if that is a system or developer message


def are_ordinary(messages: list[Json]) -> bool:
    """Whether the only instructions are one system message at the start."""
    return messages[0]["role"] != "developer" and not any(message["role"] in _ROLES for message in messages[1:])


@dataclass(slots=True)
class _Slot:
    """One message of the result, with the messages whose content goes into it."""

    message: Json
    sources: list[Json]


async def fitted(messages: list[Json], is_taken: Callable[[Placement], Awaitable[bool]]) -> list[Json]:
    """Returns the messages, with those rewritten whose placement the template does not take."""
    slots: list[_Slot] = []
    waiting: list[Json] = []  # instructions that followed the assistant, and so join the next message
    after: After = "nothing"
    for message in messages:
        if message["role"] not in _ROLES:
            after = _AFTER.get(message["role"], "user")
            if waiting and after == "assistant":
                slots.append(_Slot({"role": "user"}, waiting))
                waiting = []
            slots.append(_Slot(message, [*waiting, message]))
            waiting = []
            continue
        first_role = slots[0].message["role"] if slots and slots[0].message["role"] in _ROLES else None
        # Tools that a message declares would be lost with it.
        if message.get("tools") or await is_taken(Placement(message["role"], after, first_role)):
            slots.append(_Slot(message, [message]))
        elif after == "nothing" or await is_taken(Placement("system", after, first_role)):
            slots.append(_Slot({**message, "role": "system"}, [message]))
        elif after == "assistant":
            waiting.append(message)
        else:
            slots[-1].sources.append(message)
        after = "instructions" if after == "nothing" else after
    if waiting:
        slots.append(_Slot({"role": "user"}, waiting))
    return [_joined(slot.message, slot.sources) for slot in slots]


def _joined(base: Json, sources: list[Json]) -> Json:
    """Returns `base` with the content of all the sources, which is a string unless one has media."""
    if len(sources) == 1:
        return base if base is sources[0] else {**base, "content": sources[0].get("content") or ""}
    parts = [part for source in sources for part in _parts(source)]
    if all(part.get("type") == "text" for part in parts):
        return {**base, "content": "\n\n".join(filter(None, map(text_of, sources)))}
    return {**base, "content": parts}


def _parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    listed = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in listed]
