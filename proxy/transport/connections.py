"""Watches the server's connections."""

import asyncio

from aiohttp import web

_SWEEP_SECONDS = 1


class Connections:
    """The server's connections, apart from their requests."""

    def __init__(self) -> None:
        self.spoken: set[web.RequestHandler] = set()  # those that have made a request

    def note(self, request: web.Request) -> None:
        self.spoken.add(request.protocol)

    async def close_mute(self, runner: web.AppRunner, limit: float) -> None:
        """aiohttp would wait for ever for the headers of a connection's first request."""
        mute: dict[web.RequestHandler, float] = {}  # since when
        while runner.server:
            connections, now = set(runner.server.connections), asyncio.get_running_loop().time()
            self.spoken &= connections  # often, since until then it keeps closed ones in memory
            mute = {connection: mute.get(connection, now) for connection in connections - self.spoken}
            for connection, since in mute.items():
                if now - since >= limit:
                    connection.force_close()
            await asyncio.sleep(min(limit, _SWEEP_SECONDS))


def is_sending(runner: web.AppRunner) -> bool:
    """A reply's handler ends long before a slow client has all of it."""
    connections = runner.server.connections if runner.server else []
    return any(each.transport and each.transport.get_write_buffer_size() for each in connections)
