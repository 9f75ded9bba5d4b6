"""The load client. While the clock runs, it only keeps the bytes and when they came."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from bench import wire
from bench.plan import Json, Plan

KEY = f"sk-{secrets.token_hex(24)}"  # LiteLLM needs one. Every gateway is sent it, so that all get the same bytes
_CHAT = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    b"authorization: Bearer %s\r\n%scontent-length: %d\r\n\r\n%s"
)


def chat(body: Json, session: str = "") -> bytes:
    data = orjson.dumps(body)
    return _CHAT % (KEY.encode(), f"x-session-id: {session}\r\n".encode() if session else b"", len(data), data)


@dataclass(slots=True)
class Recording:
    plan: Plan | None
    began: float
    done: asyncio.Future["Recording"]
    response: wire.Message = field(default_factory=wire.Message)
    times: list[float] = field(default_factory=list)  # of each read
    sizes: list[int] = field(default_factory=list)  # of all the data, after each read
    complete: bool = False


class Client(asyncio.Protocol):
    """One connection, kept alive."""

    _recording: Recording | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def send(self, request: bytes, plan: Plan | None = None) -> asyncio.Future[Recording]:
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
    async with connect(port) as client:
        return (await client.send(f"GET {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n".encode())).response.body()


async def control(engine: int, command: str) -> Any:
    return orjson.loads(await get(engine, f"/bench/{command}"))
