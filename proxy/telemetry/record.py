"""What is known of one request, for its log line and the metrics."""

import time
from dataclasses import dataclass, field, fields

from middleware.types import Json

_MAX_TEXT = 256
_UNLOGGED = ("served_model", "finished", "budget_cuts", "deferred", "_began")


@dataclass(slots=True)
class Facts:
    request_id: str
    method: str
    route: str | None
    status: int = 0
    error: str | None = None
    session_id: str | None = None
    traceparent: str | None = None
    model: str | None = None
    backend: str | None = None
    stream: bool | None = None
    format: str | None = None
    evidence: str | None = None
    legs: int | None = None
    leg_causes: str | None = None
    skipped: str | None = None
    failovers: int | None = None
    taken_over: bool | None = None
    restore: dict[str, int] | None = None
    finish_reason: str | None = None
    unanswered: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    estimated: bool = False
    first_token_ms: float | None = None
    first_answer_ms: float | None = None
    duration_ms: float | None = None
    served_model: str | None = None  # as the engine lists it
    finished: int = 0
    budget_cuts: int = 0
    deferred: bool = False  # someone else will write it
    _began: float = field(default_factory=time.perf_counter)

    def mark(self, *, token: bool, answer: bool) -> None:
        if self.first_token_ms is None and (token or answer):
            self.first_token_ms = self._elapsed()
        if self.first_answer_ms is None and answer:
            self.first_answer_ms = self._elapsed()

    def count(self, usage: Json) -> None:
        self.prompt_tokens = usage["prompt_tokens"]
        self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self.completion_tokens = usage["completion_tokens"]
        self.reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]

    def end(self) -> Json:
        """The fields of its log line."""
        self.duration_ms = self._elapsed()
        values = ((name, getattr(self, name)) for name in LOGGED)
        return {
            name: value[:_MAX_TEXT] if isinstance(value, str) else value for name, value in values if value is not None
        }

    def _elapsed(self) -> float:
        return round((time.perf_counter() - self._began) * 1000, 1)


LOGGED = tuple(each.name for each in fields(Facts) if each.name not in _UNLOGGED)
