"""Surrounds every request: it admits or refuses it, turns any failure into an error, and writes one log line."""

import asyncio
import contextlib
import logging
import re
import secrets

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from backends.errors import EngineError, OutOfDescriptors
from middleware.apis import APIS, DEFAULT_API, relayed
from middleware.apis.base import Api
from middleware.apis.messages import MESSAGES
from middleware.errors import ApiError
from proxy.http import auth, cors
from proxy.http.replies import API, IS_RELAYED, json_response
from proxy.routes import OPEN, READERS
from proxy.service import SERVICE, Service
from proxy.telemetry.logs import LOGGED_LATER, RECORD, as_api_error, write_record
from proxy.telemetry.paths import loggable
from proxy.telemetry.record import RequestRecord
from proxy.transport.connections import is_on_reserve

_BEGUN = web.RequestKey("begun", web.StreamResponse)
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_CLIENT_LEFT = 499
_RETRY_SECONDS = "1"


@web.middleware
async def around(request: web.Request, handler: Handler) -> web.StreamResponse:
    service, route = request.app[SERVICE], _route_of(request)
    record = request[RECORD] = _new_record(request, route)
    record.span = service.tracer.begin(request.method, route, request.headers)
    request[API] = _api_of(request)
    service.connections.note(request)
    try:
        response = await _admit(request, handler, service, route)
        record.status = response.status
    except (asyncio.CancelledError, ConnectionError) as error:
        record.status, record.error = _CLIENT_LEFT, None if LOGGED_LATER in request else "client_left"
        if isinstance(error, asyncio.CancelledError):
            raise
        response = web.Response(status=_CLIENT_LEFT)
    except Exception as error:
        response = await _fail(request, as_api_error(error, record))
        record.status = response.status
    finally:
        if LOGGED_LATER not in request:
            write_record(record, _level(record))
    return response


async def before_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Adds the headers that every response has, and notes that it is now too late for another status."""
    request[_BEGUN] = response
    if record := request.get(RECORD):
        response.headers["X-Request-Id"] = record.request_id
    response.headers["Server"] = "thinkproxy"
    response.headers.update(cors.headers(request, request.app[SERVICE].settings.cors_origin))


def refuse_unread(method: str, path: str, error: Exception) -> web.Response:
    """Logs and answers a request that failed before it could reach `around`, mostly because it is not valid HTTP."""
    record, api = RequestRecord(_new_id(), method if method in hdrs.METH_ALL else "", None), _api_at(path)
    told = as_api_error(error, record)
    response = json_response(api.error_body(told), api.statuses.get(told.status, told.status))
    response.headers.update({"X-Request-Id": record.request_id, "Server": "thinkproxy"})
    record.status = response.status
    write_record(record, _level(record))
    return response


def _new_id() -> str:
    return secrets.token_hex(16)


def _route_of(request: web.Request) -> str | None:
    """Returns the pattern of the route that a request matches, which unlike its path holds no text of the client's."""
    resource = request.match_info.route.resource
    return resource.canonical.removesuffix("/") if resource else None


def _api_of(request: web.Request) -> Api:
    """Returns the API whose shape the errors take. The routes of models belong to both OpenAI's and Anthropic's."""
    if request.path.startswith("/v1/models") and "anthropic-version" in request.headers:
        return MESSAGES
    return _api_at(request.path)


def _api_at(path: str) -> Api:
    return next((api for api in APIS.values() if path.startswith(api.route)), DEFAULT_API)


def _new_record(request: web.Request, route: str | None) -> RequestRecord:
    given = request.headers.get("X-Request-Id", "")
    record = RequestRecord(given if _REQUEST_ID.fullmatch(given) else _new_id(), request.method, route)
    if trace := _TRACEPARENT.match(request.headers.get("traceparent", "")):
        record.traceparent = trace.group()
    return record


async def _admit(request: web.Request, handler: Handler, service: Service, route: str | None) -> web.StreamResponse:
    if cors.is_preflight(request, service.settings.cors_origin):
        return web.Response(status=204)
    if route is None:
        request[RECORD].path = loggable(request.path)
        raise _no_route(request)
    if route in OPEN:
        return await handler(request)
    if is_on_reserve(request):
        raise OutOfDescriptors()
    named = auth.check_caller(request, service.settings)
    async with service.admitted(reader=route in READERS):
        # Only work for an engine counts, so a caller at its limit can still read, cancel and delete.
        if named is None or request.method != "POST" or route in READERS:
            return await handler(request)
        if (slot := await service.slots.take(named.name, named.max_streams)) is None:
            message = f"The caller `{named.name}` is at its limit of {named.max_streams} open requests (`max_streams`)."
            raise ApiError(429, "caller_limit", message, kind="rate_limit_error")
        try:
            request[auth.SLOT] = slot
            return await handler(request)
        finally:
            slot.release()


async def _fail(request: web.Request, error: ApiError) -> web.StreamResponse:
    """Returns an error as a response of its own, or writes it at the end of the stream that has already begun."""
    api = request[API]
    if _BEGUN not in request:
        refusal = json_response(api.error_body(error), api.statuses.get(error.status, error.status))
        is_ours = error.status in (429, 503) and not isinstance(error, EngineError)
        if error.retry_after or is_ours:
            refusal.headers["Retry-After"] = error.retry_after or _RETRY_SECONDS
        return refusal
    response: web.StreamResponse = request[_BEGUN]
    with contextlib.suppress(ConnectionError):
        await response.write(relayed.interruption(error) if IS_RELAYED in request else api.stream_error(error))
    return response


def _level(record: RequestRecord) -> int:
    if record.route in OPEN:
        return logging.DEBUG
    return logging.WARNING if record.status >= 500 or (record.error and record.status == 200) else logging.INFO


def _no_route(request: web.Request) -> ApiError:
    if isinstance(refusal := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        return ApiError(405, "method_not_allowed", f"This route takes {', '.join(sorted(refusal.allowed_methods))}.")
    message = "The proxy has no such route. Its APIs are at POST /v1/chat/completions, /v1/responses and /v1/messages."
    return ApiError(404, "not_found", message)
