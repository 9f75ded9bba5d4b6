"""Reads a Responses request, and translates it into Chat's fields."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field

from middleware.apis.base import Options
from middleware.apis.common.conversation import Conversation, text_part
from middleware.apis.common.fields import TokenLimit, checked, objects_in, type_of
from middleware.apis.common.request import request_from
from middleware.apis.responses import ids
from middleware.apis.responses.items import read_item
from middleware.apis.responses.tools import Callee, Tools
from middleware.apis.seal import Seal
from middleware.errors import invalid
from middleware.packed import Packed, Packer
from middleware.request.coercion import coerced
from middleware.request.model import Request
from middleware.types import Json

_ENGINE_FIELDS = ("conversation", "prompt", "previous_input_messages", "enable_response_messages")
_ENGINE_TOOLS = ("mcp", "code_interpreter", "container", "web_search_preview")
_CLIENT_TOOLS = ("function", "custom", "namespace")
# These mean something only to OpenAI's own service. Any other field that is not read here reaches the engine.
_IGNORED = frozenset({
    *_ENGINE_FIELDS, "client_metadata", "stream_options", "service_tier", "context_management", "moderation",
    "prompt_cache_retention", "prompt_cache_options", "background_options", "storage_routing", "access_programs",
})  # fmt: skip
# A response must give a number for each of these. Where the request has none, it gives the API's own default.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Body(BaseModel):
    input: Annotated[list[Json], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: TokenLimit | None = None
    text: Json = {}
    include: list[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=2**31)] = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    background: bool = False
    previous_response_id: str | None = None
    # These are only repeated in the response.
    metadata: Json = {}
    max_tool_calls: Annotated[int, Field(ge=0, le=2**31)] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    json_schema: Json | None = Field(None, alias="schema")
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Thinking:
    """Says how a client is to get the thinking."""

    hidden: bool
    raw: bool  # it is a reasoning item's `content`, and not its `summary`
    seal: Seal | None  # this is set if the item is to have `encrypted_content`


@dataclass(frozen=True, slots=True)
class ResponsesRequest(Request):
    """Adds what only this API's encoder and its stored responses need."""

    name: str  # the response is stored under this name, and its ids are made from it
    response: Json  # the response as it is before any output
    items: list[Json] | Packed  # all the input, with that of earlier responses
    callees: dict[str, Callee]
    thinking: Thinking
    store: bool
    background: bool
    client_streams: bool  # a background response is a stream inside the proxy, whatever its client asked for

    @property
    def keeps_reply(self) -> bool:
        return True  # the last event repeats the whole response

    def packed(self, packer: Packer) -> Self:
        items = packer.pack(self.items if self.store else [])  # they are needed only to be stored
        return replace(Request.packed(self, packer), response=packer.pack_large(self.response), items=items)


def decode(given: Json, options: Options) -> ResponsesRequest:
    """Checks a request whose item references have been replaced by their items."""
    body, tools = checked(_Body, given), Tools()
    if body.background and not body.store:
        raise invalid("background", "needs `store`")
    chat = {name: value for name, value in given.items() if name not in _Body.model_fields and name not in _IGNORED}
    tools.add(body.tools, "tools")
    chat.update(_conversation_fields(body, tools, options))
    chat.update(tools.as_fields(body.tool_choice, body.parallel_tool_calls))
    chat.update(_output_fields(body, format := checked(_Format, body.text.get("format") or {}, "text.format")))
    request = request_from(chat, options)

    store, hidden = body.store and options.may_store, request.controls.hide
    reasoning = given["reasoning"] if isinstance(given.get("reasoning"), dict) else {}
    wants_summary = bool(reasoning.get("summary") or reasoning.get("generate_summary"))
    sealed = hidden or not store or "reasoning.encrypted_content" in body.include
    response = {
        "id": ids.response_id(options.reply_id),
        "model": request.view.alias or request.model or "",
        "store": store,
        "reasoning": {"effort": request.controls.effort, "summary": reasoning.get("summary")},
        **_repeated_fields(given | {name: request.body.get(name) for name in _SAMPLING_DEFAULTS}, body, format),
    }
    return ResponsesRequest(
        request.body,
        request.view,
        request.stream or body.background,
        request.n,
        request.controls,
        name=options.reply_id,
        response=response,
        items=[*options.history, *body.input],
        callees=tools.callees,
        thinking=Thinking(hidden, options.raw_thinking and not wants_summary, options.seal if sealed else None),
        store=store,
        background=body.background,
        client_streams=request.stream,
    )


def conversation_ids(headers: Mapping[str, str], body: Json) -> list[object]:
    """Returns Codex's id, which its releases send under different names, and the API's own key for a conversation."""
    return [*(headers.get(name) for name in ("session-id", "session_id", "thread-id")), body.get("prompt_cache_key")]


def engine_only(body: Json) -> str | None:
    if ids.is_engines(body.get("previous_response_id")):
        return "previous_response_id"
    kinds = [type_of(tool) for tool in objects_in(body.get("tools"))]
    # Codex offers `web_search` beside its own tools in every request, and does without it.
    needs_search = "web_search" in kinds and not any(kind in _CLIENT_TOOLS for kind in kinds)
    if needs_search or any(kind.startswith(_ENGINE_TOOLS) for kind in kinds):
        return "tools"
    # SGLang also takes calls and their results in the shape that they have in Chat.
    if any(item.get("role") == "tool" or item.get("tool_calls") for item in objects_in(body.get("input"))):
        return "input"
    return next((name for name in _ENGINE_FIELDS if body.get(name)), None)


def _conversation_fields(body: _Body, tools: Tools, options: Options) -> Json:
    conversation = Conversation()
    conversation.instruct("system", [text_part(body.instructions or "")])
    for item in options.history:
        read_item(item, "previous_response_id", conversation, tools, options.seal)
    for at, item in enumerate(body.input):
        read_item(item, f"input[{at}]", conversation, tools, options.seal)
    # As on vLLM, the model goes on with a last message of its own that is marked as unfinished.
    unfinished = bool(body.input) and body.input[-1].get("status") in ("in_progress", "incomplete")
    fields = conversation.as_fields(may_prefill=unfinished)
    if not (fields["messages"] and ("input" in body.model_fields_set or options.history)):
        raise invalid("input", "must be a string, or an array with at least one message")
    return fields


def _output_fields(body: _Body, format: _Format) -> Json:
    fields: Json = {}
    if body.max_output_tokens:
        fields["max_tokens"] = body.max_output_tokens
    if "message.output_text.logprobs" in body.include:
        fields.update(logprobs=True, top_logprobs=body.top_logprobs)
    if body.truncation == "auto":  # this is what vLLM does for it, and SGLang ignores it
        fields["truncate_prompt_tokens"] = -1
    if format.type == "json_object":
        fields["response_format"] = {"type": format.type}
    elif format.type == "json_schema":
        if format.json_schema is None:
            raise invalid("text.format.schema", "is required")
        schema = format.model_dump(by_alias=True, exclude_none=True, exclude={"type"})
        if "strict" not in format.model_fields_set:  # for some models, SGLang drops a schema whose `strict` is false
            del schema["strict"]
        fields["response_format"] = {"type": format.type, "json_schema": schema}
    return fields


def _repeated_fields(given: Json, body: _Body, format: _Format) -> Json:
    """Returns the fields of a response that only repeat its request. Strict clients need each, if only as null."""
    blanks = {"description": None, "parameters": None, "strict": None}
    shown_format = format.model_dump(by_alias=True) if format.type == "json_schema" else {"type": format.type}
    numbers = {name: coerced(given.get(name), float) for name in _SAMPLING_DEFAULTS}
    return {
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "service_tier": "default",
        "tools": [{**blanks, **tool} if tool["type"] == "function" else tool for tool in body.tools],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {**body.text, "format": shown_format},
        **{name: _SAMPLING_DEFAULTS[name] if value is None else value for name, value in numbers.items()},
        **body.model_dump(exclude={"input", "tools", "tool_choice", "parallel_tool_calls", "text", "include", "store"}),
    }
