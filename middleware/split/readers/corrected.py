"""Corrects an engine's own reasoning parser where a marker stands in a place that the parser does not expect."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from middleware.formats.table import StateName
from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.readers.decoding import DecodingReader
from middleware.split.readers.engine import EngineReader
from middleware.split.readers.ids import IdReader
from middleware.split.readers.refilled import RefilledReader
from middleware.split.readers.rereading import History
from middleware.split.splitter import Splitter
from middleware.steps import Channel, Span, Step

_AFTER_CUT = (StateName.CUT, StateName.OVERRUN, StateName.RECLOSED)


class CorrectedReader(EngineReader):
    """Accepts the engine's split until the engine is likely to get it wrong, and from then on splits by itself.

    Engines' parsers leave a second thought in the answer, pass on a closer that follows a cut, and end the thinking at
    a tool opener even if there are no tools. Some miss the thinking altogether. From such a step on, a reader of raw
    output takes over, and gets the engine's two fields as one text.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        super().__init__(splitter, traits, said)
        format, state = splitter.table.format, splitter.state.name
        self._corrects = bool(format and not (format.routed or format.engine_only or splitter.reading.legacy))
        self._raw: Reader | None = None  # the reader that has taken over, if one has
        self._run = array("I")  # the ordinary ids since the last atom
        self._run_bytes = 0  # the length of the text that the engine has sent for them
        table = splitter.table
        ends = table.in_use(format.end) if format else ()
        closers = frozenset(table.by_text[end].id for end in ends if end in table.by_text)
        # Where ids alone do not show the markers, a correction reads the stream again from its start.
        may_reread = self._corrects and traits.has_ids and closers and not (self._by_ids or self._reading.tools)
        self._history = History(splitter, said, closers) if may_reread and not traits.lagging else None
        self._answered = not (splitter.thinking or splitter.undecided)
        if self._corrects and traits.has_ids and (state in _AFTER_CUT or (self._by_ids and state is StateName.CLOSED)):
            self._take_over(IdReader(splitter, traits, said))

    @property
    def thinking(self) -> bool:
        return self._raw.thinking if self._raw else super().thinking

    @property
    def unplaced(self) -> int:
        return self._raw.unplaced if self._raw else super().unplaced

    @property
    def counts_at_once(self) -> bool:
        return self._by_ids and not self._raw

    def at_rest(self) -> Splitter | None:
        return self._raw.at_rest() if self._raw else super().at_rest()

    def only_counts(self) -> bool:
        return self._raw.only_counts() if self._raw else super().only_counts()

    def copy(self) -> Self:
        twin = super().copy()
        twin._run = self._run[:]
        twin._history = self._history and self._history.copy()
        if self._raw:
            twin._take_over(self._raw.copy())
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        return self._raw.detach(origin, ids) if self._raw else super().detach(origin, ids)

    def read(self, step: Step) -> list[Span]:
        if self._raw:
            return self._raw.read(_as_raw(step, self._raw.splitter))
        if not self._corrects:
            return super().read(step)
        if not self._by_ids:
            return self._read_without_counting(step)
        ids, atoms = step.ids or (), self.splitter.table.by_id
        last_atom = None if atoms.keys().isdisjoint(ids) else max(at for at, token in enumerate(ids) if token in atoms)
        if self._traits.coarse and self._is_too_coarse(step, ids):
            return self._take_over_by_ids(step, decode=True)
        if self._is_mislabelled(step, ids) or (last_atom is not None and self._has_odd_marker(step, ids)):
            if not self._traits.lagging:
                return self._take_over_by_ids(step)
            self.splitter.exact = False  # the engine's text is behind, so only the count can be corrected
        spans = super().read(step)
        if last_atom is None:
            self._run.extend(ids)
            self._run_bytes += len((step.thinking + step.text).encode())
        else:
            self._run = array("I", ids[last_atom + 1 :])
            self._run_bytes = len((step.thinking if self.thinking else step.text).encode()) if self._run else 0
        return spans

    def _take_over(self, raw: Reader) -> None:
        """Hands the rest of the stream to `raw`, whose splitter and output become this reader's too."""
        self._raw, self.splitter, self.said = raw, raw.splitter, raw.said

    def _read_without_counting(self, step: Step) -> list[Span]:
        """Reads a step where the ids alone do not show the markers. An atom out of place starts a second reading."""
        if (history := self._history) is None:
            return self._read_by_text(step)
        if history.is_odd(step.ids or ()):
            raw, spans = history.reread(step, self._traits)
            self._take_over(raw)
            return spans
        spans = self._read_by_text(step)
        history.add(step, spans)
        return spans

    def _is_too_coarse(self, step: Step, ids: Sequence[int]) -> bool:
        """Whether the engine's two fields may not show how a long step of the thinking was written.

        Some parsers take a spelled tag for a marker if a step holds all of it. The step then has an answer though no
        marker came, or its text still has a tag, which may be the real one. And the fields lose the order of a step
        that has more markers than one thought needs.
        """
        splitter, table = self.splitter, self.splitter.table
        if table.format is None or not (splitter.thinking or splitter.undecided):
            return False
        if table.by_id.keys().isdisjoint(ids):
            return splitter.thinking and bool(step.text)
        markers, text = table.format.start + table.format.end, step.thinking + step.text
        count = sum(table.by_id[token].text in markers for token in ids if token in table.by_id)
        return count > (1 if splitter.thinking else 2) or any(marker in text for marker in markers)

    def _is_mislabelled(self, step: Step, ids: Sequence[int]) -> bool:
        """Whether the engine gave thinking as answer text, as it may if an earlier turn of the prompt has a closer."""
        text, table = step.text.lstrip(), self.splitter.table
        if not text or step.thinking or step.tool_calls:
            return False
        if self.splitter.state.name is StateName.START:
            return any(token in table.opening_ids and text.startswith(table.by_id[token].text) for token in ids)
        return self.splitter.thinking and table.by_id.keys().isdisjoint(ids)

    def _has_odd_marker(self, step: Step, ids: Sequence[int]) -> bool:
        """Whether `ids` hold a marker that an engine's parser may treat differently from the splitter.

        That is one that makes an irregular move, or a tool opener inside the thinking of a request without tools.
        """
        splitter, spans = self._follow(step, ids)
        if splitter.irregular or self._reading.tools:
            return splitter.irregular
        channels = (span.channel for span in spans for _ in range(span.tokens))
        tool_ids = splitter.table.tool_ids
        return any(token in tool_ids and to is Channel.THINKING for token, to in zip(ids, channels, strict=False))

    def _take_over_by_ids(self, step: Step, *, decode: bool = False) -> list[Span]:
        """Starts a reader of raw output in the state that the ids have led to, and has it read `step`.

        With `decode`, that reader does not use the engine's text.
        """
        splitter, fields, said, spans = self.splitter.with_reading(self._reading), self._fields, self.said.copy(), []
        agreed = splitter.thinking == fields.thinking
        splitter.after_marker, splitter.newlines = (fields.after_marker, fields.newlines) if agreed else (True, 0)
        if self._fields.thinking and not splitter.thinking:  # the closer has come, but no text after it
            said += splitter.handover().encode(errors="surrogatepass")
            spans.append(Span(Channel.THINKING, "\n" * self._fields.newlines, padding=True))
        start = len(said) - self._run_bytes
        raw: Reader
        atoms = [token for token in step.ids or () if token in splitter.table.by_id]
        # Some parsers drop text where two markers share a step, and after a tool opener all of it. But only the
        # engine's text is free of the calls that its tool parser has taken.
        is_intact = len(atoms) <= 1 and splitter.table.tool_ids.isdisjoint(atoms)
        if not decode and (is_intact or self._reading.tools):
            raw = RefilledReader(splitter, self._traits, said)
            raw.continue_run(self._run, start)
        else:
            raw = DecodingReader(splitter, self._traits, said, self._run, said[start:].decode(errors="ignore"))
        spans += raw.read(_as_raw(step, splitter))
        self._take_over(raw)
        return spans

    def _read_by_text(self, step: Step) -> list[Span]:
        """Reads a step, and takes over if the engine's answer begins with an opener that its parser has missed."""
        if self._answered or not step.text.strip():
            return super().read(step)
        self._answered = True
        if not self._begins_with_opener(step.text.lstrip()):
            return super().read(step)
        spans = super().read(Step(thinking=step.thinking)) if step.thinking else []
        self._turn_to(False, spans)
        splitter = self.splitter.copy()
        splitter.state, splitter.exact = splitter.states[StateName.CLOSED], False
        splitter.after_marker, splitter.newlines = self._fields.after_marker, self._fields.newlines
        splitter.textless = self._fields.textless
        self._take_over(raw := Reader(splitter, self._traits, self.said))
        return spans + raw.read(replace(step, thinking=""))

    def _begins_with_opener(self, text: str) -> bool:
        """Whether `text` begins with an opener or, in a format without `reopen`, is the beginning of one."""
        table = self.splitter.table
        assert table.format is not None
        openers = tuple(table.in_use(table.format.start))
        # With `reopen`, the engine's parser may yet reopen the thinking, so only a whole missed opener overrules it.
        return text.startswith(openers) or (not table.format.reopen and any(o.startswith(text) for o in openers))


def _as_raw(step: Step, splitter: Splitter) -> Step:
    """Returns the step with the engine's thinking and answer joined into one raw text, in the order of writing."""
    if not step.thinking:
        return step
    atoms = [token for token in step.ids or () if token in splitter.table.by_id]
    opens_last = bool(atoms) and atoms[-1] in splitter.table.opening_ids
    if opens_last and len(atoms) == 1 and not splitter.thinking:
        text = step.text + step.thinking
    elif opens_last and step.text.isspace():
        text = step.thinking  # the whitespace stood between two thoughts, at a place that the fields do not show
    else:
        text = step.thinking + step.text
    return replace(step, text=text, thinking="")
