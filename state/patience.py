"""Repeats a write that a request cannot do without, when the store's failure is one that passes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from state.store import Postponed, Rejected

T = TypeVar("T")

_POSTPONED_SECONDS = 20
_PAUSE = 0.1


async def patiently(write: Callable[[], Awaitable[T]]) -> T:
    """Returns a write's result. It waits for a while if it is postponed, and is tried again once if rejected."""
    deadline, rejected = time.monotonic() + _POSTPONED_SECONDS, False
    while True:
        try:
            return await write()
        except Postponed:
            if time.monotonic() > deadline:
                raise
        except Rejected:
            if rejected:
                raise
            rejected = True
        await asyncio.sleep(_PAUSE)
