"""The reader for a stream whose ids are complete, but whose text is not."""

from collections.abc import Sequence
from itertools import groupby
from typing import Self

from middleware.events import Span, Step
from middleware.readers.base import Reader, Stream
from middleware.spelling import BROKEN, Spellings, shown_length
from middleware.splitter import Splitter

_BATCH = 24  # tokens, for each question to the engine
_CHARACTER = 4  # tokens, at most
_OVERLAP = 8  # tokens whose text an engine's parser may still have been holding back


def unshown_text(run: Sequence[int], shown: str, more: Sequence[int], spellings: Spellings) -> str:
    """Returns the text of `run` and `more` that comes after `shown`, which is what the stream gave for `run`."""
    before, whole = spellings.of(run[-_OVERLAP:], [*run[-_OVERLAP:], *more])
    return whole[shown_length(before.rstrip(BROKEN), shown) :]


class DecodingReader(Reader):
    """Ignores the stream's text, and asks the engine for the text of the ids, a batch at a time."""

    def __init__(self, splitter: Splitter, stream: Stream, said: bytearray, run: Sequence[int], shown: str) -> None:
        """Another reader has counted `run`, the ids since the last atom, and has had `shown` as their text."""
        super().__init__(splitter, stream, said)
        self._ids = list(run[-_OVERLAP:])  # whose text has not been read yet, or not all of it
        self._counted = len(self._ids)
        self._given = shown_length(stream.spellings.of(self._ids)[0].rstrip(BROKEN), shown)

    @property
    def unplaced(self) -> int:
        return self.splitter.textless + len(self._ids) - self._counted

    def at_rest(self) -> None:
        return None

    def copy(self) -> Self:
        twin = super().copy()
        twin._ids = self._ids.copy()
        return twin

    def detach(self, origin: Splitter, ids: Sequence[int]) -> tuple[Splitter, list[Span]]:
        out: list[Span] = []
        self._decode(self._ids, out, final=True)
        return self.splitter, out

    def _feed(self, step: Step, out: list[Span]) -> None:
        new = (step.ids or ())[: -1 if self._silent_end(step) else None]
        ids = [*self._ids, *new]
        if step.finish or len(ids) >= _BATCH or not self.splitter.grammar.by_id.keys().isdisjoint(new):
            self._decode(ids, out, final=bool(step.finish))
        else:
            self._ids = ids

    def _decode(self, ids: list[int], out: list[Span], *, final: bool) -> None:
        atoms = self.splitter.grammar.by_id
        groups = [(is_atom, list(group)) for is_atom, group in groupby(ids, atoms.__contains__)]
        texts = self._stream.spellings.of(*(() if is_atom else group for is_atom, group in groups))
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
        """Returns how many of `ids` end with a whole character, and their text. The others wait for its rest."""
        ends = range(len(ids) - 1, max(len(ids) - _CHARACTER, least - 1), -1)
        texts = self._stream.spellings.of(*(ids[:end] for end in ends))
        whole = ((end, part) for end, part in zip(ends, texts, strict=True) if not part.endswith(BROKEN))
        return next(whole, (len(ids), text))  # if there is none, the model has really written U+FFFD
