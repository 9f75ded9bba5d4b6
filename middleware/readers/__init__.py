"""One reader for each kind of evidence. Each decides which tags are real, and feeds the splitter."""

from middleware.events import Evidence
from middleware.readers.base import Reader, Stream
from middleware.readers.engine import EngineReader
from middleware.readers.ids import IdReader
from middleware.splitter import Splitter

__all__ = ["Reader", "Stream", "reader_for"]


def reader_for(start: Splitter, stream: Stream, said: bytes | bytearray = b"") -> Reader:
    kind = {Evidence.IDS: IdReader, Evidence.ENGINE: EngineReader}.get(stream.evidence, Reader)
    return kind(start.copy(), stream, bytearray(said))
