"""Counts the memory that one worker's open requests hold, and refuses new ones that do not fit."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from middleware.errors import ApiError
from middleware.packed import Packer, Recent

MIB = 1 << 20
PER_STREAM = 70 << 10  # the sockets, tasks and parsers of one request to an engine
_SMALL = MIB  # a request that needs no more may use the part of the budget that is kept from larger ones
_KEPT_FOR_SMALL = 1 / 8
_AT_REST = 100 * MIB  # what a worker takes with no request open
_SHARE = 0.7  # the rest is for the allocator's waste, the kernel's socket buffers, and replies that go on growing
_LEAST = 16 * MIB
_UNUSED_ADDRESSES = 256 * MIB  # libraries and threads reserve about this much address space
_MEASURING = 0.01  # the most of its time that a worker spends on measuring replies
_LEAST_PAUSE = 0.01  # seconds


class Budget:
    """Holds a worker's limit, and the sum of what its open requests hold."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.parsing = asyncio.Lock()  # large bodies are parsed one at a time
        self.growing: set[Hold] = set()
        self._recent = Recent(asyncio.get_running_loop().call_soon)
        self._next_measuring = 0.0

    def new_packer(self) -> Packer:
        return Packer(self._recent)

    def measure(self) -> int:
        """Brings the sizes of growing replies up to date, and returns the sum. Tokens are thus spared any counting."""
        began = time.perf_counter()
        for hold in self.growing:
            hold.measure()
        self._next_measuring = began + max((time.perf_counter() - began) / _MEASURING, _LEAST_PAUSE)
        return self.held

    def check(self, size: int, already: int = 0) -> None:
        """Raises unless there is room for a request of `size` bytes, of which it holds some `already`."""
        limit = self.limit if size <= _SMALL else self.limit * (1 - _KEPT_FOR_SMALL)
        if size > limit:
            message = f"The request needs about {size / MIB:.0f} MiB, more than a worker can give it (`memory_mb`)."
            raise ApiError(413, "body_too_large", message)
        if time.perf_counter() >= self._next_measuring:
            self.measure()
        if self.held - already + size > limit:
            message = (
                f"Other requests are using the proxy's {self.limit / MIB:.0f} MiB of memory (`memory_mb`). Try again."
            )
            raise ApiError(503, "memory_full", message)


class Hold:
    """Counts some bytes against the budget for the length of a `with` block. Entering it is never refused."""

    def __init__(self, budget: Budget, size: int = 0, growth: Callable[[], int] | None = None) -> None:
        """`growth` tells how much more than `size` is held at the moment."""
        self._budget = budget
        self._base = size
        self._growth = growth
        self._size = 0

    def __enter__(self) -> Self:
        self.measure()
        if self._growth:
            self._budget.growing.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.growing.discard(self)
        self._set(0)

    def resize(self, size: int) -> None:
        """Counts `size` bytes from now on, or raises if the budget has no room for that."""
        if size > self._size:
            self._budget.check(size, self._size)
        self._set(size)

    def measure(self) -> None:
        self._set(self._base + (self._growth() if self._growth else 0))

    def _set(self, size: int) -> None:
        self._budget.held += size - self._size
        self._size = size


def default_limit(workers: int, root: Path = Path("/")) -> int:
    """Returns the budget that suits a worker's part of the memory which this container or machine has."""
    shared = min([_physical_memory() // 2, *_container_limits(root)])  # an engine may be on the same machine
    return max(int((min([shared // workers, *_process_limits()]) - _AT_REST) * _SHARE), _LEAST)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8192 * MIB


def _container_limits(root: Path) -> Iterator[int]:
    """Gives the memory limit of this process's control group, and that of each group above it."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # the first is in version 1
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # a group with no limit says "max"
                    yield int((root / "sys/fs/cgroup" / controllers / each / name).read_text())


def _process_limits() -> Iterator[int]:
    if sys.platform != "win32":
        import resource

        for kind, unused in ((resource.RLIMIT_DATA, 0), (resource.RLIMIT_AS, _UNUSED_ADDRESSES)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - unused
