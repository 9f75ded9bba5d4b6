"""Runs background work that must last as long as the process."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy.telemetry.logs import log_bug

_RESTART_SECONDS = 1


def start(name: str, work: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
    """Runs `work` in a task until it returns or the task is cancelled. After an error it logs it and runs it again."""

    async def supervise() -> None:
        while True:
            try:
                await work()
                return
            except (Exception, asyncio.CancelledError) as error:
                # A cancellation that nobody asked of this task has come from something that it awaited.
                if task.cancelling():
                    raise
                log_bug(error, task=name)
            await asyncio.sleep(_RESTART_SECONDS)

    task = asyncio.create_task(supervise(), name=name)
    return task
