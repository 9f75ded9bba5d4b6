"""Compares the globs by which entries of the config name their models."""

import itertools
import re
from fnmatch import fnmatchcase

_PART = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)  # a class of characters, or one character


def is_glob(pattern: str) -> bool:
    """Whether a pattern can match any name other than itself."""
    return not all(map(_is_literal, _PART.findall(pattern)))


def covers(wide: str, narrow: str) -> bool:
    """Whether `wide` is sure to match every name that `narrow` matches. In a doubtful case the answer is no."""
    parts = _PART.findall(narrow)
    reached = {0}  # how many of those parts the start of `wide` can stand for
    for own in _PART.findall(wide):
        if own == "*":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and _covers_one(own, parts[n])}
        if not reached:
            return False
    return len(parts) in reached


def overlap(one: str, other: str) -> bool:
    """Whether some name may match both globs. In a doubtful case the answer is yes."""
    left, right = _PART.findall(one), _PART.findall(other)
    reached = {(0, 0)}  # how many parts of each glob can stand for the same start of a name
    for m, n in itertools.product(range(len(left) + 1), range(len(right) + 1)):
        if (m, n) in reached:
            ahead = [*left[m : m + 1], *right[n : n + 1]]
            if "*" in ahead:
                reached |= {(m + 1, n), (m, n + 1)}
            elif len(ahead) == 2 and _overlap_in_one(*ahead):
                reached.add((m + 1, n + 1))
    return (len(left), len(right)) in reached


def _overlap_in_one(one: str, other: str) -> bool:
    """Whether two parts that each match one character may match the same one."""
    return not (_is_literal(one) or _is_literal(other)) or _covers_one(one, other) or _covers_one(other, one)


def _covers_one(own: str, part: str) -> bool:
    """Whether a part that matches one character matches everything that another part does."""
    return part != "*" and (own in ("?", part) or (_is_literal(part) and fnmatchcase(part, own)))


def _is_literal(part: str) -> bool:
    return len(part) == 1 and part not in "*?"
