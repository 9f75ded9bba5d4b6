"""Defines the Prometheus metrics. Labels come from the config and the engines' listings, never from a client."""

import asyncio
import functools
from collections.abc import Collection

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, Histogram, generate_latest

from proxy.telemetry.record import RequestRecord
from proxy.telemetry.registry import REGISTRY

_KINDS = ("prompt", "cached", "completion", "reasoning")
_REMOVED_SHOWN = 16  # backends; pods come and go for as long as the proxy runs
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"thinkproxy_{name}", text, labels, registry=REGISTRY)


def _histogram(name: str, text: str) -> Histogram:
    return Histogram(f"thinkproxy_{name}_seconds", text, ["model"], registry=REGISTRY, buckets=_SECONDS)


REQUESTS = _counter("requests", "Requests that have ended.", "route", "model", "status", "error")
TOKENS = _counter("tokens", "Cached is part of prompt, and reasoning of completion.", "model", "kind")
CALLER_REQUESTS = _counter("caller_requests", "Named callers' requests that have ended.", "caller", "model", "status")
CALLER_TOKENS = _counter("caller_tokens", "Named callers' tokens.", "caller", "model", "kind")
CHOICES = _counter("choices", "Choices that finished.", "model")
UNANSWERED = _counter("unanswered", "Choices that finished with no answer.", "model")
BUDGET_CUTS = _counter("budget_cuts", "Times that a budget or a reserve cut the thinking.", "model")
FAILOVERS = _counter("failovers", "Moves of a request to another backend.", "model")
TAKEOVERS = _counter("takeovers", "Resumable streams taken over from another proxy.", "model")
RESTORES = _counter("restores", "Earlier turns whose thinking was looked for.", "model", "outcome")
NOT_RESUMABLE = _counter("not_resumable", "Streams that asked to be resumable, and were not stored whole.", "reason")
REDIS_ERRORS = _counter("redis_errors", "Redis operations that failed or timed out.")
LOG_LINES_DROPPED = _counter("log_lines_dropped", "Lines that a blocked, closed or full log did not take.")
FIRST_TOKEN = _histogram("first_token", "From a request's arrival to its first token.")
FIRST_ANSWER = _histogram("first_answer", "From a request's arrival to its first token of answer.")
DURATION = _histogram("duration", "From a request's arrival to its end.")
OPEN = Gauge("thinkproxy_open_requests", "Requests in flight.", registry=REGISTRY, multiprocess_mode="livesum")
CALLER_OPEN = Gauge(
    "thinkproxy_caller_open_requests",
    "Named callers' requests in flight.",
    ["caller"],
    registry=REGISTRY,
    multiprocess_mode="livesum",
)
TASKS = Gauge("thinkproxy_tasks", "asyncio tasks.", registry=REGISTRY, multiprocess_mode="livesum")
MEMORY_HELD = Gauge(
    "thinkproxy_memory_held_bytes", "What open requests hold.", registry=REGISTRY, multiprocess_mode="livesum"
)
MEMORY_BUDGET = Gauge(
    "thinkproxy_memory_budget_bytes", "What open requests may hold.", registry=REGISTRY, multiprocess_mode="livesum"
)
STORE_UP = Gauge("thinkproxy_store_up", "Whether state can be stored.", registry=REGISTRY, multiprocess_mode="livemin")
BACKEND_UP = Gauge(
    "thinkproxy_backend_up", "1 up, 0 down, -1 removed.", ["backend"], registry=REGISTRY, multiprocess_mode="livemin"
)
BACKEND_EJECTED = Gauge(
    "thinkproxy_backend_ejected", "1 while it is ejected.", ["backend"], registry=REGISTRY, multiprocess_mode="livemax"
)


class _ModelSeries:
    """Holds the series that every request of one model adds to, since looking one up costs more than adding to it."""

    def __init__(self, model: str) -> None:
        self.tokens = [TOKENS.labels(model, kind) for kind in _KINDS]
        self.counts = [counter.labels(model) for counter in (CHOICES, UNANSWERED, BUDGET_CUTS, FAILOVERS, TAKEOVERS)]
        self.times = [histogram.labels(model) for histogram in (FIRST_TOKEN, FIRST_ANSWER, DURATION)]


_series_of = functools.cache(_ModelSeries)
_requests_of = functools.cache(REQUESTS.labels)


def observe(record: RequestRecord) -> None:
    """Adds a request that has ended to the counters and histograms."""
    model = record.served_model or ""
    _requests_of(record.route or "", model, record.status, record.error or "").inc()
    if record.caller:
        CALLER_REQUESTS.labels(record.caller, model, record.status).inc()
    if record.not_resumable:
        NOT_RESUMABLE.labels(record.not_resumable).inc()
    if not model:
        return
    series = _series_of(model)
    tokens = record.prompt_tokens, record.cached_tokens, record.completion_tokens, record.reasoning_tokens
    counts = record.finished, record.unanswered, record.budget_cuts, record.failovers, record.taken_over
    for counter, count in zip(series.tokens + series.counts, tokens + counts, strict=True):
        if count and count > 0:
            counter.inc(count)
    if record.caller:
        for kind, count in zip(_KINDS, tokens, strict=True):
            CALLER_TOKENS.labels(record.caller, model, kind).inc(max(count or 0, 0))
    for outcome, count in (record.restore or {}).items():
        RESTORES.labels(model, outcome).inc(count)
    times = record.first_token_ms, record.first_answer_ms, record.duration_ms
    for histogram, milliseconds in zip(series.times, times, strict=True):
        if milliseconds is not None and not record.taken_over:
            histogram.observe(milliseconds / 1000)


class Gauges:
    """Sets the gauges, and shows the backends that were removed last as -1. Earlier ones lose their series."""

    def __init__(self) -> None:
        self._backends: list[str] = []  # those that have series, in the order in which they were last in the pool

    def set(self, open_requests: int, store_up: bool, backends: dict[str, bool], ejected: Collection[str]) -> None:
        OPEN.set(open_requests)
        TASKS.set(len(asyncio.all_tasks()))
        STORE_UP.set(store_up)
        removed = [url for url in self._backends if url not in backends]
        for url in removed[:-_REMOVED_SHOWN]:
            REGISTRY.drop(BACKEND_UP, url)
            REGISTRY.drop(BACKEND_EJECTED, url)
        self._backends = [*removed[-_REMOVED_SHOWN:], *backends]
        for url in self._backends:
            BACKEND_UP.labels(url).set(backends.get(url, -1))
            BACKEND_EJECTED.labels(url).set(url in ejected)


def response() -> web.Response:
    """Returns the reply to a scrape, with the sum of all workers' metrics if there are several."""
    return web.Response(body=generate_latest(REGISTRY), headers={"Content-Type": CONTENT_TYPE_LATEST})
