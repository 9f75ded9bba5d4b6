"""Defines the one interface to state, which the Redis store and the local store both implement.

All state belongs to a *scope*, which stands for one caller. Scopes and the names of records are hex digests.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from state.responses import Responses
from state.streams import Streams

FORMAT = 1  # the version of the stored records' layout
COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")

# A record's owners are the sessions that stored it. These fixed charges count towards a scope's limit.
SESSION_BYTES = 512  # for a session
OWNED_BYTES = 64  # for each field of a session, and for each owner of a record
ENTRY_BYTES = 256  # for any other record, besides its content

LIVE_SECONDS = 10  # a running request that has not been reported for this long has lost its proxy
ERASED_SECONDS = 600  # an erasure is remembered this long after the last report that it voided
MAX_OWNERS = 64  # the most owners that a record keeps; erasing any of them erases the record


class Unavailable(Exception):
    """The store is down or too slow, or what it holds for this operation is damaged."""


class Rejected(Unavailable):
    """This one operation failed or took too long, while the store is well. It may have been carried out."""


class Postponed(Unavailable):
    """The operation was not carried out, for a reason that passes and is no outage.

    Its scope is on its way to another node of a cluster, or this process has no descriptor for a new connection.
    """


class Miss(Enum):
    """Says why no thinking was found for a turn."""

    ABSENT = "absent"
    AMBIGUOUS = "ambiguous"  # the same turn was seen with different thinking


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds how long records are kept and how much is kept. The defaults are those of the settings."""

    ttl: float = 86_400  # seconds that a turn or a session is kept after its last use
    scope_bytes: int = 64 << 20  # what one scope may store of each kind of record
    stream_ttl: float = 600  # seconds that a resumable stream is kept after its last batch


@dataclass(slots=True)
class Report:
    """Tells the store about one request. A live report is of a running request, and a final one of an ended one."""

    id: str
    session: str | None
    status: dict[str, Any]  # the three counts, and whatever else its session should show
    ended: bool = False
    thoughts: dict[str, str] = field(default_factory=dict)  # by the turn's name; an empty one marks it ambiguous
    # A writer numbers its final reports in order, so that one that is sent again counts once. A live report carries
    # the number of the latest final one, so that it is ignored if a later final report overtakes it.
    number: int = 0
    owner: str | None = None  # who holds the resumable stream's lease; the report is void after a takeover
    thoughtless: list[str] = field(default_factory=list)  # turns with no thinking; any stored one becomes ambiguous
    began: float = field(default_factory=time.monotonic)  # the report is void if its session was erased since


@dataclass(slots=True)
class Session:
    """Holds what a client is shown of a session: the totals of its ended requests, and its running ones."""

    usage: dict[str, int]
    streams: list[dict[str, Any]]

    @classmethod
    def of(cls, totals: dict[str, int], live: list[tuple[float, dict[str, Any]]]) -> "Session":
        """Builds a session from its stored totals and its live reports, each paired with its age in seconds.

        A request that has not been reported for too long has lost its proxy. It counts as ended, with its last counts.
        """
        usage = {name: totals.get(name, 0) for name in ("requests", *COUNTS)}
        for status in (status for age, status in live if age > LIVE_SECONDS):
            for name in usage:
                usage[name] += status.get(name, 1)
        return cls(usage, [status for age, status in live if age <= LIVE_SECONDS])


class Store(Protocol):
    """Keeps thinking, sessions, streams and responses for each scope. Any method may raise `Unavailable`."""

    @property
    def available(self) -> bool:
        """Whether the store is expected to take new records. One that is only full still serves those that it has."""

    @property
    def streams(self) -> Streams: ...

    @property
    def responses(self) -> Responses: ...

    async def shared_secret(self, offer: bytes) -> bytes:
        """Returns the secret that the proxies on this store share, and renews it. With none yet, that is `offer`."""

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        """Returns the thinking stored for each turn, and renews the life of those that it finds."""

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None:
        """Stores the thoughts in the reports, and updates their sessions.

        `writer` names the reporter that numbered the reports. A write that is repeated counts no request twice.
        """

    async def session(self, scope: str, name: str) -> Session | None:
        """Returns a session's totals and running requests, or None if there is no such session."""

    async def erase(self, scope: str, name: str) -> bool:
        """Erases a session and all that it stored, and returns whether there was anything to erase.

        Its running requests store nothing more, because their later reports are void.
        """

    async def close(self) -> None: ...
