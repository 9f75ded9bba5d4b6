"""Builds the HTTP application, and lists its routes."""

from collections.abc import AsyncIterator, Iterator

from aiohttp import web
from aiohttp.typedefs import Handler

from middleware.apis import APIS
from middleware.errors import ApiError
from proxy import service
from proxy.config.settings import Settings
from proxy.http import admission, auth, models, responses
from proxy.http.generate import count_tokens, generate
from proxy.http.relay import relay_to
from proxy.http.replies import json_response
from proxy.http.sessions import delete_session, get_session
from proxy.http.streams import delete_stream, get_stream
from proxy.routes import RELAYED, RESPONSE, STREAM
from proxy.service import SERVICE
from proxy.telemetry import metrics

# These are the routes that the proxy serves itself under each name, apart from the one on which an API generates.
_OWN_ROUTES: dict[str, list[tuple[str, str, Handler]]] = {
    "models": [("GET", "/v1/models", models.list_models), ("GET", "/v1/models/{id:.+}", models.get_model)],
    "messages": [("POST", "/v1/messages/count_tokens", count_tokens)],
    "responses": [
        ("GET", "/v1/responses", responses.refuse_websocket),
        ("GET", RESPONSE, responses.get_response),
        ("DELETE", RESPONSE, responses.delete_response),
        ("POST", f"{RESPONSE}/cancel", responses.cancel_response),
        ("GET", f"{RESPONSE}/input_items", responses.list_input_items),
    ],
}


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
    yield "DELETE", "/v1/sessions/{id:[^/]+}", delete_session
    yield "GET", STREAM, get_stream
    yield "DELETE", STREAM, delete_stream
    for name in dict.fromkeys([*APIS, *RELAYED]):
        if name in settings.disable_route:
            continue
        if name in settings.relay_api or not (name in APIS or name in _OWN_ROUTES):
            yield from ((method, path, relay_to(path)) for method, path in RELAYED[name])
            continue
        if api := APIS.get(name):
            yield "POST", api.route, generate
        yield from _OWN_ROUTES.get(name, ())


async def _health(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def _ready(request: web.Request) -> web.Response:
    if request.app[SERVICE].draining:
        raise service.shutting_down()
    if not await request.app[SERVICE].pool.is_ready():
        raise ApiError(503, "not_ready", "No backend answers.")
    return json_response({"status": "ready"})


async def _metrics(request: web.Request) -> web.Response:
    auth.check_scraper(request, request.app[SERVICE].settings)
    request.app[SERVICE].measure()
    return metrics.response()
