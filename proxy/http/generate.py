"""Serves the route on which an API generates. This one handler serves every API."""

import asyncio
import secrets
from dataclasses import replace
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
from proxy.budget import Hold
from proxy.caller import Caller
from proxy.http import auth, background
from proxy.http.body import Received, json_body
from proxy.http.relay import Relayed, relay
from proxy.http.replies import API, json_response, send_whole
from proxy.lifecycle.counting import count_prompt
from proxy.lifecycle.exchange import Exchange, whole_size
from proxy.lifecycle.reply import Body, Outlet
from proxy.resumable import owner
from proxy.resumable.stored import StoredRequest
from proxy.service import SERVICE
from proxy.telemetry.logs import LOGGED_LATER, RECORD
from proxy.transport.client import ClientStream

PACKED_FROM = 32 << 10  # a smaller body stays parsed, which is quicker


async def generate(http: web.Request) -> web.StreamResponse:
    caller, decoded = await _read(http)
    if isinstance(decoded, Relayed):
        return await relay(http, caller, http[API].route, decoded)
    if decoded.background:
        return await background.start(http, caller, decoded)
    if _asks_to_be_resumable(http, decoded.request):
        return await _stream_resumably(http, caller, decoded)
    outlet = ClientStream(http) if decoded.request.stream else Body()
    await _serve(http, caller, decoded.request, outlet)
    if isinstance(outlet, Body):
        return await send_whole(http, outlet.data, {"Content-Type": "application/json"})
    return outlet.response


async def count_tokens(http: web.Request) -> web.StreamResponse:
    """Replies with the size of the prompt that `generate` would make of the same request."""
    service = http.app[SERVICE]
    caller, request, relayed = await _read_to_count(http)
    with Hold(service.budget, whole_size(request) + len(relayed.raw)):
        await auth.confirm_key(http, service)  # an engine's /tokenize asks for no key
        tokens = await count_prompt(service, caller, request, http[RECORD])
    if tokens is None:
        return await relay(http, caller, f"{http[API].route}/count_tokens", relayed)
    return json_response({"input_tokens": tokens})


async def _serve(http: web.Request, caller: Caller, request: Request, outlet: Outlet) -> None:
    service = http.app[SERVICE]
    outlet = keeping(outlet, service.store, caller, request)
    if error := await Exchange(service, caller, http[API], request, outlet, http[RECORD]).serve():
        raise error


async def _read(http: web.Request) -> tuple[Caller, StoredRequest | Relayed]:
    """Returns the caller in its session, and its request. The parsed body is freed when this returns."""
    caller = _caller_of(http)
    async with json_body(http) as received:
        caller = _in_conversation(http, caller, received.body)
        if field := http[API].engine_only(received.body):
            _check_relay(http, received.body, field)
            return caller, Relayed.of(http, caller, received)
        return caller, await _decode(http, caller, received)


async def _read_to_count(http: web.Request) -> tuple[Caller, Request, Relayed]:
    caller = _caller_of(http)
    async with json_body(http) as received:
        caller = _in_conversation(http, caller, received.body)
        return caller, (await _decode(http, caller, received)).request, Relayed.of(http, caller, received)


def _caller_of(http: web.Request) -> Caller:
    caller = auth.caller_of(http, http.app[SERVICE].settings)
    http[RECORD].session_id = caller.session
    return caller


def _in_conversation(http: web.Request, caller: Caller, body: Json) -> Caller:
    caller = auth.in_conversation(caller, http[API].conversation_ids(http.headers, body))
    http[RECORD].session_id = caller.session
    return caller


async def _decode(http: web.Request, caller: Caller, received: Received) -> StoredRequest:
    """Decodes a body, once all that it needs from the store has been fetched. A large one is packed."""
    service, api, record = http.app[SERVICE], http[API], http[RECORD]
    settings, store, body, history = service.settings, service.store, received.body, list[Json]()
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
        restore=_flag(http, "X-Restore-Thinking", default=True),
        preset=alias.preset if (alias := settings.alias_for(body.get("model"))) else None,
    )
    request = replace(api.decode(body, options), size=received.size)
    record.model, record.stream = request.model, bool(coerced(body.get("stream"), bool))
    record.alias = alias.name if alias else None
    caller.check_model(request.model, request.view.alias)
    decoded = StoredRequest(api, body, options, request, caller.session, record.request_id, history)
    if len(received.raw) > PACKED_FROM or history or body is not received.body:  # stored items may be of any size
        storable = decoded.background or "X-Resumable" in http.headers
        decoded = decoded.packed(service.budget.new_packer(), storable=storable)
    if decoded.request.packer or request.n > 1:  # it may need more than its body showed
        received.hold.resize(whole_size(decoded.request))
    return decoded


def _check_relay(http: web.Request, body: Json, field: str) -> None:
    """Raises unless a request may be left to the engine's own route, which its `field` needs."""
    path = http[API].route
    if http[API] is RESPONSES and ids.name_in(body.get("previous_response_id")):
        raise invalid(
            "previous_response_id", f"names a response that only the proxy has, but `{field}` needs the engine"
        )
    if not http.app[SERVICE].settings.relay_fallback:
        message = f"`{field}` needs the engine's own {path}, which this proxy does not relay (`relay_fallback`)."
        raise ApiError(400, "needs_engine", message, param=field)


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
    if not _flag(http, "X-Resumable", default=False):
        return False
    if not request.stream:
        raise invalid("X-Resumable", 'needs `"stream": true`')
    if http.app[SERVICE].settings.stateless:
        raise invalid("X-Resumable", "needs `--redis` on a proxy with several workers")
    return True


def _reasoning_field(http: web.Request) -> ReasoningField | None:
    value = http.headers.get("X-Reasoning-Field", "").strip().lower()
    if value and value not in get_args(ReasoningField):
        raise invalid("X-Reasoning-Field", f"must be one of {', '.join(get_args(ReasoningField))}")
    return cast(ReasoningField, value) if value else None


def _flag(http: web.Request, header: str, *, default: bool) -> bool:
    if header not in http.headers:
        return default
    value = http.headers[header].strip().lower()
    if value not in ("true", "false"):
        raise invalid(header, "must be true or false")
    return value == "true"
