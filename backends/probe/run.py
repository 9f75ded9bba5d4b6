"""Probes a model to build its profile. It goes by how the engine behaves, never by the model's name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends.client import EngineClient, Headers
from backends.dialects import VLLM
from backends.errors import EngineError, unless_hidden
from backends.probe import limits, unrendered, verify, vocabulary
from backends.probe.calls import Syntaxes, find_own_calls
from backends.probe.efforts import find_efforts
from backends.probe.template import Prompt, Template
from backends.probe.trial import Trial, Trials, try_engine
from backends.profile import Capabilities, ModelCard, Profile
from backends.samples import PLAIN
from backends.tokenizer import Tokenizer
from middleware.formats.detect import Recognition, ends_in_thinking, recognise, shows
from middleware.formats.schema import Format
from middleware.formats.table import StateName
from middleware.request.switches import EFFORT, IN_SYSTEM_PROMPT, Switch
from middleware.split.start import starting_state
from middleware.split.token_text import TokenText
from middleware.types import Json


@dataclass(frozen=True, slots=True)
class Pin:
    """The format that the operator has chosen for a model. A format of None turns splitting off."""

    format: Format | None


async def probe(
    client: EngineClient,
    card: ModelCard,
    headers: Headers,
    catalogue: Sequence[Format],
    pin: Pin | None,
    syntaxes: Syntaxes,
) -> Profile:
    """Returns the profile of one model, learned from short generations and rendered prompts.

    The model's format is sought in `catalogue`, unless `pin` sets it. `syntaxes` does the same for its tool calls.
    """
    trials = Trials(client, card.name, headers, Capabilities(card.dialect or VLLM), card.context)
    try:
        first = await try_engine(trials, card.dialect)
    except EngineError as error:
        if not _refuses_chat(error):
            raise
        # Requests are passed on as they are, so that each gets the engine's own verdict.
        capabilities = Capabilities(card.dialect or VLLM, asks_for_ids=False)
        return Profile(card.name, capabilities, None, card.context, refuses_chat=True, unsplit=True)

    profile = Profile(card.name, trials.capabilities, None, card.context)
    tokenizer = Tokenizer(client, card.name, headers, trials.capabilities.dialect.batch_detokenize)
    if lead := await vocabulary.find_lead(tokenizer):
        profile.tokenizes, profile.lead = True, lead
    remembering = replace(tokenizer, lead=profile.lead, replies={})
    if pin and pin.format is None:
        profile.grounds, profile.unsplit = "the config", True
    else:
        await _Probe(profile, remembering, trials, catalogue, pin).run(first)
    profile.own_calls = await find_own_calls(profile, remembering, trials, syntaxes, first.prompt_tokens)
    if profile.renders:
        await tokenizer.render(PLAIN)  # a 500 that repeated was taken for a refusal, unless this fails too
    if profile.tokenizes:
        profile.fingerprint = await vocabulary.fingerprint(tokenizer, profile.token_ids)
    if await verify.reads_only_guided_fields(trials, profile):
        profile.capabilities = replace(profile.capabilities, guided_fields=True)
    profile.capabilities = await verify.verify_coarse_steps(trials, profile.capabilities)
    await limits.find_limits(trials, profile, first.prompt_tokens + profile.capabilities.uncounted_prompt)
    profile.doubtful = trials.doubtful
    return profile


def _refuses_chat(error: EngineError) -> bool:
    """Whether an error for the plainest chat means that the model cannot chat at all.

    A 404 counts if it mentions no model, since it then comes from a server with no chat route.
    """
    return error.status in (400, 405, 422, 501) or (error.status == 404 and "model" not in error.message.lower())


class _Probe:
    """The part of a probe that finds the model's format and all that depends on it, and writes it to the profile."""

    def __init__(
        self, profile: Profile, tokenizer: Tokenizer, trials: Trials, catalogue: Sequence[Format], pin: Pin | None
    ) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._trials = trials
        self._catalogue = catalogue
        self._pinned = pin.format if pin else None
        self._template = Template(tokenizer)
        self._seen = self._template.seen

    async def run(self, first: Trial) -> None:
        """Fills in the profile, by the template if prompts can be rendered and by replies if not.

        `first` is the trial that has been run already.
        """
        profile, trials = self._profile, self._trials
        await self._record_output(first)
        plain = await unless_hidden(lambda: self._template.ask(PLAIN)) if profile.tokenizes else None
        if plain is None:
            await self._from_replies()
        else:
            profile.renders = True
            await self._from_template(plain, first)
            await verify.verify_legs(trials, profile, first.prompt_ids or plain.ids)
        if profile.format:
            profile.capabilities = await verify.verify_stream(trials, profile)
            profile.closing = self._template.closing(profile.format)

    async def _from_template(self, plain: Prompt, first: Trial) -> None:
        """Learns the format, the switch, the effort levels and the field for earlier thinking from rendered prompts."""
        profile, template = self._profile, self._template
        switches = await template.switches(self._trials.accepts)
        thinking_on = next((switch.set(PLAIN, True) for switch, *_ in switches if switch.name), PLAIN)
        history = await template.earlier_thinking(thinking_on)
        if thinking_on != PLAIN and not recognise(self._catalogue, self._seen).grounds.endswith("reply"):
            await self._generate(thinking_on)
        if (format := await self._adopt(await self._find_format(switches, thinking_on))) is None:
            return

        profile.cue = await template.cue(plain, format)
        profile.cues_after_tool = await template.cues_after_tool(plain, profile.cue)
        profile.default_state = await self._state_after(plain)
        profile.switch = profile.switch or await self._working_switch(switches, format)
        off = None
        for switch, on, switched_off in switches:
            if switch.name and switch is profile.switch:
                await self._find_switch_default(switch, on, off := switched_off, plain, first)
        await self._find_efforts(format, off)
        for field, places in history.items():
            # An engine may turn a part that it does not know into ordinary text, outside any marker.
            if field == "reasoning_content" or any(ends_in_thinking(format, before) for before, _ in places):
                profile.history_field = field

    async def _find_format(self, switches: list[tuple[Switch, Prompt, Prompt]], thinking_on: Json) -> Recognition:
        """Returns the recognised format, after generating more replies if what has been seen does not settle it."""
        found = await self._recognise()
        if found.unclosed:
            await self._generate(self._trials.long(thinking_on))
            found = await self._recognise()
        elif found.format is None and not self._pinned:
            await self._generate(IN_SYSTEM_PROMPT.set(PLAIN, True))
            if (found := recognise(self._catalogue, self._seen)).format:
                self._profile.switch = IN_SYSTEM_PROMPT
        if found.format is None:
            await self._look_for_unused_tokens()
        elif not found.format.routed and not await self._tag_ids(found.format):
            # Tags of plain text often come with a wrapped answer, which shows at once with thinking off.
            thinking_off = next((switch.set(PLAIN, False) for switch, *_ in switches if switch.name), None)
            await self._generate(thinking_off or self._trials.long(PLAIN))
            found = await self._recognise()
        return found

    async def _find_switch_default(self, switch: Switch, on: Prompt, off: Prompt, plain: Prompt, first: Trial) -> None:
        """Finds whether thinking is on by default, and the state in which the switch's other position starts.

        On some releases of vLLM, /tokenize and the chat route have different defaults. The chat route's then counts.
        """
        profile, ids = self._profile, first.prompt_ids
        on_chat = Prompt(ids, await self._tokenizer.decode(ids)) if ids else plain
        if on_chat.shape != plain.shape and on_chat.shape in (on.shape, off.shape):
            profile.switch, plain = replace(switch, implied=on_chat.shape == on.shape), on_chat
            profile.default_state = await self._state_after(plain)
        profile.off_by_default = off.shape == plain.shape
        profile.switched_state = await self._state_after(on if profile.off_by_default else off)

    async def _find_efforts(self, format: Format, off: Prompt | None) -> None:
        """Finds the effort levels. If they differ and the model has no switch, the effort becomes its switch."""
        profile = self._profile
        by_effort = profile.switch is not None and profile.switch.name == EFFORT
        base = PLAIN if by_effort else profile.thinking_on()
        profile.efforts = await find_efforts(self._template, self._trials, base, off, format.efforts)
        if profile.efforts.distinct and not profile.switch:
            profile.switch = Switch(EFFORT, "high", None, top_level=bool(profile.efforts.as_field))

    async def _from_replies(self) -> None:
        """Learns the format and the switch from whole replies, for an engine that cannot render prompts.

        Only a reply can then show the format, and whether prompts end inside the thinking.
        """

        async def whole_reply(chat: Json) -> tuple[str, bool]:
            done = await self._trials.attempt(self._trials.long(chat))
            return (await self._record_output(done), bool(done.thinking)) if done else ("", False)

        default = await whole_reply(PLAIN)
        found = recognise(self._catalogue, self._seen)
        if found.format is None:
            found = Recognition(self._catalogue[0], "the commonest format: the engine cannot render prompts")
        if format := await self._adopt(found):
            await unrendered.find_switch(self._profile, format, default, whole_reply)

    async def _recognise(self) -> Recognition:
        """Recognises the format from what has been seen, or else from the tags that the template strips."""
        found = recognise(self._catalogue, self._seen)
        if found.format is None:
            by_closer = {each.end[0]: each for each in reversed(self._catalogue) if not each.routed}
            for format in by_closer.values():
                if await self._template.cuts(format):
                    self._seen.turns.append(format.start[0] + format.end[0])
                    return recognise(self._catalogue, self._seen)
        return found

    async def _adopt(self, found: Recognition) -> Format | None:
        """Writes the format and the ids of its tags to the profile, and returns the format.

        A pinned format wins over the one that was found.
        """
        profile = self._profile
        if self._pinned:
            if found.format and not shows(self._pinned, self._seen):
                profile.suspect = found.format.name
            found = Recognition(self._pinned, "the config")
        profile.format, profile.grounds, profile.alternatives = found.format, found.grounds, found.alternatives
        if found.format and profile.tokenizes:
            profile.token_ids = await self._tag_ids(found.format)
            if profile.capabilities.dialect.knows_special:
                known = {*self._template.ids, *profile.token_ids.values()}
                profile.special = await vocabulary.find_special(self._tokenizer, known)
        return found.format

    async def _look_for_unused_tokens(self) -> None:
        """Notes thinking tags that the vocabulary has, and that the model was not seen to use."""
        common = self._catalogue[0]
        if not self._pinned and len(await self._tokenizer.encode(common.end[0])) == 1:
            self._profile.suspect = common.name

    async def _tag_ids(self, format: Format) -> dict[str, int]:
        """Returns the ids of the format's single-token tags, or none if no such tag delimits the thinking."""
        found = await vocabulary.find_tags(self._tokenizer, format.tags, format.ids, self._template.ids)
        delimiters = "".join(format.start + format.end + format.header_end)
        return found if any(tag in delimiters for tag in found) else {}

    async def _state_after(self, prompt: Prompt) -> StateName:
        """Returns the splitter's state at the start of the output that follows this prompt."""
        profile = self._profile
        token_text = TokenText(profile.learned.token_text)
        start = await self._tokenizer.resolve(
            lambda: starting_state(profile.table, prompt.ids, profile.cue, token_text)
        )
        return start.state.name

    async def _working_switch(self, switches: list[tuple[Switch, Prompt, Prompt]], format: Format) -> Switch | None:
        """Returns the first of the switches that really turns thinking off, if any does.

        A dedicated template variable is trusted. But any word in a message changes a prompt, and so does any effort
        level, so those must be seen to stop the thinking.
        """
        for switch, on, off in switches:
            state = await self._state_after(off)
            if switch.name not in (None, EFFORT) or state != await self._state_after(on):
                return switch
            if switch.off == "none" and state is not StateName.OPENED and await self._answers_at_once(switch, format):
                return switch
        return None

    async def _answers_at_once(self, switch: Switch, format: Format) -> bool:
        """Whether the model begins its reply without thinking when the switch is off."""
        output = await self._generate(switch.set(PLAIN, False))
        thinks = any(route.to == "thinking" and route.match.search(output) for route in format.routes)
        return bool(output) and not thinks and not output.lstrip().startswith(format.start)

    async def _generate(self, options: Json) -> str:
        """Runs a trial, and records and returns its raw output. That is empty if the engine refuses the request."""
        done = await self._trials.attempt(options)
        return await self._record_output(done) if done else ""

    async def _record_output(self, done: Trial) -> str:
        """Adds a trial's raw output to what has been seen, and returns it.

        It decodes the ids where it can, since they show the markers even if the engine's own parser took them out of
        the text.
        """
        raw = await self._tokenizer.decode(done.ids) if done.ids and self._profile.tokenizes else done.text
        self._template.ids.update(done.ids)
        self._seen.outputs.append(raw)
        return raw
