"""Keeps a quiet stream open, since load balancers and clients would give up on it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from proxy.lifecycle.reply import Outlet

_CHECKS = 3  # how often a stream is looked at in each interval


class Heartbeat:
    """Calls `beat` whenever an outlet has had no write for `seconds`, until it is stopped.

    It looks at the outlet from a timer, so that no token has to read the clock and a busy stream needs no task.
    """

    def __init__(self, outlet: Outlet, seconds: float, beat: Callable[[], Awaitable[None]]) -> None:
        self._outlet = outlet
        self._pause = seconds / _CHECKS
        self._beat = beat
        self._pending: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._wait(quiet=0)

    def stop(self) -> None:
        if self._pending:
            self._pending.cancel()
            self._pending = None

    def _wait(self, quiet: int) -> None:
        """Schedules the next check. `quiet` counts the checks in a row that have found no write."""
        self._pending = asyncio.get_running_loop().call_later(self._pause, self._check, self._outlet.writes, quiet)

    def _check(self, writes: int, quiet: int) -> None:
        quiet = quiet + 1 if writes == self._outlet.writes else 0
        if quiet < _CHECKS:
            self._wait(quiet)
        else:
            self._pending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._beat()
            self._wait(quiet=0)
