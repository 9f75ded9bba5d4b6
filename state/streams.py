"""The part of the store that keeps resumable streams."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

LEASE_SECONDS = 5
PAGE = 256  # batches in one read


class Verdict(StrEnum):
    STORED = "stored"
    FENCED = "fenced"  # another proxy owns the stream now
    CANCELLED = "cancelled"
    GONE = "gone"  # erased, evicted or too large


class Status(StrEnum):
    OPEN = "open"
    DONE = "done"
    CANCELLED = "cancelled"
    BROKEN = "broken"  # its owner sent events that it could not store


@dataclass(slots=True)
class Batch:
    """Events, with the journal entries that made them. An empty one only renews its owner's lease."""

    number: int  # the count of batches before it, so that one that is sent again is stored once
    events: bytes = b""
    last_event: int = 0
    journal: bytes = b""
    checkpoint: bytes = b""
    request: bytes = b""  # with the first
    session: str | None = None
    status: Status = Status.OPEN
    lease: float = LEASE_SECONDS


@dataclass(slots=True)
class Receipt:
    verdict: Verdict
    unread_seconds: float = float("inf")  # since anyone last read the stream from the store


@dataclass(slots=True)
class Page:
    events: list[bytes]  # one item for each batch
    batches: int
    last_event: int
    status: Status
    orphaned: bool  # its owner's lease has run out


@dataclass(slots=True)
class Inheritance:
    request: bytes
    checkpoint: bytes
    journals: list[bytes]
    last_event: int


class Streams(Protocol):
    """Any method may raise `Unavailable`."""

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt: ...

    async def read(self, scope: str, name: str, first_batch: int) -> Page | None: ...

    async def claim(self, scope: str, name: str, owner: str) -> Inheritance | None:
        """Makes `owner` the stream's, if it is open and orphaned."""

    async def cancel(self, scope: str, name: str) -> bool:
        """Erases all but the fact of the cancellation, which its owner has yet to learn."""
