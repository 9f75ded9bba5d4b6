"""Reads a stream that carries token ids."""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from middleware.formats.table import TAG, Atom
from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import NeedsText
from middleware.steps import Span, Step

_MANY_ATOMS = 16


class _Unread:
    """Holds the ids and the text of a step that are still to be placed. It copies little, as a step can be long."""

    def __init__(self, ids: list[int], text: str, atoms: dict[int, Atom], ends_turn: bool) -> None:
        self.ids = ids
        self.first = 0  # the index of the first unread id
        self._text = text
        self._start = 0  # where the unread text begins
        self._atoms = atoms
        self._places = [at for at, token in enumerate(ids) if token in atoms]
        self._passed = 0  # how many of those atoms have been placed
        self._stop_token = ids[-1] if ends_turn and ids else None
        # For each atom, this says how many more times its text is still to come than its id.
        self._surplus = {token: text.count(atoms[token].text) for token in {ids[at] for at in self._places}}
        for at in self._places:
            self._surplus[ids[at]] -= 1

    @property
    def length(self) -> int:
        return len(self._text) - self._start

    def text(self, start: int, end: int) -> str:
        return self._text[self._start + start : self._start + end]

    def next_atom(self) -> int | None:
        """Returns how many ids come before the next atom, if there is one."""
        return self._places[self._passed] - self.first if self._passed < len(self._places) else None

    def find(self, atom: Atom, *, printed: bool) -> int | None:
        """Returns the place of the next atom, if a search for its text can be trusted to find that.

        A spelled tag takes at least two tokens. Only in a step of three or more can it therefore be mistaken for the
        text of an atom that the engine does not print. An engine may leave out the text of any token at which it stops.
        """
        is_sure = len(self.ids) - self.first <= 2 or (printed and atom.id != self._stop_token)
        if not is_sure or self._surplus[atom.id]:
            return None
        place = self._text.find(atom.text, self._start)
        return place - self._start if place >= 0 else None

    def pass_atom(self, characters: int) -> None:
        """Moves past the next atom, and past so many characters."""
        passed, at = self.text(0, characters), self._places[self._passed]
        for token in self._surplus:
            self._surplus[token] += (token == self.ids[at]) - passed.count(self._atoms[token].text)
        self._start += len(passed)
        self.first, self._passed = at + 1, self._passed + 1

    def runs_if_many(self, earlier: Sequence[int]) -> list[list[int]]:
        """Returns the ordinary ids before each unread atom, if there are many atoms. `earlier` ids join the first run.

        A step is read again after each question to the engine, so those runs are best decoded all at once.
        """
        places = self._places[self._passed :]
        if len(places) <= _MANY_ATOMS:
            return []
        later = [self.ids[start + 1 : end] for start, end in pairwise(places)]
        return [[*earlier, *self.ids[self.first : places[0]]], *later]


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
        run, place, unread = self._run, self._place, _Unread(ids, text, atoms, complete)
        pieces: list[tuple[str, int]] = []
        seen: list[tuple[Atom, bool]] = []
        while (at := unread.next_atom()) is not None:
            atom, late = atoms[ids[unread.first + at]], place is not None
            if place is None:
                place = self._locate(atom, unread, at, run)
            rest = unread.text(place, place + len(atom.text))
            undecided = len(rest) < len(atom.text) and atom.text.startswith(rest)
            if undecided and not final:
                self._lagging |= place > unread.length
                break
            shown = rest == atom.text
            self._lagging |= late and shown
            pieces += (unread.text(0, place), at), (atom.symbol, 1)
            seen.append((atom, shown))
            unread.pass_atom(place + len(rest) if shown or (undecided and self._lagging and not complete) else place)
            run, place = array("I"), None
        ids, text = ids[unread.first :], unread.text(0, unread.length)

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

    def _locate(self, atom: Atom, unread: _Unread, at: int, run: Sequence[int]) -> int:
        """Returns the place in the unread text of the next atom. It lies past the end if the text has not got that far.

        `at` unread ids come before the atom. `run` holds the ordinary ids before those, since the last atom.
        """
        if not (run or at):
            return 0
        if not self._lagging:
            if not unread.length:
                return 0
            if (found := unread.find(atom, printed=atom.id in self._traits.printed)) is not None:
                return found
        try:
            decoded = self._traits.token_text.of([*run, *unread.ids[unread.first : unread.first + at]])[0]
        except NeedsText:
            self._traits.token_text.of(*unread.runs_if_many(run))
            raise
        given = self.text(self._run_start) if run else ""
        seen, place = given + unread.text(0, len(decoded)), 0
        for n, part in enumerate(TAG.split(decoded)):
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
