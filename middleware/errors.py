"""The one kind of failure that clients see."""

from typing import Any


class ApiError(Exception):
    """An OpenAI-style error. The message may quote the request, so logs get only the code."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(code)
        self.status = status
        self.code = code
        self.client_code: object = code
        self.message = message
        self.param = param
        self.kind = kind or ("server_error" if status >= 500 else "invalid_request_error")

    def body(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.client_code}}


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"`{param}` {problem}.", param=param)
