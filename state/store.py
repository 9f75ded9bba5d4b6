"""The one interface to state, which Redis and the in-process default both implement.

All state belongs to a *scope*, which stands for one caller. Scopes and names are hex digests.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from state.streams import Streams

FORMAT = 1
COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")
SESSION_BYTES, OWNED_BYTES, ENTRY_BYTES = 512, 64, 256  # what a session, a field or owner, and any key are charged
LIVE_SECONDS = 10  # a stream that has not been reported for this long has lost its proxy
ERASED_SECONDS = 600  # an erasure is remembered this long after the last report that it voided
MAX_OWNERS = 64  # sessions whose erasure takes one record with it


class Unavailable(Exception):
    """The store is down or too slow, or what it holds for this operation is damaged."""


class Miss(Enum):
    ABSENT = "absent"
    AMBIGUOUS = "ambiguous"  # the same turn was seen with different thinking


@dataclass(frozen=True, slots=True)
class Limits:
    ttl: float = 86_400
    scope_bytes: int = 64 << 20  # what one scope may store of each kind of record
    stream_ttl: float = 600


@dataclass(slots=True)
class Report:
    """What one request has to say: that it is live, or that it has ended."""

    id: str
    session: str | None
    status: dict[str, Any]  # the three counts, and whatever else its session should show
    ended: bool = False
    thoughts: dict[str, str] = field(default_factory=dict)  # by the name of the turn; empty if ambiguous
    # Rises with each of a writer's endings, so that one that is sent again counts once. A live report has that of
    # the latest ending, so that it is ignored if a later one overtakes it.
    number: int = 0
    owner: str | None = None  # of a resumable stream: the report is void once another has taken it over
    thoughtless: list[str] = field(default_factory=list)  # turns that had no thinking: any on record is ambiguous
    began: float = field(default_factory=time.monotonic)  # the report is void if its session was erased since


@dataclass(slots=True)
class Session:
    usage: dict[str, int]
    streams: list[dict[str, Any]]

    @classmethod
    def of(cls, totals: dict[str, int], live: list[tuple[float, dict[str, Any]]]) -> "Session":
        """`live` has each stream's age. Those whose proxy died count as ended, with what they had."""
        usage = {name: totals.get(name, 0) for name in ("requests", *COUNTS)}
        for status in (status for age, status in live if age > LIVE_SECONDS):
            for name in usage:
                usage[name] += status.get(name, 1)
        return cls(usage, [status for age, status in live if age <= LIVE_SECONDS])


class Store(Protocol):
    """Any method may raise `Unavailable`."""

    @property
    def available(self) -> bool: ...

    @property
    def streams(self) -> Streams: ...

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        """The thinking of each turn, whose life is renewed."""

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None: ...

    async def session(self, scope: str, name: str) -> Session | None: ...

    async def erase(self, scope: str, name: str) -> bool:
        """A session, all that it stored, and all that its running requests would store."""

    async def close(self) -> None: ...
