"""Keeps stored responses in Redis, where any replica can read them or go on from them."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from state.responses import NewResponse, StoredResponse

_PAGE_BYTES = 2 << 20  # a reply takes no further segment once it has this much


class RedisResponses:
    """Implements `Responses` with the operations of `script/responses.lua`, which `run` carries out."""

    def __init__(self, run: Callable[..., Awaitable[Any]], limit: int) -> None:
        self._run = run
        self._limit = limit

    async def longest_known(self, scope: str, names: Sequence[str]) -> int:
        return int(await self._run(scope, "longest_known", {"names": list(names)}))

    async def add(self, scope: str, response: NewResponse) -> bool:
        arguments = {
            "name": response.name,
            "segment": response.history.name,
            "parent": response.history.parent or "",
            "running": int(response.running),
            "session": response.session or False,
            "age": (time.monotonic() - response.began) * 1000,
        }
        if max(len(response.record), len(response.history.items)) > self._limit:
            return False  # sending it would hold Redis up, only for it to be refused
        return bool(await self._run(scope, "add_response", arguments, response.record, response.history.items))

    async def finish(self, scope: str, name: str, record: bytes) -> bool:
        return bool(await self._run(scope, "finish_response", {"name": name, "call": secrets.token_hex(8)}, record))

    async def get(self, scope: str, name: str, *, history: bool = False) -> StoredResponse | None:
        """Fetches a response, and its history page by page.

        A large history in one reply would hold Redis up. A page can still be large, if one segment is.
        """
        arguments = {"name": name, "history": history, "page_bytes": _PAGE_BYTES}
        found = await self._run(scope, "get_response", arguments, reply_bytes=self._limit)
        if not found:
            return None
        record, running, items, remaining = found
        names = [segment.decode(errors="replace") for segment in remaining]
        while names:
            arguments = {"names": names, "page_bytes": _PAGE_BYTES}
            page = await self._run(scope, "get_segments", arguments, reply_bytes=self._limit)
            items += page
            del names[: len(page)]
        return None if None in items else StoredResponse(record, bool(running), items[::-1])

    async def record(self, scope: str, name: str) -> bytes | None:
        return await self._run(scope, "get_record", {"name": name}, reply_bytes=self._limit) or None

    async def delete(self, scope: str, name: str) -> bool:
        return bool(await self._run(scope, "delete_response", {"name": name}))
