"""Makes signals safe while a process starts and ends, when no event loop handles them.

It imports only the standard library, so that it can act before the slow imports.
"""

import contextlib
import os
import signal
from collections.abc import Iterator

STOP = (signal.SIGINT, signal.SIGTERM)
RELOAD = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()


def guard_start_up() -> None:
    """Keeps a reload waiting until it is released, and makes a stop end the process at once, as nothing is open yet."""
    hold(*RELOAD)
    for number in STOP:
        signal.signal(number, lambda *_: os._exit(0))
    release(*STOP)


def ignore_all() -> None:
    """Lets a process that is ending finish, with its own exit code."""
    for number in (*STOP, *RELOAD):
        signal.signal(number, signal.SIG_IGN)


def hold(*numbers: int) -> None:
    """Keeps signals waiting, in this thread and in the threads and processes that it starts."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Holds the proxy's signals within a block, so that a thread that starts there never gets one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if hasattr(signal, "pthread_sigmask") else set()
    hold(*STOP, *RELOAD)
    try:
        yield
    finally:
        release(*(number for number in (*STOP, *RELOAD) if number not in before))


def release(*numbers: int) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
