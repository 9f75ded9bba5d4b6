"""Keeps the ledger of callers' open requests in Redis. The rules are in `script/slots.lua`."""

import hashlib

import orjson

from state.redis.connection import Connection
from state.store import FORMAT


class RedisLedger:
    """Keeps one key for each caller. It lies outside the caller's scopes, since all its tenants share the limit."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def settle(self, caller: str, process: str, *, held: int, wanted: int, limit: int, lease: float) -> int:
        prefix = f"thinkproxy:v{FORMAT}:{{{hashlib.sha256(caller.encode()).hexdigest()[:32]}}}:"
        counts = {"held": held, "wanted": wanted, "limit": limit}
        arguments = {"format": FORMAT, "process": process, "lease": int(lease * 1000), **counts}
        return int(await self._connection.run(prefix, "settle", orjson.dumps(arguments)))
