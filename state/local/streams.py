"""Keeps resumable streams in this process, where they survive a lost client but not a lost proxy."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from state.local.shelf import Key, Shelf
from state.store import ENTRY_BYTES
from state.streams import PAGE, Batch, Inheritance, Page, Receipt, Status, Verdict


@dataclass(slots=True)
class _Stream:
    """Holds a stream's SSE events, with one item of `events` for each batch."""

    events: list[bytes] = field(default_factory=list)
    last_event: int = 0
    status: Status = Status.OPEN
    size: int = ENTRY_BYTES
    read_at: float = float("-inf")


class LocalStreams:
    """Implements `Streams` for the local store.

    No other proxy can take these streams over, so they have no lease, and their requests and journals are not kept.
    """

    def __init__(self, shelf: Shelf, ttl: float, add_to_session: Callable[[str, Key], None]) -> None:
        self._shelf = shelf
        self._ttl = ttl
        self._add_to_session = add_to_session

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
        key = scope, "stream", name
        known = self._shelf.get(key)
        stream = known or (_Stream() if batch.request else None)
        if stream is None or stream.status is Status.CANCELLED:
            return Receipt(Verdict.CANCELLED if stream else Verdict.GONE)
        if batch.number > len(stream.events):  # some earlier batch is missing
            stream.status = Status.BROKEN
            return Receipt(Verdict.GONE)
        if batch.events and batch.number == len(stream.events):  # a batch that is sent again is stored once
            stream.events.append(batch.events)
            stream.last_event = batch.last_event
            stream.size += len(batch.events)
        stream.status = batch.status
        self._shelf.put(key, stream, stream.size, self._ttl)
        if batch.session and not known:
            self._add_to_session(batch.session, key)
        return Receipt(Verdict.STORED if self._shelf.get(key) else Verdict.GONE, time.monotonic() - stream.read_at)

    async def read(self, scope: str, name: str, first_batch: int) -> Page | None:
        if (stream := self._shelf.get((scope, "stream", name))) is None:
            return None
        stream.read_at = time.monotonic()
        events = stream.events[first_batch : first_batch + PAGE]
        return Page(events, len(stream.events), stream.last_event, stream.status, orphaned=False)

    async def claim(self, scope: str, name: str, owner: str) -> Inheritance | None:
        return None

    async def cancel(self, scope: str, name: str) -> bool:
        stream = self._shelf.get((scope, "stream", name))
        if stream is None or stream.status is Status.CANCELLED:
            return False
        # Dropping it unties it from its session, so that the owner still learns of the cancellation after an erasure.
        self._shelf.drop((scope, "stream", name))
        self._shelf.put((scope, "stream", name), _Stream(status=Status.CANCELLED), ENTRY_BYTES, self._ttl)
        return True
