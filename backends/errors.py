"""Turns failures of engines and of their connections into the errors that clients see."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import orjson

from middleware.errors import ApiError, ContextFull

T = TypeVar("T")

# SGLang appends a line of its own traceback, with the server's file paths, to validation errors.
_TRACEBACK = re.compile(r'\s*\n\s*File ".*', re.DOTALL)
# Such an error may also quote the request, with thinking that the proxy has put back and the client is not to see.
_QUOTED_REQUEST = re.compile(r", (?:'input': |input_value=)[\[{].*", re.DOTALL)
# Each engine has several wordings for a prompt that is too long, and has changed them between releases.
_TOO_LONG = re.compile(
    r"maximum context length|longer than the (maximum )?model|exceeds the maximum allowed length|prompt is too long"
)
_TEXT_ONLY = re.compile(r"only supports text input|not a multimodal model|text-only model|At most 0 ")
_RETRY_AFTER = re.compile(r"[A-Za-z0-9 ,.:]{1,64}")  # seconds, or a date
_LIMIT = re.compile(r"(?:(?:context|model|allowed) length (?:is |of |\()| >= )(\d{1,9})")
_PROMPT = re.compile(
    r"(\d{1,9}) (?:input tokens|tokens from the input|in the messages)"
    r"|(?:nput(?: length)? \(|prompt \(length | => )(\d{1,9})"
)


class BackendFailed(ApiError):
    """A backend could not serve the request, but another one may be able to."""


class NotDelivered(BackendFailed):
    """The request reached no model, so trying it elsewhere risks nothing and costs no retry."""


class Unreachable(NotDelivered):
    """No connection to the engine could be made."""

    def __init__(self) -> None:
        super().__init__(502, "engine_unreachable", "The engine cannot be reached.")


class NoAddress(ApiError):
    """The pool has only DNS names, and none of them has given an address yet."""

    def __init__(self) -> None:
        super().__init__(503, "not_ready", "No backend's DNS name has an address yet.")


class ProbeFailed(NotDelivered):
    """The engine answered a probe with an error, so the model has no profile."""

    def __init__(self, cause: ApiError) -> None:
        super().__init__(503, "probe_failed", f"The engine failed a probe with status {cause.status}: {cause.message}")
        self.retry_after = cause.retry_after


class KeyRefused(NotDelivered):
    """The engine refused the key that the operator configured for it."""

    def __init__(self) -> None:
        super().__init__(
            502, "backend_key_refused", "The engine refuses the API key that the proxy has for it (`backend_key`)."
        )


class NoSuchModel(NotDelivered):
    """The model that the request names is not served."""

    def __init__(self, model: str | None) -> None:
        message = f"The model `{model}` is not served. GET /v1/models lists those that are."
        super().__init__(404, "model_not_found", message, param="model")


class ConnectionLost(BackendFailed):
    """The connection broke after the request may have reached the engine."""

    def __init__(self) -> None:
        super().__init__(502, "engine_lost", "The engine's reply broke off before it was complete.")


class Malformed(BackendFailed):
    """The engine sent something that the proxy cannot read."""

    def __init__(self, problem: str) -> None:
        super().__init__(502, "engine_malformed", f"The engine sent {problem}.")


class Silent(BackendFailed):
    """The engine sent nothing for longer than the proxy waits."""

    def __init__(self, seconds: float) -> None:
        super().__init__(504, "engine_timeout", f"The engine sent nothing for {seconds:g} seconds (`engine_timeout`).")


class Hung(BackendFailed):
    """The engine has stopped answering, while another one works."""

    def __init__(self) -> None:
        super().__init__(504, "engine_hung", "The engine has stopped answering (`hang_timeout`).")


class OutOfDescriptors(ApiError):
    """The proxy itself could not open a connection, which says nothing of the engine."""

    def __init__(self) -> None:
        super().__init__(503, "out_of_descriptors", "The proxy has too many open connections. Try again.")


class Aborted(BackendFailed):
    """The engine ended the generation before it was complete."""

    def __init__(self) -> None:
        super().__init__(502, "engine_aborted", "The engine aborted the request.")


class CannotContinue(ApiError):
    """No backend can continue a choice that has been interrupted."""

    def __init__(self, reason: str) -> None:
        super().__init__(502, "cannot_continue", f"The generation cannot be continued: {reason}.")


class Unsuited(CannotContinue, NotDelivered):
    """This backend cannot continue a choice, and has not been asked to. Another may be able to."""


class EngineError(ApiError):
    """The engine itself reported this error. Clients get the engine's own code, and logs get only ours."""

    def __init__(self, status: int, fields: dict[str, Any]) -> None:
        message, kind, param = (fields.get(name) for name in ("message", "type", "param"))
        text = message if isinstance(message, str) else f"The engine answered {status}."
        super().__init__(
            status,
            "engine_error",
            _QUOTED_REQUEST.sub("", _TRACEBACK.sub("", text)),
            param=param if isinstance(param, str) else None,
            kind=kind if isinstance(kind, str) else None,
        )
        self.client_code = fields.get("code", status)


class EngineFailed(EngineError, BackendFailed):
    """The engine reported a fault of its own, or said that it is too busy."""


class PromptTooLong(EngineError, ContextFull):
    """The engine refused a request because it does not fit the context."""

    def __init__(self, status: int, fields: dict[str, Any]) -> None:
        super().__init__(status, fields)
        if found := _LIMIT.search(self.message):
            limit, prompt = int(found[1]), _PROMPT.search(self.message)
            # An engine may stop counting at its limit, and a prompt that fills the context leaves no room either.
            self.sizes = max(int(prompt[1] or prompt[2]) if prompt else 0, limit + 1), limit


class TextOnly(EngineError):
    """The engine refused a request because its model takes no images or other media."""


def from_reply(status: int, body: bytes, retry_after: str | None = None) -> EngineError:
    """Returns the error for an engine's reply whose status is not 200. A status below 400 becomes a 502."""
    try:
        reply = orjson.loads(body)
    except orjson.JSONDecodeError:
        reply = None
    error = _reported(status if status >= 400 else 502, _fields(reply))
    error.retry_after = retry_after if retry_after and _RETRY_AFTER.fullmatch(retry_after) else None
    return error


def from_chunk(event: dict[str, Any]) -> EngineError:
    """Returns the error that an engine reported in an SSE event, after its stream had begun."""
    fields = _fields(event)
    status = fields.get("code")
    return _reported(status if isinstance(status, int) and 400 <= status < 600 else 500, fields)


def _reported(status: int, fields: dict[str, Any]) -> EngineError:
    """Returns an engine's error as the class that says what can be done about it."""
    if status == 400 and _TOO_LONG.search(str(fields.get("message"))):
        return PromptTooLong(status, fields)
    if status == 400 and _TEXT_ONLY.search(str(fields.get("message"))):
        return TextOnly(status, fields)
    return EngineFailed(status, fields) if status >= 500 or status == 429 else EngineError(status, fields)


def _fields(reply: Any) -> dict[str, Any]:
    """Returns the fields of the error in an engine's reply.

    vLLM nests its errors, SGLang mostly does not, and both refuse a key with a bare string.
    """
    if not isinstance(reply, dict):
        return {}
    error = reply.get("error") or reply.get("detail") or reply
    return error if isinstance(error, dict) else {"message": error}


async def unless_refused(ask: Callable[[], Awaitable[T]]) -> T | None:
    """Returns the result of `ask`, or None if the engine refuses the request as invalid.

    SGLang refuses some requests with a 500, so a 500 counts as a refusal if it comes twice. Other errors are raised.
    """
    for last_try in (False, True):
        try:
            return await ask()
        except EngineError as error:
            if error.status in (400, 422) or (error.status == 500 and last_try):
                break
            if error.status != 500:
                raise
    return None


async def unless_hidden(ask: Callable[[], Awaitable[T]]) -> T | None:
    """Returns the result of `ask`, or None if it fails twice with any API error.

    A gateway that hides a route may refuse it with any status.
    """
    for _ in range(2):
        try:
            return await ask()
        except OutOfDescriptors:
            raise
        except ApiError:
            continue
    return None
