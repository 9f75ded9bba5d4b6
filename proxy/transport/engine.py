"""Reads an engine's reply from its socket without waking a task, and pauses the engine for a slow client."""

import asyncio
from collections.abc import Callable
from typing import Self

import aiohttp

from backends import errors
from proxy.cycles import drop_frames

# The number of checks for silence in each timeout. Checking at intervals spares each token a look at the clock.
_CHECKS = 8
_LONG_READ = 64 << 10  # such a read is mostly part of one chunk, which aiohttp's parser copies without searching it


class EngineStream(asyncio.Protocol):
    """Hands an engine's response body to `feed`, from the same callback that received the bytes.

    Inside its `with` block it replaces aiohttp's protocol on the socket, and passes on what it does not handle itself.

    When `feed` returns true, it is given nothing more until `run` is awaited again. The bytes then pile up in aiohttp's
    small buffer, which pauses the socket. That is how a slow client slows its engine.
    """

    def __init__(self, response: aiohttp.ClientResponse, feed: Callable[[bytes], bool]) -> None:
        self._response = response
        self._body = response.content
        self._feed = feed
        self._transport: asyncio.Transport | None = None
        self._inner = asyncio.Protocol()  # aiohttp's protocol, once it has been replaced
        self._waiter: asyncio.Future[bool] | None = None  # what `run` waits for, while it runs
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None  # the next check for silence
        self._heard = False  # bytes have arrived since the last check for silence
        self._between_chunks = False  # aiohttp's parser is known to be at a chunk boundary

    def __enter__(self) -> Self:
        connection = self._response.connection
        if connection and connection.transport and connection.protocol is not None and not self._body.is_eof():
            self._transport, self._inner = connection.transport, connection.protocol
            self._transport.set_protocol(self)
            self._body.on_eof(self._step_aside)  # aiohttp returns the connection to its pool at that very moment
        return self

    def __exit__(self, *_: object) -> None:
        self._step_aside()
        self._response.close()  # an unfinished reply loses its connection, and the engine aborts it
        drop_frames(self._body.exception())

    async def run(self, silence: float) -> bool:
        """Feeds the body until `feed` asks for a pause, which returns true, or until it ends, which returns false.

        Raises `Silent` if the engine sends nothing for `silence` seconds, and raises any error of `feed` too.
        """
        waiter: asyncio.Future[bool] = self._loop.create_future()
        self._waiter = waiter
        try:
            self._pull()
            if not waiter.done():
                self._check_silence(silence, 0)
            return await waiter
        finally:
            self._waiter = None
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if waiter.done() and not waiter.cancelled():
                waiter.exception()  # this marks an error as seen, even if we were cancelled in the same instant

    def _check_silence(self, silence: float, quiet: int) -> None:
        """Ends `run` if too many checks in a row have found that nothing came. `quiet` counts them."""
        quiet, self._heard = 0 if self._heard else quiet, False
        if quiet < _CHECKS:
            self._timer = self._loop.call_later(silence / _CHECKS, self._check_silence, silence, quiet + 1)
        elif self._waiter and not self._waiter.done():
            self._waiter.set_exception(errors.Silent(silence))

    def data_received(self, data: bytes) -> None:
        """Feeds the bytes of one read, and bypasses aiohttp's parser if they are whole HTTP chunks.

        Whole chunks would leave the parser as they found it, provided that it is at a chunk boundary. So it is bypassed
        only after it has returned the same payload as ours for one read, which proves that it is.
        """
        self._heard = True
        payload, waiter = _whole_chunks(data) if len(data) < _LONG_READ else None, self._waiter
        if payload and self._between_chunks and waiter and not waiter.done():
            try:
                if self._feed(payload):
                    waiter.set_result(True)
            except Exception as error:  # the error must reach the request's task, and not the event loop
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
        """Feeds what aiohttp has parsed, and ends `run` on a pause, an error or the end of the body.

        Returns the pieces that it fed, or none if a pause may have left some with aiohttp.
        """
        waiter, pulled = self._waiter, []
        if waiter is None or waiter.done():
            return []
        # aiohttp keeps a piece for each HTTP chunk, and tries to resume the socket after it has handed out each one.
        if len(pieces := self._body._buffer) > 1:
            joined = b"".join(pieces)
            pieces.clear()
            pieces.append(joined)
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
        """Gives the socket back to aiohttp's protocol."""
        if self._transport and not self._transport.is_closing():
            self._transport.set_protocol(self._inner)
        self._transport = None


def _whole_chunks(data: bytes) -> bytes | None:
    """Returns the payload of `data` if it is nothing but whole HTTP chunks, none of them the body's last."""
    size, _, rest = data.partition(b"\r\n")
    if size == b"%x" % (len(rest) - 2):  # one chunk is the usual case, and has its own code as it runs for every token
        return rest[:-2] if rest[-2:] == b"\r\n" else None
    parts = data.split(b"\r\n")
    payloads = parts[1::2]
    sizes = b"%x\r\n" * len(payloads) % tuple(map(len, payloads))
    return b"".join(payloads) if len(parts) % 2 and b"\r\n".join(parts[::2]) == sizes and all(payloads) else None
