"""Structured logs. Prompts, thinking, credentials and engines' error texts never enter them."""

import logging
import sys
import time
import traceback
from dataclasses import dataclass, field, fields

import structlog
from aiohttp import web

from middleware.errors import ApiError
from middleware.events import Json
from state.store import Unavailable

log = structlog.get_logger()

_MAX_TEXT = 256


@dataclass(slots=True)
class Record:
    """The one log line of a request."""

    request_id: str
    method: str
    route: str | None
    status: int = 0
    error: str | None = None
    session_id: str | None = None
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

    def write(self, level: int) -> None:
        self.duration_ms = self._elapsed()
        values = ((name, getattr(self, name)) for name in LOGGED)
        line = {
            name: value[:_MAX_TEXT] if isinstance(value, str) else value for name, value in values if value is not None
        }
        log.log(level, "request", **line)

    def _elapsed(self) -> float:
        return round((time.perf_counter() - self._began) * 1000, 1)


LOGGED = tuple(each.name for each in fields(Record) if each.name not in ("deferred", "_began"))
RECORD = web.RequestKey("record", Record)


def as_api_error(error: Exception, record: Record) -> ApiError:
    if isinstance(error, Unavailable):
        error = ApiError(503, "store_unavailable", "Redis is not available, so stored state cannot be read.")
    elif not isinstance(error, ApiError):
        log.error("internal_error", request_id=record.request_id, **_describe(error))
        error = ApiError(500, "internal_error", f"The proxy failed. Its log has request {record.request_id}.")
    record.error = error.code
    return error


def configure(level: str, style: str) -> None:
    readable = style == "console" or (style == "auto" and sys.stderr.isatty())
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # `repr` keeps a client's control characters off the terminal.
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True, sort_keys=False)
            if readable
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(handlers=[_LibraryLogs()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


class _LibraryLogs(logging.Handler):
    """aiohttp's messages may quote a request, so only their fixed wording is kept."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        message = str(record.msg).partition("\n")[0][:_MAX_TEXT]
        log.warning("library_message", logger=record.name, message=message, **(_describe(error) if error else {}))


def _describe(error: BaseException) -> Json:
    """Where it happened, without the message, which may hold a user's text."""
    frames = traceback.extract_tb(error.__traceback__)
    return {"error_type": type(error).__name__, "stack": "\n".join(f"{f.filename}:{f.lineno} {f.name}" for f in frames)}
