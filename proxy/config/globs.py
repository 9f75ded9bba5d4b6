"""Compares the globs by which entries of the config name their models."""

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


def _covers_one(own: str, part: str) -> bool:
    """Whether a part that matches one character matches everything that another part does."""
    return part != "*" and (own in ("?", part) or (_is_literal(part) and fnmatchcase(part, own)))


def _is_literal(part: str) -> bool:
    return len(part) == 1 and part not in "*?"
