"""Moves bytes from an engine's socket to a client's without waking a task, and applies back-pressure.

This is the only file that reaches below aiohttp's request and response objects.
"""

import asyncio
from collections.abc import Callable
from typing import Self

import aiohttp

from backends import errors
from proxy.cycles import drop_frames

_CHECKS = 8  # looks at an engine in each period of silence, which spares each token a look at the clock


class EngineStream(asyncio.Protocol):
    """Stands before aiohttp's protocol, and hands the body to `feed` in the call that received it.

    When `feed` returns true, nothing more is read until `run` is awaited again. The bytes then pile up in
    aiohttp's small buffer, which pauses the socket: that is how a slow client slows its engine.
    """

    def __init__(self, response: aiohttp.ClientResponse, feed: Callable[[bytes], bool]) -> None:
        self._response = response
        self._body = response.content
        self._feed = feed
        self._transport: asyncio.Transport | None = None
        self._inner = asyncio.Protocol()
        self._waiter: asyncio.Future[bool] | None = None
        self._heard = False
        self._between_chunks = False

    def __enter__(self) -> Self:
        connection = self._response.connection
        if connection and connection.transport and connection.protocol is not None and not self._body.is_eof():
            self._transport, self._inner = connection.transport, connection.protocol
            self._transport.set_protocol(self)
            self._body.on_eof(self._step_aside)  # the connection goes back to the pool in that very call
        return self

    def __exit__(self, *_: object) -> None:
        self._step_aside()
        self._response.close()  # an unfinished reply loses its connection, and the engine aborts it
        drop_frames(self._body.exception())

    async def run(self, silence: float) -> bool:
        """True if `feed` asked for a pause, false at the end of the body."""
        waiter: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiter, quiet = waiter, 0
        try:
            self._pull()
            while not waiter.done():
                if quiet >= _CHECKS:
                    raise errors.Silent(silence)
                self._heard = False
                await asyncio.wait([waiter], timeout=silence / _CHECKS)
                quiet = 0 if self._heard else quiet + 1
            return waiter.result()
        finally:
            self._waiter = None
            if waiter.done():
                waiter.exception()  # seen, even if we were cancelled in the same instant

    def data_received(self, data: bytes) -> None:
        """Whole HTTP chunks leave aiohttp's parser as they found it, so they can skip it.

        It is known to be between chunks once it has made of one read just what we made of it.
        """
        self._heard = True
        payload, waiter = _whole_chunks(data), self._waiter
        if payload and self._between_chunks and waiter and not waiter.done():
            try:
                if self._feed(payload):
                    waiter.set_result(True)
            except Exception as error:  # it belongs to the request's task, not to the event loop
                waiter.set_exception(error)
        else:
            self._inner.data_received(data)
            self._between_chunks = self._pull() == [payload]

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._inner.connection_lost(exc)
        self._pull()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def _pull(self) -> list[bytes]:
        """Feeds what aiohttp has parsed. Returns that, if it was all that aiohttp held."""
        waiter, pulled = self._waiter, []
        if waiter is None or waiter.done():
            return []
        try:
            while data := self._body.read_nowait():
                pulled.append(data)
                if self._feed(data):
                    waiter.set_result(True)
                    return []
        except aiohttp.ClientError:
            waiter.set_exception(errors.ConnectionLost())
        except Exception as error:
            waiter.set_exception(error)
        else:
            if self._body.is_eof():
                waiter.set_result(False)
            elif self._transport is None:
                waiter.set_exception(errors.ConnectionLost())
        return pulled

    def _step_aside(self) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.set_protocol(self._inner)
        self._transport = None


def _whole_chunks(data: bytes) -> bytes | None:
    """What `data` carries, if it is nothing but whole HTTP chunks, none of them the last."""
    parts = data.split(b"\r\n")
    if len(parts) == 3:  # the usual case, spelled out because it runs for every token
        size, payload, rest = parts
        return payload if size == b"%x" % len(payload) and not rest else None
    payloads = parts[1::2]
    sizes = b"%x\r\n" * len(payloads) % tuple(map(len, payloads))
    return b"".join(payloads) if len(parts) % 2 and b"\r\n".join(parts[::2]) == sizes and all(payloads) else None
