"""Writes the reports of requests to the store in batches, from tasks of its own, so that no token waits for it."""

import asyncio
import itertools
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import structlog

from state.pieces import PIECE_BYTES, divided, size_of, without_thoughts
from state.store import ERASED_SECONDS, LIVE_SECONDS, Postponed, Rejected, Report, Store, Unavailable

log = structlog.get_logger()

_INTERVAL = 0.25  # seconds between looks at the running requests, and between tries at a queue that is stuck
_COUNT_SECONDS = 2  # the time between reports of a request whose counts alone have changed
_BATCH = 256  # the most reports in one write, which also has at most `PIECE_BYTES` unless it is one report
_BACKLOG_BYTES = 64 << 20  # the most that may wait for the store; past it, the longest queue loses its oldest reports
_TRIES = 3  # a report loses its thinking after this many failed writes, since it may be what makes them fail

# Returns a running request's report, or None if it has nothing to report yet.
Look = Callable[[], Report | None]
_QueueName = tuple[str, bool]  # a scope, and whether the queue is the one for the pieces of its large reports


@dataclass(slots=True)
class _Watch:
    """A running request, with the time and the phase of its last report."""

    scope: str
    reported_at: float = -LIVE_SECONDS
    phase: object = None


@dataclass(slots=True, eq=False)
class _Pending:
    """A report that waits to be written."""

    report: Report
    size: int = 0  # what a final report adds to the backlog
    look: Look | None = None  # where a live report came from
    failures: int = 0
    alone: bool = False  # the store failed on its batch, though there was no outage
    queued_at: float = field(default_factory=time.monotonic)
    tried: asyncio.Event = field(default_factory=asyncio.Event)  # it is stored, given up, or left for later


@dataclass(slots=True)
class _Queue:
    """Holds reports of one scope in the order in which they must be written, and the task that is writing them."""

    waiting: deque[_Pending] = field(default_factory=deque)
    size: int = 0
    task: asyncio.Task[None] | None = None


class Reporter:
    """Reports running requests to the store at intervals, and ended ones at once.

    Each scope has its own queue, so that no caller waits for another's writes, and a second one for the pieces of
    large reports. Final reports wait there while the store is unavailable. Any other error is a bug: it is logged, and
    costs only the report that caused it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._number = 0  # the number of the latest final report
        self._watched: dict[Look, _Watch] = {}
        self._queues: dict[_QueueName, _Queue] = {}
        self._backlog = 0  # the bytes in all queues
        self._closed = False
        self._task = asyncio.create_task(self._run())

    def watch(self, scope: str, look: Look) -> None:
        """Starts to report a running request, by calling `look` at intervals until `end`."""
        self._watched[look] = _Watch(scope)

    def end(self, scope: str, look: Look, report: Report | None) -> list[asyncio.Event]:
        """Stops watching a request, and queues its final report if it has one.

        Returns events that are all set once the report is stored, or is known not to be for now.
        """
        self._watched.pop(look, None)
        if report is None:
            return []
        report.number = self._number = self._number + 1
        report, pieces = divided(report) if size_of(report) > PIECE_BYTES else (report, [])
        queued = [self._add((scope, each is not report), _Pending(each, size_of(each))) for each in (report, *pieces)]
        while self._backlog > _BACKLOG_BYTES:
            longest = max(self._queues.values(), key=lambda queue: queue.size)
            self._remove(longest, [longest.waiting[0]])
        return [pending.tried for pending in queued]

    async def flush(self, scope: str | None = None, *, live: bool = False) -> None:
        """Waits until the queued reports are stored, or are known not to be for now. `live` adds the running requests.

        With a scope, it waits only for that scope's reports, and not for the pieces of large ones.
        """
        if self._closed or not self._store.available:
            return
        if live:
            self._add_live_reports(lambda watch: scope in (None, watch.scope))
        names = self._queues if scope is None else self._queues.keys() & {(scope, False)}
        last = [self._queues[name].waiting[-1] for name in names if self._queues[name].waiting]
        for pending in last:
            pending.tried.clear()
        for name in names:
            self._start(name)
        for pending in last:
            await pending.tried.wait()

    async def close(self) -> None:
        await self.flush()
        self._closed = True
        self._task.cancel()
        for queue in self._queues.values():
            _release(queue.waiting)
            if queue.task:
                queue.task.cancel()

    async def _run(self) -> None:
        """Queues the reports of running requests that are due, and tries again to write what is left over."""
        while True:
            await asyncio.sleep(_INTERVAL)
            try:
                if self._store.available:
                    self._add_live_reports(lambda _: False)
                    for name in self._queues:
                        self._start(name)
            except Exception as error:
                _log_bug(error)

    def _add_live_reports(self, wanted: Callable[[_Watch], bool]) -> None:
        """Queues a report for each running request that is wanted, has changed its phase, or is due to give counts."""
        now = time.monotonic()
        for look, watch in list(self._watched.items()):
            try:
                if (report := look()) is None:
                    continue
                phase = report.status.get("phase")
            except Exception as error:
                _log_bug(error)
                self._watched.pop(look, None)
                continue
            if wanted(watch) or now - watch.reported_at >= _COUNT_SECONDS or phase != watch.phase:
                watch.reported_at, watch.phase = now, phase
                report.number = self._number
                self._add((watch.scope, False), _Pending(report, look=look))

    def _add(self, name: _QueueName, pending: _Pending) -> _Pending:
        if self._closed:
            pending.tried.set()
            return pending
        queue = self._queues.get(name) or self._queues.setdefault(name, _Queue())
        queue.waiting.append(pending)
        queue.size += pending.size
        self._backlog += pending.size
        self._start(name)
        return pending

    def _remove(self, queue: _Queue, batch: list[_Pending]) -> None:
        """Takes reports off the front of a queue, unless a full backlog has done so already."""
        for pending in batch:
            if queue.waiting and queue.waiting[0] is pending:
                queue.waiting.popleft()
                queue.size -= pending.size
                self._backlog -= pending.size
        _release(batch)

    def _start(self, name: _QueueName) -> None:
        queue = self._queues[name]
        queue.task = queue.task or asyncio.create_task(self._empty(name, queue))

    async def _empty(self, name: _QueueName, queue: _Queue) -> None:
        """Writes a queue's reports until none is left or the store is unavailable. Nobody waits for those that stay."""
        try:
            while queue.waiting and self._store.available and await self._write_next(name[0], queue):
                pass
        except Exception as error:
            _log_bug(error)
        finally:
            _release(queue.waiting)
            queue.task = None
            queue.waiting = deque(pending for pending in queue.waiting if not pending.look)  # newer ones will follow
            if not queue.waiting:
                del self._queues[name]

    async def _write_next(self, scope: str, queue: _Queue) -> bool:
        """Writes the batch at the front of a queue, and returns whether to go on with the queue now.

        Some of a failed batch may be stored already. That does no harm: a report's number keeps it from counting twice.
        """
        batch = _next_batch(queue)
        try:
            await self._store.write(scope, self._writer, [_to_send(pending) for pending in batch])
        except (Exception, asyncio.CancelledError) as error:
            if queue.task and queue.task.cancelling():  # otherwise a cancellation came from inside the store
                raise
            return self._note_failure(queue, batch, error)
        self._remove(queue, batch)
        return True

    def _note_failure(self, queue: _Queue, batch: list[_Pending], error: BaseException) -> bool:
        """Decides what becomes of a batch that could not be written, and returns whether to go on with the queue."""
        if isinstance(error, Postponed):
            return False
        first = batch[0]
        if isinstance(error, Unavailable):
            for pending in batch:
                pending.failures += 1
                pending.alone |= isinstance(error, Rejected)
            if isinstance(error, Rejected) and first.failures > _TRIES:
                self._remove(queue, [first])
            return isinstance(error, Rejected)
        if not first.alone:
            _log_bug(error)
        if len(batch) == 1:
            self._remove(queue, batch)
            if first.look:  # its next live report would fail in the same way
                self._watched.pop(first.look, None)
        for pending in batch:
            pending.alone = True
        return True


def _next_batch(queue: _Queue) -> list[_Pending]:
    if queue.waiting[0].alone or len(queue.waiting) == 1:
        return [queue.waiting[0]]
    sizes = itertools.accumulate(pending.size for pending in itertools.islice(queue.waiting, _BATCH))
    return list(itertools.islice(queue.waiting, sum(size <= PIECE_BYTES for size in sizes) or 1))


def _to_send(pending: _Pending) -> Report:
    """Returns a report, without its thinking if it keeps failing or an erasure of its session may be forgotten."""
    stale = pending.report.session and time.monotonic() - pending.queued_at > ERASED_SECONDS
    return without_thoughts(pending.report) if stale or pending.failures >= _TRIES else pending.report


def _release(reports: Iterable[_Pending]) -> None:
    """Lets those who wait for these reports go on."""
    for pending in reports:
        pending.tried.set()


def _log_bug(error: BaseException) -> None:
    """Logs an unexpected error by its type alone, since its message may quote the thinking."""
    log.error("internal_error", error_type=type(error).__name__)
