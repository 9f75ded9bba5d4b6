"""Turns log fields and request bodies into span attributes, named as the semantic conventions name them."""

from urllib.parse import urlsplit

from middleware.types import Json

Value = str | bool | int | float | list[str]
Attributes = dict[str, Value]

_MAX_TEXT = 256
_INT64 = 2**63

_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
# Only numbers are taken from a body, so that no text of a client's can reach a span.
_PARAMETERS: dict[str, tuple[str, type]] = {
    "max_tokens": ("gen_ai.request.max_tokens", int),
    "max_completion_tokens": ("gen_ai.request.max_tokens", int),
    "n": ("gen_ai.request.choice.count", int),
    "seed": ("gen_ai.request.seed", int),
    "temperature": ("gen_ai.request.temperature", float),
    "top_p": ("gen_ai.request.top_p", float),
    "top_k": ("gen_ai.request.top_k", float),
    "frequency_penalty": ("gen_ai.request.frequency_penalty", float),
    "presence_penalty": ("gen_ai.request.presence_penalty", float),
}
# The log fields that have a standard name. Every other one becomes `thinkproxy.` and its own name.
_FIELDS = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "stream": "gen_ai.request.stream",
    "session_id": "gen_ai.conversation.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "served_model": "gen_ai.response.model",
}
_IMPLIED = ("traceparent", "trace_id", "duration_ms")  # a span has these already


def operation_at(path: str | None) -> str | None:
    return _OPERATIONS.get(path or "")


def of_operation(path: str | None) -> Attributes:
    """Returns what marks a span as a model's work, if it is. The conventions require a provider for that."""
    operation = operation_at(path)
    return {"gen_ai.operation.name": operation, "gen_ai.provider.name": "thinkproxy"} if operation else {}


def of_address(backend: str, path: str) -> Attributes:
    url = urlsplit(backend)
    port = url.port or (443 if url.scheme == "https" else 80)
    return {"server.address": url.hostname or "", "server.port": port, "url.path": path}


def of_parameters(body: Json) -> Attributes:
    numbers = ((name, kind, body.get(field)) for field, (name, kind) in _PARAMETERS.items())
    return {name: kind(value) for name, kind, value in numbers if type(value) in (int, float) and _fits(value)}


def of_fields(fields: Json) -> Attributes:
    """Returns the attributes for the fields of a log line, or for a leg's facts under the same names."""
    found: Attributes = {}
    for field, value in fields.items():
        if value is None or field in _IMPLIED:
            continue
        if field == "finish_reason":
            found["gen_ai.response.finish_reasons"] = value.split(",")
        elif field == "first_token_ms":
            found["gen_ai.response.time_to_first_chunk"] = value / 1000
        elif isinstance(value, dict):
            found |= of_fields({f"{field}.{key}": each for key, each in value.items()})
        elif isinstance(value, str):
            found[_FIELDS.get(field, f"thinkproxy.{field}")] = text(value)
        elif isinstance(value, int | float) and _fits(value):
            found[_FIELDS.get(field, f"thinkproxy.{field}")] = value
    return found


def text(value: str) -> str:
    """Returns text that is short, and that protobuf can encode, which a lone surrogate would prevent."""
    return value[:_MAX_TEXT].encode(errors="replace").decode()


def _fits(number: object) -> bool:
    """Whether a number is finite and within the range of OTLP's integers."""
    return isinstance(number, int | float) and -_INT64 <= number < _INT64
