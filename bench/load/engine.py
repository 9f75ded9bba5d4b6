"""Runs the paced engine: `python -m bench.load.engine DIALECT FORMAT PARSERS PORT`.

It plays back rendered replies at the pace that each request's plan asks for. A request with no plan, such as a probe or
a health check, is passed on to the tests' scripted engine.
"""

import asyncio
import gc
import itertools
import sys
import time
from dataclasses import dataclass, field
from typing import cast

import aiohttp
import orjson
import uvloop

from bench.load import http1, render
from bench.load.plan import Json, Plan

_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
_WHOLE = b"HTTP/1.1 %d -\r\ncontent-type: %s\r\ncontent-length: %d\r\n\r\n%s"
_serial = itertools.count()


@dataclass
class Engine:
    """The state that all of the engine's connections share."""

    dialect: str
    format: str
    parsers: str
    scripted: aiohttp.ClientSession
    notes: dict[str, Json] = field(default_factory=dict)
    held: list["Playback"] = field(default_factory=list)
    idle: set[asyncio.Transport] = field(default_factory=set)

    def control(self, command: str) -> object:
        """Carries out a command that the client sent to /bench/COMMAND, and returns its result.

        `notes` returns the notes on tagged requests and forgets them. `held` counts the streams that wait at their
        plan's `hold`, and `release` lets them go on, 5,000 a second. `close-idle` closes the connections that are
        between requests.
        """
        match command:
            case "notes":
                notes, self.notes = self.notes, {}
                return notes
            case "held":
                return len(self.held)
            case "release":
                for n, playback in enumerate(self.held):
                    playback.start(delay=n / 5000)
                self.held.clear()
            case "close-idle":
                for transport in self.idle:
                    transport.close()
        return None


class Connection(asyncio.Protocol):
    """One connection to the engine. It reads each request and chooses what answers it."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.congested = engine, False
        self._request = http1.Message()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.engine.idle.discard(self.transport)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False

    def data_received(self, data: bytes) -> None:
        self.engine.idle.discard(self.transport)
        if not self._request.feed(data):
            return
        (method, path, _), raw = self._request.first_line(), self._request.body()
        self._request = http1.Message()
        if path.startswith("/bench/"):
            self._reply(200, "application/json", orjson.dumps(self.engine.control(path.removeprefix("/bench/"))))
        elif path == "/v1/chat/completions" and (plan := Plan.of(body := orjson.loads(raw))):
            self._answer(plan, body)
        else:
            self._task = asyncio.create_task(self._delegate(method, path, raw))

    def _answer(self, plan: Plan, body: Json) -> None:
        """Plays a stream back at its plan's pace. A non-streaming reply is sent at once, unless it is cut or held."""
        engine = self.engine
        if body.get("stream"):
            Playback(self, plan, body).start()
        elif plan.cut:
            self.transport.close()
        elif not plan.hold:
            reply = render.render_whole(engine.dialect, engine.format, engine.parsers, plan, body)
            self._reply(200, "application/json", reply)

    async def _delegate(self, method: str, path: str, body: bytes) -> None:
        """Passes a request on to the scripted engine, and sends its reply in one piece."""
        async with self.engine.scripted.request(method, path, data=body) as response:
            self._reply(response.status, response.content_type, await response.read())

    def _reply(self, status: int, kind: str, body: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(_WHOLE % (status, kind.encode(), len(body), body))
            self.engine.idle.add(self.transport)


class Playback:
    """Writes one rendered reply to a connection, at its plan's pace.

    For a tagged plan it notes the time of each write, the share of its tokens that have a chunk, and the thinking that
    the request's earlier turns held.
    """

    def __init__(self, connection: Connection, plan: Plan, body: Json) -> None:
        engine = connection.engine
        self._connection, self._plan = connection, plan
        self._reply = render.render(engine.dialect, engine.format, engine.parsers, plan, body)
        self._id = b"%016x" % next(_serial)
        self._loop = asyncio.get_running_loop()
        self._at = 0
        self._sent: list[float] = []
        if plan.tag:
            turns = (message for message in body["messages"] if message["role"] == "assistant")
            thoughts = [turn.get("reasoning_content") or turn.get("reasoning") for turn in turns]
            share = 1 - self._reply.steps.count(b"") / len(self._reply.steps)
            engine.notes[plan.tag] = {"sent": self._sent, "share": share, "thoughts": thoughts}
        connection.transport.write(_STREAM + self._reply.first_chunk.replace(self._reply.id, self._id, 1))

    def start(self, delay: float = 0) -> None:
        """Schedules the next write after a delay, and paces the later ones from that time."""
        self._due = time.monotonic() + delay
        self._wait()

    def _wait(self) -> None:
        self._loop.call_later(max(self._due - time.monotonic(), 0), self._write)

    def _write(self) -> None:
        """Writes the next burst of tokens, and then ends, cuts, holds or goes on, as the plan says."""
        connection, plan, steps = self._connection, self._plan, self._reply.steps
        if connection.transport.is_closing():
            return
        if connection.congested:
            self.start(delay=0.005)
            return
        data = b"".join(steps[self._at : self._at + plan.burst]).replace(self._reply.id, self._id)
        self._at += plan.burst
        self._due += plan.burst / plan.rate
        self._sent.append(time.monotonic())
        connection.transport.write(data)
        if self._at >= len(steps):
            connection.engine.idle.add(connection.transport)
        elif self._at == plan.cut:
            connection.transport.close()
        elif self._at == plan.hold:
            connection.engine.held.append(self)
        else:
            self._wait()


async def serve(dialect: str, format: str, parsers: str, port: str) -> None:
    # The proxy's probe must find the tool parser with which replies that hold a call are rendered.
    tools = format != "harmony" and parsers != "none"
    async with (
        render.scripted(dialect, format, tools, reasoning=parsers == "both") as scripted,
        aiohttp.ClientSession(scripted.url) as session,
    ):
        engine = Engine(dialect, format, parsers, session)
        gc.freeze()  # This keeps garbage collections too short to show as latency.
        await asyncio.get_running_loop().create_server(lambda: Connection(engine), "127.0.0.1", int(port), backlog=4096)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
