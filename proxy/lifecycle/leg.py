"""One engine request, from its bytes to the updates that they hold."""

import asyncio
import contextlib
from collections import deque

import orjson

from backends import errors
from backends.client import Headers
from backends.model import ModelClient
from backends.requests.first import EngineRequest
from backends.stream.chunks import Chunk
from backends.stream.sse import SseReader
from middleware.errors import ApiError
from middleware.split.token_text import NeedsText
from proxy.lifecycle.lane import Lane
from proxy.lifecycle.pipeline import Intake
from proxy.lifecycle.reply import Reply
from proxy.transport.engine import EngineStream

_MAX_WHOLE = 1 << 30
_WIND_DOWN = 3
_ABORTS, _ABORT_SECONDS = 3, 0.25  # an abort that reaches its engine ends the stream well within that time
_LINGER = 0.5  # after [DONE], the end of the body is worth this wait: it saves the connection
_FRUITLESS_LANES = 16  # an engine whose events never repeat a layout is left to the general path


class Leg:
    def __init__(self, call: EngineRequest, intake: Intake, reply: Reply, link: ModelClient) -> None:
        self._call = call
        self._intake = intake
        self._reply = reply
        self._link = link
        self._events = SseReader()
        self._unread: deque[bytes] = deque()
        self._update: Chunk | None = None
        self._question: NeedsText | None = None
        self._lane: Lane | None = None
        self._lanes_left = _FRUITLESS_LANES
        self._winding_down = False
        self._reads = 0  # that took the general path
        self._done = False

    async def run(self, headers: Headers) -> None:
        client = self._link.backend.client
        response = await client.generate(self._call.path, orjson.dumps(self._call.body), headers)
        if response.content_type != "text/event-stream":
            self._unread.append(await client.read(response, _MAX_WHOLE))
            self._advance()
            await self._catch_up()
            return
        with EngineStream(response, self._feed) as tap:
            try:
                while not (self._done or self._intake.interrupted) and await tap.run(client.silence):
                    await self._catch_up()
            except errors.ConnectionLost:
                client.note_loss()
                raise
            finally:
                self._close_lane()
            self._winding_down = True
            with contextlib.suppress(ApiError, TimeoutError):
                await self._wind_down(tap)

    async def _wind_down(self, tap: EngineStream) -> None:
        if not self._done and self._intake.interrupted:
            async with asyncio.timeout(_WIND_DOWN) as deadline:
                if not await self._intake.wind_down():
                    return
                insisting = asyncio.create_task(self._repeat_abort(deadline))
                try:
                    while not self._done and await tap.run(_WIND_DOWN):
                        await self._catch_up()
                finally:
                    insisting.cancel()
        if self._done:
            await tap.run(_LINGER)

    async def _repeat_abort(self, deadline: asyncio.Timeout) -> None:
        """Aborts again while the engine keeps generating, and then gives up on the stream's end.

        Behind a load balancer, an abort may reach another replica, which accepts it too.
        """
        tries = 1
        while True:
            before = self._reads
            await asyncio.sleep(_ABORT_SECONDS)
            if self._reads == before:
                continue
            if tries == _ABORTS or not await self._intake.wind_down():
                if not deadline.expired():
                    deadline.reschedule(0)
                return
            tries += 1

    def _feed(self, data: bytes) -> bool:
        """The token path. Returns true if the request's task has something to do."""
        if self._lane:
            spliced, data = self._lane.carry(data)
            if not data:
                return self._reply.send(spliced) if spliced else False
            self._reply.queue(spliced)
            self._close_lane()
        self._reads += 1
        while data:
            data = self._feed_one(data)
            if self._lane and data:
                spliced, data = self._lane.carry(data)
                self._reply.queue(spliced)
                if data:
                    self._close_lane()
        interrupted = self._intake.interrupted and not self._winding_down
        return self._reply.flush() or self._question is not None or self._done or interrupted

    def _feed_one(self, data: bytes) -> bytes:
        """Takes one event down the general path, and opens a lane behind it if it can. Returns the rest."""
        hopeful = self._lanes_left and self._intake.may_open_lane and not self._question
        end = data.find(b"\n\n") + 2 if hopeful else 0
        data, rest = (data[:end], data[end:]) if end > 1 else (data, b"")
        self._unread += (events := self._events.feed(data))
        if not self._question:
            self._advance()
        if hopeful and events and end > 1 and not (self._question or self._done):
            self._lane = self._intake.open_lane(events[-1])
        return rest

    def _close_lane(self) -> None:
        if lane := self._lane:
            self._lane = None
            self._lanes_left = _FRUITLESS_LANES if lane.unsettled else self._lanes_left - 1
            self._intake.close_lane(lane)

    def _advance(self) -> None:
        try:
            while not self._done and (self._update or self._unread):
                if self._update is None:
                    if (data := self._unread.popleft()) == b"[DONE]":
                        self._done = True
                        return
                    self._update = self._call.chunks.read(data)
                self._intake.apply(self._update)
                self._update = None
        except NeedsText as question:
            self._question = question

    async def _catch_up(self) -> None:
        await self._reply.drain()
        while question := self._question:
            self._question = None
            await self._link.tokenizer.fetch_text(question)
            self._advance()
            await self._reply.drain()
