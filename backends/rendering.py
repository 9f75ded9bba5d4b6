"""Finds which earlier turns a template renders the thinking of. That can depend on the request's switches."""

from backends.errors import unless_refused
from backends.link import Link
from backends.samples import QUESTION, TOOL, tool_round
from backends.standin import switches_of
from middleware.request.history import with_thinking
from middleware.request.model import Request
from middleware.request.switching import switched
from middleware.request.turns import Position, Rendering
from middleware.types import Json

_THOUGHT = "Zebra"


async def rendering_for(link: Link, request: Request) -> Rendering:
    field, format = link.profile.history_field, link.profile.format
    if field is None or format is None:
        return Rendering()
    chat = options_of(request, link)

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
            before, found, after = (await prompt_text(link, {**chat, "messages": messages})).partition(_THOUGHT)
            if found:
                positions.add(position)
                own = before.rpartition(format.start[0])[2] if format.start else before  # a marker may end in one
                lead, trail = len(own) - len(own.rstrip("\n")), len(after) - len(after.lstrip("\n"))
        return Rendering(frozenset(positions), lead, trail)

    return await link.profile.remembered(["rendering", chat], ask)


def options_of(request: Request, link: Link) -> Json:
    """Returns the fields that make a sample conversation render as this request's own will."""
    profile = link.profile
    options = switches_of(request.with_body(switched(request.body, request.controls, profile.switch, profile.efforts)))
    options.pop("add_generation_prompt", None)
    return {**options, "tools": [TOOL]} if request.has_tools else options


async def prompt_text(link: Link, chat: Json) -> str:
    """Returns the rendered prompt, which is empty if the template refuses the conversation."""
    ids = await unless_refused(lambda: link.tokenizer.render(chat))
    return await link.tokenizer.decode(ids) if ids else ""
