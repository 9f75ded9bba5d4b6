"""Where a generation's chunks go: down an event stream, or into one JSON body."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from middleware.apis.chat.encode import DONE, Writer, frame
from middleware.apis.chat.fold import Fold
from middleware.errors import ApiError
from middleware.output.journal import Journal
from middleware.request.model import Request
from middleware.steps import Delta
from middleware.types import Json
from proxy.cycles import weakly

_CHECKS = 3  # looks at a stream in each heartbeat interval


class Outlet(Protocol):
    writes: int

    def send(self, data: bytes) -> bool:
        """Takes whole events. Returns true if the sender should await `drain` before it produces more."""

    async def drain(self) -> None: ...


class Reply:
    """A whole reply."""

    journal: Journal | None = None

    def __init__(self, request: Request, request_id: str) -> None:
        self._identity = {
            "id": f"chatcmpl-{request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": request.model or "",
        }
        self._view = request.view
        self.start_again()

    def start_again(self) -> None:
        """Forgets all that was written, which nobody has seen yet if the reply is a whole one."""
        self.writer = Writer(self._view, self._identity, weakly(self._add))
        self._fold = Fold()

    def calls(self) -> list[tuple[str, str]]:
        return self._fold.calls()

    def body(self, *, may_think: bool) -> Json:
        shown = may_think and not self._view.hide_thinking and self._view.field != "inline"
        return self._fold.reply(always=self._view.field if shown else None)

    def flush(self) -> bool:
        """Sends what was written. Returns true if the caller should await `drain`."""
        return False

    def preview(self, envelope: Json, delta: Delta) -> bytes:
        """The bytes that such a delta would be sent as. A whole reply has none, so nothing is sent or queued."""
        return b""

    def send(self, events: bytes) -> bool:
        return False

    def queue(self, events: bytes) -> None:
        pass

    def caught_up(self) -> None:
        """A replay is over. All that was written until now had been sent by another proxy."""

    async def drain(self) -> None:
        pass

    async def keep_alive(self, interval: float, open_choice: Callable[[], int | None]) -> None:
        pass

    async def close(self) -> None:
        pass

    async def fail(self, error: ApiError) -> ApiError | None:
        """Returns the error if it is not too late for an HTTP status."""
        return error

    def _add(self, chunk: Json) -> None:
        self._fold.add(chunk)


class StreamedReply(Reply):
    def __init__(
        self,
        request: Request,
        request_id: str,
        outlet: Outlet,
        journal: Journal | None = None,
        *,
        replaying: bool = False,
    ) -> None:
        super().__init__(request, request_id)
        self.journal = journal
        self._outlet = outlet
        self._frames: list[bytes] = []
        self._replaying = self._inherited = replaying

    def flush(self) -> bool:
        if not self._frames:
            return False
        data = b"".join(self._frames)
        self._frames.clear()
        return self._outlet.send(data)

    def preview(self, envelope: Json, delta: Delta) -> bytes:
        return frame(self.writer.preview(envelope, delta))

    def send(self, events: bytes) -> bool:
        return self._outlet.send(events)

    def queue(self, events: bytes) -> None:
        if events:
            self._frames.append(events)

    def caught_up(self) -> None:
        self._replaying = False
        if self.journal:
            self.journal.entries.clear()

    async def drain(self) -> None:
        self.flush()
        await self._outlet.drain()

    async def keep_alive(self, interval: float, open_choice: Callable[[], int | None]) -> None:
        """Load balancers and clients give up on a quiet stream, and comments crash some of them."""
        quiet, writes = 0, self._outlet.writes
        while True:
            await asyncio.sleep(interval / _CHECKS)
            quiet = quiet + 1 if writes == self._outlet.writes else 0
            if quiet >= _CHECKS and not self._replaying and (index := open_choice()) is not None:
                self.writer.heartbeat(index)
                try:
                    await self.drain()
                except ConnectionError:
                    return
                quiet = 0
            writes = self._outlet.writes

    async def close(self) -> None:
        self._frames.append(DONE)
        await self.drain()

    async def fail(self, error: ApiError) -> ApiError | None:
        if not (self._frames or self._outlet.writes or self._inherited):
            return error
        self._frames.append(frame(error.body()))
        await self.close()
        return None

    def _add(self, chunk: Json) -> None:
        if not self._replaying:
            self._frames.append(frame(chunk))
