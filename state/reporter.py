"""Writes requests' reports to the store in batches, off the token path."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable

from state.store import ENTRY_BYTES, LIVE_SECONDS, Report, Store, Unavailable

_INTERVAL = 0.25
_COUNT_SECONDS = 2  # between reports of a stream whose counts alone have changed
_BATCH, _BATCH_BYTES = 256, 1 << 20  # so that a write fits in the store's timeout
_BACKLOG_BYTES = 64 << 20  # of endings that wait for the store to come back

Look = Callable[[], Report | None]


class Reporter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = secrets.token_hex(8)
        self._number = 0  # of the latest ending
        self._watched: dict[Look, tuple[str, float, object]] = {}  # its scope, and when and in what phase it was last
        self._ended: deque[tuple[str, Report]] = deque()
        self._backlog = 0
        self._wake = asyncio.Event()
        self._round: asyncio.Future[None] | None = None
        self._eager = False
        self._task = asyncio.create_task(self._run())

    def watch(self, scope: str, look: Look) -> None:
        self._watched[look] = scope, -LIVE_SECONDS, None

    def end(self, scope: str, look: Look, report: Report | None) -> None:
        self._watched.pop(look, None)
        if report:
            report.number = self._number = self._number + 1
            self._ended.append((scope, report))
            self._backlog += _size(report)
            while self._backlog > _BACKLOG_BYTES:
                self._backlog -= _size(self._ended.popleft()[1])
            self._wake.set()

    async def flush(self, *, live: bool = False) -> None:
        """Returns once all that has ended is stored, or is known not to be. With `live`, all streams too."""
        if self._store.available:
            self._eager |= live
            self._round = self._round or asyncio.get_running_loop().create_future()
            self._wake.set()
            await asyncio.shield(self._round)

    async def close(self) -> None:
        await self.flush()
        self._task.cancel()

    async def _run(self) -> None:
        looked = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL):
                    await self._wake.wait()
            self._wake.clear()
            waiting, self._round = self._round, None
            try:
                if self._store.available:
                    await self._write_ended()
                    if self._eager or time.monotonic() - looked >= _INTERVAL:
                        looked = time.monotonic()
                        await self._write(self._live(looked))
            except Unavailable:
                pass
            finally:
                if waiting:
                    waiting.set_result(None)

    async def _write_ended(self) -> None:
        last = self._number
        while self._ended and self._ended[0][1].number <= last:
            sizes = itertools.accumulate(_size(report) for _, report in itertools.islice(self._ended, _BATCH))
            fitting = sum(1 for _ in itertools.takewhile(lambda size: size <= _BATCH_BYTES, sizes))
            batch = list(itertools.islice(self._ended, fitting or 1))
            await self._write(batch)
            while self._ended and self._ended[0][1].number <= batch[-1][1].number:
                self._backlog -= _size(self._ended.popleft()[1])

    def _live(self, now: float) -> list[tuple[str, Report]]:
        reports, eager, self._eager = [], self._eager, False
        for look, (scope, at, phase) in list(self._watched.items()):
            if (report := look()) and (eager or now - at >= _COUNT_SECONDS or report.status.get("phase") != phase):
                self._watched[look] = scope, now, report.status.get("phase")
                report.number = self._number
                reports.append((scope, report))
        return reports

    async def _write(self, reports: list[tuple[str, Report]]) -> None:
        for start in range(0, len(reports), _BATCH):
            by_scope = defaultdict(list)
            for scope, report in reports[start : start + _BATCH]:
                by_scope[scope].append(report)
            writes = (self._store.write(scope, self._writer, batch) for scope, batch in by_scope.items())
            for outcome in await asyncio.gather(*writes, return_exceptions=True):
                if outcome is not None:
                    raise outcome


def _size(report: Report) -> int:
    return ENTRY_BYTES + sum(len(thought.encode()) for thought in report.thoughts.values())
