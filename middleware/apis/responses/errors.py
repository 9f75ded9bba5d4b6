"""Gives errors the shapes that the Responses API has."""

from middleware.apis.chat.sse import DONE
from middleware.apis.common.encoder import frame
from middleware.errors import ApiError, ContextFull
from middleware.types import Json

_CONTEXT_FULL = "context_length_exceeded"  # Codex and opencode recognise a full context by this code


def error_body(error: ApiError) -> Json:
    """Returns an error for an HTTP status. Its code is always a string, which vLLM's own are not."""
    code = error.client_code if isinstance(error.client_code, str) else error.code
    fields = {"message": error.message, "type": error.kind, "param": error.param, "code": code}
    if isinstance(error, ContextFull):
        sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
        message = f"The input exceeds the context window of this model{sizes}."
        fields = {"message": message, "type": "invalid_request_error", "param": "input", "code": _CONTEXT_FULL}
    return {"error": fields}


def error_event(error: ApiError) -> Json:
    """Returns an error's SSE event. Its type in OpenAI's SDK is flat, but that SDK raises only a nested error."""
    fields = error_body(error)["error"]
    return {**fields, "type": "error", "error": fields}


def failure(error: ApiError) -> Json:
    """Returns the `error` of a failed response, for which the API allows only a few codes."""
    fields = error_body(error)["error"]
    if isinstance(error, ContextFull):
        code = _CONTEXT_FULL
    elif error.status == 429:
        code = "rate_limit_exceeded"
    else:
        code = "invalid_prompt" if error.status in (400, 422) else "server_error"
    return {"code": code, "message": fields["message"]}


def stream_error(error: ApiError) -> bytes:
    """Returns the bytes that end a stream whose encoder, and so whose next number, is not at hand."""
    return frame({**error_event(error), "sequence_number": -1}) + DONE
