"""The HTTP application and its routes."""

from collections.abc import AsyncIterator

from aiohttp import web

from middleware.errors import ApiError
from proxy import envelope, metrics, service
from proxy.chat import chat_completions
from proxy.relay import relay_to
from proxy.reply import json_response
from proxy.routes import RELAYED
from proxy.service import SERVICE
from proxy.sessions import delete_session, get_session
from proxy.settings import Settings
from proxy.streams import delete_stream, get_stream


def create_app(settings: Settings) -> web.Application:
    async def run_service(app: web.Application) -> AsyncIterator[None]:
        async with service.running(settings) as app[SERVICE]:
            yield

    app = web.Application(middlewares=[envelope.around])
    app.cleanup_ctx.append(run_service)
    app.on_response_prepare.append(envelope.before_headers)
    app.router.add_get("/health", _health)
    app.router.add_get("/ready", _ready)
    app.router.add_get("/metrics", _metrics)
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
