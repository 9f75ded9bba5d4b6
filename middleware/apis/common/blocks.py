"""Turns a choice's parts into blocks, of which only one is open at a time.

Parts do not keep that rule, since an engine's tool parser may interleave its calls, and send a call's name in pieces.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import orjson

from middleware.calls.history import is_json_object
from middleware.events import ChoiceEnd, Event, Part, PartDelta, PartEnd, PartKind, PartStart, StepEnd, Tokens
from middleware.packed import encoded
from middleware.types import Json


@dataclass(slots=True, eq=False)
class Block:
    """Holds a part with all its text so far."""

    part: Part
    index: int = 0  # its position in the reply, which it gets when it opens
    pieces: list[str] = field(default_factory=list)
    logprobs: list[orjson.Fragment] = field(default_factory=list)
    blank: bool = True  # it has only whitespace
    ended: bool = False
    last: bool = False  # it has closed, and no block follows it
    whole: bool | None = None  # whether a call's arguments are complete, if that was checked since they last grew
    pieces_given: int = 0
    logprobs_given: int = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def has_news(self) -> bool:
        """Whether it has text or logprobs that no change has given yet. A token may have a logprob and no text."""
        return self.pieces_given < len(self.pieces) or self.logprobs_given < len(self.logprobs)


class Action(Enum):
    OPEN = "open"
    GROW = "grow"
    CLOSE = "close"


class Change(NamedTuple):
    """Says what an encoder is to write about a block."""

    action: Action
    block: Block
    text: str = ""
    logprobs: tuple[orjson.Fragment, ...] = ()


class Blocks:
    """Takes events and gives changes.

    A block opens once it has some text, and the whitespace that a parser leaves around calls makes none. A block closes
    when the next one opens or the choice ends, so that a heartbeat always has a block to add nothing to.
    """

    def __init__(self, *, keep_blank: bool) -> None:
        self.opened: list[Block] = []
        self.current: Block | None = None
        self.ending: ChoiceEnd | None = None
        self._keep_blank = keep_blank
        self._waiting: deque[Block] = deque()
        self._by_part: dict[Part, Block] = {}
        self._latest: Block | None = None

    @property
    def has_waiting(self) -> bool:
        """Whether a part has begun whose block is not open yet."""
        return bool(self._waiting)

    def take(self, event: Event) -> list[Change]:
        """Notes an event. The changes come at the end of its step, when the step's logprobs are known too."""
        match event:
            case PartDelta(part, text) if text:
                block = self._by_part[part]
                block.pieces.append(text)
                block.blank, block.whole = block.blank and text.isspace(), None
            case StepEnd():
                return list(self._changes())
            case PartStart(part):
                self._latest = self._by_part[part] = Block(part)
                self._waiting.append(self._latest)
            case PartEnd(part):
                self._by_part[part].ended = True
            case Tokens(private=False) if self._latest and self._latest.part.kind is PartKind.TEXT:
                self._latest.logprobs += (encoded(_with_bytes(entry)) for entry in event.logprobs)
            case ChoiceEnd():
                self.ending = event
        return []

    def _changes(self) -> Iterator[Change]:
        while True:
            if (block := self.current) and block.has_news:
                text, logprobs = "".join(block.pieces[block.pieces_given :]), block.logprobs[block.logprobs_given :]
                block.pieces_given, block.logprobs_given = len(block.pieces), len(block.logprobs)
                yield Change(Action.GROW, block, text, tuple(logprobs))
            following = self._next_to_open()
            if block and (_is_complete(block) if following else self.ending):
                self.current, block.last = None, following is None
                yield Change(Action.CLOSE, block)
            if self.current or not following:
                return
            self.current, following.index = self._waiting.popleft(), len(self.opened)
            self.opened.append(following)
            yield Change(Action.OPEN, following)

    def _next_to_open(self) -> Block | None:
        """Returns the first waiting block if it is ready, and drops any before it that have ended with no text."""
        while self._waiting:
            block = self._waiting[0]
            if block.part.kind is PartKind.TOOL_CALL:  # a call's name cannot be sent once its block has opened
                return block if block.ended or (block.part.tool and not block.blank) else None
            if self._keep_blank or not block.blank:
                return block
            if not block.ended:
                return None
            self._waiting.popleft()
        return None


def _is_complete(block: Block) -> bool:
    """Whether a block can gain no more. An engine's call ends only with its choice, but its JSON shows it sooner."""
    if not block.ended and block.whole is None:
        block.whole = block.part.kind is PartKind.TOOL_CALL and is_json_object(block.text)
    return block.ended or bool(block.whole)


def _with_bytes(logprob: Json) -> Json:
    """Returns a logprob with its `bytes`, which the Responses API requires and an engine may leave out."""

    def filled(entry: Json) -> Json:
        return {**entry, "bytes": entry.get("bytes") or list((entry.get("token") or "").encode())}

    return {**filled(logprob), "top_logprobs": list(map(filled, logprob.get("top_logprobs") or ()))}
