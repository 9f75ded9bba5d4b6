"""A connection to Redis that never makes a request wait for long, and mends itself."""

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
_SCRIPT = resources.files("state.redis").joinpath("scripts.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_CHECK = f"thinkproxy:v{FORMAT}:check", "check", f'{{"format":{FORMAT}}}'


class Connection:
    """After one failure, every call fails at once until a check in the background succeeds."""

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
        try:
            self._client = await self._connect()
        except _FAILURES as error:
            self._lost(error)

    async def run(self, operation: Callable[[Client], Awaitable[T]]) -> T:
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
        self._closed = True  # the client can swallow a cancellation
        if self._mender:
            self._mender.cancel()
        await _discard(self._client)

    async def _in_time(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            # Twice half the time: if it was this process that stalled, the answer is waiting to be read.
            for _ in range(2):
                await asyncio.wait([task], timeout=self._timeout / 2)
                if task.done():
                    return task.result()
            raise TimeoutError
        finally:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _lost(self, error: BaseException) -> None:
        # Not the message: it may quote the command, and so the thinking.
        log.error("redis_unavailable", error_type=type(error).__name__)
        broken, self._client = self._client, None
        self._mender = asyncio.create_task(self._mend(broken))

    async def _mend(self, broken: Client) -> None:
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
        client = client_for(self._url)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if (await client.info("cluster")).get("cluster_enabled"):
                    await client.aclose()
                    client = RedisCluster.from_url(self._url, retry=_once_more())
                await evaluate(client, *_CHECK)  # connects to the node, and loads the script
            await self._in_time(evaluate(client, *_CHECK))  # no easier than real work, or an outage would flap
        except BaseException:
            await _discard(client)
            raise
        return client


async def evaluate(client: Client, key: str, *arguments: str | bytes) -> Any:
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
    """Connects to nothing yet. Raises ValueError if the URL is wrong."""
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
    """For a pooled connection that the server has closed. Every operation is safe to repeat."""
    return Retry(NoBackoff(), 1)


async def _discard(client: Client) -> None:
    if client is not None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await client.aclose()
