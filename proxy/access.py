"""Who may call, and which of their headers an engine sees."""

import hmac
from collections.abc import Mapping

from aiohttp import web

from backends.backend import Backend
from middleware.errors import ApiError, invalid
from proxy.settings import Settings

_CREDENTIALS = ("Authorization", "X-Api-Key")
_FORWARDED = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")


def check_caller(http: web.Request, settings: Settings) -> None:
    if not settings.api_key:
        return
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    offered = token.strip() if scheme.lower() == "bearer" else http.headers.get("X-Api-Key", "")
    given = offered.encode(errors="surrogateescape")
    if not sum(hmac.compare_digest(given, key.encode()) for key in settings.api_key):
        raise ApiError(401, "invalid_api_key", "The API key is missing or wrong.", kind="authentication_error")


def engine_headers(http: web.Request, settings: Settings, backend: Backend, request_id: str) -> dict[str, str]:
    """The backend's key goes only with a caller whom we have checked, or we would unlock the engine for all."""
    unlock = bool(settings.api_key and backend.credential)
    headers = {"X-Request-Id": request_id}
    for name in (*_FORWARDED, *settings.forward_header, *(() if unlock else _CREDENTIALS)):
        if (value := http.headers.get(name)) is not None:
            if not (value.isascii() and value.isprintable()):
                raise invalid(name, "must be printable ASCII")
            headers[name] = value
    return {**headers, **backend.credential} if unlock else headers


def credential(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _CREDENTIALS if name in headers}
