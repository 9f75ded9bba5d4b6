"""Reads a stream that carries token ids."""

from array import array
from collections.abc import Sequence
from typing import Self

from middleware.formats.table import TAG, Atom
from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Span, Step


class IdReader(Reader):
    """Learns from the ids that an atom came, and finds the place in the step's text where it stands.

    Usually a search for the atom's text finds that place. That fails if the atom is a special token whose text the
    engine leaves out, if the text lags behind the ids, or if a spelled tag is in the same step. The engine is then
    asked to decode the tokens before the atom, and the length of their text gives the place.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray) -> None:
        super().__init__(splitter, traits, said)
        self._lagging = traits.lagging
        self._run = array("I")  # the ordinary ids since the last atom
        self._run_start = len(said)  # where their text begins in `said`
        # While the text has not yet shown whether an atom is printed, that atom and all that follows it must wait.
        self._ids: list[int] = []  # the waiting ids, which begin with that atom
        self._text = ""  # the waiting text
        self._place: int | None = None  # where that atom stands, counted from the start of `_text`

    def continue_run(self, ids: Sequence[int], start: int) -> None:
        """Takes over from another reader, which has read `ids` since the last atom. Their text begins at `start`."""
        self._run, self._run_start = array("I", ids), start

    @property
    def unplaced(self) -> int:
        return self.splitter.textless + len(self._ids)

    def copy(self) -> Self:
        twin = super().copy()
        twin._run, twin._ids = self._run[:], self._ids.copy()
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        out: list[Span] = []
        self._align(self._ids, self._text, out, final=True)
        return self.splitter, out

    def _feed(self, step: Step, out: list[Span]) -> None:
        splitter, ids = self.splitter, step.ids or ()
        if self._ends_with_stop_token(step):
            ids = ids[:-1]
        final = bool(step.finish or step.tool_calls)
        if self._lagging and not splitter.table.atomic:
            splitter.exact = False
        seeks_atoms = splitter.state.moves or splitter.table.call_symbols
        if self._ids and not (step.text or final):
            self._ids += ids
        elif self._ids or (seeks_atoms and not splitter.table.by_id.keys().isdisjoint(ids)):
            self._align([*self._ids, *ids], self._text + step.text, out, final=final, complete=step.end_of_turn)
        else:
            if seeks_atoms:
                self._run.extend(ids)
            self._push(step.text, len(ids), out)

    def _align(self, ids: list[int], text: str, out: list[Span], *, final: bool, complete: bool = False) -> None:
        """Pushes `text` with a symbol in the place of each atom in `ids`, and keeps back what has to wait.

        `final` says that no more text will come. `complete` says that no stop string has cut the end of the text off.
        """
        atoms = self.splitter.table.by_id
        run, place = self._run, self._place
        pieces: list[tuple[str, int]] = []
        seen: list[tuple[Atom, bool]] = []
        while (at := next((n for n, token in enumerate(ids) if token in atoms), None)) is not None:
            atom, late = atoms[ids[at]], place is not None
            if place is None:
                place = self._locate(atom, ids, at, text, run)
            rest = text[place:]
            undecided = len(rest) < len(atom.text) and atom.text.startswith(rest)
            if undecided and not final:
                self._lagging |= place > len(text)
                break
            shown = rest.startswith(atom.text)
            self._lagging |= late and shown
            pieces += (text[:place], at), (atom.symbol, 1)
            seen.append((atom, shown))
            text = rest[len(atom.text) :] if shown or (undecided and self._lagging and not complete) else rest
            ids, run, place = ids[at + 1 :], array("I"), None

        for atom, shown in seen:  # nothing below raises `NeedsText`, so the state may change from here on
            self._show(atom, shown and atom.text not in self._traits.unwanted)
            if shown:
                self._traits.printed.add(atom.id)
        ready, self._text = (text, "") if place is None else (text[:place], text[place:])
        ordinary, self._ids = (ids, []) if at is None else (ids[:at], ids[at:])
        run.extend(ordinary)
        self._run = run
        self._place = None if place is None else place - len(ready)
        for piece in pieces:
            self._push(*piece, out)
            self._run_start = len(self.said)
        self._push(ready, len(ordinary), out)

    def _locate(self, atom: Atom, ids: list[int], at: int, text: str, run: Sequence[int]) -> int:
        """Returns the place in `text` of the atom `ids[at]`. It lies past the end if the text has not got that far.

        `run` holds the ordinary ids that came before `ids`, since the last atom.
        """
        if not (run or at):
            return 0
        if not self._lagging:
            if not text:
                return 0
            # A spelled tag takes at least two tokens. Only in a step of three or more can it therefore be mistaken
            # for the text of an atom that the engine does not print.
            printed = len(ids) <= 2 or atom.id in self._traits.printed
            if printed and text.count(atom.text) == ids.count(atom.id):
                return text.index(atom.text)
        given = self.text(self._run_start) if run else ""
        seen, place = given + text, 0
        for n, part in enumerate(TAG.split(self._traits.token_text.of([*run, *ids[:at]])[0])):
            here = seen[place : place + len(part)]
            # The decoding holds special tokens that the stream may have left out.
            if n % 2 == 0 or here == part or (self._lagging and part.startswith(here)):
                place += len(part) - _withheld(part, here)
        return max(place - len(given), 0)


def _withheld(decoded: str, seen: str) -> int:
    """Returns how much of the whitespace that ends `decoded` is missing from `seen`, which has other text there.

    An engine's parser may drop such whitespace, or send it later. Counting it would put the text that follows an atom
    in front of that atom, and so a second thought into the answer.
    """
    start = len(decoded.rstrip())
    differs = (at for at in range(start, len(seen)) if seen[at] != decoded[at])
    return len(decoded) - next(differs, len(decoded))
