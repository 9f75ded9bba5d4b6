"""Keeps stored responses in this process."""

from collections.abc import Callable, Sequence

from state.local.shelf import Key, Shelf
from state.responses import RUNNING_SECONDS, NewResponse, StoredResponse
from state.store import ENTRY_BYTES, OWNED_BYTES

Chain = dict[Key, bytes]  # the items of a segment and of its ancestors, newest first


class LocalResponses:
    """Implements `Responses` for the local store.

    A segment's users are the responses whose history ends with it, and its child segments. It goes with its last user,
    and if it is evicted its users go with it. So a record that is on the shelf has all its history there.
    """

    def __init__(
        self,
        shelf: Shelf,
        limit: int,
        erased_since: Callable[[str, str, float], bool],
        renew_session: Callable[[str, str], None],
    ) -> None:
        self._shelf = shelf
        self._limit = limit
        self._erased_since = erased_since
        self._renew_session = renew_session
        self._needs: dict[Key, Key] = {}  # the segment that each record uses
        self._users: dict[Key, set[Key]] = {}
        shelf.after_drop.update(response=self._forget, segment=self._forget)
        shelf.is_needed.update(response=self._is_needed, segment=self._has_needed_user)
        self._writing: tuple[Key, bool] | None = None  # the response that is being put, and whether it must stay

    async def longest_known(self, scope: str, names: Sequence[str]) -> int:
        return next((n for n in reversed(range(len(names))) if self._chain((scope, "segment", names[n]))), -1)

    async def add(self, scope: str, response: NewResponse) -> bool:
        if max(len(response.record), len(response.history.items)) > self._limit:
            return False
        if response.session and self._erased_since(scope, response.session, response.began):
            return False
        key, segment = (scope, "response", response.name), (scope, "segment", response.history.name)
        if self._shelf.get(key):
            return True
        self._forget(key)  # it may have expired
        size, items = ENTRY_BYTES + len(response.record), response.history.items
        if size + (OWNED_BYTES if response.session else 0) > self._limit:
            return False
        known = self._chain(segment)
        if not known and not self._prepare(segment, response.history.parent, len(items)):
            return False
        # The ties are made first, so that evicting another response releases nothing that this one needs.
        self._link(key, segment)
        self._touch(known or {})
        self._writing = key, False
        self._shelf.put(key, StoredResponse(response.record, response.running, []), size, owner=response.session)
        if not known and key in self._needs:
            self._shelf.put(segment, items, ENTRY_BYTES + len(items))
        self._writing = None
        if response.session:
            self._renew_session(scope, response.session)
        return await self.get(scope, response.name) is not None

    async def finish(self, scope: str, name: str, record: bytes) -> bool:
        key = scope, "response", name
        if not (stored := self._shelf.get(key)) or not stored.running:
            return False
        self._touch(self._chain(self._needs[key]))
        self._writing = key, True
        self._shelf.put(key, StoredResponse(record, False, []), ENTRY_BYTES + len(record))
        self._writing = None
        return await self.get(scope, name) is not None

    async def get(self, scope: str, name: str, *, history: bool = False) -> StoredResponse | None:
        key = scope, "response", name
        if not (stored := self._shelf.get(key)) or not (chain := self._chain(self._needs[key])):
            return None
        self._shelf.touch(key)
        self._touch(chain)
        return StoredResponse(stored.record, stored.running, list(reversed(chain.values())) if history else [])

    async def record(self, scope: str, name: str) -> bytes | None:
        stored: StoredResponse | None = self._shelf.get(key := (scope, "response", name))
        if stored:
            self._shelf.touch(key)
        return stored.record if stored else None

    async def delete(self, scope: str, name: str) -> bool:
        found = self._shelf.get((scope, "response", name)) is not None
        self._forget((scope, "response", name))
        return found

    def _is_needed(self, response: Key) -> bool:
        """Whether a response is running, and has not gone unused for so long that it must be lost."""
        if self._writing and self._writing[0] == response:
            return self._writing[1]
        stored: StoredResponse | None = self._shelf.get(response)
        return bool(stored and stored.running) and self._shelf.unused_seconds(response) < RUNNING_SECONDS

    def _has_needed_user(self, segment: Key) -> bool:
        """Whether a segment has a needed response, or still has a child, which eviction has passed over first."""
        return any(user[1] == "segment" or self._is_needed(user) for user in self._users.get(segment, ()))

    def _prepare(self, segment: Key, parent_name: str | None, size: int) -> bool:
        """Ties a new segment to its parent, if that is stored and their history fits. Returns whether it did."""
        self._forget(segment)  # it may have expired
        parent = (segment[0], "segment", parent_name) if parent_name else None
        chain = self._chain(parent)
        if (parent and not chain) or size + sum(map(len, chain.values())) + ENTRY_BYTES * (
            len(chain) + 1
        ) > self._limit:
            return False
        if parent:
            self._link(segment, parent)
            self._touch(chain)
        return True

    def _chain(self, segment: Key | None) -> Chain:
        """Returns a segment's chain, which is empty if any of it is missing."""
        chain = {}
        while segment:
            if (items := self._shelf.get(segment)) is None:
                return {}
            chain[segment] = items
            segment = self._needs.get(segment)
        return chain

    def _touch(self, chain: Chain) -> None:
        """Renews a chain from its newest segment to its oldest, so that each outlives its users."""
        for segment in chain:
            self._shelf.touch(segment)

    def _link(self, user: Key, segment: Key) -> None:
        self._needs[user] = segment
        self._users.setdefault(segment, set()).add(user)

    def _forget(self, key: Key) -> None:
        """Removes a record, all that use it, and the segments that are then left with no users."""
        doomed = [key]
        while doomed:
            key = doomed.pop()
            self._shelf.remove(key)
            doomed += self._users.pop(key, ())
            if (segment := self._needs.pop(key, None)) and segment in self._users:
                self._users[segment].remove(key)
                if not self._users[segment]:
                    doomed.append(segment)
