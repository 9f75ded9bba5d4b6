"""Writes the reports of requests to the store in batches, from a task of its own, so that no token waits for it."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from state.store import ENTRY_BYTES, LIVE_SECONDS, Report, Store, Unavailable

log = structlog.get_logger()

_INTERVAL = 0.25  # seconds between looks at the running requests
_COUNT_SECONDS = 2  # the time between reports of a request whose counts alone have changed
_BATCH, _BATCH_BYTES = 256, 1 << 20  # the most in one write, so that it fits in the store's timeout
_BACKLOG_BYTES = 64 << 20  # the most that may wait for the store to come back; past it, the oldest reports are lost

# Returns a running request's report, or None if it has nothing to report yet.
Look = Callable[[], Report | None]


@dataclass(slots=True)
class _Watch:
    """A running request, with the time and the phase of its last report."""

    scope: str
    reported_at: float = -LIVE_SECONDS
    phase: object = None


@dataclass(slots=True)
class _Pending:
    """A report that waits to be written."""

    scope: str
    report: Report
    size: int = 0  # what a final report adds to the backlog
    look: Look | None = None  # where a live report came from
    unwritable: bool = False  # the store failed on it, though there was no outage


class Reporter:
    """Reports running requests to the store at intervals, and ended ones at once.

    Final reports wait in a bounded backlog while the store is unavailable. Any other error is a bug: it is logged,
    and costs only the report that caused it. The task must outlive such an error, since replies wait for `flush`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._number = 0  # the number of the latest final report
        self._watched: dict[Look, _Watch] = {}
        self._ended: deque[_Pending] = deque()
        self._backlog = 0  # the bytes in `_ended`
        self._wake = asyncio.Event()
        self._next_round: asyncio.Future[None] | None = None  # what callers of `flush` wait for
        self._report_all = False  # the next round reports every running request, whether it is due or not
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: _release(self._next_round))

    def watch(self, scope: str, look: Look) -> None:
        """Starts to report a running request, by calling `look` at intervals until `end`."""
        self._watched[look] = _Watch(scope)

    def end(self, scope: str, look: Look, report: Report | None) -> None:
        """Stops watching a request, and queues its final report if it has one."""
        self._watched.pop(look, None)
        if report:
            report.number = self._number = self._number + 1
            pending = _Pending(scope, report, _size(report))
            self._ended.append(pending)
            self._backlog += pending.size
            while self._backlog > _BACKLOG_BYTES:
                self._backlog -= self._ended.popleft().size
            self._wake.set()

    async def flush(self, *, live: bool = False) -> None:
        """Waits until every queued report is stored, or is known not to be. `live` adds the running requests."""
        if self._store.available and not self._task.done():
            self._report_all |= live
            self._next_round = self._next_round or asyncio.get_running_loop().create_future()
            self._wake.set()
            await asyncio.shield(self._next_round)

    async def close(self) -> None:
        await self.flush()
        self._task.cancel()

    async def _run(self) -> None:
        """Writes a round of reports whenever it is woken, and at least once in each interval."""
        looked = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL):
                    await self._wake.wait()
            self._wake.clear()
            this_round, self._next_round = self._next_round, None
            try:
                if self._store.available:
                    await self._write_ended()
                    if self._report_all or time.monotonic() - looked >= _INTERVAL:
                        looked = time.monotonic()
                        await self._write(self._live_reports(looked))
            except Unavailable:
                pass
            except Exception as error:
                _log_bug(error)
            finally:
                _release(this_round)

    async def _write_ended(self) -> None:
        """Writes the final reports that are queued by now. A batch leaves the queue only after its write."""
        last = self._number
        while self._ended and self._ended[0].report.number <= last:
            sizes = itertools.accumulate(pending.size for pending in itertools.islice(self._ended, _BATCH))
            fitting = sum(1 for _ in itertools.takewhile(lambda size: size <= _BATCH_BYTES, sizes))
            batch = list(itertools.islice(self._ended, fitting or 1))
            await self._write([pending for pending in batch if not pending.unwritable])
            while self._ended and self._ended[0].report.number <= batch[-1].report.number:
                self._backlog -= self._ended.popleft().size

    def _live_reports(self, now: float) -> list[_Pending]:
        """Returns a report for each running request that has changed its phase, or is due to give its counts."""
        due, report_all, self._report_all = [], self._report_all, False
        for look, watch in list(self._watched.items()):
            try:
                if (report := look()) is None:
                    continue
                phase = report.status.get("phase")
            except Exception as error:
                _log_bug(error)
                self._watched.pop(look, None)
                continue
            if report_all or now - watch.reported_at >= _COUNT_SECONDS or phase != watch.phase:
                watch.reported_at, watch.phase = now, phase
                report.number = self._number
                due.append(_Pending(watch.scope, report, look=look))
        return due

    async def _write(self, reports: list[_Pending]) -> None:
        """Writes reports in batches, with one concurrent write for each scope. Raises `Unavailable` in an outage."""
        for start in range(0, len(reports), _BATCH):
            by_scope = defaultdict(list)
            for pending in reports[start : start + _BATCH]:
                by_scope[pending.scope].append(pending)
            batches = list(by_scope.values())
            errors = await self._try_writes(batches)
            for batch, error in zip(batches, errors, strict=True):
                if error is not None and not isinstance(error, Unavailable):
                    _log_bug(error)
                    await self._write_singly(batch)
            if any(isinstance(error, Unavailable) for error in errors):
                raise Unavailable

    async def _write_singly(self, batch: list[_Pending]) -> None:
        """Writes a failed batch's reports one by one, and gives up on those that fail again.

        Some may be stored already, which does no harm: a report's number keeps it from counting twice.
        """
        for pending in batch:
            (error,) = await self._try_writes([[pending]])
            if isinstance(error, Unavailable):
                raise Unavailable
            if error is not None:
                pending.unwritable = True
                if pending.look:  # its next live report would fail in the same way
                    self._watched.pop(pending.look, None)

    async def _try_writes(self, batches: list[list[_Pending]]) -> list[BaseException | None]:
        """Writes batches of one scope each, and returns each one's error, or None.

        Each write runs as a task, so even a `CancelledError` from inside the store is returned and not raised.
        """
        writes = (self._store.write(batch[0].scope, self._writer, [each.report for each in batch]) for batch in batches)
        return await asyncio.gather(*writes, return_exceptions=True)


def _size(report: Report) -> int:
    """Returns what a report adds to the backlog. It accepts any text, since it runs in the request's own task."""
    return ENTRY_BYTES + sum(len(thought.encode(errors="replace")) for thought in report.thoughts.values())


def _release(waiters: asyncio.Future[None] | None) -> None:
    """Lets the callers of `flush` that wait for a round go on."""
    if waiters and not waiters.done():
        waiters.set_result(None)


def _log_bug(error: BaseException) -> None:
    """Logs an unexpected error by its type alone, since its message may quote the thinking."""
    log.error("internal_error", error_type=type(error).__name__)
