"""The routes that are passed through as they are."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from backends import errors
from backends.client import EngineClient
from middleware.errors import ApiError
from middleware.writer import frame
from proxy import access, inbound
from proxy.logs import RECORD
from proxy.service import SERVICE

_RETURNED = ("Content-Type", "Cache-Control", "Retry-After")
_MAX_WHOLE = 1 << 30


def relay_to(path: str) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    """The engine gets `path`, never the client's spelling of it."""

    async def relay(http: web.Request) -> web.StreamResponse:
        service, record = http.app[SERVICE], http[RECORD]
        backend, raw = service.backend, None
        if http.method == "POST":
            raw, body = await inbound.json_body(http, service.settings)
            record.model = body["model"] if isinstance(body.get("model"), str) else None
        record.backend = backend.url
        headers = access.caller_of(http, service.settings).headers_for(backend)
        upstream = await backend.client.open(path, raw, headers)
        try:
            return await _pass_on(http, upstream, backend.client)
        finally:
            upstream.close()

    return relay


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
        await response.write((b"" if between_events else b"\n\n") + b"event: error\n" + frame(error.body()))
    return response


async def _next(upstream: aiohttp.ClientResponse, silence: float) -> bytes:
    try:
        async with asyncio.timeout(silence):
            return await upstream.content.readany()
    except TimeoutError:
        raise errors.silent(silence) from None
    except aiohttp.ClientError:
        raise errors.lost() from None
