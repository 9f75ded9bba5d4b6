"""Defines what the core reads and works on: an engine's steps, and the spans that the splitter cuts them into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from middleware.events import FinishReason
from middleware.types import Json


class Evidence(StrEnum):
    """Says what an engine's stream offers for telling a marker from ordinary text."""

    IDS = "ids"  # each step has its token ids
    COUNTS = "counts"  # each step says how many tokens it has
    TEXT = "text"  # a step has only text
    ENGINE = "engine"  # the engine's own parser has split the text


class Channel(StrEnum):
    """Says where a piece of raw output belongs."""

    THINKING = "thinking"
    ANSWER = "answer"
    TOOL = "tool_call"
    MARKUP = "markup"  # markers and headers, which belong to neither side


@dataclass(slots=True)
class CallFragment:
    """Holds one piece of a tool call that the engine's tool parser has sent."""

    index: int | None  # a whole reply numbers no calls, so each of its fragments is a new one
    id: str
    name: str
    arguments: str
    fields: Json  # the piece as it came, which Chat clients get and journals store

    @classmethod
    def from_fields(cls, fields: Json) -> Self:
        function = fields.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        return cls(fields.get("index"), fields.get("id") or "", name, arguments, fields)


@dataclass(slots=True)
class Step:
    """Holds what one choice gained in one engine chunk."""

    index: int = 0
    text: str = ""
    tokens: int = 0
    ids: Sequence[int] | None = None
    thinking: str = ""  # only an engine that splits by itself fills this
    tool_calls: list[CallFragment] | None = None
    logprobs: list[Json] | None = None
    finish: FinishReason | None = None
    end_of_turn: bool = False  # the choice's last token is a stop token
    stop_token: int | None = None  # that token, if the engine names it
    stop_string: str | None = None  # the string that ended the choice, if any did
    cut: bool = False  # the proxy wrote this step, to end the thinking
    inserted: bool = False  # the proxy wrote this step's tokens, for any reason
    chunks: int = 0  # how many engine chunks the fast lane has joined into this step
    choice_fields: Json = field(default_factory=dict)  # these two hold the fields that the proxy only passes on
    delta_fields: Json = field(default_factory=dict)


@dataclass(slots=True)
class Span:
    """Holds text, tokens or both that belong to one channel.

    Text comes in its order and tokens in theirs, but a token may come before or after its own text.
    """

    channel: Channel
    text: str = ""
    tokens: int = 0
    padding: bool = False  # the text is newlines that touch a marker
    tool: str | None = None  # a call to this tool begins here
    call_id: str = ""  # that call's id, if the syntax needs a special form
    broken: bool = False  # the call that was begun has turned out to be malformed, and ends here

    @property
    def begins_answer(self) -> bool:
        """Whether the span shows that the model has answered, with visible text or a call."""
        return self.channel is not Channel.THINKING and bool(self.tool or self.text.strip())


def logprob_entry(token: str, logprob: float | None) -> Json:
    return {"token": token, "logprob": logprob, "bytes": list(token.encode())}
