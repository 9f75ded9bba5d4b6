"""Keeps resumable streams in Redis, where any replica can read them or take them over."""

from collections.abc import Awaitable, Callable
from typing import Any

from state.store import Limits
from state.streams import LEASE_SECONDS, PAGE, Batch, Inheritance, Page, Receipt, Status, Verdict

_MOST_BYTES = 32 << 20  # a larger batch is not sent, since Redis serves nobody else while the script takes it


class RedisStreams:
    """Implements `Streams` with the operations of `script/streams.lua`, which `run` carries out."""

    def __init__(self, run: Callable[..., Awaitable[Any]], limits: Limits) -> None:
        self._run = run
        self._ttl = int(limits.stream_ttl * 1000) or 1
        self._most_bytes = min(limits.scope_bytes, _MOST_BYTES)

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
        arguments = {
            "name": name,
            "owner": owner,
            "number": batch.number,
            "last_event": batch.last_event,
            "session": batch.session or False,
            "status": batch.status,
            "lease": int(batch.lease * 1000),
            "stream_ttl": self._ttl,
            "reader_ttl": LEASE_SECONDS * 1000,
        }
        blobs = batch.events, batch.journal, batch.checkpoint, batch.request
        if sum(map(len, blobs)) > self._most_bytes:
            await self._run(scope, "drop", {"name": name, "owner": owner})
            return Receipt(Verdict.TOO_LARGE)
        verdict, unread = await self._run(scope, "append", arguments, *blobs)
        return Receipt(Verdict(verdict.decode()), unread / 1000)

    async def read(self, scope: str, name: str, first_batch: int) -> Page | None:
        found = await self._run(scope, "read", {"name": name, "first": first_batch, "most": PAGE})
        if not found:
            return None
        events, batches, last_event, status, orphaned = found
        return Page(events, batches, last_event, Status(status.decode()), bool(orphaned))

    async def claim(self, scope: str, name: str, owner: str) -> Inheritance | None:
        """Takes the stream over if it can, and fetches its journal page by page.

        A long journal in one reply would hold Redis up.
        """
        arguments = {"name": name, "owner": owner, "lease": LEASE_SECONDS * 1000, "most": PAGE}
        request, journals = b"", list[bytes]()
        while found := await self._run(scope, "claim", {**arguments, "first": len(journals)}, reply_bytes=_MOST_BYTES):
            given, checkpoint, page, last_event, batches = found
            request = request or given
            journals += page
            if len(journals) >= batches:
                return Inheritance(request, checkpoint, journals, last_event)
        return None

    async def cancel(self, scope: str, name: str) -> bool:
        return bool(await self._run(scope, "cancel", {"name": name, "stream_ttl": self._ttl}))
