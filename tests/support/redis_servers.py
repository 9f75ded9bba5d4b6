"""Real redis-server processes on loopback."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

STORED = Path(__file__).with_name("stored")


def program(name):
    return shutil.which(name) or str(Path.home() / ".cache/thinkproxy/redis/bin" / name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while True:
        with contextlib.suppress(redis.RedisError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, folder, lines, flags, password):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 1))
        config = Path(folder, "redis.conf")
        config.write_text("\n".join(["bind 127.0.0.1", f"port {self.port}", f"dir {folder}", *lines]))
        self._command = [program("redis-server"), config, *flags]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(self.client.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def stalled(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def redis_server(*lines, sentinel=False, password=None):
    lines = [*lines, *([] if sentinel else ['save ""']), *([f"requirepass {password}"] if password else [])]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, lines, ["--sentinel"] * sentinel, password)
        server.start()
        try:
            yield server
        finally:
            server.client.close()
            server.kill()


@contextlib.contextmanager
def redis_cluster():
    with contextlib.ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [stack.enter_context(redis_server("cluster-enabled yes", f"cluster-port {bus}")) for bus in buses]
        for n, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", n * 16384 // 3, (n + 1) * 16384 // 3 - 1)
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_for(lambda: all("cluster_state:ok" in str(n.client.execute_command("CLUSTER", "INFO")) for n in nodes))
        yield nodes


def load_stored(redis, name):
    """Fills Redis from a file in `stored`, which holds records as a release wrote them."""
    for key, value in json.loads((STORED / name).read_text()).items():
        if isinstance(value, list):
            redis.client.zadd(key, dict.fromkeys(value, 0))
        else:
            redis.client.hset(key, mapping=value) if isinstance(value, dict) else redis.client.set(key, value)
