"""Lowers a `max_tokens` that does not fit the model's context, where the engine would refuse the request."""

import re

from backends.errors import EngineError
from backends.profile import Profile
from middleware.errors import ApiError
from middleware.request.model import Request

_TOO_MUCH = re.compile(r"maximum context length|max_model_len|max_total_tokens|tokens'? is too large")


def within_context(request: Request, profile: Profile) -> Request:
    """Returns the request, with a lower limit if its own could fit beside no prompt at all."""
    if not profile.context or (request.max_tokens or 0) < profile.context:
        return request
    unlimited = without_limit(request)
    if not profile.default_limit:
        return unlimited
    # With no limit, this engine would apply its smaller default. It lowers this one by itself.
    return unlimited.with_fields(max_tokens=profile.context - 1)


def without_limit(request: Request) -> Request:
    """Returns the request with no limit on its output. Only the engine knows how much room the prompt leaves."""
    return request.without_fields("max_tokens", "max_completion_tokens")


def asks_too_much(error: ApiError) -> bool:
    """Whether the engine refused a request because its prompt and output would not fit the context."""
    return isinstance(error, EngineError) and error.status == 400 and bool(_TOO_MUCH.search(error.message))
