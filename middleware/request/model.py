"""Defines a client's request, which has the same fields whichever API it came through."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import orjson

from middleware.calls.history import count_calls
from middleware.packed import Packer, fact_of, parsed_size, unpacked
from middleware.request.controls import Controls
from middleware.types import Json

ReasoningField = Literal["reasoning_content", "reasoning", "inline"]

GRAMMAR_FIELDS = ("response_format", "structured_outputs", "regex", "ebnf")
GUIDED_KINDS = ("json", "regex", "choice", "grammar")
_TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "refusal")
_PROMPT_FIELDS = ("messages", "tools")
# The proxy looks inside these, so they stay parsed. A field that it only passes on is packed if it is large.
_READ_FIELDS = (
    *GRAMMAR_FIELDS, "model", "tool_choice", "chat_template_kwargs", "reasoning_effort", "logit_bias", "input_ids",
    "stop", "stop_token_ids", "stream_options", "structural_tag",
)  # fmt: skip
_MAX_SEED = 2**63 - 1
_NO_SEED = -1  # vLLM takes this to ask for a random one


@dataclass(frozen=True, slots=True)
class View:
    """Says what this client is to see of the output."""

    field: ReasoningField = "reasoning_content"
    hide_thinking: bool = False
    exact_text: bool = False  # newlines that touch a marker are kept
    ids: bool = False
    usage: bool = False
    running_usage: bool = False
    keep_stop: bool = False  # a stop string stays in the text
    shows_prompt: bool = False  # the reply reveals the prompt, as text, ids or logprobs
    report: bool = False  # the reply ends with a report on each choice's thinking
    alias: str | None = None  # the reply names its model as the client did


@dataclass(frozen=True, slots=True)
class Request:
    """Holds what a client asked for.

    Both engines take Chat messages, and templates are defined on them, so `body` has Chat's shape for every API.
    Fields that the proxy does not know stay in it and reach the engine. The properties give a type to each field
    that the proxy acts on, so that only `middleware` and `backends` need to read `body`.

    A large request has a `packer`, and the fields of its prompt are then `Packed`.
    """

    body: Json  # without the fields that the proxy answers for
    view: View
    stream: bool
    n: int
    controls: Controls
    packer: Packer | None = field(default=None, kw_only=True)
    size: int = field(default=0, kw_only=True)  # an estimate of the bytes that it holds apart from its packer's

    @property
    def model(self) -> str | None:
        return self.body.get("model")

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = unpacked(self.body["messages"])
        return messages

    @property
    def earlier_calls(self) -> int:
        return fact_of(self.body["messages"], count_calls)

    @property
    def continued(self) -> bool:
        """Whether the model is to go on with the last message, instead of beginning a new one."""
        return bool(self.body.get("continue_final_message"))

    @property
    def keeps_reply(self) -> bool:
        """Whether the reply's encoder holds all of it until its end."""
        return not self.stream

    @property
    def can_be_tokenized(self) -> bool:
        """Whether the messages give the prompt, which they do not if the engine may shorten it or is given its ids."""
        return not any(self.body.get(name) for name in ("truncate_prompt_tokens", "input_ids", "kv_transfer_params"))

    @property
    def after_tool(self) -> bool:
        return fact_of(self.body["messages"], _ends_with_result)

    @property
    def max_tokens(self) -> int | None:
        limit: int | None = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return limit

    @property
    def min_tokens(self) -> int:
        return self.body.get("min_tokens") or 0

    @property
    def seed(self) -> int | None:
        return self.body.get("seed")

    @property
    def logprobs(self) -> bool:
        return bool(self.body.get("logprobs"))

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings that the engine will get."""
        given = self.body.get("stop") or ()
        return (given,) if isinstance(given, str) else tuple(given)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(self.body.get("stop_token_ids") or ())

    @property
    def has_media(self) -> bool:
        return fact_of(self.body["messages"], _have_media)

    @property
    def constrained(self) -> bool:
        """Whether a grammar describes the answer. A structural tag does not count, as it may describe the thinking."""
        body = self.body
        native = body.get("structured_outputs") or {}
        return (
            (body.get("response_format") or {}).get("type") in ("json_object", "json_schema")
            or any(map(native.get, ("json", "json_object", "regex", "choice", "grammar")))
            or bool(body.get("regex") or body.get("ebnf"))
            or self.forces_tool
        )

    @property
    def has_structural_tag(self) -> bool:
        kind = (self.body.get("response_format") or {}).get("type")
        return kind == "structural_tag" or bool((self.body.get("structured_outputs") or {}).get("structural_tag"))

    @property
    def has_other_grammar(self) -> bool:
        """Whether the caller has given a grammar that stands in place of one for calls. A forced tool overrules it."""
        return (self.constrained or self.has_structural_tag) and not self.forces_tool

    @property
    def has_tools(self) -> bool:
        """Whether the model may call a tool."""
        return bool(self.body.get("tools")) and self.body.get("tool_choice") != "none"

    @property
    def forces_tool(self) -> bool:
        choice = self.body.get("tool_choice")
        return choice == "required" or (isinstance(choice, dict) and choice.get("type") == "function")

    def could_be_arguments(self, name: str, arguments: str) -> bool:
        """Whether a call's arguments are JSON, or are empty for a tool that requires none."""
        if not arguments.strip():
            tools = unpacked(self.body.get("tools", ()))
            functions = (tool.get("function") for tool in tools if isinstance(tool, dict))
            schemas = (
                each.get("parameters") for each in functions if isinstance(each, dict) and each.get("name") == name
            )
            return not any(isinstance(schema, dict) and schema.get("required") for schema in schemas)
        try:
            orjson.loads(arguments)
        except orjson.JSONDecodeError:
            return False
        return True

    def packed(self, packer: Packer) -> Self:
        """Returns the request with its prompt packed. That of every request which is made from it is packed too."""
        body = packer.pack_large(self._with_prompt_packed(self.body, packer), but=_READ_FIELDS)
        size = parsed_size(orjson.dumps(body, default=lambda _: None))
        return replace(self, body=body, packer=packer, size=size)

    def with_body(self, body: Json) -> "Request":
        if body is self.body:
            return self
        body = self._with_prompt_packed(body, self.packer) if self.packer else body
        return Request(body, self.view, self.stream, self.n, self.controls, packer=self.packer, size=self.size)

    def with_fields(self, **fields: object) -> "Request":
        return self.with_body({**self.body, **fields})

    def without_fields(self, *names: str) -> "Request":
        return self.with_body({name: value for name, value in self.body.items() if name not in names})

    def with_reasoning_field(self, field: ReasoningField) -> Self:
        return replace(self, view=replace(self.view, field=field))

    def unconstrained(self) -> "Request":
        """Returns the request without its grammar. A forced tool becomes an optional one."""
        request = self.without_fields(*GRAMMAR_FIELDS)
        return request.with_fields(tool_choice="auto") if self.forces_tool else request

    def for_choice(self, index: int) -> "Request":
        """Returns the request for one of the choices alone, with a seed that differs from the other choices' seeds."""
        if self.n == 1:
            return self
        request = replace(self.with_fields(n=1), n=1)
        if self.seed is None or self.seed == _NO_SEED:
            return request
        return request.with_fields(seed=self.seed + index if self.seed + self.n <= _MAX_SEED else self.seed - index)

    def _with_prompt_packed(self, body: Json, packer: Packer) -> Json:
        body = body | {name: packer.pack(body[name], self.body.get(name)) for name in _PROMPT_FIELDS if body.get(name)}
        # The messages are still parsed now. Later, the first token would have to wait until they were parsed again.
        fact_of(body["messages"], count_calls)
        fact_of(body["messages"], _ends_with_result)
        return body


def _ends_with_result(messages: list[Json]) -> bool:
    return messages[-1].get("role") in ("tool", "function")


def _have_media(messages: list[Json]) -> bool:
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return any(isinstance(part, dict) and part.get("type") not in _TEXT_PARTS for part in parts)


def text_of(message: Json) -> str:
    """Returns the text of a message, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""
