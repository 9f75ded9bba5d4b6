"""Defines the Prometheus metrics. Labels come from the config and the engines' listings, never from a client."""

import asyncio
import os

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from proxy.telemetry.record import RequestRecord

# The supervisor sets this variable for its workers, which then count in files that any of them can add up.
DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"
REGISTRY = CollectorRegistry()
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"thinkproxy_{name}", text, labels, registry=REGISTRY)


def _histogram(name: str, text: str) -> Histogram:
    return Histogram(f"thinkproxy_{name}_seconds", text, ["model"], registry=REGISTRY, buckets=_SECONDS)


REQUESTS = _counter("requests", "Requests that have ended.", "route", "model", "status", "error")
TOKENS = _counter("tokens", "Cached is part of prompt, and reasoning of completion.", "model", "kind")
CHOICES = _counter("choices", "Choices that finished.", "model")
UNANSWERED = _counter("unanswered", "Choices that finished with no answer.", "model")
BUDGET_CUTS = _counter("budget_cuts", "Times that a budget or a reserve cut the thinking.", "model")
FAILOVERS = _counter("failovers", "Moves of a request to another backend.", "model")
TAKEOVERS = _counter("takeovers", "Resumable streams taken over from another proxy.", "model")
RESTORES = _counter("restores", "Earlier turns whose thinking was looked for.", "model", "outcome")
REDIS_ERRORS = _counter("redis_errors", "Redis operations that failed or timed out.")
FIRST_TOKEN = _histogram("first_token", "From a request's arrival to its first token.")
FIRST_ANSWER = _histogram("first_answer", "From a request's arrival to its first token of answer.")
DURATION = _histogram("duration", "From a chat request's arrival to its end.")
OPEN = Gauge("thinkproxy_open_requests", "Requests in flight.", registry=REGISTRY, multiprocess_mode="livesum")
TASKS = Gauge("thinkproxy_tasks", "asyncio tasks.", registry=REGISTRY, multiprocess_mode="livesum")
STORE_UP = Gauge("thinkproxy_store_up", "Whether state can be stored.", registry=REGISTRY, multiprocess_mode="livemin")
BACKEND_UP = Gauge(
    "thinkproxy_backend_up", "1 up, 0 down, -1 removed.", ["backend"], registry=REGISTRY, multiprocess_mode="livemin"
)


def observe(record: RequestRecord) -> None:
    """Adds a request that has ended to the counters and histograms."""
    model = record.served_model or ""
    REQUESTS.labels(record.route or "", model, record.status, record.error or "").inc()
    if not model:
        return
    for kind in ("prompt", "cached", "completion", "reasoning"):
        count = getattr(record, f"{kind}_tokens")
        TOKENS.labels(model, kind).inc(max(count, 0) if isinstance(count, int) else 0)
    counts = record.finished, record.unanswered, record.budget_cuts, record.failovers, record.taken_over
    for counter, count in zip((CHOICES, UNANSWERED, BUDGET_CUTS, FAILOVERS, TAKEOVERS), counts, strict=True):
        counter.labels(model).inc(count or 0)
    for outcome, count in (record.restore or {}).items():
        RESTORES.labels(model, outcome).inc(count)
    times = record.first_token_ms, record.first_answer_ms, record.duration_ms
    for histogram, milliseconds in zip((FIRST_TOKEN, FIRST_ANSWER, DURATION), times, strict=True):
        if milliseconds is not None and not record.taken_over:
            histogram.labels(model).observe(milliseconds / 1000)


class Gauges:
    """Sets the gauges, and remembers every backend that it has seen so that a removed one shows as -1."""

    def __init__(self) -> None:
        self._backends: set[str] = set()

    def set(self, open_requests: int, store_up: bool, backends: dict[str, bool]) -> None:
        OPEN.set(open_requests)
        TASKS.set(len(asyncio.all_tasks()))
        STORE_UP.set(store_up)
        self._backends |= backends.keys()
        for url in self._backends:  # a series cannot be taken out of a worker's file
            BACKEND_UP.labels(url).set(backends.get(url, -1))


def response() -> web.Response:
    """Returns the reply to a scrape, with the sum of all workers' metrics if there are several."""
    registry = REGISTRY
    if os.environ.get(DIRECTORY):
        MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
