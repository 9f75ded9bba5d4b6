"""Holds the part of an encoder that is the same for every API which streams blocks as named SSE events."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from orjson import Fragment

from middleware.apis.base import NOTHING_TO_SEND, Stencil
from middleware.apis.common.blocks import Action, Block, Blocks
from middleware.apis.report import report_field
from middleware.errors import ApiError
from middleware.events import (
    Ended,
    EngineFields,
    Event,
    Failed,
    FinishReason,
    PartDelta,
    PartKind,
    Started,
    Tokens,
    Usage,
)
from middleware.packed import to_json
from middleware.request.model import Request
from middleware.types import Json


def frame(event: Json) -> bytes:
    """Returns an SSE event whose name is its type. Anthropic's clients fail without that name."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))


class BlockEncoder(ABC):
    """Implements `Encoder`. A subclass says which of its API's events stand for each thing that can happen."""

    def __init__(self, request: Request, *, hide_thinking: bool) -> None:
        self._model = request.view.alias or request.model
        self._stream = request.stream
        self._hide_thinking = hide_thinking
        self._blocks = Blocks(keep_blank=request.view.exact_text)
        self._started = False
        self._report: Json = {}  # the field that reports on the thinking, once the reply has ended

    def encode(self, events: Sequence[Event]) -> bytes:
        written = self._translate(events)
        if self._stream:
            return self._frames(written)
        last = events[-1] if events else None
        return to_json(self._whole(last.usage)) if isinstance(last, Ended) else b""

    def absorb(self, events: Sequence[Event]) -> None:
        self._translate(events)

    def stencil(self, sample: Sequence[Event]) -> Stencil | None:
        part = next(event.part for event in sample if isinstance(event, PartDelta))
        if not self._stream:
            return NOTHING_TO_SEND
        if (block := self._blocks.current) is None or block.part is not part:
            return None  # the event that opens its block has yet to be sent
        if self._blocks.has_waiting:
            return None  # the block closes as soon as its call is complete
        if part.kind is PartKind.TEXT and any(isinstance(event, Tokens) and event.logprobs for event in sample):
            return None  # each of its logprobs is rewritten
        return NOTHING_TO_SEND if self._is_hidden(block) else self._stencil(block)

    def heartbeat(self, choice: int) -> bytes:
        return self._frames([*self._start_once(0), self._nothing_new()])

    def checkpoint(self) -> Json:
        return {"model": self._model}

    def restore(self, checkpoint: Json) -> None:
        self._model, self._started = checkpoint["model"], True

    @property
    def _cut_short(self) -> bool:
        """Whether the limit on tokens or vLLM's detection of a cycle has ended the choice, perhaps inside a call."""
        ending = self._blocks.ending
        return ending is not None and ending.reason in (FinishReason.LENGTH, FinishReason.REPETITION)

    def _is_hidden(self, block: Block) -> bool:
        return self._hide_thinking and block.part.kind is PartKind.THINKING

    def _translate(self, events: Sequence[Event]) -> list[Json]:
        written: list[Json] = []
        for event in events:
            match event:
                case EngineFields(extra):
                    if not self._model and isinstance(extra.get("model"), str):
                        self._model = extra["model"]
                case Started():
                    written += self._start_once(event.prompt_tokens)
                case Ended():
                    self._report = report_field(event.reports)
                    written += self._end(event.usage)
                case Failed():
                    written += self._fail(event.error)
                case _:
                    for action, block, text, logprobs in self._blocks.take(event):
                        if action is Action.OPEN:
                            written += self._open(block)
                        elif action is Action.CLOSE:
                            written += self._close(block)
                        elif not self._is_hidden(block):
                            written += self._grow(block, text, logprobs)
        return written

    def _start_once(self, prompt_tokens: int) -> list[Json]:
        started, self._started = self._started, True
        return [] if started else self._start(prompt_tokens)

    def _frames(self, events: list[Json]) -> bytes:
        return b"".join(map(frame, events))

    @abstractmethod
    def _start(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, logprobs: Sequence[Fragment] = ()) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def _fail(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def _nothing_new(self) -> Json:
        """Returns an event that changes nothing, and that resets the idle timer of this API's agents."""

    @abstractmethod
    def _stencil(self, block: Block) -> Stencil:
        """Returns the stencil for more text of the open block."""

    @abstractmethod
    def _whole(self, usage: Usage) -> Json:
        """Returns the body of a reply that is not streamed."""
