"""Turns events into the SSE events of the Messages API, or into one message."""

from collections.abc import Sequence

import orjson
from orjson import Fragment

from middleware.apis.base import GAP, Encoder, Stencil
from middleware.apis.common.blocks import Block
from middleware.apis.common.encoder import BlockEncoder
from middleware.apis.messages.decode import MessagesRequest
from middleware.apis.messages.errors import error_body
from middleware.calls.history import as_arguments
from middleware.errors import ApiError
from middleware.events import PartKind, Usage
from middleware.request.model import Request
from middleware.types import Json

# Each kind of block has a type of delta, and a field of that delta for its text.
_DELTAS = {
    PartKind.THINKING: ("thinking_delta", "thinking"),
    PartKind.TEXT: ("text_delta", "text"),
    PartKind.TOOL_CALL: ("input_json_delta", "partial_json"),
}


def encoder_for(request: Request, request_id: str) -> Encoder:
    assert isinstance(request, MessagesRequest)
    return MessagesEncoder(request)


class MessagesEncoder(BlockEncoder):
    """Encodes one message."""

    def __init__(self, request: MessagesRequest) -> None:
        super().__init__(request, hide_thinking=request.hide_thinking)
        self._id = request.reply_id
        self._seal = request.seal

    def _start(self, prompt_tokens: int) -> list[Json]:
        # The prompt may not have been counted yet. Clients take the figure from `message_delta` instead.
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, Usage(prompt_tokens))
        return [{"type": "message_start", "message": message}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._empty(block)}]

    def _grow(self, block: Block, text: str, logprobs: Sequence[Fragment] = ()) -> list[Json]:
        kind, field = _DELTAS[block.part.kind]
        return [_delta(block, {"type": kind, field: text})]

    def _close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.part.kind is not PartKind.THINKING:
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": self._seal.encrypt(block.text)}), stop]

    def _end(self, usage: Usage) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": _usage(usage), **self._report}
        return [delta, {"type": "message_stop"}]

    def _fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def _nothing_new(self) -> Json:
        """Returns an empty delta if a block is open, since Claude Code gives up on a stream of nothing but pings."""
        return self._grow(block, "")[0] if (block := self._blocks.current) else {"type": "ping"}

    def _stencil(self, block: Block) -> Stencil:
        head, _, tail = self._frames(self._grow(block, GAP)).partition(GAP.encode())
        return Stencil(head, tail)

    def _whole(self, usage: Usage) -> Json:
        return self._message([self._filled(block) for block in self._blocks.opened], self._stop(), usage)

    def _message(self, content: list[Json], stop: Json, usage: Usage) -> Json:
        identity = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model or ""}
        return {**identity, "content": content, **stop, "usage": _usage(usage), **self._report}

    def _empty(self, block: Block) -> Json:
        part = block.part
        if part.kind is PartKind.TOOL_CALL:
            call_id = part.call_id or f"toolu_{self._id}_{block.index}"
            return {"type": "tool_use", "id": call_id, "name": part.tool, "input": {}}
        if part.kind is PartKind.THINKING:
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _filled(self, block: Block) -> Json:
        content, text = self._empty(block), block.text
        if block.part.kind is PartKind.TOOL_CALL:
            return {**content, "input": orjson.Fragment(as_arguments(text))}  # as text, so no number is rounded
        if block.part.kind is PartKind.THINKING:
            return {**content, "thinking": "" if self._hide_thinking else text, "signature": self._seal.encrypt(text)}
        return {**content, "text": text}

    def _stop(self) -> Json:
        """Says why the message ended. The blocks decide on `tool_use`, since engines end a forced call with `stop`."""
        stop_string = self._blocks.ending.stop_string if self._blocks.ending else None
        if self._cut_short:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        called = any(block.part.kind is PartKind.TOOL_CALL for block in self._blocks.opened)
        return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    """Returns the counts. In this API the input tokens leave out those that came from the cache."""
    cached = min(max(usage.cached_tokens or 0, 0), usage.prompt_tokens)
    details: Json = {"thinking_tokens": usage.reasoning_tokens}
    if usage.estimated:
        details["thinking_tokens_estimated"] = True
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": details,
    }
