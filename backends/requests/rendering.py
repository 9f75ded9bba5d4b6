"""Finds which earlier turns a template renders the thinking of. That can depend on the request's switches."""

from backends.errors import unless_refused
from backends.model import ModelClient
from backends.probe.standin import switches_of
from backends.samples import QUESTION, TOOL, tool_round
from middleware.request.history import with_thinking
from middleware.request.model import Request
from middleware.request.switching import switched
from middleware.request.turns import Position, Rendering
from middleware.types import Json

_THOUGHT = "Zebra"


async def rendering_for(model: ModelClient, request: Request) -> Rendering:
    """Returns the positions at which the template renders earlier thinking, and the newlines that it adds.

    It renders one sample conversation for each position, and remembers the result for requests with the same options.
    """
    field, format = model.profile.history_field, model.profile.format
    if field is None or format is None:
        return Rendering()
    chat = options_of(request, model)

    async def ask() -> Rendering:
        call, result = tool_round()
        answer = {"role": "assistant", "content": "Hi"}
        call, with_thought = with_thinking(field, call, _THOUGHT), with_thinking(field, answer, _THOUGHT)
        conversations = {
            Position.TEXT_CALL: [QUESTION, with_thought, result],
            Position.UNANSWERED_CALL: [QUESTION, call, result, QUESTION],
            Position.PLAIN: [QUESTION, with_thought, QUESTION],
            Position.EARLIER_CALL: [QUESTION, call, result, answer, QUESTION],
            Position.CURRENT_CALL: [QUESTION, call, result],
        }
        positions, lead, trail = set(), 0, 0
        for position, messages in conversations.items():
            before, found, after = (await prompt_text(model, {**chat, "messages": messages})).partition(_THOUGHT)
            if found:
                positions.add(position)
                # The opener may itself end in a newline, which is not one that the template adds.
                after_opener = before.rpartition(format.start[0])[2] if format.start else before
                lead, trail = len(after_opener) - len(after_opener.rstrip("\n")), len(after) - len(after.lstrip("\n"))
        return Rendering(frozenset(positions), lead, trail)

    return await model.answers.remembered(["rendering", chat], ask)


def options_of(request: Request, model: ModelClient) -> Json:
    """Returns the fields that make a sample conversation render as this request's own will."""
    profile = model.profile
    options = switches_of(request.with_body(switched(request.body, request.controls, profile.switch, profile.efforts)))
    options.pop("add_generation_prompt", None)
    return {**options, "tools": [TOOL]} if request.has_tools else options


async def prompt_text(model: ModelClient, chat: Json) -> str:
    """Returns the rendered prompt, which is empty if the template refuses the conversation."""
    ids = await unless_refused(lambda: model.tokenizer.render(chat))
    return await model.tokenizer.decode(ids) if ids else ""
