"""Builds a model's profile from the engine's own routes: by behaviour, never by the model's name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends import trial, vocabulary
from backends.client import EngineClient, Headers
from backends.dialects import Dialect
from backends.errors import EngineError
from backends.profile import Profile
from backends.template import PLAIN, Prompt, Template
from backends.tokenizer import Tokenizer
from backends.trial import Trial
from middleware.events import Json
from middleware.formats import Format
from middleware.prompt import starting_state
from middleware.recognition import Recognition, recognise, shows
from middleware.spelling import Spellings
from middleware.switches import EFFORT, Switch

_LONG_TRIAL = 384


@dataclass(frozen=True, slots=True)
class Pin:
    """The operator's choice of format. None turns splitting off."""

    format: Format | None


async def probe(
    client: EngineClient,
    model: str,
    dialect: Dialect | None,
    headers: Headers,
    catalogue: Sequence[Format],
    pin: Pin | None,
) -> Profile:
    first = await trial.try_engine(client, model, dialect, headers)
    profile = Profile(model, first.wire, None)
    tokenizer = Tokenizer(client, model, headers, first.wire.dialect.batch_detokenize)
    if lead := await vocabulary.find_lead(tokenizer):
        profile.tokenizes, profile.lead = True, lead
    if pin and pin.format is None:
        profile.grounds = "the config"
        return profile
    await _Probe(profile, replace(tokenizer, lead=profile.lead), catalogue, pin).run(first)
    return profile


class _Probe:
    def __init__(self, profile: Profile, tokenizer: Tokenizer, catalogue: Sequence[Format], pin: Pin | None) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._catalogue = catalogue
        self._pinned = pin.format if pin else None
        self._template = Template(tokenizer)
        self._seen = self._template.seen

    async def run(self, first: Trial) -> None:
        profile, template = self._profile, self._template
        await self._note(first)
        plain = await template.ask(PLAIN) if profile.tokenizes else None
        if plain is None:
            await self._without_template()
            return
        profile.renders = True
        switches = await template.switches()
        thinking_on = next((switch.set(PLAIN, True) for switch, *_ in switches if switch.name), PLAIN)
        history = await template.earlier_thinking(thinking_on)
        if thinking_on != PLAIN and not recognise(self._catalogue, self._seen).grounds.endswith("reply"):
            await self._generate(thinking_on)

        found = await self._recognise()
        if found.format is None:
            await self._look_for_unused_tokens()
        elif switches and not found.format.routed and not await self._tags(found.format):
            # Tags of plain text often come with a wrapped answer, which shows at once with thinking off.
            await self._generate(switches[0][0].set(PLAIN, False))
            found = await self._recognise()
        if (format := await self._adopt(found)) is None:
            return

        profile.cue = await template.cue(plain, format)
        profile.default_state = await self._state_after(plain)
        profile.switch = await self._working_switch(switches, format)
        openers = format.start + format.header_end
        for field, places in history.items():
            # An engine may turn a part that it does not know into ordinary text, outside any marker.
            if field == "reasoning_content" or any(marker in before for before, _ in places for marker in openers):
                profile.history_field = field

    async def _without_template(self) -> None:
        """Only a reply can show the format, and whether prompts end inside the thinking."""
        if recognise(self._catalogue, self._seen).format is None:
            await self._generate({"max_tokens": _LONG_TRIAL})
        found = recognise(self._catalogue, self._seen)
        if found.format is None:
            found = Recognition(self._catalogue[0], "the commonest format: the engine cannot render prompts")
        format = await self._adopt(found)
        if format and not format.routed and self._seen.outputs:
            output = self._seen.outputs[-1]
            if any(end in output for end in format.end) and not any(start in output for start in format.start):
                self._profile.default_state = "opened"

    async def _recognise(self) -> Recognition:
        found = recognise(self._catalogue, self._seen)
        if found.format is None:
            by_closer = {each.end[0]: each for each in reversed(self._catalogue) if not each.routed}
            for format in by_closer.values():
                if await self._template.cuts(format):
                    self._seen.turns.append(format.start[0] + format.end[0])
                    return recognise(self._catalogue, self._seen)
        return found

    async def _adopt(self, found: Recognition) -> Format | None:
        profile = self._profile
        if self._pinned:
            if found.format and not shows(self._pinned, self._seen):
                profile.suspect = found.format.name
            found = Recognition(self._pinned, "the config")
        profile.format, profile.grounds, profile.alternatives = found.format, found.grounds, found.alternatives
        if found.format and profile.tokenizes:
            profile.token_ids = await self._tags(found.format)
            if profile.wire.dialect.knows_special:
                known = {*self._template.ids, *profile.token_ids.values()}
                profile.special = await vocabulary.find_special(self._tokenizer, known)
        return found.format

    async def _look_for_unused_tokens(self) -> None:
        """They prove nothing, but an operator should hear of them."""
        common = self._catalogue[0]
        if not self._pinned and len(await self._tokenizer.encode(common.end[0])) == 1:
            self._profile.suspect = common.name

    async def _tags(self, format: Format) -> dict[str, int]:
        found = await vocabulary.find_tags(self._tokenizer, format, self._template.ids)
        delimiters = "".join(format.start + format.end + format.header_end)
        return found if any(tag in delimiters for tag in found) else {}

    async def _state_after(self, prompt: Prompt) -> str:
        profile = self._profile
        spellings = Spellings(profile.spellings)
        start = await self._tokenizer.resolve(
            spellings, lambda: starting_state(profile.grammar, prompt.ids, profile.cue, spellings)
        )
        return start.state.name

    async def _working_switch(self, switches: list[tuple[Switch, Prompt, Prompt]], format: Format) -> Switch | None:
        """Any word changes a prompt, and so does any effort level. Those must be seen to stop the thinking."""
        efforts = None
        for switch, on, off in switches:
            state = await self._state_after(off)
            if switch.name not in (None, EFFORT) or state != await self._state_after(on):
                return switch
            if switch.name == EFFORT:
                efforts = replace(switch, off=None)
                if switch.off == "none" and state != "opened" and await self._answers_at_once(switch, format):
                    return switch
        return efforts

    async def _answers_at_once(self, switch: Switch, format: Format) -> bool:
        output = await self._generate(switch.set(PLAIN, False))
        thinks = any(route.to == "thinking" and route.match.search(output) for route in format.routes)
        return bool(output) and not thinks and not output.lstrip().startswith(format.start)

    async def _generate(self, options: Json) -> str:
        tokenizer = self._tokenizer
        try:
            done = await trial.generate(
                tokenizer.client, tokenizer.model, self._profile.wire, options, tokenizer.headers
            )
        except EngineError as error:
            if error.status not in (400, 422):
                raise
            return ""
        return await self._note(done)

    async def _note(self, done: Trial) -> str:
        """Ids show the markers even if the engine's own parser took them out of the text."""
        raw = await self._tokenizer.decode(done.ids) if done.ids and self._profile.tokenizes else done.text
        self._template.ids.update(done.ids)
        self._seen.outputs.append(raw)
        return raw
