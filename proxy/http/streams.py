"""Serves GET and DELETE /v1/streams/{id}, with which any replica resumes or cancels a resumable stream."""

import asyncio
import re
import time

from aiohttp import web

from middleware.apis.base import Api
from middleware.errors import ApiError, invalid
from proxy.caller import Caller
from proxy.http import auth
from proxy.http.replies import API, json_response
from proxy.resumable import owner
from proxy.resumable.recorder import cancelled
from proxy.resumable.stored import api_of_stream
from proxy.service import SERVICE, Service, shutting_down
from proxy.telemetry.logs import RECORD, as_api_error
from proxy.transport.client import ClientStream
from state.store import Unavailable
from state.streams import Page, Status

_POLL = 0.05
_PATIENCE = 10  # seconds for which a reader waits for Redis to come back


async def get_stream(request: web.Request) -> web.StreamResponse:
    caller, name = await _reader(request)
    given = request.headers.get("Last-Event-ID", "").strip() or "0"
    if not re.fullmatch(r"[0-9]{1,18}", given):
        raise invalid("Last-Event-ID", "must be the id of one of the stream's events")
    return await send_stream(request, caller, name, int(given))


async def send_stream(request: web.Request, caller: Caller, name: str, seen: int) -> web.StreamResponse:
    """Replies with all of a stream but its first `seen` SSE events."""
    service = request.app[SERVICE]
    page = await service.store.streams.read(caller.scope, name, 0)
    if page is None or page.status is Status.CANCELLED:
        raise _not_found()
    if seen > page.last_event or page.status is Status.BROKEN:
        raise _not_resumable()
    if seen == page.last_event and page.status is Status.DONE:
        return web.Response(status=204)

    client = ClientStream(request)
    client.response.headers["X-Stream-Id"] = name
    await client.open()
    try:
        await _follow(service, caller, request[API], name, page, seen, client)
    except (ApiError, Unavailable) as error:
        client.send(request[API].stream_error(as_api_error(error, request[RECORD])))
    await client.drain()
    return client.response


async def delete_stream(request: web.Request) -> web.Response:
    caller, name = await _reader(request)
    if not await request.app[SERVICE].store.streams.cancel(caller.scope, name):
        raise _not_found()
    return json_response({"id": name, "object": "stream", "deleted": True})


async def _follow(
    service: Service, caller: Caller, api: Api, name: str, page: Page, seen: int, client: ClientStream
) -> None:
    """Sends the SSE events after the id `seen` until the stream ends, and takes it over if its owner is gone."""
    batches = 0
    while True:
        batches += len(page.events)
        for events in page.events:
            if rest := _after(events, seen):
                client.send(rest)
        await client.drain()
        if batches >= page.batches:
            if page.status is Status.CANCELLED:
                raise cancelled()
            if page.status is Status.BROKEN or batches > page.batches:  # Redis has gone back to an older copy
                raise _not_resumable()
            if page.status is Status.DONE:
                return
            if page.orphaned and not service.draining:
                if error := await auth.engines_refusal(service.pool.backends, caller):
                    raise error  # a takeover would only end the stream with this error, for good
                await owner.take_over(service, caller, api, name)
            await asyncio.sleep(_POLL)
        if service.leaving.is_set() or (page.orphaned and service.draining):
            raise shutting_down()
        page = await _next_page(service, caller, name, batches)


async def _next_page(service: Service, caller: Caller, name: str, first_batch: int) -> Page:
    """Reads on from a batch, and waits for a while if the store is down."""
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
    """Returns the SSE events of a batch that come after the id `seen`. They are numbered in order."""
    skipped = seen + 1 - int(events[len(b"id: ") : events.index(b"\n")])
    return events if skipped <= 0 else b"\n\n".join(events.split(b"\n\n")[skipped:])


async def _reader(request: web.Request) -> tuple[Caller, str]:
    """Returns the caller and the stream's name. Callers with no key may read too, as the name cannot be guessed."""
    service, name = request.app[SERVICE], request.match_info["id"]
    if (api := api_of_stream(name)) is None:
        raise _not_found()
    request[API] = api
    await auth.confirm_key(request, service)
    return auth.caller_of(request, service.settings), name


def _not_found() -> ApiError:
    return ApiError(404, "stream_not_found", "There is no such stream for this API key. It may have expired.")


def _not_resumable() -> ApiError:
    return ApiError(410, "stream_not_resumable", "Part of the stream was not stored, so it cannot be resumed.")
