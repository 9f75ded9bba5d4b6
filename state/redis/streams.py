"""Keeps resumable streams in Redis, where any replica can read them or take them over."""

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any, NamedTuple

import orjson

from state.store import Limits
from state.streams import LEASE_SECONDS, PAGE, Batch, Inheritance, Page, Receipt, Status, Verdict

_MOST_BYTES = 32 << 20  # a larger batch is not sent, since Redis serves nobody else while the script takes it
_GROUP = 64  # the most batches in one run of the script, for the same reason
_MOST_IN_GROUP = 32 << 10  # bytes; a larger batch goes alone


class _Waiting(NamedTuple):
    """Holds a batch that waits for its group. It gets no receipt if it has to go alone after all."""

    name: str
    owner: str
    batch: Batch
    receipt: asyncio.Future[Receipt | None]


class RedisStreams:
    """Implements `Streams` with the operations of `script/streams.lua`, which `run` carries out."""

    def __init__(self, run: Callable[..., Awaitable[Any]], limits: Limits) -> None:
        self._run = run
        self._ttl = int(limits.stream_ttl * 1000) or 1
        self._most_bytes = min(limits.scope_bytes, _MOST_BYTES)
        self._groups: dict[str, list[_Waiting]] = {}  # by scope, the group that has not been sent yet
        self._senders: set[asyncio.Task[None]] = set()

    async def append(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
        """Stores a batch. Small ones that come in one turn of the event loop share a run of the script.

        A run costs both sides several times what a batch in it does.
        """
        size = len(batch.events) + len(batch.journal) + len(batch.checkpoint)
        if batch.request or size > min(_MOST_IN_GROUP, self._most_bytes):
            return await self._append_alone(scope, name, owner, batch)
        group = self._groups.get(scope)
        if group is None or len(group) == _GROUP:
            group = self._groups[scope] = []
            self._senders.add(sender := asyncio.create_task(self._send(scope, group)))
            sender.add_done_callback(self._senders.discard)
        group.append(_Waiting(name, owner, batch, asyncio.get_running_loop().create_future()))
        try:
            return await group[-1].receipt or await self._append_alone(scope, name, owner, batch)
        finally:
            del group  # an error's traceback holds this frame, and the group holds that error

    async def _send(self, scope: str, group: list[_Waiting]) -> None:
        """Stores a group's batches, but for those whose writers have been cancelled, and tells each writer."""
        if self._groups.get(scope) is group:
            del self._groups[scope]
        group = [each for each in group if not each.receipt.done()]
        try:
            for each, receipt in zip(group, await self._append_each(scope, group) if group else (), strict=True):
                if not each.receipt.done():
                    each.receipt.set_result(receipt)
        except Exception as error:
            for each in group:
                if not each.receipt.done():
                    each.receipt.set_exception(copy(error))
        finally:  # the run itself may have been cancelled, as it is when the connection closes
            for each in group:
                each.receipt.cancel()

    async def _append_each(self, scope: str, group: list[_Waiting]) -> list[Receipt | None]:
        batches, blobs = [], list[bytes]()
        for name, owner, batch, _ in group:
            batches.append((name, owner, batch.number, batch.last_event, batch.status, int(batch.lease * 1000)))
            blobs += batch.events, batch.journal, batch.checkpoint
        arguments = {"batches": batches, "stream_ttl": self._ttl}
        receipts = orjson.loads(await self._run(scope, "append_each", arguments, *blobs))
        return [Receipt(Verdict(each[0]), each[1] / 1000) if each else None for each in receipts]

    async def _append_alone(self, scope: str, name: str, owner: str, batch: Batch) -> Receipt:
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
