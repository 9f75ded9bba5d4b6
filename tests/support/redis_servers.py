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


class SlotMove:
    """Moves the slot of a key to another node of a cluster, in the steps that `redis-cli --cluster reshard` takes."""

    def __init__(self, nodes, key):
        self.nodes, self.slot = nodes, nodes[0].client.execute_command("CLUSTER", "KEYSLOT", key)
        self.source = next(node for node in nodes if self._keys(node, 1))
        self.target = nodes[(nodes.index(self.source) + 1) % len(nodes)]

    def begin(self):
        self._set(self.target, "IMPORTING", self.source)
        self._set(self.source, "MIGRATING", self.target)

    def move_keys(self, count):
        """Returns whether any key was left. This fails with BUSYKEY if a script has written on the target."""
        if keys := self._keys(self.source, count):
            self.source.client.migrate("127.0.0.1", self.target.port, keys, 0, 5000)
        return bool(keys)

    def finish(self):
        while self.move_keys(100):
            pass
        for node in dict.fromkeys([self.target, self.source, *self.nodes]):
            self._set(node, "NODE", self.target)

    def _keys(self, node, count):
        return node.client.execute_command("CLUSTER", "GETKEYSINSLOT", self.slot, count)

    def _set(self, node, state, other):
        node.client.execute_command(
            "CLUSTER", "SETSLOT", self.slot, state, other.client.execute_command("CLUSTER", "MYID")
        )


def load_stored(redis, name):
    """Fills Redis from a file in `stored`, which holds records as a release wrote them."""
    for key, value in json.loads((STORED / name).read_text()).items():
        if isinstance(value, list):
            redis.client.zadd(key, dict.fromkeys(value, 0))
        else:
            redis.client.hset(key, mapping=value) if isinstance(value, dict) else redis.client.set(key, value)
