"""Rewrites system and developer messages ("instructions") that stand where a template would refuse or drop them.

Their text stays at its place in the conversation. Moving it to the front would change the start of the prompt and lose
the prefix cache. Making it a user message would end the turn, and most templates then drop the turn's thinking.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from middleware.request.model import text_of
from middleware.types import Json

# This says what kind of message comes before a system or developer message.
After = Literal["nothing", "instructions", "user", "assistant", "tool"]

_ROLES = ("system", "developer")
_AFTER: dict[str, After] = {"assistant": "assistant", "tool": "tool", "function": "tool"}


class Placement(NamedTuple):
    """Where a system or developer message stands, as far as templates care."""

    role: str
    after: After  # the nearest earlier message of another kind, or "instructions" if there are only those
    first_role: str | None  # the role of the conversation's first message, if that is a system or developer message


def are_ordinary(messages: list[Json]) -> bool:
    """Whether the conversation has no instructions other than one system message at the start."""
    return messages[0]["role"] != "developer" and not any(message["role"] in _ROLES for message in messages[1:])


@dataclass(slots=True)
class _Merge:
    """One message of the result, with the messages whose content goes into it."""

    message: Json
    sources: list[Json]


async def fitted(messages: list[Json], is_taken: Callable[[Placement], Awaitable[bool]]) -> list[Json]:
    """Returns the messages, with each instruction rewritten if the template does not accept its placement.

    `is_taken` says whether the template accepts a placement. A refused instruction becomes a system message if that is
    accepted, or if it comes first. Otherwise its text joins the message before it. After the assistant, it joins the
    next message instead, or becomes a user message if no user or tool message is next.
    """
    merges: list[_Merge] = []
    waiting: list[Json] = []  # instructions that followed the assistant, and so join the next message
    after: After = "nothing"
    for message in messages:
        if message["role"] not in _ROLES:
            after = _AFTER.get(message["role"], "user")
            if waiting and after == "assistant":
                merges.append(_Merge({"role": "user"}, waiting))
                waiting = []
            merges.append(_Merge(message, [*waiting, message]))
            waiting = []
            continue
        first_role = merges[0].message["role"] if merges and merges[0].message["role"] in _ROLES else None
        # Tools that a message declares would be lost with it.
        if message.get("tools") or await is_taken(Placement(message["role"], after, first_role)):
            merges.append(_Merge(message, [message]))
        elif after == "nothing" or await is_taken(Placement("system", after, first_role)):
            merges.append(_Merge({**message, "role": "system"}, [message]))
        elif after == "assistant":
            waiting.append(message)
        else:
            merges[-1].sources.append(message)
        after = "instructions" if after == "nothing" else after
    if waiting:
        merges.append(_Merge({"role": "user"}, waiting))
    return [_joined(merge.message, merge.sources) for merge in merges]


def _joined(base: Json, sources: list[Json]) -> Json:
    """Returns `base` with the content of all the sources, which is a string unless one has media."""
    if len(sources) == 1:
        return base if base is sources[0] else {**base, "content": sources[0].get("content") or ""}
    parts = [part for source in sources for part in _parts(source)]
    if all(part.get("type") == "text" for part in parts):
        return {**base, "content": "\n\n".join(filter(None, map(text_of, sources)))}
    return {**base, "content": parts}


def _parts(message: Json) -> list[Json]:
    """Returns a message's content as a list of parts, whichever shape it has."""
    content = message.get("content") or []
    parts = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
