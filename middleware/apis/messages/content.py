"""Reads the system prompt and the messages of a Messages request into a conversation."""

from typing import Literal

import orjson
from pydantic import AliasChoices, BaseModel, Field

from middleware.apis.common.conversation import Conversation, image_part, text_part
from middleware.apis.common.fields import Content, Text, checked, type_of
from middleware.apis.seal import Seal
from middleware.errors import invalid
from middleware.request.results import unreadable_part
from middleware.types import Json

_BILLING = "x-anthropic-billing-header:"
_REMINDER = "<system-reminder>", "</system-reminder>"


class _Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []


class _Thinking(BaseModel):
    thinking: str = ""
    signature: str = ""


class _ToolUse(BaseModel):
    id: str = ""
    name: str
    input: Json = {}


class _ToolResult(BaseModel):
    tool_use_id: str = Field("", validation_alias=AliasChoices("tool_use_id", "id"))
    content: Content = []
    is_error: bool = False


class _ToolReference(BaseModel):
    tool_name: str = Field(validation_alias=AliasChoices("tool_name", "name"))


class _ToolChange(BaseModel):
    tool: Json


class _Named(BaseModel):
    name: str


class _Definition(BaseModel):
    definition: Json


class _Attachment(BaseModel):
    source: Json
    title: str = ""


class _Encoded(BaseModel):
    media_type: str = "image/jpeg"
    data: str


class _Linked(BaseModel):
    url: str


class _Nested(BaseModel):
    title: str = ""
    content: Content


class ContentReader:
    """Adds messages to a conversation, and notes the facts about them that decide other parts of the request."""

    def __init__(self, seal: Seal) -> None:
        self.conversation = Conversation()
        self.referenced_tools: set[str] = set()  # a search has found these, or the model has called them
        self.added_tools: dict[str, Json] = {}  # system messages have defined these, at these places in the request
        self.removed_tools: set[str] = set()
        self.from_claude_code = False
        self._seal = seal

    def read_system(self, blocks: list[Json], path: str, role: str = "system") -> None:
        """Adds instructions without Claude Code's billing line, whose changing hash would defeat the prefix cache."""
        parts = self._parts(blocks, path)
        for part in parts:
            if part.get("text", "").startswith(_BILLING):
                part["text"], self.from_claude_code = part["text"].partition("\n")[2].lstrip("\n"), True
        self.conversation.instruct(role, parts)

    def read_message(self, given: Json, path: str) -> None:
        message, path = checked(_Message, given, path), f"{path}.content"
        if message.role == "assistant":
            self._read_assistant(message.content, path)
        elif message.role == "user":
            self._read_user(message.content, path)
        else:
            self.read_system(message.content, path, message.role)

    def _read_assistant(self, blocks: list[Json], path: str) -> None:
        for at, block in enumerate(blocks):
            kind, where = type_of(block), f"{path}[{at}]"
            if kind == "text":
                self.conversation.say(checked(Text, block, where).text)
            elif kind == "thinking":
                thinking = checked(_Thinking, block, where)
                self.conversation.think(self._seal.decrypt(thinking.signature) or thinking.thinking)
            elif kind == "tool_use":
                call = checked(_ToolUse, block, where)
                self.conversation.call(call.id, call.name, orjson.dumps(call.input).decode())
                self.referenced_tools.add(call.name)
            # The rest is another provider's hidden thinking, or the record of a tool that it ran itself.
            elif kind != "redacted_thinking" and not kind.endswith(("_tool_use", "_tool_result")):
                raise invalid(f"{where}.type", "must be text, thinking or tool_use in an assistant's message")

    def _read_user(self, blocks: list[Json], path: str) -> None:
        has_results, parts = any(type_of(block) == "tool_result" for block in blocks), []
        for at, block in enumerate(blocks):
            if type_of(block) == "tool_result":
                self._read_result(block, f"{path}[{at}]")
            else:
                parts += self._parts_of(block, f"{path}[{at}]", from_tool=has_results)
        if has_results and all(map(_is_reminder, parts)):
            if parts:
                self.conversation.add_note(parts)
        else:
            self.conversation.ask(parts)

    def _read_result(self, block: Json, path: str) -> None:
        result = checked(_ToolResult, block, path)
        parts = self._parts(result.content, f"{path}.content", from_tool=True)
        if result.is_error and not any("error" in part.get("text", "")[:32].lower() for part in parts):
            parts.insert(0, text_part("Error:"))  # Chat has no field for this
        self.conversation.answer_call(result.tool_use_id, parts)

    def _parts(self, blocks: list[Json], path: str, *, from_tool: bool = False) -> list[Json]:
        each = (self._parts_of(block, f"{path}[{at}]", from_tool=from_tool) for at, block in enumerate(blocks))
        return [part for parts in each for part in parts]

    def _parts_of(self, block: Json, path: str, *, from_tool: bool) -> list[Json]:
        """Returns a block as Chat's content parts."""
        match type_of(block):
            case "text":
                return [text_part(checked(Text, block, path).text)]
            case "image":
                return [image_part(_url_of(checked(_Attachment, block, path).source, f"{path}.source"))]
            case "document":
                return self._document(checked(_Attachment, block, path), f"{path}.source", from_tool=from_tool)
            case "search_result":
                found = checked(_Nested, block, path)
                return [text_part(found.title), *self._parts(found.content, f"{path}.content")]
            case "tool_reference":
                self.referenced_tools.add(name := checked(_ToolReference, block, path).tool_name)
                return [text_part(f"The tool {name} can now be called.")]
            case "tool_addition" | "tool_removal" as kind if not from_tool:
                self._change_tool(checked(_ToolChange, block, path).tool, f"{path}.tool", add=kind == "tool_addition")
                return []
        if from_tool:
            return [unreadable_part("block")]
        raise invalid(f"{path}.type", "must be text, image, document, search_result or tool_reference here")

    def _change_tool(self, tool: Json, path: str, *, add: bool) -> None:
        """Notes that a tool is offered or withdrawn. Templates have one list of tools, so its last state counts."""
        if type_of(tool) == "tool_definition":
            tool, path = checked(_Definition, tool, path).definition, f"{path}.definition"
            self.added_tools[path] = tool
        name = checked(_Named, tool, path).name
        if add:
            self.referenced_tools.add(name)
            self.removed_tools.discard(name)
        else:
            self.removed_tools.add(name)

    def _document(self, document: _Attachment, path: str, *, from_tool: bool) -> list[Json]:
        source, title = document.source, text_part(document.title)
        if type_of(source) == "text":
            return [title, text_part(checked(_Encoded, source, path).data)]
        if type_of(source) == "content":
            return [title, *self._parts(checked(_Nested, source, path).content, f"{path}.content")]
        if from_tool:
            return [title, unreadable_part("document")]
        raise invalid(f"{path}.type", "must be text or content, since the engines read no other documents")


def _url_of(source: Json, path: str) -> str:
    if type_of(source) == "url":
        return checked(_Linked, source, path).url
    if type_of(source) not in ("base64", ""):
        raise invalid(f"{path}.type", "must be base64 or url")
    image = checked(_Encoded, source, path)
    return f"data:{image.media_type};base64,{image.data}"


def _is_reminder(part: Json) -> bool:
    """Whether a part is a note that Claude Code wrote, as opposed to its user."""
    text: str = part.get("text", "").strip()
    return text.startswith(_REMINDER[0]) and text.endswith(_REMINDER[1])
