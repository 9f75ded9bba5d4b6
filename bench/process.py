"""Starts a program on one core, reads what it uses, and stops it. This works only on Linux."""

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
    """A measurement gave no figures. The message says why."""


def prepare() -> None:
    """Moves this process to the load's core, and raises the limit on open files for it and its children.

    A gateway needs two sockets for each stream.
    """
    os.sched_setaffinity(0, {LOAD_CORE})
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (32_768, max(hard, 32_768)))
    except ValueError:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then unwinds, which stops the children too.


def most_streams() -> int:
    """Returns how many streams a gateway can hold open within the limit on open files."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 100


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port


class Process:
    """A running program. Each reading includes its child processes."""

    def __init__(self, child: subprocess.Popen[bytes], log: Path) -> None:
        self._child, self._log = child, log

    def check_alive(self) -> None:
        """Raises `Failed`, with the end of the program's output, if the program has exited."""
        if self._child.poll() is not None:
            raise Failed(f"exited with {self._child.returncode}: {self.output()[-300:]}")

    def output(self) -> str:
        """Returns all that the program has written to stdout and stderr."""
        return self._log.read_text(errors="replace")

    def cpu(self) -> float:
        """Returns the CPU time used so far, in seconds.

        It reads the process's CPU clock, which is the scheduler's own count. Unlike /proc's schedstat, that clock
        includes threads that have ended.
        """
        # `~pid << 3 | 2` is the id that clock_getcpuclockid(3) gives for a process's CPU clock.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids())

    def rss(self) -> int:
        """Returns the resident memory, in bytes."""
        pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in self._pids())
        return pages * resource.getpagesize()

    def sockets(self) -> set[str]:
        """Returns the inode numbers of the open sockets."""
        links = set()
        for pid in self._pids():
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    links.add(os.readlink(file))
        return {link[8:-1] for link in links if link.startswith("socket:[")}

    def check_loopback(self) -> None:
        """Raises `Failed` if any TCP or UDP socket is bound to an address other than loopback."""
        inodes = self.sockets()
        for table in filter(Path.exists, (Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6"))):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                if row[9] in inodes and not (address := _address(row[1])).is_loopback:
                    raise Failed(f"has a socket on {address}, which is not loopback")

    def _pids(self) -> list[int]:
        """Returns the ids of the process and of all its descendants."""
        self.check_alive()
        pids = [self._child.pid]
        for pid in pids:
            for file in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(FileNotFoundError):
                    pids += map(int, file.read_text().split())
        return pids


def _address(field: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parses an address from a table in /proc/net, which writes it as 32-bit words in the machine's byte order."""
    words = struct.iter_unpack("=I", bytes.fromhex(field.partition(":")[0]))
    address = ipaddress.ip_address(b"".join(struct.pack(">I", word) for (word,) in words))
    return getattr(address, "ipv4_mapped", None) or address


@contextlib.contextmanager
def running(command: Sequence[object], port: int, core: int, env: dict[str, str] | None = None) -> Iterator[Process]:
    """Runs a command on one core, yields once its port is open, and then kills it with its children.

    The program gets an empty home, and none of the caller's keys or settings.
    """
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
