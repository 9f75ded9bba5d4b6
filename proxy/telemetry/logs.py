"""Writes the structured log. Prompts, thinking, credentials and engines' error texts never enter it."""

import atexit
import logging
import os
import sys
import threading
import traceback
from typing import Any

import structlog
from aiohttp import web
from structlog.typing import Processor

from middleware.errors import ApiError
from middleware.types import Json
from proxy.cycles import drop_frames
from proxy.routes import OPEN
from proxy.telemetry import metrics
from proxy.telemetry.log_writer import MAX_LINE, LogWriter
from proxy.telemetry.record import RequestRecord
from state.store import Unavailable

log = structlog.get_logger()

_MAX_TEXT = 256
_STDERR = 2
_add_time = structlog.processors.TimeStamper(fmt="iso")


RECORD = web.RequestKey("record", RequestRecord)
# This is set if the client has left a resumable stream, whose generation will write the record when it ends.
LOGGED_LATER = web.RequestKey("logged_later", bool)


def write_record(record: RequestRecord, level: int) -> None:
    """Writes a request's one log line, ends its span, and counts it in the metrics."""
    fields = record.end()
    log.log(level, "request", **fields)
    record.span.end(fields, record.served_model)
    if record.route not in OPEN:
        metrics.observe(record)


def as_api_error(error: Exception, record: RequestRecord) -> ApiError:
    """Returns what the client is told of any failure. One that was not expected is logged as the proxy's own fault."""
    if isinstance(error, ApiError):
        told = error
    elif isinstance(error, Unavailable):
        message = "Stored state is unavailable. Redis is down, full or too slow, or several workers have no `--redis`."
        told = ApiError(503, "store_unavailable", message)
    else:
        log_bug(error, request_id=record.request_id)
        told = ApiError(
            500,
            "internal_error",
            f"The proxy has a bug. Its log has the details, under the request id {record.request_id}.",
        )
    drop_frames(error)
    record.error = told.code
    return told


def log_bug(error: BaseException, **fields: object) -> None:
    """Logs an error that was not expected."""
    log.error("internal_error", **fields, **_describe(error))


def configure(level: str, style: str) -> None:
    """Sends this process's log to standard error, with all that libraries and the interpreter would print there."""
    terminal = os.isatty(_STDERR)
    if style == "console" or (style == "auto" and terminal):
        # `repr` keeps a client's control characters off the terminal.
        _output.renderer = structlog.dev.ConsoleRenderer(colors=terminal, repr_native_str=True, sort_keys=False)
    else:
        _output.renderer = structlog.processors.JSONRenderer()
    _output.writer.start()
    structlog.configure(
        processors=[structlog.processors.add_log_level, _add_time, lambda _, __, fields: ((fields,), {})],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _output,
    )
    logging.basicConfig(handlers=[_LibraryLogs()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    sys.unraisablehook = threading.excepthook = _log_uncaught


def flush() -> None:
    """Gives the log a second to take the lines that are queued."""
    _output.writer.flush()


class _Output:
    """Renders structlog's events as lines, and hands them to the writer."""

    def __init__(self) -> None:
        self.renderer: Processor = structlog.processors.JSONRenderer()
        self.writer = LogWriter(_STDERR, metrics.LOG_LINES_DROPPED.inc, self._describe_loss)

    def msg(self, fields: Json) -> None:
        self.writer.put(self._line(fields))

    debug = info = warning = error = critical = msg

    def _describe_loss(self, count: int) -> bytes:
        fields = {"count": count, "pid": os.getpid(), "event": "log_lines_dropped", "level": "warning"}
        return self._line(dict(_add_time(None, "", fields)))

    def _line(self, fields: Json) -> bytes:
        """Renders an event, and halves its longest value until no other worker's line could come inside it."""
        while True:
            line = f"{self.renderer(None, '', dict(fields))!s}\n".encode(errors="backslashreplace")
            if len(line) <= MAX_LINE:
                return line
            name, value = max(fields.items(), key=lambda item: len(ascii(item[1])))
            if isinstance(value, str | list | tuple) and len(value) > 1:
                half = len(value) // 2
                fields[name] = value[-half:] if name == "stack" else value[:half]
            else:
                del fields[name]
            fields["shortened"] = True


_output = _Output()
atexit.register(flush)


class _LibraryLogs(logging.Handler):
    """Passes on what libraries log. Only a message's fixed wording is kept, since aiohttp's may quote a request."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        message = str(record.msg).partition("\n")[0][:_MAX_TEXT]
        log.warning("library_message", logger=record.name, message=message, **(_describe(error) if error else {}))


def _log_uncaught(report: Any) -> None:
    """Logs an error in a finalizer or a thread, which the interpreter would print with a write that can block."""
    if report.exc_value:
        log_bug(report.exc_value)


def _describe(error: BaseException) -> Json:
    """Returns an error's type and where it happened, but not its message, which may hold a user's text."""
    places = (f"{f.f_code.co_filename}:{line} {f.f_code.co_name}" for f, line in traceback.walk_tb(error.__traceback__))
    return {"error_type": type(error).__name__, "stack": "\n".join(places)}
