"""Where a generation's chunks go: down an event stream, or into one JSON body."""

import asyncio
import time
from collections.abc import Callable, Mapping

import orjson
from aiohttp import web

from middleware.errors import ApiError
from middleware.events import Json
from middleware.fold import Fold
from middleware.request import ChatRequest
from middleware.writer import DONE, Writer, frame
from proxy.pump import Spout

_CHECKS = 3  # looks at a stream in each heartbeat interval


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


class Reply:
    """A whole reply."""

    def __init__(self, request: ChatRequest, request_id: str) -> None:
        identity = {
            "id": f"chatcmpl-{request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": request.model or "",
        }
        self.writer = Writer(request.view, identity, self._add)
        self._view = request.view
        self._fold = Fold()

    def flush(self) -> bool:
        """Sends what was written. Returns true if the caller should await `drain`."""
        return False

    async def drain(self) -> None:
        pass

    async def keep_alive(self, interval: float, open_choice: Callable[[], int | None]) -> None:
        pass

    async def close(self, *, may_think: bool) -> web.StreamResponse:
        shown = may_think and not self._view.hide_thinking and self._view.field != "inline"
        return json_response(self._fold.reply(always=self._view.field if shown else None))

    async def fail(self, error: ApiError) -> web.StreamResponse:
        return json_response(error.body(), error.status)

    def _add(self, chunk: Json) -> None:
        self._fold.add(chunk)


class StreamedReply(Reply):
    def __init__(self, request: ChatRequest, request_id: str, http: web.Request, headers: Mapping[str, str]) -> None:
        super().__init__(request, request_id)
        self._spout = Spout(http, headers)
        self._frames: list[bytes] = []

    def flush(self) -> bool:
        if not self._frames:
            return False
        data = b"".join(self._frames)
        self._frames.clear()
        return self._spout.send(data)

    async def drain(self) -> None:
        self.flush()
        await self._spout.drain()

    async def keep_alive(self, interval: float, open_choice: Callable[[], int | None]) -> None:
        """Load balancers and clients give up on a quiet stream, and comments crash some of them."""
        quiet, writes = 0, self._spout.writes
        while True:
            await asyncio.sleep(interval / _CHECKS)
            quiet = quiet + 1 if writes == self._spout.writes else 0
            if quiet >= _CHECKS and (index := open_choice()) is not None:
                self.writer.heartbeat(index)
                try:
                    await self.drain()
                except ConnectionError:
                    return
                quiet = 0
            writes = self._spout.writes

    async def close(self, *, may_think: bool = True) -> web.StreamResponse:
        self._frames.append(DONE)
        await self.drain()
        return self._spout.response

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if not (self._frames or self._spout.writes):
            return await super().fail(error)
        self._add(error.body())
        return await self.close()

    def _add(self, chunk: Json) -> None:
        self._frames.append(frame(chunk))
