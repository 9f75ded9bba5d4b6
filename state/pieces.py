"""Divides a large final report into pieces that the store can take without holding other callers up."""

from dataclasses import replace

from state.store import ENTRY_BYTES, Report

PIECE_BYTES = 1 << 20
_THOUGHT_BYTES = 8 << 20  # a thought cannot be divided, so a longer one is not stored
_REPORT_BYTES = 16 << 20  # the most thinking that one request stores, or it could evict all its caller's other turns


def size_of(report: Report) -> int:
    """Returns about what a report takes to hold or to send."""
    return ENTRY_BYTES * (1 + len(report.thoughtless)) + sum(map(_size, report.thoughts.values()))


def divided(report: Report) -> tuple[Report, list[Report]]:
    """Returns a report without its thoughts, and pieces that hold those of them that are within the limits.

    The pieces have the number 0, so they count for nothing in their session.
    """
    pieces, left_out, room, total = list[Report](), [], 0, 0
    for turn, thought in report.thoughts.items():
        size = _size(thought)
        if size > _THOUGHT_BYTES or total + size > _REPORT_BYTES:
            left_out.append(turn)
            continue
        if size > room:
            pieces.append(replace(report, thoughts={}, thoughtless=[], number=0))
            room = PIECE_BYTES
        pieces[-1].thoughts[turn] = thought
        room, total = room - size, total + size
    return replace(report, thoughts={}, thoughtless=report.thoughtless + left_out), pieces


def without_thoughts(report: Report) -> Report:
    """Returns a report that stores no thinking. Another thought that is stored for its turns becomes ambiguous."""
    return replace(report, thoughts={}, thoughtless=[*report.thoughtless, *report.thoughts])


def _size(thought: str) -> int:
    """Accepts any text, since it runs in the request's own task."""
    return ENTRY_BYTES + (len(thought) if thought.isascii() else len(thought.encode(errors="replace")))
