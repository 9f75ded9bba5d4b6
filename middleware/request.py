"""A client's chat request: the fields that the proxy acts on, checked. The engine checks the rest."""

from dataclasses import dataclass, replace
from typing import Literal

from middleware.controls import CONTROL_FIELDS, Wishes, read_wishes
from middleware.errors import invalid, typed
from middleware.events import Json

ReasoningField = Literal["reasoning_content", "reasoning", "inline"]

MAX_CHOICES = 128
GRAMMAR_FIELDS = ("response_format", "structured_outputs", "regex", "ebnf")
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
class ChatRequest:
    body: Json  # for the engine: without the fields that the proxy answers for
    view: View
    stream: bool
    n: int
    wishes: Wishes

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

    def with_body(self, body: Json) -> "ChatRequest":
        return replace(self, body=body)

    def unconstrained(self) -> "ChatRequest":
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
    for name in ("max_tokens", "max_completion_tokens", "min_tokens", "seed"):
        typed(body, name, int)
    typed(body, "model", str)
    typed(body, "stop_token_ids", list)
    typed(body, "response_format", dict)
    typed(body, "structured_outputs", dict)
    typed(body, "chat_template_kwargs", dict)
    typed(body, "continue_final_message", bool)
    stream = bool(typed(body, "stream", bool))
    options = typed(body, "stream_options", dict) or {}
    wishes = read_wishes(body)
    view = View(
        field=field,
        hide_thinking=wishes.hide,
        exact_text=exact_text,
        ids=bool(typed(body, "return_token_ids", bool)),
        usage=bool(typed(options, "include_usage", bool, "stream_options.")) or always_usage or not stream,
        running_usage=stream and bool(typed(options, "continuous_usage_stats", bool, "stream_options.")),
    )
    body = {name: value for name, value in body.items() if name not in CONTROL_FIELDS}
    body["messages"] = [_under_both_names(message) for message in messages]
    return ChatRequest(body, view, stream, n or 1, wishes)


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
