"""Makes the spans of requests and legs with the SDK. No span gets an exception's message, which may quote a prompt."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence

import structlog
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Span, SpanKind, StatusCode

from middleware.errors import ApiError
from middleware.events import Usage
from middleware.output.choice import Choice
from middleware.types import Json
from proxy import signals
from proxy.routes import OPEN
from proxy.telemetry.tracing import attributes
from proxy.telemetry.tracing.base import NO_SPAN, LegSpan, RequestSpan, Tracer, Unusable

log = structlog.get_logger()

_FLUSH_SECONDS = 2


def load_propagator() -> TextMapPropagator:
    """Returns the propagators that `OTEL_PROPAGATORS` names. The library loads them when it is first imported."""
    try:
        from opentelemetry.propagate import get_global_textmap
    except ValueError:
        raise Unusable("OTEL_PROPAGATORS names a propagator that is not installed") from None
    return get_global_textmap()


class SdkTracer(Tracer):
    """Traces with a provider of its own. Parents are passed by hand, because a request's legs run in several tasks."""

    def __init__(self, propagator: TextMapPropagator, provider: TracerProvider) -> None:
        self._propagator = propagator
        self._provider = provider
        self._tracer = provider.get_tracer("thinkproxy")

    def begin(self, method: str, route: str | None, headers: Mapping[str, str]) -> RequestSpan:
        if route in OPEN:
            return NO_SPAN
        parent = self._propagator.extract(headers, Context())
        name = f"{method} {route}" if route else "HTTP"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes.of_operation(route))
        return _Request(span, self._tracer, self._propagator)

    async def close(self) -> None:
        # The SDK's shutdown takes no time limit, so it runs in a thread that the process does not wait for.
        flushing = threading.Thread(target=self._provider.shutdown, name="flush spans", daemon=True)
        with signals.held():
            flushing.start()
        deadline = time.monotonic() + _FLUSH_SECONDS
        while flushing.is_alive() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if flushing.is_alive():
            log.warning("tracing_not_flushed", seconds=_FLUSH_SECONDS)


class _Request(RequestSpan):
    def __init__(self, span: Span, tracer: trace.Tracer, propagator: TextMapPropagator) -> None:
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        self._span = span
        self._tracer = tracer
        self._propagator = propagator
        self._legs: list[_Leg] = []

    def as_parent(self) -> dict[str, str]:
        return _headers_of(self._span, self._propagator)

    def note_request(self, body: Json) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes.of_parameters(body))

    def leg(self, backend: str, path: str, body: Json) -> LegSpan:
        name, known = attributes.operation_at(path) or f"POST {path}", attributes.of_operation(path)
        if self._span.is_recording():
            model = body["model"] if isinstance(body.get("model"), str) else None
            name = f"{name} {attributes.text(model)}" if model and known else name
            known |= attributes.of_address(backend, path) | attributes.of_parameters(body)
            known |= attributes.of_fields({"model": model, "leg": len(self._legs)})
        span = self._tracer.start_span(name, trace.set_span_in_context(self._span, Context()), SpanKind.CLIENT, known)
        self._legs.append(leg := _Leg(span, self._propagator))
        return leg

    def end(self, fields: Json, served_model: str | None) -> None:
        status, error = fields["status"], fields.get("error")
        failed = status >= 500 or (status == 200 and error not in (None, "stream_cancelled"))
        for leg in self._legs:
            leg.finish(error if failed else None, cancelled=error == "client_left")
        if self._span.is_recording():
            self._span.set_attributes(attributes.of_fields({**fields, "served_model": served_model}))
            if failed:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()


class _Leg(LegSpan):
    def __init__(self, span: Span, propagator: TextMapPropagator) -> None:
        self._span = span
        self._propagator = propagator

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        # Baggage is the caller's text. As without tracing, it goes on only if the operator forwards that header.
        replaced = {name.lower() for name in self._propagator.fields} - {"baggage"}
        kept = {name: value for name, value in given.items() if name.lower() not in replaced}
        return kept | _headers_of(self._span, self._propagator)

    def note_output(self, choices: Sequence[Choice], usage: Usage | None) -> None:
        if not self._span.is_recording():
            return
        facts = {
            "choice": choices[0].index if len(choices) == 1 else None,
            "prompt_tokens": usage.prompt_tokens if usage else None,
            "cached_tokens": usage.cached_tokens if usage else None,
            "completion_tokens": usage.completion_tokens if usage else None,
            "finish_reason": ",".join(sorted({choice.finish for choice in choices if choice.finish})) or None,
            "cut": ",".join(sorted({choice.gate.cause for choice in choices if choice.gate.cause})) or None,
        }
        self._span.set_attributes(attributes.of_fields(facts))

    def note_status(self, status: int) -> None:
        self._span.set_attributes(attributes.of_fields({"status": status}))
        if status >= 400:
            self.finish(str(status))

    def end(self, error: BaseException | None = None) -> None:
        if error is None or isinstance(error, asyncio.CancelledError | ConnectionError):  # the engine is not at fault
            self.finish(None, cancelled=error is not None)
        else:
            self.finish(error.code if isinstance(error, ApiError) else type(error).__name__)

    def finish(self, error_type: str | None, *, cancelled: bool = False) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes.of_fields({"error": error_type, "cancelled": cancelled or None}))
            if error_type:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()


def _headers_of(span: Span, propagator: TextMapPropagator) -> dict[str, str]:
    headers: dict[str, str] = {}
    propagator.inject(headers, trace.set_span_in_context(span, Context()))
    return headers
