"""Fits a request's conversation to the model's template.

What the template does is learned through the engine's /tokenize, when a request first needs to know. If that fails,
the request goes on as it was sent, and the next one asks again.
"""

from functools import partial

from backends.errors import unless_refused
from backends.model import ModelClient
from backends.requests.rendering import options_of, prompt_text
from backends.samples import IMAGE, QUESTION, tool_round
from middleware.calls.history import with_calls_fitted
from middleware.errors import ApiError
from middleware.request import instructions, results, returned
from middleware.request.history import HistoryField, with_thinking
from middleware.request.instructions import Placement
from middleware.request.model import Request
from middleware.types import Json

# Templates keep the thinking of earlier turns by these variables. Each is listed with the value that keeps it.
_KEEP_VARIABLES = {
    "preserve_thinking": True,
    "preserved_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
}
_ANSWER = {"role": "assistant", "content": "Hi"}
_TEST_WORDS = ("Zebra", "Walrus", "Pelican")  # no template writes these, so they can be found in a prompt
_SEPARATOR_TOKENS = 4  # a template may set an image apart in another way in a result
_CUE_TOKENS = 2  # this many tokens at the end of a prompt show whether it begins the model's turn


def with_thinking_gathered(request: Request, model: ModelClient) -> Request:
    """Returns the request with each earlier turn's thinking in one place, from which the template gets it once."""
    profile = model.profile
    # Without knowing where the template reads thinking, we leave the content as the client shaped it.
    parts = profile.format is not None and profile.renders
    # A template that reads no field may still know these tags, if they are the model's own.
    own_tags = profile.format is not None and returned.OPENER in profile.format.start
    tags = parts and (profile.history_field is not None or not own_tags)
    messages = [
        returned.gathered(message, parts=parts, tags=tags) if message["role"] == "assistant" else message
        for message in request.messages
    ]
    if request.continued or messages[-1].get("prefix"):
        messages[-1] = request.messages[-1]  # the model goes on from exactly this text
    return request if messages == request.messages else request.with_fields(messages=messages)


async def with_keep_variable(request: Request, model: ModelClient) -> Request:
    """Returns the request with the template's own variable set to keep or drop earlier thinking, as it asks.

    A variable is added only if it changes the prompt, since vLLM refuses all variables with a Mistral tokenizer.
    """
    keep, field = request.controls.keep, model.profile.history_field
    if keep is None or field is None:
        return request
    options = options_of(request, model)
    try:
        wanted = await model.answers.remembered(
            ["keep", keep, options], lambda: _find_keep_variable(model, options, field, keep=keep)
        )
    except ApiError:
        return request
    if not wanted:
        return request
    variables = {**wanted, **request.body.get("chat_template_kwargs", {})}
    return request.with_body({**request.body, "chat_template_kwargs": variables})


async def with_messages_fitted(request: Request, model: ModelClient) -> Request:
    """Returns the request with its calls, its instructions and the images in its results as the template takes them."""
    if request.earlier_calls:
        request = request.with_fields(messages=with_calls_fitted(request.messages, model.profile.own_calls.syntax))
    request = await _with_instructions_fitted(request, model)
    if not (model.profile.renders and results.have_media(request)):
        return request
    options = options_of(request, model)
    try:
        lost = await model.answers.remembered(["loses images", options], lambda: _loses_images(model, options))
    except ApiError:
        return request
    return results.with_media_moved(request) if lost else request


async def _loses_images(model: ModelClient, options: Json) -> bool:
    """Whether the template renders an image in a user's message, and not in the same way in a tool's result."""

    async def cost_of_image(before: list[Json], last: Json) -> int:
        text = {"type": "text", "text": last["content"]}
        chats = ({**options, "messages": [*before, {**last, "content": parts}]} for parts in ([text], [text, IMAGE]))
        without, given = [await unless_refused(partial(model.tokenizer.render, chat)) for chat in chats]
        return len(given) - len(without) if given and without else 0

    call, result = tool_round()
    usual = await cost_of_image([], QUESTION)
    return usual > 0 and not 0 < await cost_of_image([QUESTION, call], result) <= usual + _SEPARATOR_TOKENS


async def _with_instructions_fitted(request: Request, model: ModelClient) -> Request:
    """Returns the request with its system and developer messages where the template will render them."""
    if not model.profile.renders or instructions.are_ordinary(request.messages):
        return request
    options = options_of(request, model)
    known: dict[Placement, bool] = {}

    async def is_taken(placement: Placement) -> bool:
        if placement not in known:
            question = ["placement", *placement, options]
            known[placement] = await model.answers.remembered(
                question, lambda: _accepts_placement(model, options, placement)
            )
        return known[placement]

    try:
        return request.with_body({**request.body, "messages": await instructions.fitted(request.messages, is_taken)})
    except ApiError:
        return request


async def _find_keep_variable(model: ModelClient, options: Json, field: HistoryField, *, keep: bool) -> Json:
    """Returns the variable, with its value, that makes the template keep or drop earlier thinking.

    The result is empty if no known variable changes the prompt in that way.
    """
    call, result = tool_round()
    call, answer = with_thinking(field, call, _TEST_WORDS[0]), with_thinking(field, _ANSWER, _TEST_WORDS[0])
    given = options.get("chat_template_kwargs", {})

    async def thoughts_rendered(variable: Json) -> int:
        chat = {**options, "messages": [QUESTION, call, result, answer, QUESTION]}
        if variable:
            chat["chat_template_kwargs"] = {**variable, **given}
        return (await prompt_text(model, chat)).count(_TEST_WORDS[0])

    without = await thoughts_rendered({})
    for name, keeping in _KEEP_VARIABLES.items():
        variable = {name: keeping if keep else not keeping}
        rendered = await thoughts_rendered(variable)
        if rendered > without if keep else rendered < without:
            return variable
    return {}


async def _accepts_placement(model: ModelClient, options: Json, placement: Placement) -> bool:
    """Whether the template renders messages with this placement, and still begins the model's turn after them."""
    messages = _sample(placement)
    bare = [message for message in messages if message["content"] not in _TEST_WORDS]
    usual = await unless_refused(lambda: model.tokenizer.render({**options, "messages": bare}))
    if usual is None:
        return True  # the template objects to something else, so nothing speaks against the placement
    ids = await unless_refused(lambda: model.tokenizer.render({**options, "messages": messages}))
    if ids is None:
        return False
    if ids[-_CUE_TOKENS:] != usual[-_CUE_TOKENS:]:
        after_question = await model.tokenizer.render({**options, "messages": [QUESTION]})
        if ids[-_CUE_TOKENS:] != after_question[-_CUE_TOKENS:]:
            return False
    text = await model.tokenizer.decode(ids)
    return all(message["content"] in text for message in messages if message["content"] in _TEST_WORDS)


def _sample(placement: Placement) -> list[Json]:
    """Returns a conversation that has the placement twice, since some templates keep only one such message."""
    first = [{"role": placement.first_role, "content": _TEST_WORDS[0]}] if placement.first_role else []
    one, other = ({"role": placement.role, "content": word} for word in _TEST_WORDS[1:])
    conversations: dict[str, list[Json]] = {
        "nothing": [one, QUESTION, _ANSWER, QUESTION],
        "instructions": [one, other, QUESTION, _ANSWER, QUESTION],
        "user": [QUESTION, one, _ANSWER, QUESTION, other],
        "assistant": [QUESTION, _ANSWER, one, QUESTION, _ANSWER, other, QUESTION],
        "tool": [QUESTION, *tool_round(), one, *tool_round("f5g6h7i8j"), other],
    }
    return [*first, *conversations[placement.after]]
