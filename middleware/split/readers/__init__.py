"""One reader for each kind of evidence. Each decides which tags are real, and feeds the splitter."""

from collections.abc import Sequence

from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.readers.corrected import CorrectedReader
from middleware.split.readers.joined import JoinedReader
from middleware.split.readers.refilled import RefilledReader
from middleware.split.splitter import Splitter
from middleware.steps import Evidence

__all__ = ["Reader", "StreamTraits", "reader_for"]


def reader_for(
    start: Splitter, traits: StreamTraits, said: bytes | bytearray = b"", stops: Sequence[str] = ()
) -> Reader:
    """`stops` are the stop strings that the engine was given."""
    closers = start.table.format.end if start.table.format else ()
    holds_closer = any(closer in stop for stop in stops for closer in closers)
    if traits.evidence is Evidence.COUNTS and holds_closer and not start.reading.legacy:
        return JoinedReader(start.copy(), traits, bytearray(said), stops)
    kind = {Evidence.IDS: RefilledReader, Evidence.ENGINE: CorrectedReader}.get(traits.evidence, Reader)
    return kind(start.copy(), traits, bytearray(said))
