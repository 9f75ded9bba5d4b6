"""Finds the engines behind a DNS name, such as that of a headless Service, and follows them as they come and go.

A URL that begins with `dns+` stands for one URL for each address of its host. Were the name left to the HTTP client,
all the engines would be one backend, with one health and no affinity.
"""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import structlog

log = structlog.get_logger()

PREFIX = "dns+"
_LOOKUP_SECONDS = 5


class LookupFailed(Exception):
    """A name gave no address. The message is the reason."""


def is_name(url: str) -> bool:
    """Whether a backend's URL stands for all the addresses of its host."""
    return url.startswith(PREFIX)


async def resolve(host: str) -> list[str]:
    """Returns a host's IPv4 and IPv6 addresses, from the system's resolver."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def look_up(name: str) -> list[str]:
    """Returns the URLs that a `dns+` URL stands for now. Raises `LookupFailed` if there are none.

    They are sorted and spelled in one way, since replicas agree on affinity by hashing them.
    """
    parts = urlsplit(name.removeprefix(PREFIX))
    try:
        addresses = {ipaddress.ip_address(address) for address in await resolve(parts.hostname or "")}
    except OSError as error:
        raise LookupFailed(error.strerror or type(error).__name__) from None
    except ValueError:
        raise LookupFailed("Not a valid host name") from None
    if not addresses:
        raise LookupFailed("The answer has no address")
    hosts = (f"[{address}]" if address.version == 6 else str(address) for address in addresses)
    port = f":{parts.port}" if parts.port else ""
    return sorted(f"{parts.scheme}://{host}{port}{parts.path}" for host in hosts)


@dataclass(slots=True)
class _Name:
    """What is known of one `dns+` URL."""

    urls: tuple[str, ...] = ()
    failure: str | None = None  # why the last look-up gave nothing
    lookup: asyncio.Task[None] | None = None


class Discovery:
    """Keeps the addresses of a pool's names, and calls `changed` when a look-up has told it something new."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._names: dict[str, _Name] = {}
        self._has_new_name = asyncio.Event()

    @property
    def pending(self) -> bool:
        """Whether a name has yet to have its first look-up end."""
        return any(not name.urls and not name.failure for name in self._names.values())

    def follow(self, urls: Iterable[str]) -> None:
        """Follows those of the URLs that are names, and no others. A name that stays keeps its addresses."""
        before = self._names
        self._names = {url: before.pop(url, _Name()) for url in urls if is_name(url)}
        _cancel(before.values())
        if self.pending:
            self._has_new_name.set()

    def expand(self, keys: Mapping[str, str | None]) -> dict[str, str | None]:
        """Returns the keys by URL, with each name replaced by its addresses. An address's own entry wins."""
        expanded: dict[str, str | None] = {}
        for url, key in keys.items():
            for each in self._names[url].urls if is_name(url) else (url,):
                expanded.setdefault(each, keys.get(each, key))
        return expanded

    async def refresh(self) -> None:
        """Looks up every name, and returns when all have answered or have taken too long.

        A slow look-up goes on, and its name gets no second one, since each holds a thread that cannot be stopped.
        """
        self._has_new_name.clear()
        lookups = {}
        for url, name in self._names.items():
            if name.lookup is None or name.lookup.done():
                name.lookup = asyncio.create_task(self._update(url, name))
            lookups[name.lookup] = url, name
        if lookups:
            done, slow = await asyncio.wait(lookups, timeout=_LOOKUP_SECONDS)
            for lookup in slow:
                self._note_failure(*lookups[lookup], "The resolver does not answer")
            for lookup in done:
                if not lookup.cancelled():
                    lookup.result()

    async def watch(self, interval: float) -> None:
        """Looks the names up every `interval` seconds, and a new name at once, until it is cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._has_new_name.wait()
            await self.refresh()

    def close(self) -> None:
        _cancel(self._names.values())

    async def _update(self, url: str, name: _Name) -> None:
        try:
            found = tuple(await look_up(url))
        except LookupFailed as error:
            self._note_failure(url, name, str(error))
            return
        if found != name.urls or name.failure:
            added, removed = sorted({*found} - {*name.urls}), sorted({*name.urls} - {*found})
            name.urls, name.failure = found, None
            log.info("backends_found", backend=url, count=len(found), added=added, removed=removed)
            self._changed()

    def _note_failure(self, url: str, name: _Name, reason: str) -> None:
        """Logs the first failure of a run. The addresses stay, since engines outlive a fault of the resolver."""
        if name.failure is None:
            name.failure = reason
            log.warning("lookup_failed", backend=url, reason=reason, kept=len(name.urls))
            self._changed()


def _cancel(names: Iterable[_Name]) -> None:
    for name in names:
        if name.lookup:
            name.lookup.cancel()
