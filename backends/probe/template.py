"""Learns what a chat template does by having the engine render small conversations."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import get_args

from backends.errors import unless_refused
from backends.samples import PLAIN, QUESTION, TOOL, tool_round
from backends.tokenizer import Tokenizer
from middleware.formats.detect import Sightings
from middleware.formats.schema import Format
from middleware.formats.table import any_of
from middleware.request import switches
from middleware.request.history import HistoryField, with_thinking
from middleware.request.switches import Switch
from middleware.split.start import after_cue
from middleware.types import Json

_THOUGHT, _ANSWER, _NEXT = "Zebra", "Walrus", "Pelican"  # no template writes these words by itself
_LATER = {"role": "user", "content": _NEXT}
_CUE_TOKENS = 3


@dataclass(frozen=True, slots=True)
class Prompt:
    """A rendered prompt, as ids and as text."""

    ids: list[int]
    text: str

    @property
    def tail(self) -> str:
        """The text that follows the sample question."""
        return self.text.rpartition(QUESTION["content"])[2]

    @property
    def shape(self) -> str:
        """The text without the time of day, which some templates print, so that prompts can be compared."""
        return re.sub(r"\d+:\d+(:\d+)?(\.\d+)?", "", self.text)


class Template:
    """Renders conversations with one model's chat template, and collects in `seen` what shows its format."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.seen = Sightings()
        self.ids: set[int] = set()  # every id that the probe has seen, among which tags are sought

    async def render(self, chat: Json) -> Prompt | None:
        """Returns the prompt for a conversation, or None if the template or the engine refuses it."""
        ids = await unless_refused(lambda: self._tokenizer.render(chat))
        if ids is None:
            return None
        self.ids.update(ids)
        return Prompt(ids, await self._tokenizer.decode(ids))

    async def ask(self, chat: Json) -> Prompt | None:
        """Renders a chat as `render` does, and records the prompt as evidence of the format."""
        if prompt := await self.render(chat):
            self.seen.prompts.append(prompt.text)
            self.seen.tails.append(prompt.tail)
        return prompt

    async def switches(self, accepts: Callable[[Json], Awaitable[bool]]) -> list[tuple[Switch, Prompt, Prompt]]:
        """Returns the switches that change the prompt, each with its prompts when on and when off.

        `accepts` asks the chat route, which refuses some fields that /tokenize takes.
        """
        found = []
        for switch in switches.KNOWN:
            on, off = await self.ask(switch.set(PLAIN, True)), await self.ask(switch.set(PLAIN, False))
            if on and off and on.shape != off.shape and (not switch.name or await accepts(switch.set(PLAIN, False))):
                found.append((await self._with_alias(switch, on, off), on, off))
                if switch.name not in (None, switches.EFFORT):
                    break
        return found

    async def earlier_thinking(self, chat: Json) -> dict[HistoryField, list[tuple[str, str]]]:
        """Finds the first field of an earlier turn whose thinking reaches the prompt.

        The result maps that field to the text before and after the thinking, for each sample that rendered it. It is
        empty if no field does.
        """
        answer = {"role": "assistant", "content": _ANSWER}
        call, result = tool_round()
        await self._turn({**chat, "messages": [QUESTION, answer, _LATER]})
        found: dict[HistoryField, list[tuple[str, str]]] = {}
        for field in get_args(HistoryField):
            plain = [QUESTION, with_thinking(field, answer, _THOUGHT), _LATER]
            calling = [QUESTION, with_thinking(field, call, _THOUGHT), result]
            turns = (
                await self._turn({**chat, "messages": plain}),
                await self._turn({**chat, "messages": calling, "tools": [TOOL]}),
                await self._turn({**chat, "messages": calling}),
            )
            if around := [(parts[0], parts[2]) for turn in turns if (parts := turn.partition(_THOUGHT))[1]]:
                found[field] = around
                self.seen.thoughts += around
                break
        return found

    async def cuts(self, format: Format) -> bool:
        """Whether the template strips this format's thinking from an earlier answer, and so knows of it."""
        inline = {"role": "assistant", "content": f"{format.start[0]}{_THOUGHT}{format.end[0]}{_ANSWER}"}
        prompt = await self.render({"messages": [QUESTION, inline, _LATER]})
        return prompt is not None and _ANSWER in prompt.text and _THOUGHT not in prompt.text

    async def cue(self, prompt: Prompt, format: Format) -> tuple[int, ...]:
        """Returns the cue: the last few ids with which the template begins the model's turn.

        The cue ends before any marker that the template writes on the model's behalf.
        """
        other = await self._tokenizer.render({"messages": [_LATER]})
        shared = next((n for n, (a, b) in enumerate(zip(prompt.ids[::-1], other[::-1], strict=False)) if a != b), 0)
        tail = prompt.ids[len(prompt.ids) - shared :]
        text = await self._tokenizer.decode(tail)
        marker = min((text.find(each) for each in format.start + format.end if each in text), default=len(text))
        if format.routed and format.message_start:
            marker = max(text.rfind(format.message_start[0]), 0) or len(text)
        while len(text) > marker:
            tail.pop()
            text = await self._tokenizer.decode(tail)
        return tuple(tail[-_CUE_TOKENS:])

    async def cues_after_tool(self, plain: Prompt, cue: tuple[int, ...]) -> bool:
        """Whether the template begins the model's turn after a tool's result just as it does after a question."""
        prompt = await self.render({"messages": [QUESTION, *tool_round()]})
        turn = after_cue(cue, plain.ids, len(plain.ids))
        return prompt is not None and turn is not None and after_cue(cue, prompt.ids, len(turn)) == turn

    def closing(self, format: Format) -> tuple[str, str]:
        """Returns the newlines that were seen before and after the closer, preferably in an earlier turn."""
        around = re.compile(rf"(\n?)(?:{any_of(format.end)})(\n{{0,2}})")
        texts = [*(after for _, after in self.seen.thoughts), *self.seen.outputs, *self.seen.tails]
        return next(((found[1], found[2]) for text in texts if (found := around.search(text))), ("", ""))

    async def _with_alias(self, switch: Switch, on: Prompt, off: Prompt) -> Switch:
        """Returns the switch, with `thinking` as another name of `enable_thinking` if the template takes either."""
        first, second = switches.KNOWN[:2]
        if switch != first or second.name is None:
            return switch
        prompts = [await self.render(second.set(PLAIN, position)) for position in (True, False)]
        same = [prompt and prompt.shape for prompt in prompts] == [on.shape, off.shape]
        return replace(switch, aliases=(second.name,)) if same else switch

    async def _turn(self, chat: Json) -> str:
        """Renders a chat, and records and returns the text of the model's earlier turn in it.

        Tool results are left out, since some templates wrap them in tags like those around an answer.
        """
        prompt = await self.render(chat)
        turn = re.split(f"{_NEXT}|Done", prompt.tail)[0] if prompt else ""
        self.seen.turns.append(re.sub(r"<response>\s*\Z", "", turn))
        return turn
