"""Gathers what is known of one request, for its log line and the metrics."""

import time
from dataclasses import dataclass, field

from middleware.events import Usage
from middleware.types import Json
from proxy.telemetry.tracing.base import NO_SPAN, RequestSpan

_MAX_TEXT = 256


@dataclass(slots=True)
class RequestRecord:
    """Holds the facts about one request. The lifecycle only writes them, and decides nothing by them."""

    request_id: str
    method: str
    route: str | None
    status: int = 0
    error: str | None = None
    caller: str | None = None
    tenant: str | None = None
    session_id: str | None = None
    traceparent: str | None = None
    model: str | None = None
    alias: str | None = None
    backend: str | None = None
    stream: bool | None = None
    format: str | None = None
    evidence: str | None = None
    legs: int | None = None
    leg_causes: str | None = None
    skipped: str | None = None
    failovers: int | None = None
    taken_over: bool | None = None
    not_resumable: str | None = None
    restore: dict[str, int] | None = None
    finish_reason: str | None = None
    unanswered: int | None = None
    stopped: int | None = None
    thinking_end: str | None = None
    effort: str | None = None
    budget: int | None = None
    max_tokens: int | None = None
    path: str | None = None  # this is set only if no route matches, and has none of the client's own words
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    estimated: bool = False
    first_token_ms: float | None = None
    first_answer_ms: float | None = None
    duration_ms: float | None = None

    # These are not logged.
    served_model: str | None = None  # the name that the engine lists, which is safe as a metric's label
    span: RequestSpan = NO_SPAN
    finished: int = 0
    budget_cuts: int = 0
    _began: float = field(default_factory=time.perf_counter)

    def note_output(self, *, token: bool, answer: bool) -> None:
        """Takes the time if this is the first that has been seen of a token, or of the answer."""
        if self.first_token_ms is None and (token or answer):
            self.first_token_ms = self._elapsed()
        if self.first_answer_ms is None and answer:
            self.first_answer_ms = self._elapsed()

    def note_failover(self) -> None:
        self.failovers = (self.failovers or 0) + 1

    def note_usage(self, usage: Usage) -> None:
        self.prompt_tokens, self.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        self.completion_tokens, self.reasoning_tokens = usage.completion_tokens, usage.reasoning_tokens
        self.estimated = usage.estimated

    def forget_usage(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self.reasoning_tokens = None

    def end(self) -> Json:
        """Takes the request's duration, and returns the fields of its log line that have a value."""
        self.duration_ms = self._elapsed()
        fields = self.log_fields().items()
        return {
            name: value[:_MAX_TEXT] if isinstance(value, str) else value for name, value in fields if value is not None
        }

    def log_fields(self) -> Json:
        """Returns every field of the log line. Operators rely on these keys, so they are written out by hand."""
        return {
            "request_id": self.request_id,
            "method": self.method,
            "route": self.route,
            "path": self.path,
            "status": self.status,
            "error": self.error,
            "caller": self.caller,
            "tenant": self.tenant,
            "session_id": self.session_id,
            "traceparent": self.traceparent,
            "trace_id": self.span.trace_id,
            "model": self.model,
            "alias": self.alias,
            "backend": self.backend,
            "stream": self.stream,
            "format": self.format,
            "evidence": self.evidence,
            "legs": self.legs,
            "leg_causes": self.leg_causes,
            "skipped": self.skipped,
            "failovers": self.failovers,
            "taken_over": self.taken_over,
            "not_resumable": self.not_resumable,
            "restore": self.restore,
            "finish_reason": self.finish_reason,
            "unanswered": self.unanswered,
            "stopped": self.stopped,
            "thinking_end": self.thinking_end,
            "effort": self.effort,
            "budget": self.budget,
            "max_tokens": self.max_tokens,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "reasoning_tokens": self.reasoning_tokens,
            "estimated": self.estimated,
            "first_token_ms": self.first_token_ms,
            "first_answer_ms": self.first_answer_ms,
            "duration_ms": self.duration_ms,
        }

    def _elapsed(self) -> float:
        return round((time.perf_counter() - self._began) * 1000, 1)
