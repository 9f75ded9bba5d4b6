"""Defines the part of the store that keeps resumable streams.

A stream's owner is the proxy that generates it. Each batch renews the owner's lease, and once the lease has run out
another proxy may claim the stream.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

LEASE_SECONDS = 5
PAGE = 256  # the most batches in one read
PAGE_BYTES = 2 << 20  # a read takes no further batch once it has this much


class Verdict(StrEnum):
    """Says what the store did with a batch."""

    STORED = "stored"
    FENCED = "fenced"  # another proxy owns the stream now
    CANCELLED = "cancelled"
    GONE = "gone"  # the stream was erased, or lacks an earlier batch
    TOO_LARGE = "too_large"  # the stream alone is over the limit, and is not kept
    FULL = "full"  # the stream is new, and those that are in use leave no room for it


class Status(StrEnum):
    """Says whether a stream may still grow and, if not, why."""

    OPEN = "open"
    DONE = "done"
    CANCELLED = "cancelled"
    BROKEN = "broken"  # its owner sent the client SSE events that are not in the store


@dataclass(slots=True)
class Batch:
    """Holds SSE events to store, with the journal entries that made them.

    A batch with no SSE events only sets the stream's status and renews its owner's lease.
    """

    number: int  # the count of batches before it, so that one that is sent again is stored once
    events: bytes = b""
    last_event: int = 0  # the id of the last SSE event in it
    journal: bytes = b""
    checkpoint: bytes = b""
    request: bytes = b""  # only the first batch carries it
    session: str | None = None
    status: Status = Status.OPEN
    lease: float = LEASE_SECONDS  # seconds from now; 0 gives the lease up


@dataclass(slots=True)
class Receipt:
    """Answers a batch, and tells its owner how recently the stream had a reader."""

    verdict: Verdict
    unread_seconds: float = float("inf")  # the time since anyone last read the stream from the store


@dataclass(slots=True)
class Page:
    """Holds some consecutive batches of a stream, with the state of the whole stream."""

    events: list[bytes]  # one item for each batch
    batches: int  # how many the whole stream has
    last_event: int
    status: Status
    orphaned: bool  # its owner's lease has run out


@dataclass(slots=True)
class Inheritance:
    """Holds all that a new owner needs to go on with a stream."""

    request: bytes
    checkpoint: bytes
    journals: list[bytes]
    last_event: int


class Streams(Protocol):
    """Keeps resumable streams for each scope. Any method may raise `Unavailable`."""

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
        """Adds a batch to a stream. A batch that carries the request creates the stream if there is none.

        Only a new stream evicts others, and never one that is in use: one that is open, or whose reader of the last
        `LEASE_SECONDS` has not seen its end yet. So streams that grow may take their scope past its limit.
        """

    async def read(self, scope: str, name: str, first_batch: int) -> Page | None:
        """Returns a page of batches from `first_batch` on, or None if there is no such stream."""

    async def claim(self, scope: str, name: str, owner: str) -> Inheritance | None:
        """Makes `owner` the stream's owner if it is open and its lease has run out. Otherwise it returns None."""

    async def cancel(self, scope: str, name: str) -> bool:
        """Cancels a stream, and returns whether there was one to cancel.

        All of it is erased but the fact of the cancellation, which its owner has yet to learn.
        """
