"""Connects to Redis in a way that never makes a request wait for long, and reconnects after a failure."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import structlog
from redis.exceptions import RedisClusterException, RedisError

from state.redis.clients import CONNECTIONS, Client, client_for, cluster_client_for, discard, is_cluster
from state.redis.scripting import Full, evaluate
from state.store import FORMAT, Postponed, Rejected, Unavailable

log = structlog.get_logger()

_FAILURES = (RedisError, RedisClusterException, OSError, TimeoutError)
_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 2
_PROBE_SECONDS = 1  # how long a server that has missed the timeout gets to show that it is well
_POSTPONED_SECONDS = 3  # how long a key's postponed operations are repeated; after that each gets one try
_PAUSE = 0.02
_LARGE_BYTES = 4 << 20  # operations that send more than this take turns, so that others get in between
_BYTES_A_SECOND = 8 << 20  # a large operation gets the time that it would need at this rate, besides the timeout
_CHECK_KEY, _FORMAT = f"thinkproxy:v{FORMAT}:check", f'{{"format":{FORMAT}}}'


class Connection:
    """Runs the script's operations on Redis within a timeout.

    When one fails or is late, a probe shows whether the server is at fault. If it is not, that operation fails alone.
    If it is, every operation fails at once, until a task in the background has connected again. A server that is only
    full is still given operations, and refuses those that would add records.
    """

    def __init__(self, url: str, timeout: float, on_error: Callable[[], None]) -> None:
        self._url = url
        self._timeout = timeout
        self._on_error = on_error
        self._client: Client = None
        self._full_at: str | None = None  # a key on the server that is full
        self._mender: asyncio.Task[None] | None = None  # this runs for as long as an outage lasts
        self.last_outage = ""  # the type of the error that began it
        self._closed = False
        self._places = asyncio.Semaphore(CONNECTIONS - 4)  # the other connections are left for probes
        self._large_turn = asyncio.Lock()
        self._large_seconds = 0.0  # the extra time of the large operation that is under way
        self._probes: dict[str, asyncio.Task[bool]] = {}  # by key
        self._postponed: dict[str, tuple[float, float]] = {}  # when each key was first and last postponed

    @property
    def available(self) -> bool:
        return self._client is not None and self._full_at is None

    async def start(self) -> None:
        """Connects, or starts to retry in the background, so that the proxy can start before Redis does."""
        try:
            await self._connect()
        except _FAILURES as error:
            self._begin_outage(type(error).__name__)

    async def run(self, key: str, *arguments: str | bytes, reply_bytes: int = 0) -> Any:
        """Returns an operation's result, or raises `Unavailable`. `reply_bytes` is how large its reply may be."""
        sent = sum(map(len, arguments))
        extra = (sent + reply_bytes) / _BYTES_A_SECOND
        while True:
            try:
                if sent <= _LARGE_BYTES:
                    result = await self._attempt(key, arguments, extra)
                else:
                    result = await self._attempt_in_turn(key, arguments, extra)
            except Postponed:
                if (waited := self._seconds_postponed(key)) > _POSTPONED_SECONDS:
                    self._on_error()
                    raise
                await asyncio.sleep(_PAUSE + waited / 10)
            else:
                self._postponed.pop(key, None)
                return result

    async def close(self) -> None:
        self._closed = True  # redis-py can swallow a cancellation, so `_mend` checks this too
        for task in (self._mender, *self._probes.values()):
            if task:
                task.cancel()
        await discard(self._client)

    async def _attempt_in_turn(self, key: str, arguments: tuple[str | bytes, ...], extra: float) -> Any:
        async with self._large_turn:
            self._large_seconds = extra
            try:
                return await self._attempt(key, arguments, extra)
            finally:
                self._large_seconds = 0

    async def _attempt(self, key: str, arguments: tuple[str | bytes, ...], extra: float) -> Any:
        """Sends an operation once. If it is late while the server is well, it gets the timeout again, and `extra`."""
        if (client := self._client) is None:
            raise Unavailable
        task = asyncio.create_task(self._send(client, key, arguments))
        try:
            if not await _ends_within(task, self._timeout):
                probe = self._probe(client, key)
                await asyncio.wait([task, probe], return_when=asyncio.FIRST_COMPLETED)
                if not task.done() and client is self._client:
                    await _ends_within(task, self._timeout + extra)
            if task.done():
                with contextlib.suppress(Full, *_FAILURES):
                    return task.result()
        finally:
            _abandon(task)
        self._on_error()
        if client is self._client and await asyncio.shield(self._probe(client, key)):
            raise Rejected
        raise Unavailable

    async def _send(self, client: Client, key: str, arguments: tuple[str | bytes, ...]) -> Any:
        async with self._places:
            return await evaluate(client, key, *arguments)

    def _probe(self, client: Client, key: str) -> asyncio.Task[bool]:
        """Returns the task that finds out whether the server of a key is well, and starts it if none is running."""
        if key not in self._probes:
            self._probes[key] = asyncio.create_task(self._is_well(client, key))
        return self._probes[key]

    async def _is_well(self, client: Client, key: str) -> bool:
        """Whether the server of a key can write. If it cannot, this begins an outage."""
        try:
            await _check(client, key, _PROBE_SECONDS + self._large_seconds)
        except Full:
            if client is self._client:
                self._note_full(key)
            return False
        except _FAILURES as error:
            if client is self._client:
                self._client = None
                self._begin_outage(type(error).__name__, client)
            return False
        finally:
            del self._probes[key]
        return True

    def _seconds_postponed(self, key: str) -> float:
        """Notes that an operation on a key was postponed, and returns for how long that has been happening."""
        now = time.monotonic()
        self._postponed = {
            each: times for each, times in self._postponed.items() if now - times[1] < _POSTPONED_SECONDS
        }
        began, _ = self._postponed.get(key, (now, now))
        self._postponed[key] = began, now
        return now - began

    def _note_full(self, key: str) -> None:
        self._full_at = key
        self._begin_outage("OutOfMemoryError")

    def _begin_outage(self, error_type: str, broken: Client = None) -> None:
        """Logs an outage, unless one is under way, and starts to mend it. `broken` is a client that was given up.

        The error's message is left out, since it may quote the command and so the thinking.
        """
        self.last_outage = error_type
        if self._mender is None:
            log.error("redis_unavailable", error_type=error_type)
        elif broken is None:
            return
        else:  # the server was full, and now it is gone
            self._mender.cancel()
        self._mender = asyncio.create_task(self._mend(broken))

    async def _mend(self, broken: Client) -> None:
        """Connects again, and waits for a full server to have room, until that succeeds or the connection is closed."""
        await discard(broken)
        logged = False
        while not self.available:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._closed:
                return
            try:
                if self._client is None:
                    await self._connect()
                elif self._full_at is not None and await asyncio.shield(self._probe(self._client, self._full_at)):
                    self._full_at = None
            except _FAILURES:
                pass
            except Exception as error:  # if this task ended, the outage would never end
                if not logged:
                    log.error("internal_error", error_type=type(error).__name__)
                logged = True
        self._mender = None
        log.info("redis_recovered")

    async def _connect(self) -> None:
        """Takes a new client, for one server or a cluster, once it has shown that the script runs in time."""
        client = client_for(self._url)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if await is_cluster(client):
                    await client.aclose()
                    client = cluster_client_for(self._url)
            await _check(client, _CHECK_KEY, _CONNECT_SECONDS)  # this connects to the node, and loads the script
            # This check gets no more time than real work does, or a slow server would go up and down all the time.
            await _check(client, _CHECK_KEY, self._timeout)
        except Full:
            self._note_full(_CHECK_KEY)
        except BaseException:
            await discard(client)
            raise
        self._client = client


async def _check(client: Client, key: str, seconds: float) -> None:
    """Raises an error unless the server of a key can write within some seconds, or the check is postponed."""
    task = asyncio.create_task(evaluate(client, key, "check", _FORMAT))
    try:
        if not await _ends_within(task, seconds):
            raise TimeoutError
        with contextlib.suppress(Postponed):
            task.result()
    finally:
        _abandon(task)


async def _ends_within(task: asyncio.Task[Any], seconds: float) -> bool:
    """Waits in two halves. If this process stalled during the first, the second lets it read the answer."""
    for _ in range(2):
        await asyncio.wait([task], timeout=seconds / 2)
        if task.done():
            return True
    return False


def _abandon(task: asyncio.Task[Any]) -> None:
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
