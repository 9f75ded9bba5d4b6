"""Makes redis-py's clients for one server, a Sentinel service or a cluster."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ResponseError

Client = Any  # Redis or RedisCluster, whose stubs share no useful type

SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
CONNECTIONS = 32


class _Cluster(RedisCluster):
    """Follows one redirection and then gives up, so that `Connection` decides how long to wait for a moving slot."""

    RedisClusterRequestTTL = 2


def cluster_client_for(url: str) -> Client:
    return _Cluster.from_url(url, retry=_once_more())


async def is_cluster(client: Client) -> bool:
    """Whether a client's server is a node of a cluster. The user needs either INFO or CLUSTER SLOTS to find out."""
    with contextlib.suppress(ResponseError):
        return bool((await client.info("cluster")).get("cluster_enabled"))
    with contextlib.suppress(ResponseError):  # a single server refuses this command
        await client.execute_command("CLUSTER", "SLOTS")
        return True
    return False


def client_for(url: str) -> Client:
    """Returns a client for a URL, without connecting. Raises `ValueError` if the URL is wrong."""
    parts = urlsplit(url)
    if "decode_responses" in dict(parse_qsl(parts.query)):
        raise ValueError("records are read as bytes, so `decode_responses` cannot be set")
    if not parts.scheme.endswith("+sentinel"):
        return Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=CONNECTIONS, retry=_once_more()))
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


async def discard(client: Client) -> None:
    """Closes a client, ignoring its errors and waiting a second at most."""
    if client is not None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await client.aclose()
