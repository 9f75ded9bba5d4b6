"""The store that any number of proxies share. docs/sessions.md describes its records."""

import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import orjson
from redis.exceptions import NoScriptError

from state.connection import Client, Connection
from state.remote_streams import RedisStreams
from state.store import COUNTS, ENTRY_BYTES, FORMAT, OWNED_BYTES, SESSION_BYTES, Limits, Miss, Report, Session

_SCRIPT = resources.files("state").joinpath("scripts.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_AMBIGUOUS = f'{{"v":{FORMAT},"ambiguous":true}}'


class RedisStore:
    def __init__(self, connection: Connection, limits: Limits) -> None:
        self.streams = RedisStreams(self.run, limits.stream_ttl)
        self._connection = connection
        self._common = {
            "format": FORMAT,
            "ttl": int(limits.ttl * 1000) or 1,
            "limit": limits.scope_bytes,
            "entry_bytes": ENTRY_BYTES,
            "session_bytes": SESSION_BYTES,
            "owned_bytes": OWNED_BYTES,
        }

    @property
    def available(self) -> bool:
        return self._connection.available

    async def recall(self, scope: str, turns: Sequence[str]) -> list[str | Miss]:
        return [_thought(record) for record in await self.run(scope, "recall", {"turns": turns})]

    async def write(self, scope: str, writer: str, reports: Sequence[Report]) -> None:
        arguments = {"writer": writer, "reports": list(map(_report, reports)), "ambiguous": _AMBIGUOUS}
        await self.run(scope, "write", arguments)

    async def session(self, scope: str, name: str) -> Session | None:
        now, flat = await self.run(scope, "session", {"name": name})
        fields = {field.decode(): value for field, value in zip(flat[::2], flat[1::2], strict=True)}
        live = (value.partition(b" ") for field, value in fields.items() if field.startswith("live:"))
        totals = {name: int(fields.get(name, 0)) for name in ("requests", *COUNTS)}
        streams = [((now - float(at)) / 1000, orjson.loads(status)) for at, _, status in live]
        return Session.of(totals, streams) if fields else None

    async def erase(self, scope: str, name: str) -> bool:
        return bool(await self.run(scope, "erase", {"name": name}))

    async def close(self) -> None:
        await self._connection.close()

    async def run(self, scope: str, operation: str, arguments: dict[str, Any], *blobs: bytes) -> Any:
        call = (1, f"thinkproxy:v{FORMAT}:{{{scope}}}:", operation, orjson.dumps({**self._common, **arguments}), *blobs)

        async def evaluate(client: Client) -> Any:
            try:
                return await client.evalsha(_SHA, *call)
            except NoScriptError:
                return await client.eval(_SCRIPT, *call)

        return await self._connection.call(evaluate)


def _record(**fields: object) -> str:
    return orjson.dumps({"v": FORMAT, **fields}).decode()


def _thought(record: bytes | None) -> str | Miss:
    try:
        fields = orjson.loads(record or b"{}")
        return Miss.AMBIGUOUS if fields.get("ambiguous") else str(fields["thinking"])
    except (ValueError, KeyError, AttributeError):
        return Miss.ABSENT


def _report(report: Report) -> dict[str, Any]:
    """Absent, not null: Lua's JSON null is not its nil."""
    fields: dict[str, Any] = {
        "id": report.id,
        "session": report.session,
        "owner": report.owner,
        "thoughts": {turn: _record(thinking=text) if text else _AMBIGUOUS for turn, text in report.thoughts.items()},
    }
    if report.ended:
        fields.update(number=report.number, counts={"requests": 1, **{name: report.status[name] for name in COUNTS}})
    else:
        fields["status"] = orjson.dumps(report.status).decode()
    return {name: value for name, value in fields.items() if value is not None}
