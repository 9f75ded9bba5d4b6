"""Bounded, expiring records in this process."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

from state.store import Limits

Key = tuple[str, str, str]  # scope, kind, name


@dataclass(slots=True)
class _Entry:
    value: Any
    size: int
    expires: float


class Shelf:
    """Past a scope's limit, or the whole shelf's, the records that were used longest ago go."""

    def __init__(self, limits: Limits, total_bytes: int) -> None:
        self._limits = limits
        self._total_bytes = total_bytes
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._groups: dict[tuple[str, str], OrderedDict[Key, None]] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._size = 0

    def get(self, key: Key) -> Any:
        entry = self._entries.get(key)
        return entry.value if entry and entry.expires > time.monotonic() else None

    def renew(self, key: Key) -> None:
        self.put(key, self._entries[key].value, self._entries[key].size)

    def put(self, key: Key, value: Any, size: int, ttl: float | None = None) -> None:
        self.drop(key)
        if size > self._limits.scope_bytes:
            return
        now, group = time.monotonic(), key[:2]
        self._entries[key] = _Entry(value, size, now + (ttl or self._limits.ttl))
        self._groups.setdefault(group, OrderedDict())[key] = None
        self._sizes[group] += size
        self._size += size
        while self._sizes[group] > self._limits.scope_bytes:
            self.drop(next(iter(self._groups[group])))
        while self._entries:
            oldest, entry = next(iter(self._entries.items()))
            if self._size <= self._total_bytes and entry.expires > now:
                break
            self.drop(oldest)

    def drop(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            group = key[:2]
            self._size -= entry.size
            self._sizes[group] -= entry.size
            del self._groups[group][key]
            if not self._groups[group]:
                del self._groups[group], self._sizes[group]
