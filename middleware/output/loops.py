"""Finds thinking that repeats itself, by how well its latest text compresses.

Models rarely repeat themselves token for token, so a search for exact cycles misses most loops. It also stops the grids
and move lists of sound thinking. docs/loops.md has the measurements behind these numbers.
"""

import zlib

WINDOW = 16 * 1024  # the bytes of thinking that one check looks at
INTERVAL = 2 * 1024  # the bytes between two checks
THRESHOLD = 0.1  # a window that compresses to less than this share of its size repeats itself


def compressed_share(thought: bytes | bytearray, end: int) -> float:
    """Returns the share of its size to which the window that ends at byte `end` compresses."""
    return len(zlib.compress(thought[end - WINDOW : end])) / WINDOW


class LoopWatch:
    """Follows a choice's thinking, which is a loop once two checks in a row have found repetition.

    The checks fall at fixed places in the text, so their results do not depend on how it was divided into steps or
    legs. The first of the two also warns the fast lane, which would otherwise run past the second.
    """

    def __init__(self, thought: bytearray) -> None:
        """`thought` is the choice's own, and grows. If it has text already, the last two checks are made again."""
        self._thought = thought
        self._next = max((len(thought) // INTERVAL - 1) * INTERVAL, WINDOW)
        self._hits = 0

    @property
    def suspects_loop(self) -> bool:
        return self._hits_in_a_row() > 0

    @property
    def sees_loop(self) -> bool:
        return self._hits_in_a_row() > 1

    def _hits_in_a_row(self) -> int:
        while self._next <= len(self._thought):
            self._hits = self._hits + 1 if compressed_share(self._thought, self._next) < THRESHOLD else 0
            self._next += INTERVAL
        return self._hits
