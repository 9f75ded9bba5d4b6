"""Keeps each process's metrics in a table of shared memory, which every worker can read.

The memory has no name and a fixed size. So it needs no room in any folder, and it goes with the last process.
"""

import math
import mmap
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from typing import Any

_TABLE_BYTES = 4 << 20  # this holds about 30,000 series, and only the pages in use take memory
_WORD = 8
_HEAD = struct.Struct("dd")  # an entry's value and the length of its key, which follows and is padded to whole words


class Table:
    """Holds numbers under keys. One process at a time writes it, and a worker's replacement carries it on.

    The first word counts the bytes of the entries. It is written last, so a reader never meets half an entry.
    """

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.numbers = memory.cast("d")
        self._lock = threading.Lock()
        self._places: dict[bytes, int] = {}
        self._read = 0  # the bytes of the entries that are in `_places`

    def place_of(self, key: bytes) -> int | None:
        """Returns the index of a key's value in `numbers`, adding the key if it is new. Returns None if it is full."""
        with self._lock:
            self._catch_up()
            if key not in self._places:
                entry, start = _HEAD.pack(0, len(key)) + key + bytes(-len(key) % _WORD), _WORD + self._read
                if start + len(entry) > len(self._memory):
                    return None
                self._memory[start : start + len(entry)] = entry
                self.numbers[0] = self._read + len(entry)
                self._catch_up()
            return self._places[key]

    def items(self) -> Iterator[tuple[bytes, float]]:
        """Returns every key that has a value, with the value."""
        with self._lock:
            self._catch_up()
            found = [(key, self.numbers[place]) for key, place in self._places.items()]
        return ((key, value) for key, value in found if not math.isnan(value))

    def clear(self, chosen: Callable[[bytes], bool]) -> None:
        """Takes away the values of the chosen keys, until they are set again."""
        for key, _ in self.items():
            if chosen(key):
                self.numbers[self._places[key]] = math.nan

    def _catch_up(self) -> None:
        while self._read < self.numbers[0]:
            place = 1 + self._read // _WORD
            start, length = place * _WORD + _HEAD.size, int(self.numbers[place + 1])
            self._places[bytes(self._memory[start : start + length])] = place
            self._read += _HEAD.size + length + -length % _WORD


class Tables:
    """Holds the tables of all processes. It can be passed to a process that is being spawned."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        memory = memoryview(mmap.mmap(descriptor, 0))
        self.all = [Table(memory[start : start + _TABLE_BYTES]) for start in range(0, len(memory), _TABLE_BYTES)]

    @classmethod
    def create(cls, count: int) -> "Tables":
        """Returns empty tables. Raises `OSError` if the system has no room for them."""
        if hasattr(os, "memfd_create"):
            with open(os.memfd_create("thinkproxy-metrics"), "r+b") as memory:
                memory.truncate(count * _TABLE_BYTES)
                return cls(os.dup(memory.fileno()))
        with tempfile.TemporaryFile() as file:
            # A write to a mapped page for which the disk has no room would kill the process, so all are written now.
            file.write(bytes(count * _TABLE_BYTES))
            file.flush()
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self._descriptor),)


def _inherit(descriptor: Any) -> Tables:
    return Tables(descriptor.detach())
