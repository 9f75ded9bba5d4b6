"""Tells whether file descriptors are running out, and keeps a few for that time."""

import contextlib
import os

_SPARE = 16


class Reserve:
    """Holds descriptors open, in order to give them up when no other can be had."""

    def __init__(self) -> None:
        self._held: list[int] = []

    def fill(self) -> bool:
        """Takes as many as are missing and can be had, and returns whether that filled it."""
        with contextlib.suppress(OSError):
            while len(self._held) < _SPARE:
                self._held.append(os.open(os.devnull, os.O_RDONLY))
        return len(self._held) == _SPARE

    def free_one(self) -> bool:
        """Closes one descriptor, and returns whether there was one."""
        if not self._held:
            return False
        os.close(self._held.pop())
        return True

    def close(self) -> None:
        while self.free_one():
            pass


def are_scarce() -> bool:
    """Whether this process can open only a few more descriptors."""
    with contextlib.closing(Reserve()) as trial:
        return not trial.fill()
