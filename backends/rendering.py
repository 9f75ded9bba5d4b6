"""Finds which earlier turns a template renders the thinking of. That can depend on the request's switches."""

from backends.errors import unless_refused
from backends.link import Link
from backends.samples import QUESTION, TOOL, tool_round
from backends.standin import switches_of
from middleware.history import with_thinking
from middleware.request import ChatRequest
from middleware.turns import Position, Rendering

_THOUGHT = "Zebra"


async def rendering_for(link: Link, request: ChatRequest) -> Rendering:
    field, format = link.profile.history_field, link.profile.format
    if field is None or format is None:
        return Rendering()
    chat = {**switches_of(request), **({"tools": [TOOL]} if request.has_tools else {})}
    chat.pop("add_generation_prompt", None)

    async def ask() -> Rendering:
        call, result = tool_round()
        answer = {"role": "assistant", "content": "Hi"}
        call, thoughtful = with_thinking(field, call, _THOUGHT), with_thinking(field, answer, _THOUGHT)
        conversations = {
            Position.TEXT_CALL: [QUESTION, thoughtful, result],
            Position.UNANSWERED_CALL: [QUESTION, call, result, QUESTION],
            Position.PLAIN: [QUESTION, thoughtful, QUESTION],
            Position.EARLIER_CALL: [QUESTION, call, result, answer, QUESTION],
            Position.CURRENT_CALL: [QUESTION, call, result],
        }
        positions, lead, trail = set(), 0, 0
        for position, messages in conversations.items():
            before, found, after = (await _text(link, {**chat, "messages": messages})).partition(_THOUGHT)
            if found:
                positions.add(position)
                own = before.rpartition(format.start[0])[2] if format.start else before  # a marker may end in one
                lead, trail = len(own) - len(own.rstrip("\n")), len(after) - len(after.lstrip("\n"))
        return Rendering(frozenset(positions), lead, trail)

    return await link.profile.remembered(["rendering", chat], ask)


async def _text(link: Link, chat: dict[str, object]) -> str:
    ids = await unless_refused(lambda: link.tokenizer.render(chat))
    return await link.tokenizer.decode(ids) if ids else ""
