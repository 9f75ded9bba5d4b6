"""Defines the events, which are typed facts about a reply that belong to no API's format.

A reply has one or more choices. A choice is a series of parts, which are numbered in the order in which the model
wrote them. An API's encoder turns these events into its own bytes. Fields named `extra` hold what an engine sent and
the proxy does not interpret. Only the Chat encoder reads them, since only Chat clients expect an engine's own fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Self

from middleware.errors import ApiError
from middleware.types import Json


class FinishReason(StrEnum):
    """Says why a choice ended. An engine may give a reason that is not listed here, and that keeps its name."""

    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    ABORT = "abort"
    REPETITION = "repetition"  # vLLM's `repetition_detection` has found a cycle

    @classmethod
    def _missing_(cls, value: object) -> Self:
        reason = str.__new__(cls, value)
        reason._name_, reason._value_ = "OTHER", str(value)
        return reason


@dataclass(slots=True)
class Usage:
    """Counts the tokens of a reply, or of one of its choices."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # these are part of the completion tokens
    cached_tokens: int | None = None  # these are part of the prompt tokens
    estimated: bool = False  # the reasoning tokens could not be counted exactly
    extra: Json = field(default_factory=dict)  # the engine's usage as it came, with any further details


class ThinkingEnd(StrEnum):
    """Says why a choice's thinking ended. Logs, replies and journals hold these values, so they must not change."""

    MODEL = "model"
    BUDGET = "budget"
    RESERVE = "reserve"
    LOOP = "loop"
    LENGTH = "length"
    END_OF_TURN = "end_of_turn"


@dataclass(frozen=True, slots=True)
class ThinkingReport:
    """Says what became of one choice's thinking. Positions count from zero, among the tokens that the client sees."""

    choice: int
    end: ThinkingEnd | None  # there is none if the model did not think
    budget: int | None
    thinking_tokens: int
    answer_start: int | None
    inserted: list[int]  # the positions of the tokens that the proxy wrote
    estimated: bool  # the count or a position may be wrong


class PartKind(Enum):
    """Says what a part holds."""

    THINKING = "thinking"
    TEXT = "text"
    TOOL_CALL = "tool_call"


@dataclass(slots=True, eq=False)
class Part:
    """Identifies one stretch of a choice's output. All the events of that stretch share this object."""

    choice: int
    number: int
    kind: PartKind
    # The rest describes a tool call. If an engine sends the id or the name late, they are completed here.
    call_index: int = 0
    call_id: str = ""
    tool: str = ""
    parsed_by_engine: bool = False


@dataclass(slots=True)
class Started:
    """An engine has begun to answer. This comes again if the request starts again before its first token."""

    prompt_tokens: int  # zero if the engine has not told yet
    may_think: bool  # the proxy splits this model's output


@dataclass(slots=True)
class EngineFields:
    """An engine's chunk had these top-level fields, such as its id and its fingerprint."""

    extra: Json


@dataclass(slots=True)
class PartStart:
    """A part has begun."""

    part: Part


@dataclass(slots=True)
class PartDelta:
    """A part has gained text. For a tool call, the text is more of its arguments."""

    part: Part
    text: str
    extra: Json | None = None  # the piece of a call as the engine's tool parser sent it


@dataclass(slots=True)
class PartEnd:
    """A part is complete, because the next one starts or its choice ends.

    A call that the engine parses ends only with its choice, since an engine may interleave several calls.
    """

    part: Part


@dataclass(slots=True)
class Tokens:
    """The client asked for ids or logprobs, and these are the next ones."""

    choice: int
    ids: list[int]
    logprobs: list[Json]
    private: bool = False  # they belong to the thinking or its markers, though they may follow text of the answer


@dataclass(slots=True)
class ChoiceEnd:
    """A choice has ended, and all its parts before it."""

    choice: int
    reason: FinishReason
    stop_string: str | None = None  # the one that ended the choice, if any did
    extra: Json = field(default_factory=dict)


@dataclass(slots=True)
class StepEnd:
    """All the events of one step have been given, so an API that sends a chunk for each step can send it now."""

    choice: int
    choice_extra: Json = field(default_factory=dict)
    delta_extra: Json = field(default_factory=dict)
    usage: Usage | None = None  # the choice's counts so far, if the client asked for them


@dataclass(slots=True)
class Ended:
    """Every choice has ended. This is the last event of a reply that succeeds."""

    usage: Usage
    reports: Sequence[ThinkingReport] = ()  # one for each choice, if the client asked for them


@dataclass(slots=True)
class Failed:
    """The reply cannot be completed, and it is too late for an HTTP status. This is its last event."""

    error: ApiError


Event = Started | EngineFields | PartStart | PartDelta | PartEnd | Tokens | ChoiceEnd | StepEnd | Ended | Failed
