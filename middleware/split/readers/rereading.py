"""Lets a stream that the engine's parser has split be read again from its ids, without showing anything twice."""

from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from mypy_extensions import mypyc_attr

from middleware.formats.table import StateName
from middleware.split.readers.base import StreamTraits
from middleware.split.readers.decoding import DecodingReader
from middleware.split.splitter import Splitter
from middleware.steps import Channel, Span, Step


@mypyc_attr(serializable=True)  # without this, the compiled class cannot be copied
class History:
    """Records a stream's ids, and how much of its text and how many of its tokens have been passed on."""

    def __init__(self, start: Splitter, said: bytearray, closers: Collection[int]) -> None:
        self._closers = closers  # the ids of the atoms that end the thinking
        self._start = start.copy()
        self._said = bytes(said)
        self._ids = array("I")
        self._closed = not start.thinking and start.state.name is not StateName.START
        self._shown: Counter[Channel] = Counter()  # the characters passed on in each channel, without padding
        self._placed = 0  # tokens that have been given a channel

    def copy(self) -> Self:
        twin = copy(self)
        twin._ids, twin._shown = self._ids[:], self._shown.copy()
        return twin

    def add(self, step: Step, spans: list[Span]) -> None:
        """Records a step, and the spans that were made of it."""
        self._ids.extend(step.ids or ())
        self._closed = self._closed or any(token in self._closers for token in step.ids or ())
        for span in spans:
            self._shown[span.channel] += 0 if span.padding else len(span.text)
            self._placed += span.tokens

    def is_odd(self, ids: Sequence[int]) -> bool:
        """Whether `ids` hold an opener after the closer, or a tool opener before it."""
        table, closed = self._start.table, self._closed
        for token in ids:
            if token in (table.opening_ids if closed else table.tool_ids):
                return True
            closed = closed or token in self._closers
        return False

    def reread(self, step: Step, traits: StreamTraits) -> tuple[DecodingReader, list[Span]]:
        """Reads all the ids up to the end of `step`. Returns the reader, and the spans that have not been shown."""
        reader = DecodingReader(self._start.copy(), traits, bytearray(self._said), (), "")
        spans = reader.read(replace(step, ids=[*self._ids, *(step.ids or ())]))
        shown, placed, fresh = self._shown.copy(), self._placed, []
        for span in spans:
            if span.padding:
                skipped = len(span.text) if shown[span.channel] else 0
            else:
                skipped = min(len(span.text), shown[span.channel])
                shown[span.channel] -= skipped
            fresh.append(replace(span, text=span.text[skipped:], tokens=max(span.tokens - placed, 0)))
            placed = max(placed - span.tokens, 0)
        return reader, fresh
