"""Reads a Messages request, and translates it into Chat's fields."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import orjson
from pydantic import BaseModel, Field

from middleware.apis.base import Options
from middleware.apis.common.fields import Content, TokenLimit, checked, type_of
from middleware.apis.common.request import function_tool, request_from, tool_fields
from middleware.apis.messages.content import ContentReader
from middleware.apis.seal import Seal
from middleware.errors import invalid
from middleware.request.controls import Controls, read_controls
from middleware.request.model import Request
from middleware.request.preset import THINKING
from middleware.request.returned import OPENER
from middleware.types import Json

_ENGINE_ONLY = ("mcp_servers", "container")
# These mean something only to Anthropic's own service. Any other field that is not read here reaches the engine.
_IGNORED = frozenset({
    *_ENGINE_ONLY, "metadata", "cache_control", "context_management", "service_tier", "speed", "inference_geo",
    "diagnostics", "user_profile_id", "workspace_id", "betas", "anthropic_version", "anthropic_beta",
})  # fmt: skip
_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class _Format(BaseModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class _Body(BaseModel):
    messages: list[Json]
    system: Content = []
    max_tokens: TokenLimit | None = None
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: Json = {}
    output_config: Json = {}
    output_format: Json | None = None  # this is the older place of `output_config.format`


class _Tool(BaseModel):
    name: str
    input_schema: Json
    description: str = ""
    strict: bool = False
    defer_loading: bool = False


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


@dataclass(frozen=True, slots=True)
class MessagesRequest(Request):
    """Adds what only this API's encoder reads."""

    reply_id: str
    seal: Seal
    hide_thinking: bool


def decode(given: Json, options: Options) -> MessagesRequest:
    body, reader = checked(_Body, given), ContentReader(options.seal)
    reader.read_system(body.system, "system")
    last_user = max((at for at, message in enumerate(body.messages) if message.get("role") == "user"), default=0)
    for at, message in enumerate(body.messages):
        if not (at < last_user and message.get("role") == "system" and message.get("clear_at") == "next_user_message"):
            reader.read_message(message, f"messages[{at}]")
    chat = {name: value for name, value in given.items() if name not in _Body.model_fields and name not in _IGNORED}
    # This type turns thinking off except for notes between calls, which no template can ask for. vLLM does the same.
    if isinstance(thinking := given.get("thinking"), dict) and type_of(thinking) == "between_tools":
        chat["thinking"] = {**thinking, "type": "disabled"}
    chat.update(reader.conversation.as_fields(may_prefill=True))
    chat.update(_tool_fields(body, reader), max_tokens=body.max_tokens)
    if body.stop_sequences:
        chat["stop"] = body.stop_sequences
    if (schema := _schema_of(body)) is not None:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    # Claude Code leaves `thinking` out to turn it off. A prefill begins an answer, unless it opens the thinking.
    prefills_answer = bool(chat.get("continue_final_message")) and OPENER not in chat["messages"][-1]["content"]
    off_by_default = reader.from_claude_code or prefills_answer
    if options.preset:
        answered = frozenset({"effort"} if body.output_config.get("effort") else ())
        answered |= THINKING if off_by_default and read_controls(chat).on is None else frozenset()
        options = replace(options, preset=options.preset.with_answered(answered))
    request = request_from(chat, options)
    controls = _controls(request.controls, body, off_by_default=off_by_default)
    own = options.reply_id, options.seal, request.controls.hide
    return MessagesRequest(request.body, request.view, request.stream, request.n, controls, *own)


def conversation_ids(headers: Mapping[str, str], body: Json) -> list[object]:
    """Returns Claude Code's session id, which its older releases send only in the JSON text of `metadata.user_id`."""
    ids: list[object] = [headers.get("X-Claude-Code-Session-Id")]
    with contextlib.suppress(orjson.JSONDecodeError, LookupError, TypeError):
        ids.append(orjson.loads(body["metadata"]["user_id"])["session_id"])
    return ids


def engine_only(body: Json) -> str | None:
    return next((name for name in _ENGINE_ONLY if body.get(name)), None)


def _controls(controls: Controls, body: _Body, *, off_by_default: bool) -> Controls:
    """Adjusts Chat's reading of the controls to this API, in which an effort is no switch.

    Agents ask every model to think and to omit the text, and the API makes them name a budget. No request is refused
    for those wishes.
    """
    controls = replace(controls, hide=False, on_field=None if controls.on else controls.on_field)
    if controls.on is None and off_by_default:
        return replace(controls, on=False)
    if controls.budget and controls.budget_field == "thinking.budget_tokens":
        controls = replace(controls, budget_field=None)  # it is then skipped where it cannot apply
    configured = read_controls({"output_config": body.output_config})
    if configured.on and controls.on is not False:
        return replace(controls, effort=controls.effort or configured.effort)
    return controls


def _tool_fields(body: _Body, reader: ContentReader) -> Json:
    """Returns Chat's fields for the client's own tools. Those that Anthropic defines or runs are left out.

    A deferred tool is hidden until a search has found it, unless the search is such a tool.
    """
    choice = checked(_ToolChoice, body.tool_choice, "tool_choice")
    if choice.type == "tool" and not choice.name:
        raise invalid("tool_choice.name", "is required")
    show_all = any(type_of(tool).startswith("tool_search") for tool in body.tools)
    listed = {f"tools[{at}]": tool for at, tool in enumerate(body.tools)}
    offered, left_out = dict[str, Json](), []
    for path, given in (listed | reader.added_tools).items():
        if type_of(given) not in ("", "custom"):
            left_out.append(given.get("name"))
            continue
        tool = checked(_Tool, given, path)
        if show_all or not tool.defer_loading or tool.name in reader.referenced_tools or tool.name == choice.name:
            # Both engines' own routes for this API supply a missing type.
            schema = tool.input_schema and {**tool.input_schema, "type": tool.input_schema.get("type", "object")}
            offered[tool.name] = function_tool(tool.name, tool.description, schema, tool.strict)
    tools = [tool for name, tool in offered.items() if name not in reader.removed_tools]
    if choice.type == "tool" and choice.name in left_out:
        return tool_fields(tools, None, None, None)
    word = _CHOICES[choice.type] if body.tool_choice else None
    forced = choice.name if choice.type == "tool" else None
    return tool_fields(tools, word, forced, False if choice.disable_parallel_tool_use else None)


def _schema_of(body: _Body) -> Json | None:
    if (given := body.output_config.get("format")) is not None:
        return checked(_Format, given, "output_config.format").json_schema
    return None if body.output_format is None else checked(_Format, body.output_format, "output_format").json_schema
