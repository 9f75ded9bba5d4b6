"""Turns what engines and their connections do wrong into the errors that clients see."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import orjson

from middleware.errors import ApiError

T = TypeVar("T")

# SGLang appends a line of its own traceback, with the server's file paths, to validation errors.
_TRACEBACK = re.compile(r'\s*\n\s*File ".*', re.DOTALL)


class EngineError(ApiError):
    """An error that the engine itself reported. Clients get its own code; logs get only ours."""

    def __init__(self, status: int, fields: dict[str, Any]) -> None:
        message, kind, param = (fields.get(name) for name in ("message", "type", "param"))
        super().__init__(
            status,
            "engine_error",
            _TRACEBACK.sub("", message) if isinstance(message, str) else f"The engine answered {status}.",
            param=param if isinstance(param, str) else None,
            kind=kind if isinstance(kind, str) else None,
        )
        self._own_code = fields.get("code", status)

    def body(self) -> dict[str, Any]:
        return {"error": {**super().body()["error"], "code": self._own_code}}


def from_reply(status: int, body: bytes) -> EngineError:
    try:
        reply = orjson.loads(body)
    except orjson.JSONDecodeError:
        reply = None
    return EngineError(status if status >= 400 else 502, _fields(reply))


def from_event(event: dict[str, Any]) -> EngineError:
    fields = _fields(event)
    status = fields.get("code")
    return EngineError(status if isinstance(status, int) and 400 <= status < 600 else 500, fields)


def unreachable() -> ApiError:
    return ApiError(502, "engine_unreachable", "The engine cannot be reached.")


def lost() -> ApiError:
    return ApiError(502, "engine_lost", "The engine's reply broke off before it was complete.")


def malformed(problem: str) -> ApiError:
    return ApiError(502, "engine_malformed", f"The engine sent {problem}.")


def silent(seconds: float) -> ApiError:
    return ApiError(504, "engine_timeout", f"The engine sent nothing for {seconds:g} s (`engine_timeout`).")


def _fields(reply: Any) -> dict[str, Any]:
    """vLLM nests its errors, SGLang mostly does not, and both refuse a key with a bare string."""
    if not isinstance(reply, dict):
        return {}
    error = reply.get("error") or reply.get("detail") or reply
    return error if isinstance(error, dict) else {"message": error}


async def unless_refused(ask: Callable[[], Awaitable[T]]) -> T | None:
    """None if the engine will not take a question. SGLang refuses some with a 500, which then must repeat."""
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
    """Returns None if a question fails twice in any way, since a gateway may refuse a route with any status."""
    for _ in range(2):
        with contextlib.suppress(ApiError):
            return await ask()
    return None


def no_such_model(model: str | None) -> ApiError:
    message = f"The model `{model}` is not served. GET /v1/models lists those that are."
    return ApiError(404, "model_not_found", message, param="model")
