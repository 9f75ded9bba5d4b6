"""Reads a stream that the engine's own reasoning parser has split into a thinking field and an answer field."""

from collections.abc import Sequence
from typing import Self

from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable, StateName
from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.recount import follow, needs_text
from middleware.split.splitter import MAX_UNSEEN_BLANKS, Splitter
from middleware.steps import Channel, Span, Step

# This made-up format lets a splitter handle the padding of text that is already split. Its opener or its closer is
# pushed wherever the engine changes from one field to the other.
_FIELDS = MarkerTable(Format(name="fields", start=("<a>",), end=("<b>",), reopen=True), {"<a>": 0, "<b>": 1})
_OPEN, _CLOSE = (atom.symbol for atom in _FIELDS.by_id.values())


class EngineReader(Reader):
    """Accepts the engine's split of the text, and only trims the padding and counts the tokens.

    It uses two splitters. `_fields` gets the engine's text, and handles the padding. `splitter` follows the ids and
    counts them, if the ids alone show the markers (`_by_ids`). Otherwise `splitter` stays in its starting state, each
    token is counted with the next text, and the exact count is left to a recount.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        super().__init__(splitter, traits, said)
        self._by_ids = traits.has_ids and splitter.table.atomic
        self._reading = splitter.reading
        # A marker that begins with ordinary text could be found only by decoding every token. Such markers are
        # overlooked here, and left to the recount.
        self._overlooks_markers = self._by_ids and splitter.states[StateName.THINKING].scans_text
        if self._by_ids:
            self.splitter = splitter.with_reading(splitter.reading._replace(atom_led=True))
        self._unseen = 0  # tokens since the last step that had text or an atom
        self._has_thought = splitter.thinking or splitter.thinking_tokens > 0
        self._fields = Splitter.new(_FIELDS, StateName.THINKING if splitter.thinking else StateName.ANSWER)
        self._fields.after_marker, self._fields.newlines = splitter.after_marker, splitter.newlines
        self._fields.thinking_tokens = splitter.thinking_tokens

    @property
    def thinking(self) -> bool:
        return self.splitter.thinking if self._by_ids else self._fields.thinking

    @property
    def counts_at_once(self) -> bool:
        return self._by_ids

    def at_rest(self) -> Splitter | None:
        counter = self.splitter
        if self._by_ids and (counter.thinking != self._fields.thinking or counter.state.otherwise):
            return None
        return self._fields if self._fields.at_rest and not (self._by_ids and needs_text(counter)) else None

    def only_counts(self) -> bool:
        counter = self.splitter
        unsettled = counter.thinking or counter.state.otherwise or needs_text(counter)
        return not (self._fields.thinking or (self._by_ids and unsettled))

    def copy(self) -> Self:
        twin = super().copy()
        twin._fields = self._fields.copy()
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        splitter, fields = self.splitter.with_reading(self._reading), self._fields
        if not self._by_ids:
            splitter = origin.copy()
            follow(splitter, ids, self._traits.token_text, blank=fields.after_marker)
        if splitter.thinking == fields.thinking:
            splitter.after_marker, splitter.newlines = fields.after_marker, fields.newlines
        else:
            splitter.after_marker, splitter.newlines = True, 0
        return splitter, [Span(fields.state.channel, tokens=fields.textless)]

    def read(self, step: Step) -> list[Span]:
        ids = (step.ids or ())[: -1 if self._ends_with_stop_token(step) else None]
        thinking, answer, tokens = step.thinking if self.said else self._without_opener(step.thinking), step.text, 0
        counted: list[Span] = []
        if self._by_ids:
            counted = self._count(step, ids)
            if not self._has_thought and self.splitter.state.name is not StateName.START:
                thinking, answer = "", thinking + answer  # the ids show no thinking, so the parser has mislabelled it
        else:
            tokens = step.tokens if step.ids is None else len(ids)
            self.splitter.exact = False

        out: list[Span] = []
        fields = self._fields
        if self._by_ids and not (self.said or fields.thinking or self._reading.legacy):
            # A block of thinking that is empty shows only in the ids.
            fields.after_marker |= not self.splitter.table.by_id.keys().isdisjoint(ids)
        if not (self._by_ids or thinking or answer or self.splitter.table.by_id.keys().isdisjoint(ids)):
            out.append(Span(Channel.MARKUP, tokens=fields.textless + tokens))
            fields.textless = tokens = 0
        elif not self._by_ids and thinking and not fields.thinking:
            header = next((at + 1 for at, token in enumerate(ids) if token in self.splitter.table.opening_ids), 0)
            if header and not answer:
                out.append(Span(Channel.MARKUP, tokens=fields.textless + header))
                fields.textless, tokens = 0, tokens - header
        if thinking and answer and self._by_ids and self.splitter.thinking and not fields.thinking:
            fields.push(answer, 0, out)  # the step has opened the thinking, so this text came before the opener
            self.said += answer.encode()
            answer = ""
        if thinking:
            self._turn_to(True, out)
            fields.push(thinking, tokens, out)
            self.said += thinking.encode()
            tokens = 0
        if answer or step.tool_calls or (step.finish and self._by_ids and not self.splitter.thinking):
            self._turn_to(False, out)
        fields.push(answer, tokens, out)
        self.said += answer.encode()
        if step.tool_calls:
            fields.tool_call(out)
        if step.finish:
            fields.finish(out)
            self._end_turn(step, counted)
        if not self._by_ids:
            self.splitter.thinking_tokens = fields.thinking_tokens
        return out + counted

    def _without_opener(self, thinking: str) -> str:
        """Removes the opener from the first thinking. Some parsers leave it there if other tokens share its step."""
        format = self.splitter.table.format
        if (
            format is None
            or self._reading.legacy
            or self.splitter.state.name not in (StateName.START, StateName.OPENED)
        ):
            return thinking
        text = thinking.lstrip()
        return next((text.removeprefix(opener) for opener in format.start if text.startswith(opener)), thinking)

    def _follow(self, step: Step, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        """Returns a copy of the splitter that has read `ids`, and the spans of their tokens."""
        splitter = self.splitter.copy()
        # Once the thinking has closed, text that the engine calls thinking came from earlier tokens.
        atoms = [token for token in ids if token in splitter.table.by_id]
        opens_and_closes = len(atoms) > 1 and atoms[-1] not in splitter.table.opening_ids
        closed = opens_and_closes or (self._has_thought and not (splitter.thinking and not atoms))
        text = step.text if closed else step.thinking + step.text
        blank = not text.strip() and self._unseen <= MAX_UNSEEN_BLANKS
        return splitter, follow(splitter, ids, self._traits.token_text, blank=blank)

    def _count(self, step: Step, ids: Sequence[int]) -> list[Span]:
        """Advances `splitter` over the step's ids, and returns the spans of their tokens."""
        splitter, spans = self._follow(step, ids)
        unseen = not (step.thinking or step.text) and splitter.state is self.splitter.state
        self._unseen = self._unseen + len(ids) if unseen else 0
        if self._overlooks_markers and self._has_thought and splitter.thinking:
            splitter.exact &= splitter.table.by_id.keys().isdisjoint(ids)
        if step.tool_calls:
            splitter.tool_call([])
        self.splitter = splitter
        self._has_thought |= splitter.thinking or splitter.thinking_tokens > 0
        return spans

    def _turn_to(self, thinking: bool, out: list[Span]) -> None:
        """Moves `_fields` into the thinking or out of it, if it is not there yet, and adds the marker to `said`."""
        fields = self._fields
        if fields.thinking != thinking:
            textless, fields.textless = fields.textless, 0
            fields.push(_OPEN if thinking else _CLOSE, 0, out)
            fields.textless = textless
            self.said += self._marker(thinking).encode(errors="surrogatepass")

    def _marker(self, opener: bool) -> str:
        """Returns the opener or the closer that the engine's parser must have taken out, as marked text."""
        table = self.splitter.table
        if table.format is None or table.format.routed:
            return ""
        return table.mark(table.in_use(table.format.start)[0]) if opener else self.splitter.handover()
