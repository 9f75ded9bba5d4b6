"""The one kind of failure that clients see."""

from typing import Any, TypeVar

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "an integer", str: "a string", dict: "an object", list: "an array"}


class ApiError(Exception):
    """An OpenAI-style error. The message may quote the request, so logs get only the code."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(code)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.kind = kind or ("server_error" if status >= 500 else "invalid_request_error")

    def body(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"`{param}` {problem}.", param=param)


def typed(fields: dict[str, Any], name: str, kind: type[T], prefix: str = "") -> T | None:
    value = fields.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(prefix + name, f"must be {_KINDS[kind]}")
    return value
