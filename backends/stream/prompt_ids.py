"""Avoids parsing the long array of prompt ids in a chunk, of which mostly only the last few are needed."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from middleware.packed import Packed

_KEYS = (b'"prompt_token_ids":[', b'"input_ids":[')
_TAIL_BYTES = 1024


class LazyIds(Sequence[int]):
    """A sequence of ids that parses only the end of its JSON text, until an earlier id is asked for."""

    def __init__(self, digits: bytes) -> None:
        self.digits = digits
        self._length = digits.count(b",") + 1
        self._parsed: list[int] = orjson.loads(b"[%b]" % digits[-_TAIL_BYTES:].partition(b",")[2])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        yield from self[:]

    def __getitem__(self, where: int | slice) -> Any:
        places = range(self._length)[where]
        if (places if isinstance(places, int) else places.start) < self._length - len(self._parsed):
            self._parsed = orjson.loads(b"[%b]" % self.digits)
        skipped = self._length - len(self._parsed)
        if isinstance(places, int):
            return self._parsed[places - skipped]
        return self._parsed[places.start - skipped : max(places.stop - skipped, 0)]


def compact(ids: Sequence[int]) -> Sequence[int]:
    """Returns a prompt's ids in the form in which they are kept. Many stay JSON text, which later legs can share."""
    if isinstance(ids, LazyIds):
        return LazyIds(ids.digits)  # without what has been parsed of them
    return LazyIds(orjson.dumps(list(ids))[1:-1]) if len(ids) > _TAIL_BYTES else array("I", ids)


def joined(prompt: Sequence[int], output: Sequence[int]) -> list[int] | Packed:
    """Returns a prompt's ids and then an output's, as a value for a request's body."""
    if not isinstance(prompt, LazyIds):
        return [*prompt, *output]
    return Packed([b"[", prompt.digits, b"," if output else b"", orjson.dumps(list(output))[1:]])


def without_prompt(event: bytes) -> tuple[bytes, LazyIds | None]:
    """Returns a chunk with its long array of prompt ids emptied, and those ids.

    A chunk with no such array, or a short one, is returned unchanged with None. Quotes inside JSON strings are escaped,
    so the keys cannot be matched in anyone's text.
    """
    for key in _KEYS:
        if (start := event.find(key) + len(key)) >= len(key) and (end := event.find(b"]", start)) - start > _TAIL_BYTES:
            return event[:start] + event[end:], LazyIds(event[start:end])
    return event, None
