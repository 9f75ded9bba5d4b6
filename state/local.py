"""The store of a proxy that has no Redis."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from state.local_streams import LocalStreams
from state.shelf import Key, Shelf
from state.store import COUNTS, ENTRY_BYTES, OWNED_BYTES, SESSION_BYTES, Limits, Miss, Report, Session


@dataclass(slots=True)
class _Session:
    totals: Counter[str] = field(default_factory=Counter)
    live: dict[str, tuple[float, dict[str, Any]]] = field(default_factory=dict)
    owned: set[Key] = field(default_factory=set)


class LocalStore:
    available = True

    def __init__(self, limits: Limits, total_bytes: int) -> None:
        self._shelf = Shelf(limits, total_bytes)
        self.streams = LocalStreams(self._shelf, limits.stream_ttl, self._add_to_session)

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        found = []
        for turn in turns:
            if (thought := self._shelf.get((scope, "turn", turn))) is not None:
                self._shelf.renew((scope, "turn", turn))
            found.append(thought.decode() if isinstance(thought, bytes) else thought or Miss.ABSENT)
        return found

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None:
        for report in reports:
            for turn, text in report.thoughts.items():
                key, thought = (scope, "turn", turn), text.encode()
                if thought and self._shelf.get(key) in (None, thought):
                    self._shelf.put(key, thought, ENTRY_BYTES + len(thought))
                else:
                    self._shelf.put(key, Miss.AMBIGUOUS, ENTRY_BYTES)
            if report.session:
                self._report(scope, report.session, report)

    async def session(self, scope: str, name: str) -> Session | None:
        if (session := self._shelf.get((scope, "session", name))) is None:
            return None
        return Session.of(session.totals, [(time.monotonic() - at, status) for at, status in session.live.values()])

    async def erase(self, scope: str, name: str) -> bool:
        if (session := self._shelf.get((scope, "session", name))) is None:
            return False
        for key in (*session.owned, (scope, "session", name)):
            self._shelf.drop(key)
        return True

    async def close(self) -> None:
        pass

    def _add_to_session(self, name: str, key: Key) -> None:
        session = self._shelf.get((key[0], "session", name)) or _Session()
        session.owned.add(key)
        self._keep(key[0], name, session)

    def _keep(self, scope: str, name: str, session: _Session) -> None:
        self._shelf.put((scope, "session", name), session, SESSION_BYTES + OWNED_BYTES * len(session.owned))

    def _report(self, scope: str, name: str, report: Report) -> None:
        session = self._shelf.get((scope, "session", name)) or _Session()
        session.owned.update((scope, "turn", turn) for turn in report.thoughts)
        if report.ended:
            session.live.pop(report.id, None)
            session.totals.update({count: report.status[count] for count in COUNTS}, requests=1)
        else:
            session.live[report.id] = time.monotonic(), report.status
        self._keep(scope, name, session)
