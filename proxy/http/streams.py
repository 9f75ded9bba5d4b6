"""GET and DELETE /v1/streams/{id}: any replica serves the rest of a resumable stream."""

import asyncio
import re
import time

from aiohttp import web

from middleware.apis.chat.encode import DONE, frame
from middleware.errors import ApiError, invalid
from proxy.caller import Caller
from proxy.http import auth
from proxy.http.responses import json_response
from proxy.resumable import owner
from proxy.resumable.recorder import cancelled
from proxy.service import SERVICE, Service, shutting_down
from proxy.telemetry.logs import RECORD, as_api_error
from proxy.transport.client import ClientStream
from state.store import Unavailable
from state.streams import Page, Status

_POLL = 0.05
_PATIENCE = 10  # seconds for which a reader waits for Redis to come back


async def get_stream(request: web.Request) -> web.StreamResponse:
    service, (caller, name) = request.app[SERVICE], await _reader(request)
    given = request.headers.get("Last-Event-ID", "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,18}", given):
        raise invalid("Last-Event-ID", "must be the id of one of the stream's events")
    seen, page = int(given), await service.store.streams.read(caller.scope, name, 0)
    if page is None or page.status is Status.CANCELLED:
        raise _not_found()
    if seen > page.last_event or page.status is Status.BROKEN:
        raise _not_resumable()
    if seen == page.last_event and page.status is Status.DONE:
        return web.Response(status=204)

    spout = ClientStream(request)
    spout.response.headers["X-Stream-Id"] = name
    await spout.open()
    try:
        await _follow(service, caller, name, page, seen, spout)
    except (ApiError, Unavailable) as error:
        spout.send(frame(as_api_error(error, request[RECORD]).body()) + DONE)
    await spout.drain()
    return spout.response


async def delete_stream(request: web.Request) -> web.Response:
    caller, name = await _reader(request)
    if not await request.app[SERVICE].store.streams.cancel(caller.scope, name):
        raise _not_found()
    return json_response({"id": name, "object": "stream", "deleted": True})


async def _follow(service: Service, caller: Caller, name: str, page: Page, seen: int, spout: ClientStream) -> None:
    batches = 0
    while True:
        batches += len(page.events)
        for events in page.events:
            if rest := _after(events, seen):
                spout.send(rest)
        await spout.drain()
        if batches >= page.batches:
            if page.status is Status.CANCELLED:
                raise cancelled()
            if page.status is Status.BROKEN or batches > page.batches:  # Redis has gone back to an older copy
                raise _not_resumable()
            if page.status is Status.DONE:
                return
            if page.orphaned and not service.draining:
                await owner.take_over(service, caller, name)
            await asyncio.sleep(_POLL)
        if service.leaving.is_set() or (page.orphaned and service.draining):
            raise shutting_down()
        page = await _next_page(service, caller, name, batches)


async def _next_page(service: Service, caller: Caller, name: str, first_batch: int) -> Page:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            page = await service.store.streams.read(caller.scope, name, first_batch)
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_POLL)
            continue
        if page is None:
            raise _not_resumable()
        return page


def _after(events: bytes, seen: int) -> bytes:
    """A batch's events are numbered in order."""
    skipped = seen + 1 - int(events[len(b"id: ") : events.index(b"\n")])
    return events if skipped <= 0 else b"\n\n".join(events.split(b"\n\n")[skipped:])


async def _reader(request: web.Request) -> tuple[Caller, str]:
    """Callers with no key may read too: unlike a session's name, a stream's cannot be guessed."""
    service, name = request.app[SERVICE], request.match_info["id"]
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise _not_found()
    await auth.confirm_key(request, service)
    return auth.caller_of(request, service.settings), name


def _not_found() -> ApiError:
    return ApiError(404, "stream_not_found", "There is no such stream for this key. It may have expired.")


def _not_resumable() -> ApiError:
    return ApiError(410, "stream_not_resumable", "Part of the stream was not stored, so it cannot be resumed.")
