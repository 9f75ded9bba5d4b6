"""Lets pages from the origins that the operator names call the proxy."""

from aiohttp import web


def is_preflight(request: web.Request, origins: tuple[str, ...]) -> bool:
    """Whether the request is a browser's preflight check from an allowed origin."""
    asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
    return asks and _allowed(request, origins) is not None


def headers(request: web.Request, origins: tuple[str, ...]) -> dict[str, str]:
    """Returns the CORS headers for the reply to a request."""
    if not origins:
        return {}
    if (origin := _allowed(request, origins)) is None:
        return {"Vary": "Origin"}
    given = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
    if not is_preflight(request, origins):
        return {**given, "Access-Control-Expose-Headers": "X-Request-Id, X-Stream-Id, X-Not-Resumable, Retry-After"}
    # A page may send any header, since only those on the allow-list reach an engine. The names that it asks for are
    # repeated back, because a `*` would not cover `Authorization`.
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return {
        **given,
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": "600",
    }


def _allowed(request: web.Request, origins: tuple[str, ...]) -> str | None:
    """Returns the value for `Access-Control-Allow-Origin`, or None if the request's origin is not allowed."""
    origin = request.headers.get("Origin")
    return "*" if origin and "*" in origins else origin if origin in origins else None
