"""What flows through the core: an engine's steps are split into spans, which are grouped into deltas."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum

from middleware.types import Json


class Evidence(StrEnum):
    """What an engine's stream offers for telling a marker from text."""

    IDS = "ids"
    COUNTS = "counts"
    TEXT = "text"
    ENGINE = "engine"


class Channel(Enum):
    THINKING = "thinking"
    ANSWER = "answer"
    TOOL = "tool_call"
    MARKUP = "markup"  # markers and headers, which belong to neither side


@dataclass(slots=True)
class Step:
    """What one choice gained in one engine event."""

    index: int = 0
    text: str = ""
    tokens: int = 0
    ids: Sequence[int] | None = None
    thinking: str = ""  # only from an engine that splits by itself
    tool_calls: list[Json] | None = None
    logprobs: list[Json] | None = None
    finish: str | None = None
    end_of_turn: bool = False  # the choice's last token is a stop token
    stop_token: int | None = None  # that token, if the engine names it
    cut: bool = False  # the proxy wrote this step, to end the thinking
    events: int = 0  # if the fast lane has joined several of the engine's events into this step, how many
    choice_fields: Json = field(default_factory=dict)  # fields that we only pass on
    delta_fields: Json = field(default_factory=dict)


@dataclass(slots=True)
class Span:
    """Text, tokens or both that belong to one channel. Each of the two arrives in its own order."""

    channel: Channel
    text: str = ""
    tokens: int = 0
    padding: bool = False  # newlines that touch a marker
    tool: str | None = None  # a call to this tool begins here


@dataclass(slots=True)
class Delta:
    """One chunk's worth of one choice, in no particular wire format."""

    index: int
    thinking: bool = False
    text: str = ""
    ids: list[int] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    finish: str | None = None
    choice_fields: Json = field(default_factory=dict)
    delta_fields: Json = field(default_factory=dict)


def logprob_entry(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode())}
