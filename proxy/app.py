"""The HTTP application: its routes, and what happens around every request."""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from middleware.errors import ApiError
from proxy import access, service
from proxy.chat import chat_completions
from proxy.logs import RECORD, Record, as_api_error
from proxy.relay import relay_to
from proxy.reply import json_response
from proxy.routes import RELAYED
from proxy.service import SERVICE
from proxy.sessions import delete_session, get_session
from proxy.settings import Settings
from proxy.streams import delete_stream, get_stream

_OPEN = ("/health", "/ready")
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_CLIENT_LEFT = 499


def create_app(settings: Settings) -> web.Application:
    async def run_service(app: web.Application) -> AsyncIterator[None]:
        async with service.running(settings) as app[SERVICE]:
            yield

    app = web.Application(middlewares=[_every_request], client_max_size=settings.max_body_mb << 20)
    app.cleanup_ctx.append(run_service)
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/health", _health)
    app.router.add_get("/ready", _ready)
    app.router.add_post("/v1/chat/completions", chat_completions)
    app.router.add_get("/v1/sessions/{id:[^/]+}", get_session)
    app.router.add_delete("/v1/sessions/{id:[^/]+}", delete_session)
    app.router.add_get("/v1/streams/{id}", get_stream, allow_head=False)
    app.router.add_delete("/v1/streams/{id}", delete_stream)
    for name, routes in RELAYED.items():
        if name not in settings.disable_route:
            for method, path in routes:
                app.router.add_route(method, path, relay_to(path))
    return app


@web.middleware
async def _every_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Every request ends here, with an OpenAI-style error if it failed, and with one log line."""
    given = request.headers.get("X-Request-Id", "")
    resource = request.match_info.route.resource
    route = resource.canonical if resource else None
    record = request[RECORD] = Record(
        given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, request.method, route
    )
    try:
        if route is None:
            raise _no_route(request)
        if route not in _OPEN:
            access.check_caller(request, request.app[SERVICE].settings)
        response = await handler(request)
        record.status = response.status
    except (asyncio.CancelledError, ConnectionError) as error:
        record.status, record.error = _CLIENT_LEFT, None if record.deferred else "client_left"
        if isinstance(error, asyncio.CancelledError):
            raise
        response = web.Response(status=_CLIENT_LEFT)
    except Exception as error:
        failure = as_api_error(error, record)
        response, record.status = json_response(failure.body(), failure.status), failure.status
    finally:
        if not record.deferred:
            record.write(_level(record))
    return response


def _level(record: Record) -> int:
    if record.route in _OPEN:
        return logging.DEBUG
    return logging.WARNING if record.status >= 500 or (record.error and record.status == 200) else logging.INFO


def _no_route(request: web.Request) -> ApiError:
    if isinstance(refusal := request.match_info.http_exception, web.HTTPMethodNotAllowed):
        return ApiError(405, "method_not_allowed", f"This route takes {', '.join(sorted(refusal.allowed_methods))}.")
    return ApiError(404, "not_found", "The proxy has no such route. Chat is at POST /v1/chat/completions.")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        response.headers["X-Request-Id"] = record.request_id
    response.headers["Server"] = "thinkproxy"


async def _health(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def _ready(request: web.Request) -> web.Response:
    if await request.app[SERVICE].pool.check():
        return json_response({"status": "ready"})
    raise ApiError(503, "not_ready", "No backend answers.")
