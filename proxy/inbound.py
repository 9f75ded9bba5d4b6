"""Reads and vets a client's request body."""

import orjson
from aiohttp import web

from backends.dialects import is_guarded
from middleware.errors import ApiError
from middleware.events import Json
from proxy.settings import Settings

MAX_DEPTH = 128
_ORJSON_DEPTH = 254


async def json_body(http: web.Request, settings: Settings) -> tuple[bytes, Json]:
    """The body as it came and as parsed. Nothing that we cannot vet reaches an engine."""
    try:
        raw = await http.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"The request body is over {settings.max_body_mb} MiB (`max_body_mb`)."
        raise ApiError(413, "body_too_large", message) from None
    except web.RequestPayloadError:
        raise ApiError(400, "invalid_body", "The request body does not match its encoding.") from None
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The request body must be a JSON object.")
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and _too_deep(body):
        raise ApiError(400, "body_too_deep", f"The request body is nested more than {MAX_DEPTH} levels deep.")
    for name, value in body.items():
        if value is not None and is_guarded(name) and name not in settings.allow_field:
            message = f"`{name}` is refused here. The proxy's operator can allow it with `--allow-field`."
            raise ApiError(400, "field_not_allowed", message, param=name)
    return raw, body


def _too_deep(body: Json) -> bool:
    """orjson's encoder has a depth limit of its own, and finds it far faster than a walk in Python would."""
    wrapped: object = body
    for _ in range(_ORJSON_DEPTH - MAX_DEPTH):
        wrapped = [wrapped]
    try:
        orjson.dumps(wrapped)
    except orjson.JSONEncodeError:
        return True
    return False
