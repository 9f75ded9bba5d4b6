"""Builds a model's profile from the engine's own routes: by behaviour, never by the model's name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends import trial, vocabulary
from backends.client import EngineClient, Headers
from backends.errors import EngineError
from backends.profile import Listed, Profile
from backends.template import PLAIN, Prompt, Template
from backends.tokenizer import Tokenizer
from backends.trial import Trial
from middleware.events import Json
from middleware.formats import Format
from middleware.prompt import starting_state
from middleware.recognition import Recognition, ends_in_thinking, recognise, shows
from middleware.spelling import Spellings
from middleware.switches import EFFORT, IN_SYSTEM_PROMPT, Switch

_LONG_TRIAL = 1024


@dataclass(frozen=True, slots=True)
class Pin:
    """The operator's choice of format. None turns splitting off."""

    format: Format | None


async def probe(
    client: EngineClient,
    listed: Listed,
    headers: Headers,
    catalogue: Sequence[Format],
    pin: Pin | None,
) -> Profile:
    first = await trial.try_engine(client, listed.name, listed.dialect, headers)
    profile = Profile(listed.name, first.wire, None, listed.context)
    tokenizer = Tokenizer(client, listed.name, headers, first.wire.dialect.batch_detokenize)
    if lead := await vocabulary.find_lead(tokenizer):
        profile.tokenizes, profile.lead = True, lead
    if pin and pin.format is None:
        profile.grounds, profile.unsplit = "the config", True
    else:
        await _Probe(profile, replace(tokenizer, lead=profile.lead), catalogue, pin).run(first)
    if profile.tokenizes:
        await _confirm_refusals(tokenizer)
        profile.fingerprint = await vocabulary.fingerprint(tokenizer, profile.token_ids)
    return profile


async def _confirm_refusals(tokenizer: Tokenizer) -> None:
    """A 500 that repeats was taken for a refusal. If even the plain question gets one, the engine is failing."""
    try:
        await tokenizer.render(PLAIN)
    except EngineError as error:
        if error.status >= 500:
            raise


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
        if found.unclosed:
            await self._generate(self._long(thinking_on))
            found = await self._recognise()
        elif found.format is None and not self._pinned:
            await self._generate(IN_SYSTEM_PROMPT.set(PLAIN, True))
            if (found := recognise(self._catalogue, self._seen)).format:
                profile.switch = IN_SYSTEM_PROMPT
        if found.format is None:
            await self._look_for_unused_tokens()
        elif not found.format.routed and not await self._tags(found.format):
            # Tags of plain text often come with a wrapped answer, which shows at once with thinking off.
            thinking_off = next((switch.set(PLAIN, False) for switch, *_ in switches if switch.name), None)
            await self._generate(thinking_off or self._long(PLAIN))
            found = await self._recognise()
        if (format := await self._adopt(found)) is None:
            return

        profile.cue = await template.cue(plain, format)
        profile.cues_after_tool = await template.cues_after_tool(plain, profile.cue)
        profile.default_state = await self._state_after(plain)
        profile.switch = profile.switch or await self._working_switch(switches, format)
        if (switch := profile.switch) and switch.name:
            off = await template.render(switch.set(PLAIN, False)) if switch.off is not None else None
            profile.off_by_default = off is not None and off.shape == plain.shape
            if switch.name == EFFORT:
                profile.switch = replace(switch, levels=await template.effort_levels(switch, off))
        for field, places in history.items():
            # An engine may turn a part that it does not know into ordinary text, outside any marker.
            if field == "reasoning_content" or any(ends_in_thinking(format, before) for before, _ in places):
                profile.history_field = field

    async def _without_template(self) -> None:
        """Only a reply can show the format, and whether prompts end inside the thinking."""
        if recognise(self._catalogue, self._seen).format is None:
            await self._generate(self._long(PLAIN))
        found = recognise(self._catalogue, self._seen)
        if found.format is None:
            found = Recognition(self._catalogue[0], "the commonest format: the engine cannot render prompts")
        format = await self._adopt(found)
        if format and not format.routed and self._seen.outputs:
            output = self._seen.outputs[-1]
            if any(end in output for end in format.end) and not any(start in output for start in format.start):
                self._profile.default_state = "opened"

    def _long(self, chat: Json) -> Json:
        return {**chat, "max_tokens": min(_LONG_TRIAL, (self._profile.context or 2 * _LONG_TRIAL) // 2)}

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
            lambda: starting_state(profile.grammar, prompt.ids, profile.cue, spellings)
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
