"""Gives errors the shape that the Messages API has."""

from middleware.apis.common.encoder import frame
from middleware.errors import ApiError, ContextFull
from middleware.types import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    # Inside a stream, Claude Code streams again only after this type. After any other it asks for a whole reply.
    502: "overloaded_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> Json:
    """Returns an error, which is also its SSE event. `code` and `param` are the proxy's own additions."""
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    code, message = error.code, error.message
    if isinstance(error, ContextFull):  # these words make Claude Code compact its conversation
        sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
        code, message = "context_length_exceeded", f"prompt is too long{sizes}"
    return {"type": "error", "error": {"type": kind, "message": message, "code": code, "param": error.param}}


def stream_error(error: ApiError) -> bytes:
    return frame(error_body(error))
