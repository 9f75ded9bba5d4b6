"""Serves the routes that are passed to an engine as they are."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

import aiohttp
from aiohttp import web

from backends import errors
from backends.backend import Backend
from backends.client import EngineClient
from middleware.apis.relayed import error_event
from middleware.errors import ApiError, invalid
from middleware.packed import Packed, to_tight_json
from proxy.budget import PER_STREAM, Hold
from proxy.caller import Caller
from proxy.config.policy import policy_for
from proxy.config.settings import Settings
from proxy.http import auth
from proxy.http.body import Received, json_body
from proxy.http.replies import IS_RELAYED, send_whole
from proxy.lifecycle.attempts import Attempts, affinity_of
from proxy.service import SERVICE
from proxy.telemetry.logs import RECORD
from proxy.telemetry.tracing.base import NO_LEG, RequestSpan

_RETURNED = ("Content-Type", "Cache-Control", "Retry-After")
_GENERATING = ("/v1/completions", "/v1/responses", "/v1/messages")
_MAX_WHOLE = 1 << 30


@dataclass(frozen=True, slots=True)
class Relayed:
    """Holds a body that is to be relayed, and the little that is needed of its parsed form."""

    raw: bytes
    model: str | None
    affinity: bytes
    alias: str | None  # the name that the client asked for, if that is an alias
    max_tokens: int | None

    @classmethod
    def of(cls, http: web.Request, caller: Caller, received: Received) -> Self:
        """Returns the request as the engine is to get it, which is with the model's own name in place of an alias."""
        raw, body = received.raw, received.body
        asked = model = body["model"] if isinstance(body.get("model"), str) else None
        if alias := http.app[SERVICE].settings.alias_for(model):
            if alias.overrides and http.path.rstrip("/") in _GENERATING:
                raise invalid(
                    "model", "is an alias with overrides, which cannot apply to a request that is only relayed"
                )
            raw, model, http[RECORD].alias = to_tight_json({**body, "model": alias.model}), alias.model, alias.name
        asked, limit = asked if alias else None, body.get("max_tokens")
        caller.check_model(model, asked)
        return cls(raw, model, affinity_of(caller, body.get("messages")), asked, limit if type(limit) is int else None)


def relay_to(path: str) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    """Returns the handler for one route. The engine gets `path`, never the path as the client wrote it."""

    async def read(http: web.Request, caller: Caller) -> Relayed:
        async with json_body(http) as received:
            return Relayed.of(http, caller, received)

    async def handle(http: web.Request) -> web.StreamResponse:
        caller = auth.caller_of(http, http.app[SERVICE].settings)
        return await relay(http, caller, path, await read(http, caller))

    return handle


async def relay(http: web.Request, caller: Caller, path: str, relayed: Relayed) -> web.StreamResponse:
    """Sends a request's body to an engine, and the engine's reply to the client."""
    with Hold(http.app[SERVICE].budget, PER_STREAM + len(relayed.raw)):
        return await _relay(http, caller, path, relayed)


async def _relay(http: web.Request, caller: Caller, path: str, relayed: Relayed) -> web.StreamResponse:
    service, record = http.app[SERVICE], http[RECORD]
    http[IS_RELAYED], record.model = True, relayed.model
    affinity = relayed.affinity or record.request_id.encode()
    with contextlib.closing(Attempts(service, caller, affinity, record, record.model)) as attempts:
        backend, upstream = await _open(service.settings, attempts, caller, path, relayed, record.span)
        with contextlib.closing(upstream):
            # The reply cannot move any more, but an engine that hangs after its headers must still be ejected.
            async with attempts.watching(len(relayed.raw), may_move=lambda: False):
                return await _pass_on(http, upstream, backend.client)


async def _open(
    settings: Settings, attempts: Attempts, caller: Caller, path: str, relayed: Relayed, span: RequestSpan
) -> tuple[Backend, aiohttp.ClientResponse]:
    """Returns the beginning of a reply. If a backend fails before that, another is tried as it is for a chat."""
    backend, raw = await attempts.choose(), relayed.raw
    while True:
        failure: errors.BackendFailed
        upstream, leg = None, NO_LEG
        try:
            # A whole reply takes as long as its generation, so only a backend that fails a test is taken to hang.
            async with attempts.watching(len(raw)):
                await _check_limits(settings, backend, caller, path, relayed)
                leg = span.leg(backend.url, path, {"model": relayed.model})
                upstream = await backend.client.open(path, Packed([raw]), leg.headers(caller.headers_for(backend)))
        except errors.BackendFailed as error:
            leg.end(error)
            if not attempts.give_up_on(backend, failure := error):
                raise
        else:
            leg.note_status(upstream.status)
            if upstream.status == 200 and not path.endswith("tokenize"):  # that shows nothing of the model
                attempts.note_served()
                backend.client.heard |= upstream.content_type != "text/event-stream"  # a stream has only begun
            if upstream.status < 500 and upstream.status != 429:
                return backend, upstream
            if not attempts.give_up_on(backend, failure := errors.EngineFailed(upstream.status, {})):
                return backend, upstream
        with contextlib.ExitStack() as refused:
            if upstream is not None:
                refused.callback(upstream.close)
            try:
                failed, backend = backend, await attempts.choose()
            except ApiError:
                if upstream is None:
                    raise failure from None
                refused.pop_all()
                return backend, upstream
        attempts.note_moved(failed, failure)


async def _check_limits(settings: Settings, backend: Backend, caller: Caller, path: str, relayed: Relayed) -> None:
    """Raises a 403 error if the request would take a named caller past its `models` or its `max_budget`.

    Relayed thinking cannot be cut, so the whole reply must fit the cap. On the engine's own Responses route nothing
    ensures that, as its built-in tools generate several times for one request.
    """
    is_capped = caller.max_budget is not None and path in _GENERATING
    if caller.models is None and not is_capped:
        return
    served = await backend.served_name(relayed.model, caller.credential)
    caller.check_model(relayed.model, relayed.alias, served)
    if not is_capped or (cap := policy_for(settings, served, caller.max_budget).max_budget) is None:
        return
    has_limit = path != "/v1/responses"
    if not (has_limit and relayed.max_tokens is not None and 0 < relayed.max_tokens <= cap):
        advice = f"Set `max_tokens` to at most {cap}, or use" if has_limit and cap else "Use"
        message = (
            f"The caller `{caller.name}` has a `max_budget`, which the proxy cannot enforce on a request to "
            f"{path}. {advice} /v1/chat/completions."
        )
        raise ApiError(403, "relay_not_allowed", message, kind="permission_error")


async def _pass_on(http: web.Request, upstream: aiohttp.ClientResponse, client: EngineClient) -> web.StreamResponse:
    headers = {name: upstream.headers[name] for name in _RETURNED if name in upstream.headers}
    if upstream.content_type != "text/event-stream":
        return await send_whole(http, await client.read(upstream, _MAX_WHOLE), headers, upstream.status)
    response = web.StreamResponse(status=upstream.status, headers={**headers, "X-Accel-Buffering": "no"})
    await response.prepare(http)
    between_events = True
    try:
        while data := await _next(upstream, client.silence):
            client.heard = True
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
