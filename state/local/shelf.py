"""Keeps records in this process, until they expire or their room is needed."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from state.store import MAX_OWNERS, OWNED_BYTES, Limits

Key = tuple[str, str, str]  # scope, kind, name


@dataclass(slots=True)
class _Entry:
    """Holds one record, with what is needed to expire, evict and erase it."""

    value: Any
    size: int
    expires: float
    owners: tuple[str, ...]  # the sessions that stored it

    @property
    def charge(self) -> int:
        """Returns the bytes that the record counts towards the limits."""
        return self.size + OWNED_BYTES * len(self.owners)


class Shelf:
    """Holds the local store's records of every kind, within two limits.

    One limit is on each kind of record in each scope, and the other is on all records together. Past either, the
    records that were put or renewed longest ago are evicted, apart from those that `is_needed` keeps.
    """

    def __init__(self, limits: Limits, total_bytes: int) -> None:
        self._limits = limits
        self._total_bytes = total_bytes
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # the least recently used comes first
        self._groups: dict[tuple[str, str], OrderedDict[Key, None]] = {}  # the same order, by scope and kind
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._size = 0
        self._owned: dict[tuple[str, str], set[Key]] = {}  # by scope and session
        self.after_drop: dict[str, Callable[[Key], None]] = {}  # by kind; it removes what must go with a record
        self.is_needed: dict[str, Callable[[Key], bool]] = {}  # by kind; it is asked only about live records
        self.admitted: set[str] = set()  # the kinds that `put` lets grow, and only `admit` holds to a scope's limit

    def get(self, key: Key) -> Any:
        """Returns a record's value, or None if it is missing or has expired. This does not renew it."""
        entry = self._entries.get(key)
        return entry.value if entry and entry.expires > time.monotonic() else None

    def renew(self, key: Key, ttl: float | None = None, owner: str | None = None) -> None:
        """Restarts a record's life, if it exists, and adds `owner` to its owners."""
        if (value := self.get(key)) is not None:
            self.put(key, value, self._entries[key].size, ttl, owner)

    def touch(self, key: Key) -> None:
        """Restarts the life of a record that `get` has just found. Unlike `renew`, this evicts nothing."""
        self._entries[key].expires = time.monotonic() + self._limits.ttl
        self._entries.move_to_end(key)
        self._groups[key[:2]].move_to_end(key)

    def unused_seconds(self, key: Key) -> float:
        """Returns the time since the last use of a record that `get` has just found, if it has the usual life."""
        return time.monotonic() + self._limits.ttl - self._entries[key].expires

    def owned(self, scope: str, session: str) -> list[Key]:
        """Returns the keys of the records that a session owns."""
        return list(self._owned.get((scope, session), ()))

    def put(self, key: Key, value: Any, size: int, ttl: float | None = None, owner: str | None = None) -> None:
        """Stores a record, and evicts others to make room. A record that is itself over the limit is dropped.

        A record keeps its owners for as long as it lives, even when its value is replaced.
        """
        owners = self._entries[key].owners if self.get(key) is not None else ()
        if owner and owner not in owners and len(owners) < MAX_OWNERS:
            owners += (owner,)
        self.remove(key)
        now, group = time.monotonic(), key[:2]
        entry = _Entry(value, size, now + (ttl or self._limits.ttl), owners)
        if entry.charge > self._limits.scope_bytes:
            self.drop(key)
            return
        self._entries[key] = entry
        self._groups.setdefault(group, OrderedDict())[key] = None
        self._sizes[group] += entry.charge
        self._size += entry.charge
        for session in owners:
            self._owned.setdefault((key[0], session), set()).add(key)
        while self._sizes[group] > self._limits.scope_bytes and key[1] not in self.admitted:
            if (oldest := next(filter(self._may_go, self._groups[group]), None)) is None:
                break
            self.drop(oldest)
        while oldest := next(filter(self._may_go, self._entries), None):
            if self._size <= self._total_bytes and self._entries[oldest].expires > now:
                break
            self.drop(oldest)

    def admit(self, key: Key, size: int) -> bool:
        """Makes room in its scope for a new record, and returns whether there is room. If not, it evicts nothing."""
        self.remove(key)  # it may have expired
        group = key[:2]
        spare = self._spare(self._groups.get(group, ()), self._sizes[group] + size - self._limits.scope_bytes)
        if spare is None or self._spare(self._entries, self._size + size - self._total_bytes) is None:
            return False
        for old in spare:
            self.drop(old)
        return True

    def _spare(self, keys: Iterable[Key], wanted: int) -> list[Key] | None:
        """Returns the first of these records that may go, until they add up to `wanted` bytes, or else None."""
        spare, candidates = [], filter(self._may_go, keys)
        while wanted > 0:
            if (key := next(candidates, None)) is None:
                return None
            spare.append(key)
            wanted -= self._entries[key].charge
        return spare

    def _may_go(self, key: Key) -> bool:
        is_needed = self.is_needed.get(key[1])
        return is_needed is None or self.get(key) is None or not is_needed(key)

    def drop(self, key: Key) -> None:
        """Removes a record, and any that must go with it."""
        self.remove(key)
        if after_drop := self.after_drop.get(key[1]):
            after_drop(key)

    def remove(self, key: Key) -> None:
        """Removes one record alone."""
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
