"""Picks a model's format from the markers that were seen in its chat template and in its replies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from middleware.formats.schema import Format

_THINKING_TAG = r"<[^<>\s]*(?i:think|thought|reason)[^<>\s]*>|\[[A-Z_]*(?:THINK|THOUGHT|REASON)[A-Z_]*\]"
_NO_OPENER = re.compile(r"/|(?<![a-z])(no|non|off|end)(?![a-z])|nothink", re.IGNORECASE)
_ANY_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


@dataclass(slots=True)
class Sightings:
    """Holds the raw text that the probes have seen, with its special tokens.

    Nothing here comes from the model's name or from its vocabulary alone, since neither shows what the model writes.
    """

    outputs: list[str] = field(default_factory=list)  # the beginnings of replies
    tails: list[str] = field(default_factory=list)  # what the template writes after the user's question
    turns: list[str] = field(default_factory=list)  # how the template writes an earlier turn of the model's
    prompts: list[str] = field(default_factory=list)  # whole prompts, with any instructions on how to think
    thoughts: list[tuple[str, str]] = field(default_factory=list)  # the text before and after earlier thinking


@dataclass(frozen=True, slots=True)
class Recognition:
    """Says which format was recognised, if any, and why."""

    format: Format | None
    grounds: str  # the reason, in words for an operator
    alternatives: tuple[str, ...] = ()  # other formats that have the same markers and fit equally well
    unclosed: bool = False  # an unknown opener was seen, and a longer reply might show its closer


def recognise(catalogue: Sequence[Format], seen: Sightings) -> Recognition:
    """Returns the format that best fits what was seen. A tie goes to the earlier entry of the catalogue.

    If the model uses a pair of thinking tags that no entry has, a format is made up for that pair.
    """
    scored = [(score, format) for format in catalogue if any(score := _score(format, seen))]
    if not scored or not any(max(score for score, _ in scored)[:2]):
        # An unknown tag that the model is seen to use is better proof than a known one that the prompt only mentions.
        start = _unknown_opener(seen)
        if start and (end := _closer_of(start, seen)):
            inferred = Format(name="inferred", start=(start,), end=(end,), tool_start=("<tool_call>",))
            return Recognition(inferred, "tags that are not in the catalogue")
        if not scored:
            return Recognition(None, "no marker in the template or in a reply", unclosed=start is not None)
    best = max(score for score, _ in scored)
    first, *others = (format for score, format in scored if score == best)
    grounds = "markers in a reply" if best[0] else "markers in the chat template"
    return Recognition(first, grounds, tuple(format.name for format in others if _same_tags(format, first)))


def shows(format: Format, seen: Sightings) -> bool:
    """Whether anything that was seen is a sign of `format`."""
    return any(_score(format, seen))


def ends_in_thinking(format: Format, text: str) -> bool:
    """Whether the end of `text` is inside the thinking."""

    def last(markers: Sequence[str]) -> int:
        return max((text.rfind(marker) for marker in markers), default=-1)

    if not format.routed:
        return last(format.start) > last(format.end)
    header = text[last(format.message_end) + 1 :]
    return any(route.to == "thinking" and route.match.search(header) for route in format.routes)


def _score(format: Format, seen: Sightings) -> tuple[int, int, int]:
    """Rates how well `format` fits what was seen, as three numbers that are compared in order.

    They say whether a reply is in this format, whether the template writes it, and how many kinds of its markers occur.
    """
    everywhere = [*seen.outputs, *seen.tails, *seen.turns, *seen.prompts]
    if format.routed:
        kinds = [(marker,) for marker in format.message_start] + [format.header_end, format.message_end]
        if not (_occurs(format.message_start, seen.tails + seen.outputs) and _occurs(format.header_end, everywhere)):
            return 0, 0, 0
        return _occurs(format.header_end, seen.outputs), 1, sum(_occurs(kind, everywhere) for kind in kinds)

    # A closer without an opener is a sign only if it is a tag. Any model might write a closer that is a phrase.
    closers = tuple(marker for marker in format.end if " " not in marker)
    openers = tuple(marker.strip() for marker in format.start)
    delimiters = format.start + closers
    if not _occurs(delimiters, everywhere):
        return 0, 0, 0
    written = any(output.lstrip().startswith(openers) for output in seen.outputs) or _occurs(closers, seen.outputs)
    kinds = [format.start, format.end, format.answer_start]
    return written, _occurs(delimiters, seen.tails + seen.turns), sum(_occurs(kind, everywhere) for kind in kinds)


def _occurs(markers: Sequence[str], texts: Sequence[str]) -> bool:
    return any(marker in text for marker in markers for text in texts)


def _same_tags(one: Format, other: Format) -> bool:
    return all(getattr(one, key) == getattr(other, key) for key in ("start", "end", "answer_start", "header_end"))


def _unknown_opener(seen: Sightings) -> str | None:
    """Returns a tag whose name speaks of thinking, if one was seen where an opener would stand."""
    openings = [
        *(re.match(rf"\s*({_THINKING_TAG})", output) for output in seen.outputs),
        *(re.search(rf"({_THINKING_TAG})\s*(?:(?:{_THINKING_TAG})\s*)?\Z", tail) for tail in seen.tails),
        *(re.search(rf"({_THINKING_TAG})\s*\Z", before) for before, _ in seen.thoughts),
    ]
    return next((found[1] for found in openings if found and not _NO_OPENER.search(found[1])), None)


def _closer_of(start: str, seen: Sightings) -> str | None:
    """Returns the tag that was seen to close the unknown opener `start`, if there is one."""
    closings = [
        *(re.match(rf"\s*({_ANY_TAG})", after) for before, after in seen.thoughts if before.rstrip().endswith(start)),
        *(re.search(rf"{re.escape(start)}\s*({_ANY_TAG})", text) for text in seen.tails + seen.turns),
        *(re.search(rf"({_THINKING_TAG})", output.lstrip().removeprefix(start)) for output in seen.outputs),
    ]
    return next((found[1] for found in closings if found and found[1] != start), None)
