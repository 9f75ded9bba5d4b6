"""Describes each kind of output item: how it looks, and which SSE events carry its text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import orjson
from orjson import Fragment

from middleware.apis.common.blocks import Block
from middleware.apis.responses import ids
from middleware.apis.responses.decode import ResponsesRequest, Thinking
from middleware.apis.responses.tools import SEARCH, Callee, custom_input
from middleware.calls.history import as_arguments
from middleware.events import PartKind
from middleware.types import Json


def item_for(block: Block, request: ResponsesRequest) -> "Item":
    if block.part.kind is PartKind.THINKING:
        return Reasoning(block, request.name, request.thinking)
    if block.part.kind is PartKind.TEXT:
        return Message(block, request.name)
    callee = request.callees.get(block.part.tool) or Callee(block.part.tool)
    call: type[_Call] = CustomCall if callee.kind == "custom" else SearchCall if callee.kind == SEARCH else FunctionCall
    return call(block, request.name, callee)


class Item(ABC):
    """Shows one block as an output item."""

    prefix: str  # its id begins with this

    def __init__(self, block: Block, response: str) -> None:
        self.id = ids.output_id(self.prefix, response, block.index)
        self._block = block

    @abstractmethod
    def as_json(self, status: str) -> Json:
        """Returns the item. While it is `in_progress` it is empty, since its events fill it."""

    def opening(self) -> list[Json]:
        """Returns the events that follow `output_item.added`."""
        return []

    @abstractmethod
    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]:
        """Returns the events that come before `output_item.done`."""

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self.id, "output_index": self._block.index, **fields}


class Message(Item):
    prefix = "msg"

    def as_json(self, status: str) -> Json:
        content = [] if status == "in_progress" else [self._part(self._block.text, self._block.logprobs)]
        return {"id": self.id, "type": "message", "status": status, "role": "assistant", "content": content}

    def opening(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part("", []))]

    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]:
        return [self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)]

    def closing(self) -> list[Json]:
        part = self._part(self._block.text, self._block.logprobs)
        return [
            self._event("output_text.done", content_index=0, text=part["text"], logprobs=part["logprobs"]),
            self._event("content_part.done", content_index=0, part=part),
        ]

    @staticmethod
    def _part(text: str, logprobs: Sequence[Fragment]) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


class Reasoning(Item):
    """Shows the thinking once, either as the summary or as the content. Hidden thinking is only sealed."""

    prefix = "rs"

    def __init__(self, block: Block, response: str, thinking: Thinking) -> None:
        super().__init__(block, response)
        self._thinking = thinking
        self._field = "content" if thinking.raw else "summary"
        self._part_type = "reasoning_text" if thinking.raw else "summary_text"
        self._part_events = "content_part" if thinking.raw else "reasoning_summary_part"
        self._text_events = "reasoning_text" if thinking.raw else "reasoning_summary_text"
        self._place = {f"{self._field}_index": 0}

    def as_json(self, status: str) -> Json:
        item: Json = {"id": self.id, "type": "reasoning", "status": status, "summary": [], self._field: []}
        if status == "in_progress":
            return item
        text = self._block.text
        if not self._thinking.hidden:
            item[self._field] = [self._part(text)]
        if self._thinking.seal:
            item["encrypted_content"] = self._thinking.seal.encrypt(text)
        return item

    def opening(self) -> list[Json]:
        if self._thinking.hidden:
            return []
        return [self._event(f"{self._part_events}.added", **self._place, part=self._part(""))]

    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]:
        return [self._event(f"{self._text_events}.delta", **self._place, delta=text)]

    def closing(self) -> list[Json]:
        if self._thinking.hidden:
            return []
        text = self._block.text
        return [
            self._event(f"{self._text_events}.done", **self._place, text=text),
            self._event(f"{self._part_events}.done", **self._place, part=self._part(text)),
        ]

    def _part(self, text: str) -> Json:
        return {"type": self._part_type, "text": text}


class _Call(Item):
    """Holds what all kinds of call share. Codex needs a namespace member's own name, and the namespace apart."""

    def __init__(self, block: Block, response: str, callee: Callee) -> None:
        super().__init__(block, response)
        call_id = block.part.call_id or ids.output_id("call", response, block.index)
        self._identity = {"id": self.id, "call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._identity["namespace"] = callee.namespace


class FunctionCall(_Call):
    prefix = "fc"

    def as_json(self, status: str) -> Json:
        arguments = "" if status == "in_progress" else self._block.text or "{}"
        return {**self._identity, "type": "function_call", "status": status, "arguments": arguments}

    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def closing(self) -> list[Json]:
        text, name = self._block.text, self._identity["name"]
        done = self._event("function_call_arguments.done", name=name, arguments=text or "{}")
        return [done] if text else [*self.delta("{}", ()), done]  # clients parse the arguments even if there are none


class CustomCall(_Call):
    """Sends its input in one piece at the end, since the model writes it inside a JSON string."""

    prefix = "ctc"

    def as_json(self, status: str) -> Json:
        text = "" if status == "in_progress" else custom_input(self._block.text)
        return {**self._identity, "type": "custom_tool_call", "status": status, "input": text}

    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        text = custom_input(self._block.text)
        return [
            self._event("custom_tool_call_input.delta", delta=text),
            self._event("custom_tool_call_input.done", input=text),
        ]


class SearchCall(_Call):
    """Asks the client to search for tools. Its arguments are an object, and no events carry them."""

    prefix = "tsc"

    def as_json(self, status: str) -> Json:
        arguments = {} if status == "in_progress" else orjson.loads(as_arguments(self._block.text))
        identity = {"id": self.id, "call_id": self._identity["call_id"], "type": "tool_search_call"}
        return {**identity, "execution": "client", "status": status, "arguments": arguments}

    def delta(self, text: str, logprobs: Sequence[Fragment]) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []
