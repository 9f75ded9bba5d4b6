"""Writes Chat's SSE events and its errors, which need no state."""

import orjson

from middleware.errors import ApiError
from middleware.types import Json

DONE = b"data: [DONE]\n\n"


def frame(chunk: Json) -> bytes:
    """Returns a chunk as one SSE event."""
    return b"data: %b\n\n" % orjson.dumps(chunk)


def error_body(error: ApiError) -> Json:
    return {"error": {"message": error.message, "type": error.kind, "param": error.param, "code": error.client_code}}


def stream_error(error: ApiError) -> bytes:
    """Returns the bytes that end a stream which has failed."""
    return frame(error_body(error)) + DONE
