"""Writes the one thing that the proxy adds to a stream that it only relays."""

from middleware.apis.chat.sse import error_body, frame
from middleware.errors import ApiError


def error_event(error: ApiError) -> bytes:
    """Returns an SSE event that both the OpenAI and the Anthropic clients raise as an error."""
    return b"event: error\n" + frame(error_body(error))
