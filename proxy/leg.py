"""One engine request, from its bytes to the updates that they hold."""

import contextlib
from collections import deque
from collections.abc import Callable

import orjson

from backends import errors
from backends.call import Call
from backends.chunks import Update
from backends.client import EngineClient, Headers
from backends.sse import EventReader
from backends.tokenizer import Tokenizer
from middleware.errors import ApiError
from middleware.spelling import Unspelled
from proxy.pump import Tap
from proxy.reply import Reply

_MAX_WHOLE = 1 << 30
_LINGER = 0.5  # after [DONE], the end of the body is worth this wait: it saves the connection


class Leg:
    """`apply` takes in an update. If it raises `Unspelled`, it is called again once the engine has answered."""

    def __init__(self, call: Call, apply: Callable[[Update], None], reply: Reply, tokenizer: Tokenizer) -> None:
        self._call = call
        self._apply = apply
        self._reply = reply
        self._tokenizer = tokenizer
        self._events = EventReader()
        self._unread: deque[bytes] = deque()
        self._update: Update | None = None
        self._question: Unspelled | None = None
        self._done = False

    async def run(self, client: EngineClient, headers: Headers) -> None:
        response = await client.generate(self._call.path, orjson.dumps(self._call.body), headers)
        if response.content_type != "text/event-stream":
            self._unread.append(await client.read(response, _MAX_WHOLE))
            self._advance()
            await self._catch_up()
            return
        with Tap(response, self._feed) as tap:
            try:
                while not self._done and await tap.run(client.silence):
                    await self._catch_up()
            except ApiError as error:
                client.losses += error.code == errors.lost().code
                raise
            with contextlib.suppress(ApiError):
                await tap.run(_LINGER)

    def _feed(self, data: bytes) -> bool:
        self._unread += self._events.feed(data)
        self._advance()
        return self._reply.flush() or self._question is not None or self._done

    def _advance(self) -> None:
        try:
            while not self._done and (self._update or self._unread):
                if self._update is None:
                    if (data := self._unread.popleft()) == b"[DONE]":
                        self._done = True
                        return
                    self._update = self._call.chunks.read(data)
                self._apply(self._update)
                self._update = None
        except Unspelled as question:
            self._question = question

    async def _catch_up(self) -> None:
        await self._reply.drain()
        while question := self._question:
            self._question = None
            await self._tokenizer.spell(question, self._call.stream.spellings)
            self._advance()
            await self._reply.drain()
