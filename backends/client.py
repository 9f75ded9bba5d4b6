"""Sends HTTP requests to one engine, and turns failures of the connection into the proxy's errors."""

import asyncio
import errno
import socket
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from backends import errors
from backends.payload import PackedPayload
from middleware.packed import Packed, to_pieces
from middleware.types import Json

Headers = Mapping[str, str]
Body = bytes | Packed | None

CHAT = "/v1/chat/completions"
_IDLE_SECONDS = 2  # both engines close an idle connection after 5
_STALE_SECONDS = 0.25
_STALE_RETRIES = 3  # one is too few, since connections that went idle together are closed together
_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 60
_ASK_SECONDS = 30
_MAX_ERROR_BODY = 1 << 20


def base_url(url: str) -> str:
    """Returns an engine's URL without a query, a trailing slash or a trailing `/v1`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def new_session() -> aiohttp.ClientSession:
    """Returns an HTTP session for engine requests, with no limit on its connections or on a request's total time."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_new_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),  # one caller's cookies must not be sent for another
        skip_auto_headers=("Accept-Encoding",),
        read_bufsize=16 << 10,  # a slow client's stream buffers up to twice this much from the engine
    )


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Returns a socket with TCP keep-alive, or a NAT or load balancer could silently drop it during a whole reply."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):  # macOS lacks it
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)
    return connection


class EngineClient:
    """The HTTP client for one engine. `silence` is how many seconds it waits for the engine before it gives up."""

    def __init__(self, session: aiohttp.ClientSession, url: str, silence: float) -> None:
        self.url = base_url(url)
        self.silence = silence
        self._session = session
        self.losses = 0  # counts the connections that broke, each of which may mean a restart
        self.outages = 0  # counts those that could not be made; the engine may come back with another model or flags
        self.heard = False  # this is set whenever the engine sends output, and cleared by whoever watches for a hang

    def note_loss(self) -> None:
        """Counts a lost connection, after which the backend probes its models again in the background."""
        self.losses += 1

    async def open(self, path: str, body: Body, headers: Headers, *, patient: bool = False) -> aiohttp.ClientResponse:
        """Sends a request, and returns once the reply's headers are in. It is a GET if there is no body.

        With `patient`, it is for the caller to limit the wait.
        """
        if body is not None:
            headers = {**headers, "Content-Type": "application/json"}
        method, retries = "GET" if body is None else "POST", _STALE_RETRIES
        data = PackedPayload(body) if isinstance(body, Packed) else body
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(None if patient else self.silence):
                    return await self._session.request(
                        method, self.url + path, data=data, headers=headers, allow_redirects=False
                    )
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                if _lacks_descriptors(error):
                    raise errors.OutOfDescriptors() from None
                self.outages += 1
                # After a broken attempt, this request may be what killed the engine.
                raise (errors.Unreachable() if retries == _STALE_RETRIES else errors.ConnectionLost()) from None
            except TimeoutError:
                raise errors.Silent(self.silence) from None
            except aiohttp.ClientConnectionError:
                # The engine may have closed an idle connection just as we took it from the pool. That shows at
                # once; after longer, the request was delivered and is not ours to repeat.
                if not retries or time.monotonic() - began > _STALE_SECONDS:
                    self.note_loss()
                    raise errors.ConnectionLost() from None
                retries -= 1
            except aiohttp.ClientError:
                raise errors.Malformed("something that is not HTTP") from None

    async def generate(
        self, path: str, body: Body, headers: Headers, *, patient: bool = False
    ) -> aiohttp.ClientResponse:
        """Sends a request as `open` does, but raises the engine's error if the status is not 200."""
        response = await self.open(path, body, headers, patient=patient)
        if response.status != 200:
            raise await self.error_of(response)
        return response

    async def error_of(self, response: aiohttp.ClientResponse) -> errors.EngineError:
        """Reads a reply whose status is not 200, and returns its error."""
        body = await self.read(response, _MAX_ERROR_BODY)
        return errors.from_reply(response.status, body, response.headers.get("Retry-After"))

    async def read(self, response: aiohttp.ClientResponse, limit: int) -> bytes:
        """Returns a reply's whole body, and releases its connection. Raises if it has more than `limit` bytes."""
        body = bytearray()
        try:
            async with response, asyncio.timeout(self.silence):
                async for part in response.content.iter_any():
                    body += part
                    if len(body) > limit:
                        raise errors.Malformed(f"a reply of more than {limit >> 20} MiB")
        except TimeoutError:
            raise errors.Silent(self.silence) from None
        except aiohttp.ClientError:
            self.note_loss()
            raise errors.ConnectionLost() from None
        return bytes(body)

    async def ask(self, path: str, body: Json | None, headers: Headers) -> Json:
        """Sends a short JSON request, and returns the JSON object of the reply. Raises for any other reply."""
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                response = await self.open(path, None if body is None else to_pieces(body), headers)
                data = await self.read(response, 64 << 20)
        except TimeoutError:
            raise errors.Silent(_ASK_SECONDS) from None
        if response.status != 200:
            raise errors.from_reply(response.status, data, response.headers.get("Retry-After"))
        try:
            reply: Any = orjson.loads(data)
        except orjson.JSONDecodeError:
            reply = None
        if not isinstance(reply, dict):
            raise errors.Malformed(f"a reply to {path} that is not a JSON object")
        return reply


def _lacks_descriptors(error: OSError) -> bool:
    """Whether a connection failed because this process can open no more. A failed look-up of a name does not say."""
    try:
        socket.socket().close()
    except OSError:
        return True
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
