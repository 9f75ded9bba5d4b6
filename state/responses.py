"""Defines the part of the store that keeps the Responses API's stored responses.

A response has a record of its own, and a *history*, which is the list of items that the model was given. The turns of
a conversation share most of their history, so it is kept as a chain of *segments*. Each segment has some items and
names the segment before it. Its own name is a hash of all the items up to its end, so equal histories are stored once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

RUNNING_SECONDS = 3600  # a running response and its history are not evicted for this long after their last use


@dataclass(frozen=True, slots=True)
class Segment:
    """Holds the items that one history adds to an earlier one."""

    name: str
    parent: str | None
    items: bytes


@dataclass(frozen=True, slots=True)
class NewResponse:
    """Holds all that is needed to store a response."""

    name: str
    record: bytes
    history: Segment  # the last one; if a segment with its name is stored already, that one is used
    running: bool  # `finish` will replace the record
    session: str | None
    began: float  # by `time.monotonic`; the response is not stored if its session was erased since


@dataclass(frozen=True, slots=True)
class StoredResponse:
    record: bytes
    running: bool
    history: list[bytes]  # the items of each segment, oldest first; this is empty unless it was asked for


class Responses(Protocol):
    """Keeps responses for each scope. Any method may raise `Unavailable`.

    `add` and `get` renew a response and all its history, so that the history does not expire first.
    """

    async def longest_known(self, scope: str, names: Sequence[str]) -> int:
        """Returns the index of the last of these segments that is stored with all its history, or -1."""

    async def add(self, scope: str, response: NewResponse) -> bool:
        """Stores a response, and returns whether that worked. Repeating it changes nothing.

        It does not work if the parent of its segment is gone, its session was erased, or there is no room for it
        beside the running ones.
        """

    async def finish(self, scope: str, name: str, record: bytes) -> bool:
        """Replaces the record of a running response, which is then no longer running. Returns whether there was one."""

    async def get(self, scope: str, name: str, *, history: bool = False) -> StoredResponse | None:
        """Returns a response, or None if it is missing or if any of a history that was asked for is."""

    async def record(self, scope: str, name: str) -> bytes | None:
        """Returns a response's record, and renews only that. A request may ask for hundreds that share one history."""

    async def delete(self, scope: str, name: str) -> bool:
        """Deletes a response, with the segments that no other response needs. Returns whether there was one."""
