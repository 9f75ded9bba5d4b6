"""A client's chat request: the fields that the proxy acts on, checked. The engine checks the rest."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from middleware.errors import invalid
from middleware.events import Json

ReasoningField = Literal["reasoning_content", "reasoning", "inline"]

MAX_CHOICES = 128
_KINDS = {bool: "true or false", int: "an integer", str: "a string", dict: "an object", list: "an array"}

T = TypeVar("T")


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
class ChatRequest:
    body: Json  # for the engine: without the fields that the proxy answers for
    view: View
    stream: bool
    n: int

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

    @property
    def forces_tool(self) -> bool:
        choice = self.body.get("tool_choice")
        return choice == "required" or (isinstance(choice, dict) and choice.get("type") == "function")


def parse(body: Json, *, field: ReasoningField, exact_text: bool, always_usage: bool) -> ChatRequest:
    messages = typed(body, "messages", list)
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise invalid("messages", "must be an array of one or more objects")
    n = typed(body, "n", int)
    if n is not None and not 1 <= n <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}")
    typed(body, "model", str)
    typed(body, "response_format", dict)
    typed(body, "structured_outputs", dict)
    typed(body, "chat_template_kwargs", dict)
    typed(body, "continue_final_message", bool)
    stream = bool(typed(body, "stream", bool))
    options = typed(body, "stream_options", dict) or {}
    view = View(
        field=field,
        hide_thinking=typed(body, "include_reasoning", bool) is False,
        exact_text=exact_text,
        ids=bool(typed(body, "return_token_ids", bool)),
        usage=bool(typed(options, "include_usage", bool, "stream_options.")) or always_usage or not stream,
        running_usage=stream and bool(typed(options, "continuous_usage_stats", bool, "stream_options.")),
    )
    body = {name: value for name, value in body.items() if name != "include_reasoning"}
    body["messages"] = [_under_both_names(message) for message in messages]
    return ChatRequest(body, view, stream, n or 1)


def typed(fields: Json, name: str, kind: type[T], prefix: str = "") -> T | None:
    value = fields.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(prefix + name, f"must be {_KINDS[kind]}")
    return value


def text_of(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _under_both_names(message: Json) -> Json:
    """Each engine has a route or a release that reads only one of the two. Sent both, each renders one."""
    thinking = message.get("reasoning_content") or message.get("reasoning")
    if message.get("role") == "assistant" and thinking and isinstance(thinking, str):
        return {**message, "reasoning_content": thinking, "reasoning": thinking}
    return message
