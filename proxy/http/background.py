"""Runs background responses. Each is a resumable stream with no client, and a stored response that is still running."""

import time

import orjson
from aiohttp import web

from middleware.apis.responses import RESPONSES
from middleware.apis.responses.decode import ResponsesRequest
from middleware.errors import ApiError, invalid
from middleware.packed import to_json
from middleware.types import Json
from proxy.archive import keeping
from proxy.budget import Hold
from proxy.caller import Caller
from proxy.http import auth
from proxy.http.replies import json_response
from proxy.http.streams import send_stream
from proxy.lifecycle.exchange import whole_size
from proxy.resumable import owner
from proxy.resumable.stored import StoredRequest, stream_name
from proxy.service import SERVICE, Service
from proxy.telemetry.logs import LOGGED_LATER, RECORD
from state.streams import Status

_LOST = {"code": "server_error", "message": "The response's stream was lost before it ended."}
_NO_BATCH = 2**31  # a read from here gives only the stream's state


async def start(http: web.Request, caller: Caller, stored: StoredRequest) -> web.StreamResponse:
    """Starts a response, and replies with it as it is so far, or with its stream."""
    service, request = http.app[SERVICE], stored.request
    assert isinstance(request, ResponsesRequest)
    if not service.settings.store_responses:
        raise invalid("background", "needs a proxy that stores responses (`store_responses`)")
    with Hold(service.budget, whole_size(request)):  # its exchange counts it only once that has begun
        await auth.confirm_key(http, service)  # the request is stored before any engine has seen its key
        added = await keeping.add(
            service.store, caller, request, to_json(request.response), time.monotonic(), running=True
        )
    if not added:
        raise ApiError(
            413, "body_too_large", "This API key's running responses leave no room to store another (`scope_mb`)."
        )
    http[LOGGED_LATER] = True
    try:
        await owner.start_in_background(service, caller, stored, http[RECORD])
    except ApiError:  # nobody has the response's id
        await service.store.responses.delete(caller.scope, request.name)
        raise
    if request.client_streams:
        return await send_stream(http, caller, stream_name(RESPONSES, request.name), 0)
    return json_response({**request.response, "status": "queued"})


async def take_over_or_fail(service: Service, caller: Caller, name: str, response: Json) -> bool:
    """Takes a running response over if its proxy is gone, or fails it if its stream is. Returns whether it ended."""
    stream = stream_name(RESPONSES, name)
    page = await service.store.streams.read(caller.scope, stream, _NO_BATCH)
    if page and page.status is Status.OPEN:
        if page.orphaned and not service.draining and not await auth.engines_refusal(service.pool.backends, caller):
            await owner.take_over(service, caller, RESPONSES, stream)
        return False
    # This changes nothing if the response has just ended properly.
    await _finish(service, caller, name, {**response, "status": "failed", "error": _LOST})
    return True


async def cancel(service: Service, caller: Caller, name: str, response: Json) -> None:
    """Ends a response and its stream, unless it has ended already."""
    if await _finish(service, caller, name, {**response, "status": "cancelled"}):
        await service.store.streams.cancel(caller.scope, stream_name(RESPONSES, name))


async def _finish(service: Service, caller: Caller, name: str, response: Json) -> bool:
    return await service.store.responses.finish(caller.scope, name, orjson.dumps(response))
