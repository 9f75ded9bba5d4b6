"""Starts the paced engine, and starts a gateway in front of it on a core of its own."""

import asyncio
import contextlib
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvloop

from bench.gateways import install
from bench.gateways.commands import COMMANDS, DIRECT, THINKPROXY, THIRD_PARTY_ENV, Engine, Gateway, Launch
from bench.load import client
from bench.load.plan import Plan
from bench.load.verify import Reply, verify
from bench.process import GATEWAY_CORE, LOAD_CORE, ROOT, Failed, Process, free_port, running

_OUR_ENV = {"PYTHONPATH": str(ROOT)}


@dataclass(frozen=True)
class Target:
    """A running gateway, to which the load is sent."""

    kind: str
    port: int
    process: Process | None  # A direct run has none.
    engine: Engine

    def verify(self, recording: client.Recording) -> Reply:
        """Returns the recorded reply, or raises `Failed` if it is wrong for this kind of gateway."""
        return verify(recording, self.engine.format, splits=self.kind == THINKPROXY)

    async def ask(self, plan: Plan, request: bytes = b"") -> client.Recording:
        """Sends a request on a new connection, and records the reply. The default is the plan's own request."""
        async with client.connect(self.port) as connection:
            return await connection.send(request or client.request_for(plan), plan)

    def check_profile(self) -> None:
        """Raises `Failed` unless thinkproxy's log shows that one probe found everything working.

        A limited model may take other paths through the proxy, and a second probe would count in the figures.
        """
        if self.kind != THINKPROXY or not self.process:
            return
        log = self.process.output()
        for line in log.splitlines():
            if '"model_limited"' in line or '"probe_failed"' in line:
                raise Failed(f"found the engine lacking: {line}")
        if (probes := log.count('"model_probed"')) != 1:
            raise Failed(f"probed the model {probes} times, and should have done so once")


@contextlib.contextmanager
def paced_engine(dialect: str, format: str, parsers: str = "tools") -> Iterator[Engine]:
    """Runs the paced engine on the load's core. Its `parsers` are "none", "tools", or "both" with one for reasoning."""
    port = free_port()
    command = [sys.executable, "-m", "bench.load.engine", dialect, format, parsers, port]
    with running(command, port, LOAD_CORE, _OUR_ENV):
        yield Engine(dialect, format, port)


@contextlib.contextmanager
def started(gateway: Gateway, engine: Engine, redis: bool = False) -> Iterator[Target]:
    """Runs a gateway in front of the engine, and yields it once it has warmed up."""
    with contextlib.ExitStack() as stack:
        if gateway.kind == DIRECT:
            target = Target(DIRECT, engine.port, None, engine)
        else:
            port, folder = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            command = COMMANDS[gateway.kind](Launch(gateway, engine, port, folder))
            if redis:
                command += "--redis", stack.enter_context(_redis())
            env = THIRD_PARTY_ENV | stack.enter_context(_no_downloads()) if gateway.third_party else _OUR_ENV
            process = stack.enter_context(running(command, port, GATEWAY_CORE, env))
            process.check_loopback()
            target = Target(gateway.kind, port, process, engine)
        uvloop.run(asyncio.wait_for(_warm_up(target), 90))
        yield target


@contextlib.contextmanager
def _redis() -> Iterator[str]:
    """Runs Redis on the load's core, and yields its URL."""
    port = free_port()
    with running([install.redis_server(), "--bind", "127.0.0.1", "--port", port, "--save", ""], port, LOAD_CORE):
        yield f"redis://127.0.0.1:{port}"


@contextlib.contextmanager
def _no_downloads() -> Iterator[dict[str, str]]:
    """Yields variables that stop any download that no setting turned off.

    They name a local port as the HTTP proxy. That port is bound but does not listen, so it refuses every connection.
    """
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{closed.getsockname()[1]}")


async def _warm_up(target: Target) -> None:
    """Sends requests until ten replies have been right.

    The first ones may fail for up to 20 seconds, because the routers open their ports before they find the engine.
    """
    deadline, right = time.monotonic() + 20, 0
    while right < 10:
        try:
            target.verify(await target.ask(Plan(32)))
            right += 1
        except Failed:
            if right or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)
