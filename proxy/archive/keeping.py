"""Stores a response before its client sees the end of it, since the next request may reach any replica at once."""

import asyncio
import contextlib
import time

from middleware.apis.responses.decode import ResponsesRequest
from middleware.apis.responses.encode import response_in
from middleware.apis.responses.history import History
from middleware.packed import unpacked
from middleware.request.model import Request
from proxy.caller import Caller
from proxy.lifecycle.reply import Outlet
from state.patience import patiently
from state.responses import NewResponse, Segment
from state.store import Rejected, Store, Unavailable

# The store walks a whole chain of segments in one step. So after this many items, a history is stored whole again.
_LONGEST_CHAIN = 1000
_PATIENCE, _PAUSE = 60, 0.25  # a background response waits for a minute if the store is down when it ends


def keeping(outlet: Outlet, store: Store, caller: Caller, request: Request) -> Outlet:
    """Returns an outlet that also stores the reply, if the request is one whose reply is stored."""
    if isinstance(request, ResponsesRequest) and request.store:
        return _Keeper(outlet, store, caller, request)
    return outlet


async def add(
    store: Store, caller: Caller, request: ResponsesRequest, record: bytes, began: float, *, running: bool = False
) -> bool:
    """Stores a response with those of its input items that are not stored yet. Returns whether that worked."""
    history, session = History(unpacked(request.items), caller.session_name), caller.session_name
    names, last = history.names, len(history.names) - 1

    async def add_after(known: int) -> bool:
        segment = Segment(names[last], names[known - 1] if known else None, history.items_from(known))
        response = NewResponse(request.name, record, segment, running, session, began)
        return await patiently(lambda: store.responses.add(caller.scope, response))

    first = last - last % _LONGEST_CHAIN
    earlier = names[first:last]
    found = await patiently(lambda: store.responses.longest_known(caller.scope, earlier)) if earlier else -1
    # The earlier segment may be evicted between the two steps.
    return (found >= 0 and await add_after(first + found + 1)) or await add_after(0)


class _Keeper:
    """Passes bytes to another outlet, but holds the last ones back until the response in them is stored."""

    def __init__(self, outlet: Outlet, store: Store, caller: Caller, request: ResponsesRequest) -> None:
        self._outlet = outlet
        self._store = store
        self._caller = caller
        self._request = request
        self._began = time.monotonic()
        self._last: bytes | None = None

    @property
    def writes(self) -> int:
        return self._outlet.writes

    def send(self, data: bytes, *, last: bool = False) -> bool:
        if not last:
            return self._outlet.send(data)
        self._last = data
        return True

    async def drain(self) -> None:
        if (data := self._last) is not None:
            self._last = None
            with contextlib.suppress(Unavailable):  # the reply is complete, so it is not failed for its storage
                await self._keep(response_in(data, streamed=self._request.stream))
            self._outlet.send(data, last=True)
        await self._outlet.drain()

    async def _keep(self, record: bytes) -> None:
        if self._request.background:  # it was added when it began, and may have been cancelled or deleted since
            await self._finish(record)
        else:
            await add(self._store, self._caller, self._request, record, self._began)

    async def _finish(self, record: bytes) -> None:
        """Waits for the store if it must, since a client that polls gets the response in no other way."""
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            try:
                await patiently(lambda: self._store.responses.finish(self._caller.scope, self._request.name, record))
            except Rejected:  # the store is well, so waiting would not help
                return
            except Unavailable:
                await asyncio.sleep(_PAUSE)
            else:
                return
