"""Seeded random faults under running requests. `python -m tests.faults` runs them."""

from tests.faults.rambling import (
    KEY,
    LETTERS,
    RAMBLE,
    THOUGHT,
    VARIANTS,
    Reader,
    SteeredEngine,
    answer_to,
    check,
    ramble,
    rambler,
)

__all__ = [
    "KEY",
    "LETTERS",
    "RAMBLE",
    "THOUGHT",
    "VARIANTS",
    "Reader",
    "SteeredEngine",
    "answer_to",
    "check",
    "ramble",
    "rambler",
]
