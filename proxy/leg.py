"""One engine request, from its bytes to the updates that they hold."""

import asyncio
import contextlib
from collections import deque
from typing import Protocol

import orjson

from backends import errors
from backends.call import Call
from backends.chunks import Update
from backends.client import Headers
from backends.link import Link
from backends.sse import EventReader
from middleware.errors import ApiError
from middleware.spelling import Unspelled
from proxy.pump import Tap
from proxy.reply import Reply

_MAX_WHOLE = 1 << 30
_WIND_DOWN = 3
_LINGER = 0.5  # after [DONE], the end of the body is worth this wait: it saves the connection


class Listener(Protocol):
    @property
    def interrupted(self) -> bool:
        """It wants no more tokens."""

    def apply(self, update: Update) -> None:
        """If this raises `Unspelled`, it is called again once the engine has answered."""

    async def wind_down(self) -> bool:
        """Stops the engine gently, if it can. Otherwise the connection is closed."""


class Leg:
    def __init__(self, call: Call, listener: Listener, reply: Reply, link: Link) -> None:
        self._call = call
        self._listener = listener
        self._reply = reply
        self._link = link
        self._winding_down = False
        self._events = EventReader()
        self._unread: deque[bytes] = deque()
        self._update: Update | None = None
        self._question: Unspelled | None = None
        self._done = False

    async def run(self, headers: Headers) -> None:
        client = self._link.backend.client
        response = await client.generate(self._call.path, orjson.dumps(self._call.body), headers)
        if response.content_type != "text/event-stream":
            self._unread.append(await client.read(response, _MAX_WHOLE))
            self._advance()
            await self._catch_up()
            return
        with Tap(response, self._feed) as tap:
            try:
                while not (self._done or self._listener.interrupted) and await tap.run(client.silence):
                    await self._catch_up()
            except ApiError as error:
                client.losses += error.code == errors.lost().code
                raise
            self._winding_down = True
            with contextlib.suppress(ApiError, TimeoutError):
                if not self._done and self._listener.interrupted:
                    async with asyncio.timeout(_WIND_DOWN):
                        reading = await self._listener.wind_down()
                        while reading and not self._done and await tap.run(_WIND_DOWN):
                            await self._catch_up()
                if self._done:
                    await tap.run(_LINGER)

    def _feed(self, data: bytes) -> bool:
        self._unread += self._events.feed(data)
        self._advance()
        interrupted = self._listener.interrupted and not self._winding_down
        return self._reply.flush() or self._question is not None or self._done or interrupted

    def _advance(self) -> None:
        try:
            while not self._done and (self._update or self._unread):
                if self._update is None:
                    if (data := self._unread.popleft()) == b"[DONE]":
                        self._done = True
                        return
                    self._update = self._call.chunks.read(data)
                self._listener.apply(self._update)
                self._update = None
        except Unspelled as question:
            self._question = question

    async def _catch_up(self) -> None:
        await self._reply.drain()
        while question := self._question:
            self._question = None
            await self._link.tokenizer.spell(question)
            self._advance()
            await self._reply.drain()
