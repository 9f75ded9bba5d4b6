"""Reads a stream whose ids are complete but whose text is not, by having the engine decode the ids."""

from collections.abc import Sequence
from itertools import groupby
from typing import Self

from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import BROKEN, TokenText, shown_length
from middleware.steps import Span, Step

_BATCH = 24  # how many tokens are collected before the engine is asked to decode them
_CHARACTER = 4  # the most tokens that one character can take
_OVERLAP = 8  # how many earlier tokens are decoded again, since an engine's parser may have held their text back


def unshown_text(run: Sequence[int], shown: str, more: Sequence[int], token_text: TokenText) -> str:
    """Returns the text of `run` and `more` that comes after `shown`, which is what the stream gave for `run`."""
    before, whole = token_text.of(run[-_OVERLAP:], [*run[-_OVERLAP:], *more])
    return whole[shown_length(before.rstrip(BROKEN), shown) :]


class DecodingReader(Reader):
    """Ignores the stream's text, and asks the engine for the text of the ids, a batch at a time."""

    def __init__(
        self, splitter: Splitter, traits: StreamTraits, said: bytearray, run: Sequence[int], shown: str
    ) -> None:
        """Takes over from another reader.

        That reader has counted `run`, the ids since the last atom, and has had `shown` as their text.
        """
        super().__init__(splitter, traits, said)
        self._ids = list(run[-_OVERLAP:])  # ids whose text has not been read yet, or only in part
        self._counted = len(self._ids)  # how many of them the other reader has counted
        # This many characters of their text have been shown already.
        self._given = shown_length(traits.token_text.of(self._ids)[0].rstrip(BROKEN), shown)

    @property
    def unplaced(self) -> int:
        return self.splitter.textless + len(self._ids) - self._counted

    def at_rest(self) -> None:
        return None

    def only_counts(self) -> bool:
        return False

    def copy(self) -> Self:
        twin = super().copy()
        twin._ids = self._ids.copy()
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        out: list[Span] = []
        self._decode(self._ids, out, final=True)
        return self.splitter, out

    def _feed(self, step: Step, out: list[Span]) -> None:
        new = (step.ids or ())[: -1 if self._ends_with_stop_token(step) else None]
        ids = [*self._ids, *new]
        if step.finish or len(ids) >= _BATCH or not self.splitter.table.by_id.keys().isdisjoint(new):
            self._decode(ids, out, final=bool(step.finish))
        else:
            self._ids = ids

    def _decode(self, ids: list[int], out: list[Span], *, final: bool) -> None:
        """Decodes `ids` and pushes their text. Unless `final`, the ids of an unfinished last character are kept."""
        atoms = self.splitter.table.by_id
        groups = [(is_atom, list(group)) for is_atom, group in groupby(ids, atoms.__contains__)]
        texts = self._traits.token_text.of(*(() if is_atom else group for is_atom, group in groups))
        waiting: list[int] = []
        if texts and texts[-1].endswith(BROKEN) and not final:
            last = groups[-1][1]
            keep, texts[-1] = self._whole_part(last, texts[-1], self._counted if len(groups) == 1 else 0)
            groups[-1], waiting = (False, last[:keep]), last[keep:]
        self._ids = waiting
        for (is_atom, group), text in zip(groups, texts, strict=False):
            if is_atom:
                for token in group:
                    self._push(atoms[token].symbol, 1, out)
            else:
                fresh = text[self._given :]
                self._push(fresh.removesuffix(BROKEN) if final else fresh, len(group) - self._counted, out)
            self._given = self._counted = 0

    def _whole_part(self, ids: list[int], text: str, least: int) -> tuple[int, str]:
        """Returns how many of `ids` end with a whole character, and their text. The count is at least `least`."""
        ends = range(len(ids) - 1, max(len(ids) - _CHARACTER, least - 1), -1)
        texts = self._traits.token_text.of(*(ids[:end] for end in ends))
        whole = ((end, part) for end, part in zip(ends, texts, strict=True) if not part.endswith(BROKEN))
        return next(whole, (len(ids), text))  # if there is none, the model has really written U+FFFD
