"""Finds whether an engine has a tool parser and, if it has none, how to get a model's raw calls from it."""

from backends.errors import EngineError, unless_refused
from backends.offer import Offer
from backends.probe.trial import Trials
from backends.profile import Profile
from backends.samples import PLAIN, TOOL
from backends.tokenizer import Tokenizer
from middleware.types import Json

_ONE_TOKEN: Json = {"max_tokens": 1}
_CALL_TOKENS = 256
_MISTRAL_OPENER = "[TOOL_CALLS]"
_ASKS_FOR_CALL = {"role": "user", "content": f"Call the tool {TOOL['function']['name']} at once, with no arguments."}


async def offers_without_parser(trials: Trials, *, routed: bool) -> tuple[Offer, ...]:
    """Returns the ways to offer tools to a vLLM that has no tool parser. There are none unless it is seen to lack one.

    With no parser it refuses `tool_choice: "auto"`, except for gpt-oss and for a Mistral tokenizer. The first has a
    `routed` format, and the second is known by its refusal of all template variables.
    """
    auto = {"tools": [TOOL], "tool_choice": "auto"}
    if not routed and not await _refuses(trials, {**auto, "chat_template_kwargs": {}}):
        return ()
    if await _refuses(trials, auto):
        return Offer.NONE, Offer.VARIABLE
    # With only a reasoning parser, a Mistral model gets a grammar that forbids calls under `tool_choice: "none"`.
    return (Offer.AUTO,) if await _reports_no_call(trials) else ()


async def find_offer(
    offers: tuple[Offer, ...], profile: Profile, tokenizer: Tokenizer, trials: Trials, plain_prompt: int
) -> tuple[Offer, int] | None:
    """Returns the first offer that gives the prompt which a tool parser would, and the tokens that the tool adds.

    `plain_prompt` is the length of the sample question's prompt. Only the tokens that the tool adds are compared,
    since /tokenize and the chat route may differ in other things.
    """
    expected = None
    if len(offers) > 1 and profile.renders:
        rendered = await unless_refused(lambda: tokenizer.render({**PLAIN, "tools": [TOOL]}))
        expected = len(rendered) - len(await tokenizer.render(PLAIN)) if rendered else None
    for offer in offers:
        if trial := await trials.optional(offer.applied_to({"tools": [TOOL], **_ONE_TOKEN})):
            added = trial.prompt_tokens - plain_prompt
            if added == expected or (expected is None and (added or offer is offers[-1])):
                return offer, added
    return None


async def _refuses(trials: Trials, fields: Json) -> bool:
    async def ask() -> bool:
        try:
            await trials.chat({**fields, **_ONE_TOKEN})
        except EngineError as error:
            if error.status != 400:
                raise
            return True
        return False

    return bool(await trials.unless_failing(ask))


async def _reports_no_call(trials: Trials) -> bool:
    """Whether the engine reports no call although one is required, and the model has got far enough to make it.

    A tool parser forces the call and reports it. Without one, the model may answer, or its call is lost or is text.
    """
    fields = {"messages": [_ASKS_FOR_CALL], "tools": [TOOL], "tool_choice": "required", "max_tokens": _CALL_TOKENS}
    trial = await trials.optional(fields)
    if trial is None or any(step.tool_calls for step in trial.steps):
        return False
    return trial.ended_by_itself or _MISTRAL_OPENER in trial.text
