"""Connects to Redis in a way that never makes a request wait for long, and reconnects after a failure."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

import structlog
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisClusterException, RedisError, ResponseError

from state.store import FORMAT, Unavailable

T = TypeVar("T")
Client = Any  # Redis or RedisCluster, whose stubs share no useful type

log = structlog.get_logger()

SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_FAILURES = (RedisError, RedisClusterException, OSError, TimeoutError)
_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 2
_CONNECTIONS = 32
_PARTS = ("records", "sessions", "streams", "responses", "main")  # each may use the locals of those before it
_SCRIPT = b"\n".join((resources.files("state.redis") / "script" / f"{part}.lua").read_bytes() for part in _PARTS)
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_CHECK = f"thinkproxy:v{FORMAT}:check", "check", f'{{"format":{FORMAT}}}'


class Connection:
    """Runs operations on Redis within a timeout.

    After one failure, every operation fails at once, until a task in the background has connected again.
    """

    def __init__(self, url: str, timeout: float, on_error: Callable[[], None]) -> None:
        self._url = url
        self._timeout = timeout
        self._on_error = on_error
        self._client: Client = None
        self._mender: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def available(self) -> bool:
        return self._client is not None

    async def start(self) -> None:
        """Connects, or starts to retry in the background, so that the proxy can start before Redis does."""
        try:
            self._client = await self._connect()
        except _FAILURES as error:
            self._lost(error)

    async def run(self, operation: Callable[[Client], Awaitable[T]]) -> T:
        """Returns an operation's result. If Redis fails or is slow, it begins an outage and raises `Unavailable`."""
        if (client := self._client) is None:
            raise Unavailable
        try:
            return await self._in_time(operation(client))
        except _FAILURES as error:
            self._on_error()
            if client is self._client:
                self._lost(error)
            raise Unavailable from None

    async def close(self) -> None:
        self._closed = True  # redis-py can swallow a cancellation, so `_mend` checks this too
        if self._mender:
            self._mender.cancel()
        await _discard(self._client)

    async def _in_time(self, work: Awaitable[T]) -> T:
        """Returns the result of `work`, or cancels it and raises `TimeoutError`."""
        task = asyncio.ensure_future(work)
        try:
            # The wait has two halves. If this process stalled during the first, the second lets it read the answer.
            for _ in range(2):
                await asyncio.wait([task], timeout=self._timeout / 2)
                if task.done():
                    return task.result()
            raise TimeoutError
        finally:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _lost(self, error: BaseException) -> None:
        """Begins an outage: logs it, gives the client up, and starts to reconnect."""
        # The error's message is left out, since it may quote the command and so the thinking.
        log.error("redis_unavailable", error_type=type(error).__name__)
        broken, self._client = self._client, None
        self._mender = asyncio.create_task(self._mend(broken))

    async def _mend(self, broken: Client) -> None:
        """Tries to connect until it succeeds or the connection is closed."""
        await _discard(broken)
        logged = False
        while self._client is None:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._closed:
                return
            try:
                self._client = await self._connect()
            except _FAILURES:
                pass
            except Exception as error:  # if this task ended, the outage would never end
                if not logged:
                    log.error("internal_error", error_type=type(error).__name__)
                logged = True
        log.info("redis_recovered")

    async def _connect(self) -> Client:
        """Returns a new client, for one server or a cluster, once it has shown that the script can write in time."""
        client = client_for(self._url)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if (await client.info("cluster")).get("cluster_enabled"):
                    await client.aclose()
                    client = RedisCluster.from_url(self._url, retry=_once_more())
                await evaluate(client, *_CHECK)  # this connects to the node, and loads the script
            # This check gets no more time than real work does, or a slow server would go up and down all the time.
            await self._in_time(evaluate(client, *_CHECK))
        except BaseException:
            await _discard(client)
            raise
        return client


async def evaluate(client: Client, key: str, *arguments: str | bytes) -> Any:
    """Runs an operation of the script, and sends the script itself only if the server does not have it."""
    try:
        try:
            return await client.evalsha(_SHA, 1, key, *arguments)
        except NoScriptError:
            return await client.eval(_SCRIPT, 1, key, *arguments)
    except ResponseError as error:
        if str(error).startswith("DAMAGED"):  # this operation fails, but Redis is well
            raise Unavailable from None
        raise


def client_for(url: str) -> Client:
    """Returns a client for a URL, without connecting. Raises `ValueError` if the URL is wrong."""
    parts = urlsplit(url)
    if "decode_responses" in dict(parse_qsl(parts.query)):
        raise ValueError("records are read as bytes, so `decode_responses` cannot be set")
    if not parts.scheme.endswith("+sentinel"):
        return Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, retry=_once_more()))
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("a Sentinel URL names its service")
    hosts = [urlsplit(f"//{address}") for address in parts.netloc.rpartition("@")[2].split(",")]
    user, _, password = parts.netloc.rpartition("@")[0].partition(":")
    options: dict[str, Any] = dict(parse_qsl(parts.query))
    own_password = options.pop("sentinel_password", None)
    options["ssl"] = parts.scheme.startswith("rediss")
    sentinel = Sentinel(
        [(host.hostname or "", host.port or 26379) for host in hosts],
        sentinel_kwargs={**options, "password": own_password, "socket_timeout": 0.5, "retry": _once_more()},
    )
    login: dict[str, Any] = {"username": unquote(user) or None, "password": unquote(password) or None}
    return sentinel.master_for(service, db=int(database or 0), retry=_once_more(), **login, **options)


def _once_more() -> Retry:
    """Returns a policy of one immediate retry, for a pooled connection that the server has closed.

    This is safe because every operation can be repeated.
    """
    return Retry(NoBackoff(), 1)


async def _discard(client: Client) -> None:
    """Closes a client, ignoring its errors and waiting a second at most."""
    if client is not None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await client.aclose()
