"""A Redis, two proxy processes and two scripted engines, which are repaired after each fault and used again."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import aiohttp

from tests.faults.engine import FaultyEngine
from tests.support.harness import CHAT, COMMAND, DIALECTS, bearer, chat_body, until
from tests.support.redis_servers import redis_server


class Log:
    """Reads a proxy's log from a named pipe, so that the reader can stall, leave and come back."""

    def __init__(self, path):
        os.mkfifo(path)
        self.path, self.lines = path, []
        self._reader, self._rest = None, b""
        self.read_on()

    def read_on(self):
        if self._reader is None:
            # A pipe that its reader holds open for writing too never reports an end.
            self._reader = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._reader, self._read)

    def stall(self):
        """Stops reading and fills the pipe, so that the proxy's very next line has no room."""
        asyncio.get_running_loop().remove_reader(self._reader)
        for size in (4096, 1):
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(self._reader, bytes(size))

    def close(self):
        if self._reader is not None:
            asyncio.get_running_loop().remove_reader(self._reader)
            os.close(self._reader)
            self._reader = None

    def _read(self):
        *whole, self._rest = (self._rest + os.read(self._reader, 1 << 20).replace(b"\0", b"")).split(b"\n")
        for line in filter(None, whole):
            try:
                self.lines.append(json.loads(line))
            except ValueError:
                self.lines.append({"event": "not_json", "line": line[:300]})


class Replica:
    """`thinkproxy serve` in a process of its own."""

    def __init__(self, flags, log):
        self.log, self._flags = log, flags
        self.process = self.url = None

    async def start(self):
        self.log.lines.clear()
        stderr = os.open(self.log.path, os.O_WRONLY)
        self.process = await asyncio.create_subprocess_exec(
            COMMAND, "serve", "--port", "0", *self._flags, stderr=stderr
        )
        os.close(stderr)
        await until(self._listening, 120)
        self.url = self._listening()

    def _listening(self):
        return next((line["url"] for line in self.log.lines if line["event"] == "listening"), None)

    async def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()


class Deployment:
    """Its number decides the engines' dialects and who parses, so a run with eight has the main combinations."""

    def __init__(self, number, seed):
        self.asks = {}
        self.engine_parses_calls, self.holds_calls = number % 2 == 1, number % 8 in (3, 6)
        dialects = [DIALECTS, ["vllm"] * 2, ["sglang"] * 2][number % 3]
        options = {"tool_parser": self.engine_parses_calls, "reasoning_parser": number % 8 in (1, 2, 6, 7)}
        self.engines = [
            FaultyEngine(dialect, self.asks, f"{seed} {number} {n}", delay=0.004, step=[1, 4, 2, 9, 3, 6, 5], **options)
            for n, dialect in enumerate(dialects)
        ]
        traits = [name for name, on in {**options, "hold_tool_calls": self.holds_calls}.items() if on]
        self.description = "+".join([*dialects, *traits])

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            self.redis = stack.enter_context(redis_server())
            flags = ["--redis", self.redis.url, "--redis-timeout", "1", "--heartbeat", "1"]
            # Records soon expire, or the oversized ones would add up to gigabytes.
            flags += ["--stream-ttl", "60", "--state-ttl", "60", *["--hold-tool-calls"] * self.holds_calls]
            for engine in self.engines:
                flags += "--backend", (await stack.enter_async_context(engine)).url
            self.replicas = [Replica(flags, Log(Path(folder, name))) for name in "ab"]
            for replica in self.replicas:
                stack.callback(replica.log.close)
                stack.push_async_callback(replica.kill)
            session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
            self.session = await stack.enter_async_context(session)
            await asyncio.gather(*map(self._start, self.replicas))
            yield self

    async def repair(self):
        """Undoes every fault, and waits until both proxies reach Redis. What they have learnt of the engines stays."""
        self.asks.clear()
        for engine in self.engines:
            await engine.recover()
        for replica in self.replicas:
            replica.log.read_on()
            replica.log.lines.clear()
            if replica.process.returncode is None:
                replica.process.send_signal(signal.SIGCONT)
            else:
                await self._start(replica)
            await self._wait_for_redis(replica)

    async def _start(self, replica):
        await replica.start()
        async with self.session.post(replica.url + CHAT, json=chat_body()) as response:
            assert response.status == 200, await response.text()

    async def _wait_for_redis(self, replica):
        async with asyncio.timeout(60):
            while True:
                async with self.session.get(f"{replica.url}/v1/streams/{0:032}", headers=bearer("key")) as response:
                    if response.status == 404:
                        return
                await asyncio.sleep(0.1)
