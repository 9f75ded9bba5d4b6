"""Watches the server's connections."""

import asyncio

from aiohttp import web

from proxy.transport import descriptors
from proxy.transport.protocol import Protocol

_SWEEP_SECONDS = 1
_IDLE_SECONDS = 1  # while descriptors are scarce, a connection may be idle for this long


class Connections:
    """Tracks which connections have made a request, in order to close those that never do."""

    def __init__(self) -> None:
        self.spoken: set[web.RequestHandler] = set()  # the connections that have made a request

    def note(self, request: web.Request) -> None:
        """Records that a request's connection has made a request."""
        self.spoken.add(request.protocol)

    async def sweep(self, runner: web.AppRunner, limit: float) -> None:
        """Keeps closing the connections that have made no request within `limit` seconds of opening.

        aiohttp would wait for ever for the headers of a connection's first request. Idle connections are closed too if
        descriptors are scarce, or they could keep the proxy from reaching an engine for minutes.
        """
        mute: dict[web.RequestHandler, float] = {}  # when each connection with no request was first seen
        while runner.server:
            connections, now = set(runner.server.connections), asyncio.get_running_loop().time()
            self.spoken &= connections  # the set keeps closed connections in memory until this, so sweeps are frequent
            mute = {connection: mute.get(connection, now) for connection in connections - self.spoken}
            for connection, since in mute.items():
                if now - since >= limit:
                    connection.force_close()
            if descriptors.are_scarce():
                for connection in connections:
                    if isinstance(connection, Protocol) and connection.idle_seconds() >= _IDLE_SECONDS:
                        connection.force_close()
            await asyncio.sleep(min(limit, _SWEEP_SECONDS))


def is_sending(runner: web.AppRunner) -> bool:
    """Whether any connection has bytes left to send. A reply's handler may end long before a slow client has it all."""
    connections = runner.server.connections if runner.server else []
    return any(each.transport and each.transport.get_write_buffer_size() for each in connections)


def is_on_reserve(request: web.Request) -> bool:
    """Whether a request came when no descriptor was left, so that it must be answered at once."""
    return isinstance(request.protocol, Protocol) and request.protocol.on_reserve
