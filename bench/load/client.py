"""Sends requests and records their replies.

During a measurement it only keeps the bytes and the times at which they came. `verify` parses them afterwards.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, cast

import orjson

from bench.load import http1
from bench.load.plan import Json, Plan

# LiteLLM needs a key. Every gateway is sent it, so that all get the same bytes.
KEY = f"sk-{secrets.token_hex(24)}"
_PATHS = {"chat": b"chat/completions", "responses": b"responses", "messages": b"messages"}
_POST = (
    b"POST /v1/%s HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    b"authorization: Bearer %s\r\n%scontent-length: %d\r\n\r\n%s"
)
_NO_PLAN = Plan(0)  # This stands in for the plan of a request whose reply is not verified.


def chat(body: Json) -> bytes:
    """Returns the bytes of an HTTP request to the chat route."""
    return _post("chat", body, "")


def request_for(plan: Plan, session: str = "") -> bytes:
    """Returns the bytes of a plan's own HTTP request, with a session id if one is given."""
    headers = f"x-session-id: {session}\r\n" * bool(session) + "x-resumable: true\r\n" * (plan.asks == "resumable")
    return _post(plan.api, plan.body(), headers)


def _post(api: str, body: Json, headers: str) -> bytes:
    data = orjson.dumps(body)
    return _POST % (_PATHS[api], KEY.encode(), headers.encode(), len(data), data)


@dataclass(slots=True)
class Recording:
    """The bytes of one reply, and the times at which they came."""

    plan: Plan
    began: float
    done: asyncio.Future["Recording"]
    response: http1.Message = field(default_factory=http1.Message)
    times: list[float] = field(default_factory=list)  # This holds the time of each read.
    sizes: list[int] = field(default_factory=list)  # This holds the bytes received so far, after each read.
    complete: bool = False


class Client(asyncio.Protocol):
    """One connection, which is kept alive and carries one request at a time."""

    _recording: Recording | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes, plan: Plan = _NO_PLAN) -> asyncio.Future[Recording]:
        """Sends a request. The future gets its recording when the reply ends or the connection is lost."""
        if self.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._recording = Recording(plan, time.monotonic(), asyncio.get_running_loop().create_future())
        self.transport.write(request)
        return self._recording.done

    def data_received(self, data: bytes) -> None:
        if recording := self._recording:
            recording.times.append(time.monotonic())
            recording.complete = recording.response.feed(data)
            recording.sizes.append(len(recording.response.data))
            if recording.complete:
                self._finish()

    def connection_lost(self, error: Exception | None) -> None:
        self._finish()

    def _finish(self) -> None:
        recording, self._recording = self._recording, None
        if recording and not recording.done.done():
            recording.done.set_result(recording)


@contextlib.asynccontextmanager
async def connect(port: int) -> AsyncIterator[Client]:
    transport, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port)
    try:
        yield client
    finally:
        transport.abort()


async def get(port: int, path: str) -> bytes:
    """Returns the body of the reply to a GET request."""
    async with connect(port) as client:
        return (await client.send(f"GET {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n".encode())).response.body()


async def control(engine: int, command: str) -> Any:
    """Sends a command to the paced engine at that port, and returns its result. See `Engine.control`."""
    return orjson.loads(await get(engine, f"/bench/{command}"))
