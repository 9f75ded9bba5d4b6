"""Bounded, expiring records in this process."""

import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any

from state.store import MAX_OWNERS, OWNED_BYTES, Limits

Key = tuple[str, str, str]  # scope, kind, name


@dataclass(slots=True)
class _Entry:
    value: Any
    size: int
    expires: float
    owners: tuple[str, ...]  # sessions

    @property
    def charge(self) -> int:
        return self.size + OWNED_BYTES * len(self.owners)


class Shelf:
    """Past a scope's limit, or the whole shelf's, the records that were used longest ago go."""

    def __init__(self, limits: Limits, total_bytes: int) -> None:
        self._limits = limits
        self._total_bytes = total_bytes
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._groups: dict[tuple[str, str], OrderedDict[Key, None]] = {}
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._size = 0
        self._owned: dict[tuple[str, str], set[Key]] = {}  # by scope and session

    def get(self, key: Key) -> Any:
        entry = self._entries.get(key)
        return entry.value if entry and entry.expires > time.monotonic() else None

    def renew(self, key: Key, ttl: float | None = None, owner: str | None = None) -> None:
        if (value := self.get(key)) is not None:
            self.put(key, value, self._entries[key].size, ttl, owner)

    def owned(self, scope: str, session: str) -> list[Key]:
        return list(self._owned.get((scope, session), ()))

    def put(self, key: Key, value: Any, size: int, ttl: float | None = None, owner: str | None = None) -> None:
        """A record keeps its owners for as long as it lives."""
        owners = self._entries[key].owners if self.get(key) is not None else ()
        if owner and owner not in owners and len(owners) < MAX_OWNERS:
            owners += (owner,)
        self.drop(key)
        now, group = time.monotonic(), key[:2]
        entry = _Entry(value, size, now + (ttl or self._limits.ttl), owners)
        if entry.charge > self._limits.scope_bytes:
            return
        self._entries[key] = entry
        self._groups.setdefault(group, OrderedDict())[key] = None
        self._sizes[group] += entry.charge
        self._size += entry.charge
        for session in owners:
            self._owned.setdefault((key[0], session), set()).add(key)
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
            self._size -= entry.charge
            self._sizes[group] -= entry.charge
            for session in entry.owners:
                self._owned[key[0], session].remove(key)
                if not self._owned[key[0], session]:
                    del self._owned[key[0], session]
            del self._groups[group][key]
            if not self._groups[group]:
                del self._groups[group], self._sizes[group]
