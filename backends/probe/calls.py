"""Finds the syntax in which the proxy is to read a model's tool calls, if the engine does not parse them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends.dialects import VLLM
from backends.errors import unless_refused
from backends.offer import Offer
from backends.probe import vocabulary
from backends.probe.tool_parser import find_offer, offers_without_parser
from backends.probe.trial import Trials
from backends.profile import OwnCalls, Profile
from backends.samples import QUESTION
from backends.tokenizer import Tokenizer
from middleware.calls import detect
from middleware.calls.detect import Sample
from middleware.formats.syntax import Syntax
from middleware.types import Json

_ANSWER = "gazelle"


@dataclass(frozen=True, slots=True)
class Syntaxes:
    """Says where a model's tool syntax is to come from."""

    known: Sequence[Syntax] = ()
    pinned: Syntax | None = None
    off: bool = False  # the operator wants the engine's own behaviour


async def find_own_calls(
    profile: Profile, tokenizer: Tokenizer, trials: Trials, syntaxes: Syntaxes, plain_prompt: int
) -> OwnCalls:
    """Returns how the proxy is to parse this model's calls, and notes in the profile whether the engine does.

    `plain_prompt` is the length of the sample question's prompt, with no tools.
    """
    if syntaxes.off:
        return OwnCalls(grounds="the config turns it off")
    offers: tuple[Offer, ...] = (Offer.AUTO,) if profile.capabilities.parses_tools is False else ()
    if profile.capabilities.dialect is VLLM:  # SGLang names its parsers
        offers = await offers_without_parser(trials, routed=bool(profile.format and profile.format.routed))
    if not offers:
        return OwnCalls(grounds="the engine has its own tool parser")
    profile.capabilities = replace(profile.capabilities, parses_tools=False)
    offered = await find_offer(offers, profile, tokenizer, trials, plain_prompt)
    if offered is None:
        return OwnCalls(grounds="the engine refuses tools, or changes their prompt, unless it has a tool parser")
    offer, added_tokens = offered
    if syntaxes.pinned:
        found = OwnCalls(syntaxes.pinned, "the config")
    else:
        found = await _Search(profile, tokenizer).run(syntaxes.known)
    if found.syntax and profile.tokenizes and not found.syntax.format:
        found = replace(found, token_ids=await vocabulary.find_tags(tokenizer, found.syntax.tags))
    return replace(found, offer=offer, renders_tools=added_tokens != 0)


class _Search:
    """Looks for the syntax of one model's template."""

    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._profile = profile
        self._tokenizer = tokenizer

    async def run(self, known: Sequence[Syntax]) -> OwnCalls:
        format = self._profile.format
        if format and format.routed:
            own = next((syntax for syntax in known if syntax.format == format.name), None)
            return OwnCalls(own, "the format" if own else "no syntax is known for this format")
        if not self._profile.renders:
            return OwnCalls(grounds="the engine cannot render prompts")
        known = [syntax for syntax in known if not syntax.format]
        for samples in (detect.HARD, detect.HARD[:1]):  # a few templates refuse two calls in one turn
            if await self._render(detect.turn_with(samples)) is None:
                continue
            for syntax in known:
                if await self._reads_back(syntax, samples):
                    return OwnCalls(syntax, "the template")
            easy = await self._turn(detect.EASY, None)
            if easy and (inferred := detect.infer(easy)) and await self._reads_back(inferred, samples):
                return OwnCalls(inferred, "the template")
            return OwnCalls(grounds="the template writes calls in no way that the proxy can read")
        for syntax in known:
            if syntax.opener and len(await vocabulary.find_tags(self._tokenizer, syntax.tags)) == len(syntax.tags):
                return OwnCalls(syntax, "the vocabulary")
        return OwnCalls(grounds="the template refuses a conversation with a call")

    async def _reads_back(self, syntax: Syntax, samples: Sequence[Sample]) -> bool:
        turn = await self._turn(samples, syntax)
        return turn is not None and detect.reads_back(syntax, turn, samples)

    async def _turn(self, samples: Sequence[Sample], syntax: Syntax | None) -> str | None:
        """Returns what the template writes for some calls, from where an answer would begin up to the first result."""
        called = await self._render(detect.turn_with(samples, syntax))
        _, *results = detect.turn_with(samples[:1])
        answer: Json = {"role": "assistant", "content": _ANSWER}
        # An answer's turn is laid out most like a call's if a result follows it, but some templates refuse that.
        answered = await self._render([answer, *results]) or await self._render([answer, QUESTION]) or ""
        if called is None:
            return None
        return detect.after_common_start(called, answered.partition(_ANSWER)[0]).partition(detect.RESULT)[0]

    async def _render(self, messages: list[Json]) -> str | None:
        """Returns the prompt for the sample question and some further messages, from the end of the question on."""
        chat = {"messages": [QUESTION, *messages], "tools": detect.TOOLS}
        ids = await unless_refused(lambda: self._tokenizer.render(chat))
        return (await self._tokenizer.decode(ids)).partition(QUESTION["content"])[2] if ids else None
