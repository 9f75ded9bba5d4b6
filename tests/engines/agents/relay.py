"""Passes connections on, byte for byte. It uses only the standard library, since `inside.py` imports it."""

import asyncio
import contextlib
from urllib.parse import urlsplit


async def join(near, connect, change_reply=None):
    """Joins a connection to a new one until either ends.

    `near` is a reader and a writer, and `connect()` gives another such pair.
    """
    with contextlib.closing(near[1]), contextlib.suppress(OSError):
        far = await connect()
        await asyncio.gather(_copy(near[0], far[1]), _copy(far[0], near[1], change_reply))


async def _copy(reader, writer, change=None):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(change(data) if change else data)
            await writer.drain()


def connect_to(url):
    address = urlsplit(url)
    return asyncio.open_connection(address.hostname, address.port)


class EngineRelay:
    """Stands before an engine, so that a test can lose the engine and later tests can still use it.

    A reply falls silent where the engine writes `last_word`, which must be one token.
    """

    def __init__(self, engine, *, reachable=True, last_word=None):
        self.engine, self.reachable, self.url = engine, reachable, None
        self.fell_silent = asyncio.Event()
        self._last_word = last_word and last_word.encode()
        self._writers = []

    @contextlib.asynccontextmanager
    async def listening(self):
        with contextlib.closing(await asyncio.start_server(self._serve, "127.0.0.1", 0)) as server:
            self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            try:
                yield self
            finally:
                self.cut()

    def cut(self):
        """Closes every connection, and each new one at once."""
        self.reachable = False
        for writer in self._writers:
            writer.close()

    async def _serve(self, reader, writer):
        silent = False

        def before_last_word(data):
            nonlocal silent
            if silent:
                return b""
            if self._last_word and self._last_word in data:
                silent = True
                self.fell_silent.set()
                return data.partition(self._last_word)[0]
            return data

        self._writers.append(writer)
        if self.reachable:
            await join((reader, writer), lambda: connect_to(self.engine.url), before_last_word)
        writer.close()
