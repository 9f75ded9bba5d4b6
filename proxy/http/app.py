"""Builds the HTTP application, and lists its routes."""

from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from middleware.apis import APIS
from middleware.errors import ApiError
from proxy import service
from proxy.config.settings import Settings
from proxy.http import admission
from proxy.http.generate import generate
from proxy.http.relay import relay_to
from proxy.http.responses import json_response
from proxy.http.sessions import delete_session, get_session
from proxy.http.streams import delete_stream, get_stream
from proxy.routes import RELAYED, STREAM
from proxy.service import SERVICE
from proxy.telemetry import metrics


def create_app(settings: Settings) -> web.Application:
    async def run_service(app: web.Application) -> AsyncIterator[None]:
        async with service.running(settings) as app[SERVICE]:
            yield

    app = web.Application(middlewares=[admission.around])
    app.cleanup_ctx.append(run_service)
    app.on_response_prepare.append(admission.before_headers)
    for method, path, handler in _routes(settings):
        # The engines redirect a path with a trailing slash. Serving it spares clients that do not follow redirects.
        app.router.add_route(method, path, handler)
        app.router.add_route(method, f"{path}/", handler)
    return app


def _routes(settings: Settings) -> Iterator[tuple[str, str, Handler]]:
    for method in ("GET", "HEAD"):
        yield method, "/health", _health
        yield method, "/ready", _ready
        yield method, "/metrics", _metrics
        yield method, "/v1/sessions/{id:[^/]+}", get_session
    for api in APIS.values():
        yield "POST", api.route, generate
    yield "DELETE", "/v1/sessions/{id:[^/]+}", delete_session
    yield "GET", STREAM, get_stream
    yield "DELETE", STREAM, delete_stream
    for name, routes in RELAYED.items():
        if name not in settings.disable_route:
            for method, path in routes:
                yield method, path, relay_to(path)


async def _health(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def _ready(request: web.Request) -> web.Response:
    if request.app[SERVICE].draining:
        raise service.shutting_down()
    if not await request.app[SERVICE].pool.check():
        raise ApiError(503, "not_ready", "No backend answers.")
    return json_response({"status": "ready"})


async def _metrics(request: web.Request) -> web.Response:
    request.app[SERVICE].measure()
    return metrics.response()
