"""Defines the readers, which turn the steps of an engine's stream into marked text and push it into the splitter.

A reader's main job is to tell a real tag from a spelled one. *Evidence* is what the stream offers for that, and each
kind has its reader:
- `text`: a step has only text, so every tag is taken for real. `Reader` reads it.
- `counts`: a step also says how many tokens it has. `Reader` reads it too, or `JoinedReader` if a stop string makes the
  engine join steps.
- `ids`: a step has its token ids, which show every real tag. `RefilledReader` reads it, and builds on `IdReader`.
- `engine`: the engine's own parser has split the text already. `CorrectedReader` reads it, and builds on
  `EngineReader`.

The last two hand the stream to a `DecodingReader` if an engine's parser has lost some of its text.
"""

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
    """Returns the reader for a stream's evidence, which works on a copy of `start`.

    `said` is the output of earlier legs, as `Reader.said` holds it. `stops` are the stop strings that the engine was
    given.
    """
    format = start.table.format
    closers = format.end + format.message_end if format else ()
    holds_closer = any(closer in stop for stop in stops for closer in closers)
    if traits.evidence is Evidence.COUNTS and holds_closer and not start.reading.legacy:
        return JoinedReader(start.copy(), traits, bytearray(said), stops)
    kind = {Evidence.IDS: RefilledReader, Evidence.ENGINE: CorrectedReader}.get(traits.evidence, Reader)
    return kind(start.copy(), traits, bytearray(said))
