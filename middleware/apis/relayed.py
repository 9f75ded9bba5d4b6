"""Writes the errors that the proxy adds to a stream that it only relays."""

from middleware.apis.chat.sse import DONE, error_body, frame
from middleware.errors import ApiError


def error_event(error: ApiError, *, inside_event: bool) -> bytes:
    """Returns an SSE event that both the OpenAI and the Anthropic clients raise as an error.

    With `inside_event`, it first ends the event in which the stream stopped.
    """
    return (b"\n\n" if inside_event else b"") + b"event: error\n" + frame(error_body(error))


def interruption(error: ApiError) -> bytes:
    """Returns the bytes that end a stream wherever it has got to, as at a shutdown."""
    return error_event(error, inside_event=True) + DONE
