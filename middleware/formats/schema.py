"""Defines the schema of a reasoning format. A format is only data, which `table.py` compiles into states.

A *marker* is a string that gives the output its structure, such as the opener and the closer of the thinking. A *tag*
is a part of a marker that a vocabulary may hold as one token. The marker `</think>` is one tag, while
`<|open|>think<|sep|>` has two tags with ordinary text between them.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Marker = Annotated[str, Field(min_length=1, max_length=128)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Markers = Annotated[tuple[Marker, ...], OneOrMore]

# Matches the tags in a marker.
TAG_IN_MARKER = re.compile(r"<[^<>\n]+>|\[[^\[\]\s]+\]|◁[^▷]+▷")


class Route(BaseModel):
    """Sends a message to the thinking, the answer or a tool call, if its header matches a pattern."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    match: re.Pattern[str]
    to: Literal["thinking", "answer", "tool"]

    @model_validator(mode="after")
    def _tool_has_a_name(self) -> Self:
        if self.to == "tool" and "name" not in self.match.groupindex:
            raise ValueError("a route to a tool needs a (?P<name>...) group")
        return self


class Format(BaseModel):
    """Describes how one model family marks its thinking. docs/formats.md explains each key.

    A format has one of two shapes. A *delimited* format puts the thinking between `start` and `end`. In a *routed*
    format, which has `header_end`, the output is a series of messages, and each one's header says what it holds.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    aliases: tuple[str, ...] = ()

    start: Markers = ()
    end: Markers = ()
    tool_start: Markers = ()
    answer_start: Markers = ()
    answer_end: Markers = ()
    reopen: bool = False

    message_start: Markers = ()
    header_end: Markers = ()
    message_end: Markers = ()
    header: re.Pattern[str] = re.compile(r".*", re.DOTALL)
    routes: tuple[Route, ...] = ()

    tokens: Markers = ()
    ids: dict[Marker, int] = {}
    spelled: bool = False
    engine_only: bool = False
    handover: Marker | None = None
    tool_handover: Marker | None = None
    efforts: tuple[Literal["minimal", "low", "medium", "high", "xhigh", "max"], ...] = ()

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if self.routed:
            if self.start or self.end or not (self.message_end and self.routes and self.handover):
                raise ValueError("`header_end` goes with `message_end`, `routes` and `handover`, not `start` or `end`")
        elif not (self.start and self.end):
            raise ValueError("a format needs `start` and `end`, or `header_end`")
        elif set(self.start) & set(self.end):
            raise ValueError("`start` and `end` must differ")
        if not all(marker.strip() for marker in self.markers):
            raise ValueError("a marker cannot be only whitespace")
        return self

    @property
    def routed(self) -> bool:
        """Whether the output is a series of messages with headers."""
        return bool(self.header_end)

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the markers of every kind."""
        delimiters = self.start + self.end + self.tool_start + self.answer_start + self.answer_end
        return delimiters + self.message_start + self.header_end + self.message_end

    @property
    def tags(self) -> tuple[str, ...]:
        """Returns the strings to look up in a model's vocabulary."""
        return tuple(dict.fromkeys([*(tag for marker in self.markers for tag in tags_of(marker)), *self.tokens]))


def tags_of(marker: str) -> list[str]:
    """Returns the tags in a marker. A marker in which nothing looks like a tag may itself be one token."""
    return TAG_IN_MARKER.findall(marker) or [marker]
