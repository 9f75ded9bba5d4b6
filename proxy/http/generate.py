"""Serves the route on which an API generates. This one handler serves every API."""

import asyncio
from typing import cast, get_args

from aiohttp import web

from middleware.apis.base import Options
from middleware.errors import invalid
from middleware.request.model import ReasoningField, Request
from proxy.http import auth
from proxy.http.body import json_body
from proxy.http.responses import API
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.reply import Body
from proxy.resumable import owner
from proxy.resumable.stored import StoredRequest
from proxy.service import SERVICE
from proxy.telemetry.logs import LOGGED_LATER, RECORD
from proxy.transport.client import ClientStream


async def generate(http: web.Request) -> web.StreamResponse:
    service, api, record = http.app[SERVICE], http[API], http[RECORD]
    settings = service.settings
    caller = auth.caller_of(http, settings)
    record.session_id = caller.session
    body = (await json_body(http, settings))[1]
    options = Options(settings.reasoning_field, _reasoning_field(http), settings.exact_text, settings.always_usage)
    request = api.decode(body, options)
    record.model, record.stream = request.model, request.stream

    if _asks_to_be_resumable(http, request):
        client, stored = ClientStream(http), StoredRequest(api, body, request, caller.session, record.request_id)
        try:
            error = await owner.start(service, caller, stored, client, record)
        except asyncio.CancelledError:
            http[LOGGED_LATER] = True
            raise
        if error:
            if not client.writes:
                raise error
            client.send(api.stream_error(error))
        await client.drain()
        return client.response

    outlet = ClientStream(http) if request.stream else Body()
    if error := await Exchange(service, caller, api, request, outlet, record).serve():
        raise error
    if isinstance(outlet, Body):
        return web.Response(body=outlet.data, content_type="application/json")
    return outlet.response


def _asks_to_be_resumable(http: web.Request, request: Request) -> bool:
    value = http.headers.get("X-Resumable", "false").strip().lower()
    if value not in ("true", "false"):
        raise invalid("X-Resumable", "must be true or false")
    if value == "true" and not request.stream:
        raise invalid("X-Resumable", 'needs `"stream": true`')
    if value == "true" and http.app[SERVICE].settings.stateless:
        raise invalid("X-Resumable", "needs `--redis` on a proxy with several workers")
    return value == "true"


def _reasoning_field(http: web.Request) -> ReasoningField | None:
    value = http.headers.get("X-Reasoning-Field", "").strip().lower()
    if value and value not in get_args(ReasoningField):
        raise invalid("X-Reasoning-Field", f"must be one of {', '.join(get_args(ReasoningField))}")
    return cast(ReasoningField, value) if value else None
