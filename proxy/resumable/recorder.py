"""Stores a resumable stream for the proxy that owns it. The client gets an SSE event only once it is in the store."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import Callable

import orjson

from middleware.apis.base import Api
from middleware.errors import ApiError
from middleware.output.journal import Progress
from proxy.caller import Caller
from proxy.resumable.stored import checkpoint_of
from proxy.service import Service
from proxy.transport.client import ClientStream
from state.patience import patiently
from state.store import Unavailable
from state.streams import Batch, Inheritance, Receipt, Status, Verdict

# This is added to the ids of SSE events that were not stored. No stream gets so far, so none can resume from one.
UNSAVED = 10**12
_SPACING = 0.04  # seconds between batches
_BEAT = 0.02  # batches are stored at multiples of this many seconds, so that the store can take many streams' at once
_TICK = 0.5  # seconds between renewals of the lease, when there is nothing to store
_MAX_PENDING = 1 << 20
# These name why a stream is not resumable, in its header, its log line and the metric.
_REASONS = {Verdict.FULL: "scope_full", Verdict.TOO_LARGE: "too_large", Verdict.GONE: "gone"}


class Recorder:
    """Stores a resumable stream's bytes in batches, and then sends them. It outlives the client's connection."""

    def __init__(
        self,
        service: Service,
        caller: Caller,
        api: Api,
        name: str,
        client: ClientStream | None,
        request: Callable[[], bytes] = bytes,
    ) -> None:
        """`request` gives what is stored with the first batch of a new stream."""
        self.name = name
        self.owner = secrets.token_hex(8)
        self.writes = 0
        self.not_resumable: str | None = None  # why the store did not take a batch
        self.tried_store = asyncio.Event()  # this is set once the first batch has been stored, or has failed
        self._service = service
        self._caller = caller
        self._client = client
        self._api = api
        self._request = request
        self._pending = bytearray()
        self._batches = 0
        self._last_event = 0
        self._status = Status.OPEN
        self._disowned = float("-inf")  # when the store was last told that it lacks some events
        self._wake = asyncio.Event()
        self._taken = asyncio.Event()
        self._attended = time.monotonic()  # when someone last read the stream

    @property
    def saving(self) -> bool:
        return self.not_resumable is None

    @property
    def resumable(self) -> bool:
        return self.saving and self._batches > 0

    @property
    def ended(self) -> bool:
        return self._status is Status.DONE

    def inherit(self, inheritance: Inheritance) -> None:
        """Goes on numbering from where the stream's last owner stopped."""
        self._batches, self._last_event = len(inheritance.journals), inheritance.last_event

    def send(self, data: bytes, *, last: bool = False) -> bool:
        self.writes += 1
        self._pending += data
        if last:  # the status goes in the same batch, or a proxy that took over in between would end the stream again
            self._status = Status.DONE
        self._wake.set()
        return len(self._pending) > _MAX_PENDING or (self._client is not None and self._client.congested)

    async def drain(self) -> None:
        while len(self._pending) > _MAX_PENDING or (self._client and self._client.congested):
            self._taken.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SPACING):
                    await self._taken.wait()

    def detach(self) -> None:
        """Notes that the client's own connection is gone."""
        self._client, self._attended = None, time.monotonic()

    def end(self) -> None:
        """Notes that nothing more will be sent."""
        self._status = Status.DONE
        self._wake.set()

    async def run(self, take_progress: Callable[[], Progress], *, needs_reader: bool) -> ApiError | None:
        """Stores batches until the stream is whole in the store, or returns the reason why its generation must stop.

        `take_progress` gives what another proxy would need to go on from the bytes that have been sent here.
        Unless the stream `needs_reader`, it goes on for as long as the store takes its batches.
        """
        while True:
            if not self._wake.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK):
                        await self._wake.wait()
            self._wake.clear()
            if self._pending or self._batches:
                ending = self.ended
                if reason := await self._commit(take_progress):
                    return reason
                self.tried_store.set()
                if self.saving and not needs_reader:
                    self._attended = time.monotonic()
                if ending:
                    return None
            elif self.ended:
                return None
            if self._unattended():
                return await self._abandon(take_progress)
            await asyncio.sleep(_SPACING - time.monotonic() % _BEAT if self.saving and not self.ended else 0)

    async def release(self) -> None:
        """Gives up the lease, so that the next replica need not wait for it."""
        await self._append(Batch(self._batches, lease=0), patient=False)

    def _may_be_stored(self) -> bool:
        """Whether the store may have some of the stream. A first batch that got no answer may still have arrived."""
        return self._batches > 0 or self.not_resumable == "store_unavailable"

    def _unattended(self) -> bool:
        """Whether nobody has read the stream for so long that it should end."""
        grace = self._service.settings.resume_grace if self.resumable else 0
        return self._client is None and time.monotonic() - self._attended >= grace

    async def _commit(self, take_progress: Callable[[], Progress]) -> ApiError | None:
        """Stores the pending bytes as one batch, and passes them to the client. An empty batch renews the lease."""
        events = bytes(self._pending).split(b"\n\n")[:-1]
        batch = Batch(self._batches, last_event=self._last_event + len(events), status=self._status)
        self._pending.clear()
        self._taken.set()
        progress = take_progress() if events else None
        if progress and self.saving:
            batch.events, batch.session = _numbered(events, self._last_event), self._caller.session_name
            batch.journal, batch.checkpoint = orjson.dumps(progress.entries), checkpoint_of(progress)
            batch.request, self._request = self._request(), bytes

        if self.saving:
            receipt = await self._append(batch)
            # With no client waiting here, there is no hurry.
            while receipt is None and self._client is None and not self._unattended():
                await asyncio.sleep(_TICK)
                receipt = await self._append(batch)
            if receipt and receipt.verdict is Verdict.FENCED:
                return ApiError(409, "stream_moved", "Another replica has taken this stream over.")
            if receipt and receipt.verdict is Verdict.CANCELLED:
                return cancelled()
            self.not_resumable = _REASONS.get(receipt.verdict) if receipt else "store_unavailable"
            if receipt and self.saving:
                self._batches += bool(events)
                self._note_reader(receipt.unread_seconds)
        elif self._may_be_stored() and time.monotonic() - self._disowned >= _TICK:  # repeating it also shows a DELETE
            receipt = await self._append(Batch(self._batches, status=Status.BROKEN), patient=False)
            if receipt or self._service.store.available:
                self._disowned = time.monotonic()
            if receipt and receipt.verdict is Verdict.CANCELLED:
                return cancelled()

        if self._client and events:
            await self._deliver(self._client, events, batch)
        self._last_event = batch.last_event
        return None

    async def _deliver(self, client: ClientStream, events: list[bytes], batch: Batch) -> None:
        if self.saving:
            data = batch.events
            if self._batches == 1:
                client.response.headers["X-Stream-Id"] = self.name
        elif self._batches:
            data = _numbered(events, UNSAVED + self._last_event)
        else:
            data = b"\n\n".join([*events, b""])  # it never was resumable
            if not client.writes:
                client.response.headers["X-Not-Resumable"] = self.not_resumable or ""
        client.send(data)
        if not client.response.prepared:
            with contextlib.suppress(ConnectionError):
                await client.open()

    def _note_reader(self, unread_seconds: float) -> None:
        self._attended = max(self._attended, time.monotonic() - unread_seconds)
        if self._client and self._client.congested and unread_seconds < 1:
            self._client.abort()  # the client has moved on, and its old connection would hold the engine back
            self.detach()

    async def _abandon(self, take_progress: Callable[[], Progress]) -> ApiError:
        error = ApiError(410, "stream_abandoned", "Nobody read the stream for `resume_grace` seconds, so it was ended.")
        if self.resumable:
            if not self.ended:
                self.send(self._api.stream_error(error), last=True)
            await self._commit(take_progress)
        return error

    async def _append(self, batch: Batch, *, patient: bool = True) -> Receipt | None:
        append = functools.partial(self._service.store.streams.append, self._caller.scope, self.name, self.owner, batch)
        try:
            return await (patiently(append) if patient else append())
        except Unavailable:
            return None


def cancelled() -> ApiError:
    return ApiError(410, "stream_cancelled", "The stream was cancelled.")


def _numbered(events: list[bytes], before: int) -> bytes:
    """Returns the SSE events joined, each with its `id` line. The first one follows the id `before`."""
    return b"".join([b"id: %d\n%b\n\n" % pair for pair in enumerate(events, before + 1)])
