"""Implements the store of a proxy that has no Redis."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from state.local.responses import LocalResponses
from state.local.shelf import Key, Shelf
from state.local.streams import LocalStreams
from state.store import COUNTS, ENTRY_BYTES, ERASED_SECONDS, OWNED_BYTES, SESSION_BYTES, Limits, Miss, Report, Session


@dataclass(slots=True)
class _Session:
    """Holds a session's totals, and the time and status of each running request's last report."""

    totals: Counter[str] = field(default_factory=Counter)
    live: dict[str, tuple[float, dict[str, Any]]] = field(default_factory=dict)
    numbers: Counter[str] = field(default_factory=Counter)  # the number of each writer's latest final report


class LocalStore:
    """Keeps state in this process, by the same rules as the script in `state/redis/script`."""

    available = True

    def __init__(self, limits: Limits, total_bytes: int) -> None:
        self._shelf = Shelf(limits, total_bytes)
        self._stream_ttl = limits.stream_ttl
        self.streams = LocalStreams(self._shelf, limits, self._add_to_session)
        self.responses = LocalResponses(self._shelf, limits.scope_bytes, self._erased_since, self._renew_session)
        self._secret: bytes | None = None

    async def shared_secret(self, offer: bytes) -> bytes:
        if self._secret is None:
            self._secret = offer
        return self._secret

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        found = []
        for turn in turns:
            if (thought := self._shelf.get((scope, "turn", turn))) is not None:
                self._shelf.touch((scope, "turn", turn))
            found.append(thought.decode() if isinstance(thought, bytes) else thought or Miss.ABSENT)
        return found

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None:
        for report in reports:
            if report.session and self._erased_since(scope, report.session, report.began):
                self._shelf.drop((scope, "stream", report.id))  # its first batch may have come after the erasure
                continue
            for turn in report.thoughtless:
                if self._shelf.get((scope, "turn", turn)):
                    self._shelf.put((scope, "turn", turn), Miss.AMBIGUOUS, ENTRY_BYTES)
            for turn, text in report.thoughts.items():
                key, thought = (scope, "turn", turn), text.encode()
                if thought and self._shelf.get(key) in (None, thought):
                    self._shelf.put(key, thought, ENTRY_BYTES + len(thought), owner=report.session)
                else:
                    self._shelf.put(key, Miss.AMBIGUOUS, ENTRY_BYTES, owner=report.session)
            if report.session:
                self._report(scope, report.session, writer, report)

    async def session(self, scope: str, name: str) -> Session | None:
        if (session := self._shelf.get((scope, "session", name))) is None:
            return None
        return Session.of(session.totals, [(time.monotonic() - at, status) for at, status in session.live.values()])

    async def erase(self, scope: str, name: str) -> bool:
        keys = [*self._shelf.owned(scope, name), (scope, "session", name)]
        found = any(self._shelf.get(key) for key in keys)
        for key in keys:
            self._shelf.drop(key)
        self._shelf.put((scope, "erased", name), time.monotonic(), ENTRY_BYTES, ERASED_SECONDS)
        return found

    async def close(self) -> None:
        pass

    def _erased_since(self, scope: str, name: str, began: float) -> bool:
        """Whether a session was erased after a request began. If so, the erasure is remembered for longer."""
        erased = self._shelf.get((scope, "erased", name))
        if erased is None or erased <= began:
            return False
        self._shelf.renew((scope, "erased", name), ERASED_SECONDS)
        return True

    def _add_to_session(self, name: str, key: Key) -> None:
        """Makes a session the owner of a new stream, and creates the session if there is none."""
        self._shelf.renew(key, self._stream_ttl, name)
        self._renew_session(key[0], name)

    def _renew_session(self, scope: str, name: str) -> None:
        """Renews a session, or creates it if there is none."""
        self._keep(scope, name, self._shelf.get((scope, "session", name)) or _Session())

    def _keep(self, scope: str, name: str, session: _Session) -> None:
        """Stores a session, which renews it and charges for its present size."""
        self._shelf.put((scope, "session", name), session, SESSION_BYTES + OWNED_BYTES * len(session.live))

    def _report(self, scope: str, name: str, writer: str, report: Report) -> None:
        """Applies a report to its session, unless it is a repeat or a later final report has overtaken it."""
        session = self._shelf.get((scope, "session", name)) or _Session()
        if report.ended and report.number > session.numbers[writer]:
            session.numbers[writer] = report.number
            session.live.pop(report.id, None)
            session.totals.update({count: report.status[count] for count in COUNTS}, requests=1)
        elif not report.ended and report.number >= session.numbers[writer]:
            session.live[report.id] = time.monotonic(), report.status
        self._keep(scope, name, session)
