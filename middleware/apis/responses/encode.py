"""Turns events into the numbered SSE events of the Responses API, or into one response."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
from orjson import Fragment

from middleware.apis.base import GAP, NOTHING_TO_SEND, Encoder, Stencil
from middleware.apis.chat.sse import DONE
from middleware.apis.common.blocks import Block
from middleware.apis.common.encoder import BlockEncoder, frame
from middleware.apis.responses.decode import ResponsesRequest
from middleware.apis.responses.errors import error_event, failure
from middleware.apis.responses.output import Item, item_for
from middleware.errors import ApiError
from middleware.events import Usage
from middleware.request.model import Request
from middleware.types import Json

_RESPONSE = b',"response":'
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def encoder_for(request: Request, request_id: str) -> Encoder:
    assert isinstance(request, ResponsesRequest)
    return ResponsesEncoder(request)


def response_in(last_bytes: bytes, *, streamed: bool) -> bytes:
    """Returns the JSON of the final response, from the last bytes that an encoder gave."""
    if not streamed:
        return last_bytes
    # The event holds its type, the response and its number. Parsing it would take many times its size.
    start = last_bytes.index(_RESPONSE, last_bytes.rindex(b"\ndata: {")) + len(_RESPONSE)
    return last_bytes[start : last_bytes.rindex(b',"sequence_number":')]


@dataclass(slots=True)
class _Sequence:
    """Holds the next event's number, which an encoder shares with its stencils."""

    next: int = 0


class _NumberedStencil(Stencil):
    """Fills in each event's number too. It counts at once, since a heartbeat may come before the lane hands back."""

    def __init__(self, event: Json, sequence: _Sequence) -> None:
        head, _, rest = frame({**event, "sequence_number": GAP}).partition(GAP.encode())
        middle, _, tail = rest.partition(orjson.dumps(GAP))
        self._pattern = b"%b%%b%b%%d%b" % (head, middle, tail)
        self._sequence = sequence

    def fill(self, texts: list[bytes]) -> bytes:
        first, pattern = self._sequence.next, self._pattern
        self._sequence.next += len(texts)
        return b"".join([pattern % (text, number) for number, text in enumerate(texts, first)])

    def fill_one(self, text: bytes) -> bytes:
        self._sequence.next += 1
        return self._pattern % (text, self._sequence.next - 1)


class ResponsesEncoder(BlockEncoder):
    """Encodes one response."""

    def __init__(self, request: ResponsesRequest) -> None:
        super().__init__(request, hide_thinking=request.thinking.hidden)
        self._request = request
        self._created_at: int = request.response["created_at"]
        self._item: Item | None = None  # the one that is open
        self._output: list[Json] = []  # those that are done
        self._sequence = _Sequence()

    def checkpoint(self) -> Json:
        return {**super().checkpoint(), "created_at": self._created_at, "sequence": self._sequence.next}

    def restore(self, checkpoint: Json) -> None:
        super().restore(checkpoint)
        self._created_at, self._sequence.next = checkpoint["created_at"], checkpoint["sequence"]

    def _frames(self, events: list[Json]) -> bytes:
        for number, event in enumerate(events, self._sequence.next):
            event["sequence_number"] = number
        # The last events wait while the response is stored, and a checkpoint from that time must not count them.
        if events and events[-1]["type"] in _LAST_EVENTS:
            return super()._frames(events) + DONE
        self._sequence.next += len(events)
        return super()._frames(events)

    def _start(self, prompt_tokens: int) -> list[Json]:
        return [{"type": "response.created", "response": self._response()}, self._nothing_new()]

    def _open(self, block: Block) -> list[Json]:
        self._item = item = item_for(block, self._request)
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item.as_json("in_progress")}
        return [added, *item.opening()]

    def _grow(self, block: Block, text: str, logprobs: Sequence[Fragment] = ()) -> list[Json]:
        assert self._item is not None
        return self._item.delta(text, logprobs)

    def _close(self, block: Block) -> list[Json]:
        assert self._item is not None
        item, self._item = self._item, None
        cut = self._cut_short and block.last
        self._output.append(done := item.as_json("incomplete" if cut else "completed"))
        return [*item.closing(), {"type": "response.output_item.done", "output_index": block.index, "item": done}]

    def _end(self, usage: Usage) -> list[Json]:
        response = self._whole(usage)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _fail(self, error: ApiError) -> list[Json]:
        """Returns the error twice, since OpenAI's SDK raises only the first event, and Codex reads only the second.

        The open item gets no `output_item.done`, or an agent would run a call that is not complete.
        """
        output = [*self._output, self._item.as_json("incomplete")] if self._item else self._output
        response = self._response(status="failed", error=failure(error), output=output)
        return [error_event(error), {"type": "response.failed", "response": response}]

    def _nothing_new(self) -> Json:
        return {"type": "response.in_progress", "response": self._response()}

    def _stencil(self, block: Block) -> Stencil:
        events = self._grow(block, GAP)  # some kinds of call are sent only at their end
        return _NumberedStencil(events[0], self._sequence) if events else NOTHING_TO_SEND

    def _whole(self, usage: Usage) -> Json:
        if self._cut_short:
            ending: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        return self._response(**ending, output=self._output, usage=_usage(usage), **self._report)

    def _response(self, **fields: object) -> Json:
        return {**self._request.response, "model": self._model or "", "created_at": self._created_at, **fields}


def _usage(usage: Usage) -> Json:
    details: Json = {"reasoning_tokens": usage.reasoning_tokens}
    if usage.estimated:
        details["reasoning_tokens_estimated"] = True
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": details,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
