"""Writes a stream of SSE events straight to a client's socket."""

import asyncio
from typing import cast

import aiohttp
from aiohttp import web
from aiohttp.http import StreamWriter

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _Response(web.StreamResponse):
    """Keeps its headers until the first write, so that both reach the client in one packet."""

    _send_headers_immediately = False


class ClientStream:
    """Sends a streamed reply to a client, with no `await` for each write.

    The headers wait for the first bytes, so that an error before then can still have its own HTTP status.
    """

    def __init__(self, request: web.Request) -> None:
        self.response = _Response(headers=_HEADERS)
        self.writes = 0
        self._request = request
        self._protocol = request.protocol
        self._chunked = request.version >= aiohttp.HttpVersion11
        self._transport: asyncio.Transport | None = None
        self._early: list[bytes] = []  # what is held until the headers are sent
        self._lock = asyncio.Lock()

    def send(self, data: bytes, *, last: bool = False) -> bool:
        """Writes bytes, or holds them if the headers have not been sent.

        Returns whether the sender should await `drain` before it produces more.
        """
        self.writes += 1
        if self._transport is None:
            self._early.append(data)
            return True
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        return self._protocol.writing_paused

    @property
    def congested(self) -> bool:
        """Whether so much is waiting for the client that the sender should pause."""
        return self._protocol.writing_paused

    async def open(self) -> None:
        """Sends the headers and then any bytes that were held, unless that has been done already."""
        async with self._lock:
            if self._transport is None:
                await self.response.prepare(self._request)
                self._transport, early, self._early = self._request.transport, b"".join(self._early), []
                if self._transport is None:
                    raise ConnectionResetError
                await cast(StreamWriter, self._request.writer).write(
                    early, drain=False
                )  # even no bytes send the headers

    async def drain(self) -> None:
        """Sends any bytes that were held, and waits until the client can take more."""
        if self._early:
            await self.open()
        await self._request.writer.drain()

    def abort(self) -> None:
        """Closes the connection at once, and discards what has not been sent."""
        if self._transport:
            self._transport.abort()
