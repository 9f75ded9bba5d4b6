"""One reader for each kind of evidence. Each decides which tags are real, and feeds the splitter."""

import re
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from middleware.events import Channel, Evidence, Span, Step
from middleware.formats import Format
from middleware.grammar import Atom, Grammar
from middleware.replay import follow
from middleware.spelling import Spellings
from middleware.splitter import Splitter

_TAG = re.compile(r"(<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\])")


@dataclass(slots=True)
class Stream:
    """What is known of an engine's stream before it begins."""

    evidence: Evidence
    spellings: Spellings
    has_ids: bool = False
    lagging: bool = False  # text may trail its ids
    unwanted: Collection[str] = ()  # atoms whose text is there only because we asked for special tokens
    printed: set[int] = field(default_factory=set)  # atoms seen to have text, in streams like this one


class Reader:
    """Reads `text` evidence, and `counts` evidence if the grammar has atoms.

    An atom's text arrives whole in one step, so a tag that spans steps was spelled.
    """

    def __init__(self, splitter: Splitter, stream: Stream) -> None:
        self.splitter = splitter
        self._stream = stream
        self._last_tokens = 0
        for atom in splitter.grammar.by_id.values():
            if atom.text in stream.unwanted:
                self._show(atom, False)

    @property
    def thinking(self) -> bool:
        return self.splitter.thinking

    def copy(self) -> Self:
        twin = copy(self)
        twin.splitter = self.splitter.copy()
        return twin

    def read(self, step: Step) -> list[Span]:
        """Either reads the whole step, or raises `Unspelled` and has read none of it."""
        out: list[Span] = []
        self._feed(step, out)
        if step.tool_calls:
            self.splitter.tool_call(out)
        if step.finish:
            self.splitter.finish(out, cut=step.finish == "length")
            self._end_turn(step, out)
        return out

    def _feed(self, step: Step, out: list[Span]) -> None:
        if step.tool_calls and not step.text:
            self.splitter.tool_call(out)  # this step's tokens are the call's
        self.splitter.push(self.splitter.grammar.mark(step.text), step.tokens - self._silent_end(step), out)
        self._last_tokens = step.tokens or self._last_tokens

    def _silent_end(self, step: Step) -> bool:
        """Whether the step ends with a stop token that is no marker, and so belongs to neither side."""
        if step.ids:
            return step.end_of_turn and step.ids[-1] not in self.splitter.grammar.by_id
        return step.end_of_turn and step.tokens > 0 and self._stream.evidence is Evidence.COUNTS

    def _end_turn(self, step: Step, out: list[Span]) -> None:
        if self._silent_end(step):
            out.append(Span(Channel.MARKUP if self.thinking else Channel.ANSWER, tokens=1))
        elif step.end_of_turn and self.thinking and not step.ids and (self._stream.has_ids or self._last_tokens > 1):
            self.splitter.exact = False  # the stop token may have come in an earlier step, and been counted

    def _show(self, atom: Atom, shown: bool) -> None:
        text = atom.text if shown else ""
        if self.splitter.shown[ord(atom.symbol)] != text:
            self.splitter.shown = {**self.splitter.shown, ord(atom.symbol): text}


class IdReader(Reader):
    """Ids say that a marker came; this finds where in the text it stands.

    That is plain unless the marker is special and has no text, the text lags, or a spelled tag shares its
    step. Then the engine is asked for the text of the tokens before it, whose length gives the place.
    """

    def __init__(self, splitter: Splitter, stream: Stream) -> None:
        super().__init__(splitter, stream)
        self._lagging = stream.lagging
        self._run: list[int] = []  # ordinary ids since the last atom
        self._run_text = bytearray()  # and the text that they have given so far
        self._ids: list[int] = []  # from an atom whose place the text has not reached, onwards
        self._text = ""
        self._place: int | None = None  # of that atom, in `_text`

    def copy(self) -> Self:
        twin = super().copy()
        twin._run, twin._run_text, twin._ids = self._run.copy(), self._run_text.copy(), self._ids.copy()
        return twin

    def _feed(self, step: Step, out: list[Span]) -> None:
        splitter, ids = self.splitter, step.ids or ()
        if self._silent_end(step):
            ids = ids[:-1]
        final = bool(step.finish or step.tool_calls)
        if self._lagging and not splitter.grammar.atomic:
            splitter.exact = False
        if self._ids and not (step.text or final):
            self._ids += ids
        elif self._ids or (splitter.state.moves and not splitter.grammar.by_id.keys().isdisjoint(ids)):
            for text, tokens in self._align([*self._ids, *ids], self._text + step.text, final):
                splitter.push(text, tokens, out)
        else:
            if splitter.state.moves:
                self._run += ids
                self._run_text += step.text.encode()
            splitter.push(step.text, len(ids), out)

    def _align(self, ids: list[int], text: str, final: bool) -> list[tuple[str, int]]:
        atoms = self.splitter.grammar.by_id
        run, run_text, place = self._run, self._run_text, self._place
        pieces: list[tuple[str, int]] = []
        seen: list[tuple[Atom, bool]] = []
        while (at := next((n for n, token in enumerate(ids) if token in atoms), None)) is not None:
            atom, late = atoms[ids[at]], place is not None
            if place is None:
                place = self._locate(atom, ids, at, text, run, run_text)
            rest = text[place:]
            undecided = len(rest) < len(atom.text) and atom.text.startswith(rest)
            if undecided and not final:
                self._lagging |= place > len(text)
                break
            shown = rest.startswith(atom.text)
            self._lagging |= late and shown
            pieces += (text[:place], at), (atom.symbol, 1)
            seen.append((atom, shown))
            text = rest[len(atom.text) :] if shown or (undecided and self._lagging) else rest
            ids, run, run_text, place = ids[at + 1 :], [], bytearray(), None

        for atom, shown in seen:
            self._show(atom, shown and atom.text not in self._stream.unwanted)
            if shown:
                self._stream.printed.add(atom.id)
        ready, self._text = (text, "") if place is None else (text[:place], text[place:])
        ordinary, self._ids = (ids, []) if at is None else (ids[:at], ids[at:])
        run += ordinary
        run_text += ready.encode()
        self._run, self._run_text = run, run_text
        self._place = None if place is None else place - len(ready)
        return [*pieces, (ready, len(ordinary))]

    def _locate(self, atom: Atom, ids: list[int], at: int, text: str, run: list[int], run_text: bytearray) -> int:
        if not (run or at):
            return 0
        if not self._lagging:
            if not text:
                return 0
            # Spelling a tag takes two tokens, so it can pose as an unprinted one only in a longer step.
            printed = len(ids) <= 2 or atom.id in self._stream.printed
            if printed and text.count(atom.text) == ids.count(atom.id):
                return text.index(atom.text)
        given = run_text.decode()
        seen, place = given + text, 0
        for n, part in enumerate(_TAG.split(self._stream.spellings.of([*run, *ids[:at]])[0])):
            here = seen[place : place + len(part)]
            # The decoding holds special tokens that the stream may have left out.
            if n % 2 == 0 or here == part or (self._lagging and part.startswith(here)):
                place += len(part)
        return max(place - len(given), 0)


_FIELDS = Grammar(Format(name="fields", start=("<a>",), end=("<b>",), reopen=True), {"<a>": 0, "<b>": 1})
_OPEN, _CLOSE = (atom.symbol for atom in _FIELDS.by_id.values())


class EngineReader(IdReader):
    """The engine has split the text already. It is not parsed again, only trimmed and counted.

    `splitter` follows the ids if they alone show the markers. Otherwise it stays behind, each token goes
    with the next text, and the count waits for a replay.
    """

    def __init__(self, splitter: Splitter, stream: Stream) -> None:
        super().__init__(splitter, stream)
        self._by_ids = stream.has_ids and splitter.grammar.atomic
        self._has_thought = splitter.thinking or splitter.thinking_tokens > 0
        self._fields = Splitter.new(_FIELDS, "thinking" if splitter.thinking else "answer")
        self._fields.after_marker = splitter.after_marker

    @property
    def thinking(self) -> bool:
        return self.splitter.thinking if self._by_ids else self._fields.thinking

    def copy(self) -> Self:
        twin = super().copy()
        twin._fields = self._fields.copy()
        return twin

    def read(self, step: Step) -> list[Span]:
        ids = (step.ids or ())[: -1 if self._silent_end(step) else None]
        thinking, answer, tokens = step.thinking, step.text, 0
        counted: list[Span] = []
        if self._by_ids:
            counted = self._count(step, ids)
            if not self._has_thought and self.splitter.state.name != "start":
                thinking, answer = "", thinking + answer  # a parser that took the answer for thinking
        else:
            tokens = step.tokens if step.ids is None else len(ids)
            self.splitter.exact = False

        out: list[Span] = []
        fields = self._fields
        if not (self._by_ids or thinking or answer or self.splitter.grammar.by_id.keys().isdisjoint(ids)):
            out.append(Span(Channel.MARKUP, tokens=fields.textless + tokens))
            fields.textless = tokens = 0
        if thinking:
            self._turn_to(True, out)
            fields.push(thinking, tokens, out)
            tokens = 0
        if answer or step.tool_calls or (step.finish and self._by_ids and not self.splitter.thinking):
            self._turn_to(False, out)
        fields.push(answer, tokens, out)
        if step.tool_calls:
            fields.tool_call(out)
        if step.finish:
            fields.finish(out)
            self._end_turn(step, counted)
        if not self._by_ids:
            self.splitter.thinking_tokens = fields.thinking_tokens
        return out + counted

    def _count(self, step: Step, ids: Sequence[int]) -> list[Span]:
        splitter = self.splitter.copy()
        spans = follow(splitter, ids, self._stream.spellings, blank=not (step.thinking + step.text).strip())
        if step.tool_calls:
            splitter.tool_call([])
        self.splitter = splitter
        self._has_thought |= splitter.thinking or splitter.thinking_tokens > 0
        return spans

    def _turn_to(self, thinking: bool, out: list[Span]) -> None:
        fields = self._fields
        if fields.thinking != thinking:
            textless, fields.textless = fields.textless, 0
            fields.push(_OPEN if thinking else _CLOSE, 0, out)
            fields.textless = textless


def reader_for(start: Splitter, stream: Stream) -> Reader:
    kind = {Evidence.IDS: IdReader, Evidence.ENGINE: EngineReader}.get(stream.evidence, Reader)
    return kind(start.copy(), stream)
