"""One reader for each kind of evidence. Each decides which tags are real, and feeds the splitter."""

from collections.abc import Sequence

from middleware.events import Evidence
from middleware.readers.base import Reader, Stream
from middleware.readers.corrected import CorrectedReader
from middleware.readers.joined import JoinedReader
from middleware.readers.refilled import RefilledReader
from middleware.splitter import Splitter

__all__ = ["Reader", "Stream", "reader_for"]


def reader_for(start: Splitter, stream: Stream, said: bytes | bytearray = b"", stops: Sequence[str] = ()) -> Reader:
    """`stops` are the stop strings that the engine was given."""
    closers = start.grammar.format.end if start.grammar.format else ()
    holds_closer = any(closer in stop for stop in stops for closer in closers)
    if stream.evidence is Evidence.COUNTS and holds_closer and not start.reading.legacy:
        return JoinedReader(start.copy(), stream, bytearray(said), stops)
    kind = {Evidence.IDS: RefilledReader, Evidence.ENGINE: CorrectedReader}.get(stream.evidence, Reader)
    return kind(start.copy(), stream, bytearray(said))
