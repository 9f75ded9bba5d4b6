"""Accepts clients' connections, also when the process has run out of file descriptors.

At that point uvloop would close each new connection without a word, and asyncio would log each attempt.
"""

import asyncio
import errno
import math
import socket
from collections.abc import Callable

import structlog

from proxy.transport.descriptors import Reserve
from proxy.transport.protocol import Protocol

log = structlog.get_logger()

_PAUSE_SECONDS = 0.02
_WARNING_SECONDS = 60


class Acceptor:
    """Accepts connections until it is closed.

    When descriptors run out, it accepts on those of a reserve, so that a client can still be told so. While the
    reserve is in use too, clients wait in the kernel's queue.
    """

    def __init__(self, listener: socket.socket, new_protocol: Callable[[], Protocol]) -> None:
        self._listener = listener
        self._new_protocol = new_protocol
        self._loop = asyncio.get_running_loop()
        self._reserve = Reserve()
        self._opening: set[asyncio.Task[None]] = set()
        self._warned = -math.inf
        self._closed = False
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        self._closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._reserve.close()

    def _resume(self) -> None:
        if not self._closed:
            self._reserve.fill()
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accepts one connection. Taking no more at a time spreads a burst over the workers."""
        self._reserve.fill()
        try:
            connection, on_reserve = self._next_connection()
        except (BlockingIOError, ConnectionError):  # another worker has taken it, or the client has left
            return
        except OSError:
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_PAUSE_SECONDS, self._resume)
            return
        task = self._loop.create_task(self._open(connection, on_reserve))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _next_connection(self) -> tuple[socket.socket, bool]:
        """Returns a new connection, and whether its descriptor has come from the reserve."""
        try:
            return self._listener.accept()[0], False
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._reserve.free_one():
                raise
        if self._loop.time() - self._warned >= _WARNING_SECONDS:
            self._warned = self._loop.time()
            log.warning("out_of_descriptors")
        return self._listener.accept()[0], True

    async def _open(self, connection: socket.socket, on_reserve: bool) -> None:
        protocol = self._new_protocol()
        if on_reserve:
            protocol.use_reserve(self._refill)
        try:
            await self._loop.connect_accepted_socket(lambda: protocol, connection)
        except OSError:
            connection.close()

    def _refill(self) -> None:
        if not self._closed:
            self._reserve.fill()
