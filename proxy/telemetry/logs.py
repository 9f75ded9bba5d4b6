"""Writes the structured log. Prompts, thinking, credentials and engines' error texts never enter it."""

import logging
import sys
import traceback

import structlog
from aiohttp import web

from middleware.errors import ApiError
from middleware.types import Json
from proxy.cycles import drop_frames
from proxy.routes import OPEN
from proxy.telemetry import metrics
from proxy.telemetry.record import RequestRecord
from state.store import Unavailable

log = structlog.get_logger()

_MAX_TEXT = 256


RECORD = web.RequestKey("record", RequestRecord)
# This is set if the client has left a resumable stream, whose generation will write the record when it ends.
LOGGED_LATER = web.RequestKey("logged_later", bool)


def write_record(record: RequestRecord, level: int) -> None:
    """Writes a request's one log line, and counts it in the metrics."""
    log.log(level, "request", **record.end())
    if record.route not in OPEN:
        metrics.observe(record)


def as_api_error(error: Exception, record: RequestRecord) -> ApiError:
    """Returns what the client is told of any failure. One that was not expected is logged as the proxy's own fault."""
    if isinstance(error, ApiError):
        told = error
    elif isinstance(error, Unavailable):
        told = ApiError(503, "store_unavailable", "Redis is down, or there are several workers and no `--redis`.")
    else:
        log.error("internal_error", request_id=record.request_id, **_describe(error))
        told = ApiError(500, "internal_error", f"The proxy failed. Its log has request {record.request_id}.")
    drop_frames(error)
    record.error = told.code
    return told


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
    """Passes on what libraries log. Only a message's fixed wording is kept, since aiohttp's may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        message = str(record.msg).partition("\n")[0][:_MAX_TEXT]
        log.warning("library_message", logger=record.name, message=message, **(_describe(error) if error else {}))


def _describe(error: BaseException) -> Json:
    """Returns an error's type and where it happened, but not its message, which may hold a user's text."""
    frames = traceback.extract_tb(error.__traceback__)
    return {"error_type": type(error).__name__, "stack": "\n".join(f"{f.filename}:{f.lineno} {f.name}" for f in frames)}
