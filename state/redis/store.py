"""Implements the store that any number of proxies share. docs/redis.md describes its records."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import orjson

from state.redis.connection import Connection
from state.redis.responses import RedisResponses
from state.redis.slots import RedisLedger
from state.redis.streams import RedisStreams
from state.responses import RUNNING_SECONDS
from state.store import (
    COUNTS,
    ENTRY_BYTES,
    ERASED_SECONDS,
    FORMAT,
    MAX_OWNERS,
    OWNED_BYTES,
    SESSION_BYTES,
    Limits,
    Miss,
    Report,
    Session,
)
from state.streams import PAGE_BYTES

_SLICE = 256  # a run of the script stops erasing after this many records, so that it does not hold Redis up
_TURNS = 1024  # the most turns in one run of the script, for the same reason
_SECRET_SECONDS = 30 * 86_400
_AMBIGUOUS = f'{{"v":{FORMAT},"ambiguous":true}}'


class RedisStore:
    """Keeps state in Redis. The rules are in `script/`; this class encodes arguments and decodes results."""

    def __init__(self, connection: Connection, limits: Limits) -> None:
        self.streams = RedisStreams(self.run, limits)
        self.responses = RedisResponses(self.run, limits.scope_bytes)
        self.ledger = RedisLedger(connection)
        self._connection = connection
        self._common = {
            "format": FORMAT,
            "ttl": int(limits.ttl * 1000) or 1,
            "limit": limits.scope_bytes,
            "entry_bytes": ENTRY_BYTES,
            "session_bytes": SESSION_BYTES,
            "owned_bytes": OWNED_BYTES,
            "max_owners": MAX_OWNERS,
            "erased_ttl": ERASED_SECONDS * 1000,
            "running_ttl": RUNNING_SECONDS * 1000,
            "slice": _SLICE,
            "page_bytes": PAGE_BYTES,
        }

    @property
    def available(self) -> bool:
        return self._connection.available

    async def shared_secret(self, offer: bytes) -> bytes:
        key, encoded = f"thinkproxy:v{FORMAT}:secret", orjson.dumps({"format": FORMAT, "ttl": _SECRET_SECONDS * 1000})
        return bytes(await self._connection.run(key, "secret", encoded, offer))

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        found = list[str | Miss]()
        while wanted := turns[len(found) : len(found) + _TURNS]:
            found += map(_thought, await self.run(scope, "recall", {"turns": wanted}))
        return found

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None:
        arguments = {"writer": writer, "reports": list(map(_report, reports)), "ambiguous": _AMBIGUOUS}
        await self.run(scope, "write", arguments)

    async def session(self, scope: str, name: str) -> Session | None:
        now, flat = await self.run(scope, "session", {"name": name})
        totals, streams = {}, []
        for field, value in zip(flat[::2], flat[1::2], strict=True):
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged field hides no other
                if field.startswith(b"live:"):
                    at, _, text = value.partition(b" ")
                    status = orjson.loads(text)
                    if all(isinstance(status[count], int) for count in COUNTS) and "requests" not in status:
                        streams.append(((now - int(at)) / 1000, status))
                else:
                    totals[field.decode()] = int(value)
        return Session.of(totals, streams) if flat else None

    async def erase(self, scope: str, name: str) -> bool:
        total, more = await self.run(scope, "erase", {"name": name, "first": True})
        while more:
            found, more = await self.run(scope, "erase", {"name": name})
            total += found
        return bool(total)

    async def close(self) -> None:
        await self._connection.close()

    async def run(
        self, scope: str, operation: str, arguments: dict[str, Any], *blobs: bytes, reply_bytes: int = 0
    ) -> Any:
        """Runs an operation of the script on one scope. `blobs` are passed as raw bytes, outside the JSON."""
        prefix, encoded = f"thinkproxy:v{FORMAT}:{{{scope}}}:", orjson.dumps({**self._common, **arguments})
        return await self._connection.run(prefix, operation, encoded, *blobs, reply_bytes=reply_bytes)


def _record(**fields: object) -> str:
    """Returns a stored record's JSON, which always has the layout's version."""
    return orjson.dumps({"v": FORMAT, **fields}).decode()


def _thought(record: bytes | None) -> str | Miss:
    """Returns the thinking in a turn's record. A damaged record counts as absent."""
    try:
        fields = orjson.loads(record or b"{}")
        return Miss.AMBIGUOUS if fields.get("ambiguous") else str(fields["thinking"])
    except (ValueError, KeyError, AttributeError):
        return Miss.ABSENT


def _report(report: Report) -> dict[str, Any]:
    """Returns a report as the script takes it. Fields that are None are left out, since Lua's JSON null is not nil."""
    fields: dict[str, Any] = {
        "id": report.id,
        "session": report.session,
        "owner": report.owner,
        "number": report.number,
        "age": (time.monotonic() - report.began) * 1000,
        "thoughtless": report.thoughtless,
        "thoughts": {turn: _record(thinking=text) if text else _AMBIGUOUS for turn, text in report.thoughts.items()},
    }
    if report.ended:
        fields["counts"] = {"requests": 1, **{name: report.status[name] for name in COUNTS}}
    else:
        fields["status"] = orjson.dumps(report.status).decode()
    return {name: value for name, value in fields.items() if value is not None}
