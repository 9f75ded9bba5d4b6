"""A client's chat request: the fields that the proxy acts on, checked. The engine checks the rest."""

from dataclasses import dataclass, replace
from typing import Literal

import orjson

from middleware.errors import invalid
from middleware.request.coercion import with_proper_types
from middleware.request.controls import Controls, read_controls, without_controls
from middleware.request.returned import most_complete
from middleware.types import Json

ReasoningField = Literal["reasoning_content", "reasoning", "inline"]

MAX_CHOICES = 128
GRAMMAR_FIELDS = ("response_format", "structured_outputs", "regex", "ebnf")
GUIDED_KINDS = ("json", "regex", "choice", "grammar")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal")


@dataclass(frozen=True, slots=True)
class View:
    """What this client is to see of the output."""

    field: ReasoningField = "reasoning_content"
    hide_thinking: bool = False
    exact_text: bool = False
    ids: bool = False
    usage: bool = False
    running_usage: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    body: Json  # for the engine: without the fields that the proxy answers for
    view: View
    stream: bool
    n: int
    controls: Controls

    @property
    def model(self) -> str | None:
        return self.body.get("model")

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = self.body["messages"]
        return messages

    @property
    def continued(self) -> bool:
        return bool(self.body.get("continue_final_message"))

    @property
    def after_tool(self) -> bool:
        return self.messages[-1].get("role") in ("tool", "function")

    @property
    def max_tokens(self) -> int | None:
        limit: int | None = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return limit

    @property
    def has_media(self) -> bool:
        parts = (
            part for message in self.messages if isinstance(message.get("content"), list) for part in message["content"]
        )
        return any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts)

    def with_body(self, body: Json) -> "Request":
        return replace(self, body=body)

    def without_tags_in_a_grammar(self) -> "Request":
        """Moves inline thinking to its own field if tags would break the grammar that `content` must follow."""
        if self.view.field == "inline" and (self.constrained or self.has_structural_tag):
            return replace(self, view=replace(self.view, field="reasoning_content"))
        return self

    def unconstrained(self) -> "Request":
        body = {name: value for name, value in self.body.items() if name not in GRAMMAR_FIELDS}
        return self.with_body({**body, "tool_choice": "auto"} if self.forces_tool else body)

    @property
    def constrained(self) -> bool:
        """Whether a grammar describes the answer. A structural tag may describe the thinking too."""
        body = self.body
        native = body.get("structured_outputs") or {}
        return (
            (body.get("response_format") or {}).get("type") in ("json_object", "json_schema")
            or any(native.get(name) for name in ("json", "json_object", "regex", "choice", "grammar"))
            or bool(body.get("regex") or body.get("ebnf"))
            or self.forces_tool
        )

    @property
    def has_structural_tag(self) -> bool:
        kind = (self.body.get("response_format") or {}).get("type")
        return kind == "structural_tag" or bool((self.body.get("structured_outputs") or {}).get("structural_tag"))

    @property
    def has_tools(self) -> bool:
        return bool(self.body.get("tools")) and self.body.get("tool_choice") != "none"

    def could_be_arguments(self, name: str, arguments: str) -> bool:
        """Whether a call's arguments are JSON, or are empty for a tool that requires none."""
        if not arguments.strip():
            functions = (tool.get("function") for tool in self.body.get("tools", ()) if isinstance(tool, dict))
            schemas = (
                each.get("parameters") for each in functions if isinstance(each, dict) and each.get("name") == name
            )
            return not any(isinstance(schema, dict) and schema.get("required") for schema in schemas)
        try:
            orjson.loads(arguments)
        except orjson.JSONDecodeError:
            return False
        return True

    @property
    def forces_tool(self) -> bool:
        choice = self.body.get("tool_choice")
        return choice == "required" or (isinstance(choice, dict) and choice.get("type") == "function")


def parse(given: Json, *, field: ReasoningField, exact_text: bool, always_usage: bool) -> Request:
    """Checks a request, and gives the fields that the proxy reads their proper types. `given` is not changed."""
    controls = read_controls(given)
    body = _without_guided_fields(with_proper_types(without_controls(given)))
    body["messages"] = _checked_messages(body.get("messages"))
    n, stream, options = body.get("n", 1), body.get("stream", False), body.get("stream_options", {})
    if not 1 <= n <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}")
    view = View(
        field=field,
        hide_thinking=controls.hide,
        exact_text=exact_text,
        ids=body.get("return_token_ids", False),
        usage=options.get("include_usage", False) or always_usage or not stream,
        running_usage=stream and options.get("continuous_usage_stats", False),
    )
    return Request(body, view, stream, n, controls)


def text_of(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _without_guided_fields(body: Json) -> Json:
    """Moves constraints from vLLM's old `guided_*` fields into `structured_outputs`, which replaced them."""
    guided = {kind: value for kind in GUIDED_KINDS if (value := body.pop(f"guided_{kind}", None))}
    has_format = body.get("response_format", {}).get("type") not in (None, "text")
    return {"structured_outputs": guided, **body} if guided and not has_format else body


def _checked_messages(messages: object) -> list[Json]:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise invalid("messages", "must be an array of one or more objects")
    return [_under_both_names(_checked_message(message, at)) for at, message in enumerate(messages)]


def _checked_message(message: Json, at: int) -> Json:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str):
        raise invalid(f"messages[{at}].role", "must be a string")
    if not (content is None or isinstance(content, str) or _is_list_of(content, (dict, str))):
        raise invalid(f"messages[{at}].content", "must be a string, an array of parts, or null")
    if calls and not _is_list_of(calls, (dict,)):
        raise invalid(f"messages[{at}].tool_calls", "must be an array of objects")
    if role not in _ROLES and role.lower() in _ROLES:  # SGLang takes these in any case
        return {**message, "role": role.lower()}
    return message


def _is_list_of(value: object, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, list) and all(isinstance(each, kinds) for each in value)


def _under_both_names(message: Json) -> Json:
    """Each engine has a route or a release that reads only one of the two. Sent both, each renders one."""
    if message["role"] != "assistant" or not (message.get("reasoning_content") or message.get("reasoning")):
        return message
    copies = [copy for name in ("reasoning_content", "reasoning") if isinstance(copy := message.get(name), str)]
    thinking = most_complete(copies) or "".join(copies[:1])  # which may be only whitespace
    return {**message, "reasoning_content": thinking, "reasoning": thinking} if thinking else message
