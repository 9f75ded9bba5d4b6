"""Defines the one kind of failure that clients see. Each API gives it a shape of its own."""


class ApiError(Exception):
    """A request has failed. The message may quote the request, so logs get only the code."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, kind: str | None = None
    ) -> None:
        super().__init__(code)
        self.status = status
        self.code = code
        self.client_code: object = code  # an engine's error shows the client the engine's own code
        self.message = message
        self.param = param
        self.retry_after: str | None = None  # the engine's own Retry-After header
        self.kind = kind or ("server_error" if status >= 500 else "invalid_request_error")


def invalid(param: str, problem: str) -> ApiError:
    """Returns the 400 for a field or header whose value is wrong."""
    return ApiError(400, "invalid_value", f"`{param}` {problem}.", param=param)


class ContextFull(ApiError):
    """The prompt does not fit the model's context. Agents shorten their history if they are told so in known words."""

    sizes: tuple[int, int] | None = None  # the prompt's tokens and the most that would fit, if the engine told them
