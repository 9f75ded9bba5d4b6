"""Sets up the SDK to send spans from a thread of its own, and keeps a failing collector from filling the log."""

import enum
import logging
import math
import os
import time
from collections.abc import Sequence
from importlib.metadata import entry_points, version

import structlog
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from proxy.telemetry.tracing.base import Unusable

log = structlog.get_logger()

_QUIET_SECONDS = 600  # the same complaint is not logged again within this time


def new_provider(exporters: Sequence[str]) -> TracerProvider:
    """Returns a provider with the named exporters. The SDK reads the sampler, the limits and the rest by itself."""
    made = {name: _load_exporter(name) for name in exporters}
    # The SDK's own shutdown at exit would wait half a minute for a dead collector.
    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    for name, exporter in made.items():
        provider.add_span_processor(BatchSpanProcessor(_Watched(name, exporter)))
    return provider


def _load_exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    if name.startswith("otlp_proto"):
        raise ImportError(name)
    raise Unusable(f"OTEL_TRACES_EXPORTER names {name}, which is not installed")


def _resource() -> Resource:
    """Describes this worker. What the variables say comes before our defaults."""
    given = dict(Resource.create().attributes)
    if str(given.get("service.name")).startswith("unknown_service"):
        del given["service.name"]
    ours: dict[str, str | int] = {"service.name": "thinkproxy", "service.version": version("thinkproxy")}
    return Resource({**ours, "process.pid": os.getpid(), **given})


class _Watched(SpanExporter):
    """Wraps an exporter, and logs when it begins to fail and when it works again."""

    def __init__(self, name: str, exporter: SpanExporter) -> None:
        self._name = name
        self._exporter = exporter
        self._lost = 0  # the spans in the batches that have failed since the last recovery was logged
        self._failing = False  # as far as the log has said
        self._warned = -math.inf

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        _messages.status = None
        result = self._exporter.export(spans)
        if result is not SpanExportResult.SUCCESS:
            self._lost += len(spans)
            if time.monotonic() - self._warned >= _QUIET_SECONDS:
                self._failing, self._warned = True, time.monotonic()
                log.warning("tracing_failed", exporter=self._name, status=_messages.status, lost=self._lost)
        elif self._failing:
            log.info("tracing_recovered", exporter=self._name, lost=self._lost)
            self._failing, self._lost = False, 0
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Messages(logging.Handler):
    """Passes the SDK's messages on to the log, but rarely. It would write one for each lost span or bad header."""

    def __init__(self) -> None:
        super().__init__()
        self.status: int | str | None = None  # the HTTP or gRPC status that an exporter last complained of
        self._passed: dict[tuple[str, int], float] = {}  # by the place in the SDK that wrote the message

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.exporter"):
            for value in record.args or ():
                if isinstance(value, enum.Enum):
                    self.status = value.name
                elif isinstance(value, int) and 400 <= value < 600:
                    self.status = value
        place, now = (record.pathname, record.lineno), time.monotonic()
        if now - self._passed.get(place, -math.inf) >= _QUIET_SECONDS:
            self._passed[place] = now
            logging.getLogger().handle(record)


_messages = _Messages()
logging.getLogger("opentelemetry").addHandler(_messages)
logging.getLogger("opentelemetry").propagate = False
