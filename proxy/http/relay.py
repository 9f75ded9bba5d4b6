"""Serves the routes that are passed to an engine as they are."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from backends import errors
from backends.backend import Backend
from backends.client import EngineClient
from middleware.apis.relayed import error_event
from middleware.errors import ApiError
from middleware.types import Json
from proxy.caller import Caller
from proxy.http import auth
from proxy.http.body import json_body
from proxy.http.replies import IS_RELAYED
from proxy.lifecycle.routing import affinity_of
from proxy.service import SERVICE
from proxy.telemetry.logs import RECORD

_RETURNED = ("Content-Type", "Cache-Control", "Retry-After")
_MAX_WHOLE = 1 << 30


def relay_to(path: str) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    """Returns the handler for one route. The engine gets `path`, never the path as the client wrote it."""

    async def handle(http: web.Request) -> web.StreamResponse:
        settings = http.app[SERVICE].settings
        caller = auth.caller_of(http, settings)
        return await relay(http, caller, path, *await json_body(http, settings))

    return handle


async def relay(http: web.Request, caller: Caller, path: str, raw: bytes, body: Json) -> web.StreamResponse:
    """Sends a request's body to an engine, and the engine's reply to the client."""
    service, record = http.app[SERVICE], http[RECORD]
    http[IS_RELAYED], record.model = True, body["model"] if isinstance(body.get("model"), str) else None
    affinity, unreachable = affinity_of(caller, body.get("messages")) or record.request_id.encode(), set[Backend]()
    while True:
        backend = await service.pool.choose(record.model, affinity, caller.credential, unreachable)
        record.backend = backend.url
        backend.load += 1
        try:
            with contextlib.closing(await backend.client.open(path, raw, caller.headers_for(backend))) as upstream:
                return await _pass_on(http, upstream, backend.client)
        except errors.Unreachable:
            backend.set_health(False)
            unreachable.add(backend)
        finally:
            backend.load -= 1


async def _pass_on(http: web.Request, upstream: aiohttp.ClientResponse, client: EngineClient) -> web.StreamResponse:
    headers = {name: upstream.headers[name] for name in _RETURNED if name in upstream.headers}
    if upstream.content_type != "text/event-stream":
        return web.Response(status=upstream.status, headers=headers, body=await client.read(upstream, _MAX_WHOLE))
    response = web.StreamResponse(status=upstream.status, headers={**headers, "X-Accel-Buffering": "no"})
    await response.prepare(http)
    between_events = True
    try:
        while data := await _next(upstream, client.silence):
            between_events = data.endswith(b"\n\n")
            await response.write(data)
    except ApiError as error:
        http[RECORD].error = error.code
        await response.write(error_event(error, inside_event=not between_events))
    return response


async def _next(upstream: aiohttp.ClientResponse, silence: float) -> bytes:
    try:
        async with asyncio.timeout(silence):
            return await upstream.content.readany()
    except TimeoutError:
        raise errors.Silent(silence) from None
    except aiohttp.ClientError:
        raise errors.ConnectionLost() from None
