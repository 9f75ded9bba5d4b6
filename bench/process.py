"""Starts a program on one core, reads what it uses, and stops it. Linux only."""

import contextlib
import ipaddress
import os
import resource
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_CORES = sorted(os.sched_getaffinity(0))
LOAD_CORE, GATEWAY_CORE = _CORES[0], _CORES[-1]


class Failed(Exception):
    """Why there is no figure."""


def prepare() -> None:
    """Moves this process to the load's core, and allows it and its children two sockets a stream."""
    os.sched_setaffinity(0, {LOAD_CORE})
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (32_768, max(hard, 32_768)))
    except ValueError:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are stopped too


def most_streams() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 100


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Process:
    """A program and its children."""

    def __init__(self, child: subprocess.Popen[bytes], log: Path) -> None:
        self._child, self._log = child, log

    def check_alive(self) -> None:
        if self._child.poll() is not None:
            raise Failed(f"exited with {self._child.returncode}: {self._log.read_text(errors='replace')[-300:]}")

    def cpu(self) -> float:
        """Seconds, from the scheduler's own count. Unlike schedstat, this clock keeps threads that have ended."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids())  # the id that clock_getcpuclockid makes

    def rss(self) -> int:
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self._pids())
        return pages * resource.getpagesize()

    def sockets(self) -> set[str]:
        links = set()
        for pid in self._pids():
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    links.add(os.readlink(file))
        return {link[8:-1] for link in links if link.startswith("socket:[")}

    def check_loopback(self) -> None:
        inodes = self.sockets()
        for table in filter(Path.exists, (Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6"))):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if row[9] in inodes and not (address := _address(row[1])).is_loopback:
                    raise Failed(f"has a socket on {address}, which is not loopback")

    def _pids(self) -> list[int]:
        self.check_alive()
        pids = [self._child.pid]
        for pid in pids:
            for file in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(FileNotFoundError):
                    pids += map(int, file.read_text().split())
        return pids


def _address(field: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    words = struct.iter_unpack("=I", bytes.fromhex(field.partition(":")[0]))
    address = ipaddress.ip_address(b"".join(struct.pack(">I", word) for (word,) in words))
    return getattr(address, "ipv4_mapped", None) or address


@contextlib.contextmanager
def running(command: Sequence[object], port: int, core: int, env: dict[str, str] | None = None) -> Iterator[Process]:
    """Yields once the port is open. The program gets an empty home, and none of the caller's keys or settings."""
    with tempfile.TemporaryDirectory(prefix="bench-") as home, Path(home, "log").open("wb") as log:
        child = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            cwd=home,
            env={"PATH": os.environ["PATH"], "HOME": home, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process = Process(child, Path(log.name))
            _wait_for(port, process)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _wait_for(port: int, process: Process) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        process.check_alive()
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise Failed("did not open its port")
