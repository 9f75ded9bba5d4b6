"""Serves the route on which an API generates. This one handler serves every API."""

import asyncio
import secrets
from typing import cast, get_args

from aiohttp import web

from middleware.apis.base import Options
from middleware.apis.responses import RESPONSES, ids
from middleware.apis.seal import NO_SEAL
from middleware.errors import ApiError, invalid
from middleware.request.coercion import coerced
from middleware.request.model import ReasoningField, Request
from middleware.types import Json
from proxy.archive.keeping import keeping
from proxy.archive.references import References
from proxy.caller import Caller
from proxy.http import auth, background
from proxy.http.body import json_body
from proxy.http.relay import relay
from proxy.http.replies import API, json_response
from proxy.lifecycle.counting import count_prompt
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.reply import Body
from proxy.resumable import owner
from proxy.resumable.stored import StoredRequest
from proxy.service import SERVICE
from proxy.telemetry.logs import LOGGED_LATER, RECORD
from proxy.transport.client import ClientStream


async def generate(http: web.Request) -> web.StreamResponse:
    service, api, record = http.app[SERVICE], http[API], http[RECORD]
    caller, raw, body = await _receive(http)
    if field := api.engine_only(body):
        return await _leave_to_engine(http, caller, api.route, raw, body, field)
    decoded = await _decode(http, caller, body)
    request = decoded.request
    if decoded.background:
        return await background.start(http, caller, decoded)
    if _asks_to_be_resumable(http, request):
        return await _stream_resumably(http, caller, decoded)

    outlet = ClientStream(http) if request.stream else Body()
    exchange = Exchange(service, caller, api, request, keeping(outlet, service.store, caller, request), record)
    if error := await exchange.serve():
        raise error
    if isinstance(outlet, Body):
        return web.Response(body=outlet.data, content_type="application/json")
    return outlet.response


async def count_tokens(http: web.Request) -> web.StreamResponse:
    """Replies with the size of the prompt that `generate` would make of the same request."""
    caller, raw, body = await _receive(http)
    await auth.confirm_key(http, http.app[SERVICE])  # an engine's /tokenize asks for no key
    request = (await _decode(http, caller, body)).request
    if (tokens := await count_prompt(http.app[SERVICE], caller, request, http[RECORD])) is None:
        return await relay(http, caller, f"{http[API].route}/count_tokens", raw, body)
    return json_response({"input_tokens": tokens})


async def _receive(http: web.Request) -> tuple[Caller, bytes, Json]:
    """Returns the caller in its session, and the body both as bytes and parsed."""
    settings, record = http.app[SERVICE].settings, http[RECORD]
    caller = auth.caller_of(http, settings)
    record.session_id = caller.session
    raw, body = await json_body(http, settings)
    caller = auth.in_conversation(caller, http[API].conversation_ids(http.headers, body))
    record.session_id = caller.session
    return caller, raw, body


async def _decode(http: web.Request, caller: Caller, body: Json) -> StoredRequest:
    """Decodes a body, once all that it needs from the store has been fetched."""
    service, api, record = http.app[SERVICE], http[API], http[RECORD]
    settings, store, history = service.settings, service.store, list[Json]()
    if api is RESPONSES:
        stored = References(None if settings.stateless else store.responses, caller.scope, settings.max_body_mb << 20)
        history, body = await stored.earlier_items(body), await stored.with_items_looked_up(body)
    options = Options(
        settings.reasoning_field,
        _reasoning_field(http),
        settings.exact_text,
        settings.always_usage,
        reply_id=secrets.token_hex(16),
        seal=await service.seals.for_scope(caller.scope) if api.seals_thinking else NO_SEAL,
        may_store=settings.store_responses and store.available,
        raw_thinking=settings.responses_thinking == "content",
        history=history,
    )
    request = api.decode(body, options)
    record.model, record.stream = request.model, bool(coerced(body.get("stream"), bool))
    return StoredRequest(api, body, options, request, caller.session, record.request_id)


async def _leave_to_engine(
    http: web.Request, caller: Caller, path: str, raw: bytes, body: Json, field: str
) -> web.StreamResponse:
    if http[API] is RESPONSES and ids.name_in(body.get("previous_response_id")):
        raise invalid("previous_response_id", f"is unknown to the engine, which `{field}` needs")
    if not http.app[SERVICE].settings.relay_fallback:
        message = f"`{field}` needs the engine's own {path}, which this proxy does not relay (`relay_fallback`)."
        raise ApiError(400, "needs_engine", message, param=field)
    return await relay(http, caller, path, raw, body)


async def _stream_resumably(http: web.Request, caller: Caller, stored: StoredRequest) -> web.StreamResponse:
    client = ClientStream(http)
    try:
        error = await owner.start(http.app[SERVICE], caller, stored, client, http[RECORD])
    except asyncio.CancelledError:
        http[LOGGED_LATER] = True
        raise
    if error:
        if not client.writes:
            raise error
        client.send(stored.api.stream_error(error))
    await client.drain()
    return client.response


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
