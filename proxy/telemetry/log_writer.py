"""Writes the log's lines from a thread, so that a log that blocks, closes or fills up costs only lines."""

import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable

MAX_LINE = 4096  # Linux keeps a write of this many bytes to a pipe apart from other processes' writes
_BACKLOG_BYTES = 4 << 20
_GATHER_SECONDS = 0.005  # lines gather this long between writes, since each turn of the thread interrupts the loop
_RETRY_SECONDS = 1


class LogWriter:
    """Queues lines for a file descriptor, and drops those that do not fit the queue or cannot be written.

    `on_drop` is told of each loss. `describe_loss` returns the line that reports losses once writing works again.
    """

    def __init__(self, descriptor: int, on_drop: Callable[[int], None], describe_loss: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._on_drop = on_drop
        self._describe_loss = describe_loss
        self._lines: deque[bytes] = deque()
        self._backlog = 0  # the bytes that are queued or being written
        self._unreported = 0  # the dropped lines that the log has not been told of
        self._inside_line = False  # the last write stopped in the middle of a line
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Starts the thread, unless it runs already."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="log", daemon=True)
            self._thread.start()

    def put(self, line: bytes) -> None:
        """Queues a line that ends with a newline. It never waits for the log."""
        with self._changed:
            if self._backlog + len(line) > _BACKLOG_BYTES:
                self._drop(1)
                return
            self._lines.append(line)
            self._backlog += len(line)
            self._changed.notify_all()

    def flush(self, seconds: float = 1) -> None:
        """Waits until the queue is empty, but no longer than `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, seconds)

    def _drop(self, count: int) -> None:
        with self._changed:
            self._unreported += count
            self._on_drop(count)

    def _run(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # a signal that the main thread holds back must not arrive here
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines, _RETRY_SECONDS if self._unreported else None)
                lines, self._lines = self._lines, deque()
            while lines:
                batch = _take_batch(lines)
                if lost := self._write(batch):
                    self._drop(lost)
                with self._changed:
                    self._backlog -= len(batch)
                    self._changed.notify_all()
            if (count := self._unreported) and not self._write(self._describe_loss(count)):
                with self._changed:
                    self._unreported -= count
            time.sleep(_GATHER_SECONDS)

    def _write(self, lines: bytes) -> int:
        """Writes lines, and returns how many of them were lost. A line that was cut short is ended first."""
        if self._inside_line and self._send(b"\n"):
            return lines.count(b"\n")
        unsent = self._send(lines)
        self._inside_line = len(unsent) < len(lines) and not lines.endswith(b"\n", 0, len(lines) - len(unsent))
        return unsent.count(b"\n")

    def _send(self, data: bytes) -> bytes:
        """Writes bytes, waiting as long as it takes, and returns those that an error left unwritten."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return data


def _take_batch(lines: deque[bytes]) -> bytes:
    """Takes as many whole lines as one write keeps together."""
    batch = lines.popleft()
    while lines and len(batch) + len(lines[0]) <= MAX_LINE:
        batch += lines.popleft()
    return batch
