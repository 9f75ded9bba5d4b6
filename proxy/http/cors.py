"""Lets pages from the origins that the operator names call the proxy."""

from aiohttp import web


def is_preflight(request: web.Request, origins: tuple[str, ...]) -> bool:
    asks = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
    return asks and _allowed(request, origins) is not None


def headers(request: web.Request, origins: tuple[str, ...]) -> dict[str, str]:
    if not origins:
        return {}
    if (origin := _allowed(request, origins)) is None:
        return {"Vary": "Origin"}
    given = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
    if not is_preflight(request, origins):
        return {**given, "Access-Control-Expose-Headers": "X-Request-Id, X-Stream-Id"}
    # Any header may be sent, since only those on the allow-list go further. A `*` would not cover Authorization.
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return {
        **given,
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": "600",
    }


def _allowed(request: web.Request, origins: tuple[str, ...]) -> str | None:
    origin = request.headers.get("Origin")
    return "*" if origin and "*" in origins else origin if origin in origins else None
