"""Keeps resumable streams in this process, where they survive a lost client but not a lost proxy."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from state.local.shelf import Key, Shelf
from state.store import ENTRY_BYTES, OWNED_BYTES, Limits
from state.streams import LEASE_SECONDS, PAGE, PAGE_BYTES, Batch, Inheritance, Page, Receipt, Status, Verdict


@dataclass(slots=True)
class _Stream:
    """Holds a stream's SSE events, with one item of `events` for each batch."""

    events: list[bytes] = field(default_factory=list)
    last_event: int = 0
    status: Status = Status.OPEN
    size: int = ENTRY_BYTES
    read_at: float = float("-inf")
    written_at: float = field(default_factory=time.monotonic)

    def in_use(self) -> bool:
        """Whether the stream is open, or has a reader who has not come back since its last batch."""
        return self.status is Status.OPEN or time.monotonic() - LEASE_SECONDS < self.read_at <= self.written_at


class LocalStreams:
    """Implements `Streams` for the local store.

    No other proxy can take these streams over, so they have no lease, and their requests and journals are not kept.
    """

    def __init__(self, shelf: Shelf, limits: Limits, add_to_session: Callable[[str, Key], None]) -> None:
        self._shelf = shelf
        self._ttl = limits.stream_ttl
        self._limit = limits.scope_bytes
        self._add_to_session = add_to_session
        shelf.is_needed["stream"] = lambda key: shelf.get(key).in_use()
        shelf.admitted.add("stream")

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
        key = scope, "stream", name
        known = self._shelf.get(key)
        stream = known or (_Stream() if batch.request else None)
        if len(batch.events) > self._limit and not (known and known.status is Status.CANCELLED):
            self._shelf.drop(key)
            return Receipt(Verdict.TOO_LARGE)
        if stream is None or stream.status is Status.CANCELLED:
            return Receipt(Verdict.CANCELLED if stream else Verdict.GONE)
        size = ENTRY_BYTES + len(batch.events) + (OWNED_BYTES if batch.session else 0)
        if not known and not self._shelf.admit(key, size):
            return Receipt(Verdict.TOO_LARGE if size > self._limit else Verdict.FULL)
        if batch.number > len(stream.events):  # some earlier batch is missing
            stream.status = Status.BROKEN
            return Receipt(Verdict.GONE)
        if batch.events and batch.number == len(stream.events):  # a batch that is sent again is stored once
            stream.events.append(batch.events)
            stream.last_event = batch.last_event
            stream.size += len(batch.events)
        stream.status, stream.written_at = batch.status, time.monotonic()
        self._shelf.put(key, stream, stream.size, self._ttl)
        if batch.session and not known:
            self._add_to_session(batch.session, key)
        return Receipt(Verdict.STORED if self._shelf.get(key) else Verdict.TOO_LARGE, time.monotonic() - stream.read_at)

    async def read(self, scope: str, name: str, first_batch: int) -> Page | None:
        if (stream := self._shelf.get((scope, "stream", name))) is None:
            return None
        stream.read_at = time.monotonic()
        events = stream.events[first_batch : first_batch + PAGE]
        del events[1 + sum(size < PAGE_BYTES for size in itertools.accumulate(map(len, events))) :]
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
