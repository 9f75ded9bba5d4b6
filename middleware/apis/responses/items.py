"""Reads the input items of a Responses request into a conversation."""

from typing import Annotated, Literal

import orjson
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from middleware.apis.common.conversation import Conversation, text_part
from middleware.apis.common.fields import Content, Text, checked, type_of
from middleware.apis.responses.tools import SEARCH, Tools, custom_arguments, function_name
from middleware.apis.seal import Seal
from middleware.calls.history import as_arguments
from middleware.errors import ApiError, invalid
from middleware.request.results import unreadable_part
from middleware.types import Json

# Histories move between providers. These items record what another one did by itself, and say nothing to our model.
_FOREIGN_ENDINGS = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response", "compaction")
_CHAT_PARTS = ("input_audio", "audio_url", "video_url")  # the engines take these as they are


class _Message(BaseModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []


class _Reasoning(BaseModel):
    encrypted_content: str = ""
    content: list[Text] = []
    summary: list[Text] = []


def _as_text(value: object) -> object:
    return orjson.dumps(value).decode() if isinstance(value, dict) else value


def _as_image(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class _Call(BaseModel):
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    name: str
    namespace: str | None = None
    arguments: Annotated[str, BeforeValidator(_as_text)] = ""
    input: str = ""


class _Result(BaseModel):
    call_id: str
    output: Content = []


class _Search(BaseModel):
    call_id: str = ""
    arguments: Annotated[str, BeforeValidator(_as_text)] = ""


class _MoreTools(BaseModel):
    tools: list[Json] = []


class _Image(BaseModel):
    image_url: Annotated[Json, BeforeValidator(_as_image)]
    detail: str = "auto"


class _Refusal(BaseModel):
    refusal: str


def read_item(item: Json, path: str, conversation: Conversation, tools: Tools, seal: Seal) -> None:
    match kind := type_of(item) or "message":
        case "message":
            _read_message(checked(_Message, item, path), f"{path}.content", conversation)
        case "reasoning":
            reasoning = checked(_Reasoning, item, path)
            shown = "\n\n".join(part.text for part in reasoning.content or reasoning.summary)
            conversation.think(seal.decrypt(reasoning.encrypted_content) or shown)
        case "function_call" | "custom_tool_call":
            call = checked(_Call, item, path)
            arguments = as_arguments(call.arguments) if kind == "function_call" else custom_arguments(call.input)
            conversation.call(call.call_id, function_name(call.name, call.namespace), arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = checked(_Result, item, path)
            conversation.answer_call(result.call_id, _result_parts(result.output, f"{path}.output"))
        case "tool_search_call" if item.get("execution") != "server":
            search = checked(_Search, item, path)
            conversation.call(search.call_id, SEARCH, as_arguments(search.arguments))
        case "additional_tools" | "tool_search_output":
            found = tools.add(checked(_MoreTools, item, path).tools, f"{path}.tools")
            if kind == "tool_search_output" and item.get("execution") != "server":
                news = f"These tools can now be called: {', '.join(found)}." if found else "No tools were found."
                conversation.answer_call(checked(_Search, item, path).call_id, [text_part(news)])
        case _ if not kind.endswith(_FOREIGN_ENDINGS):
            raise invalid(f"{path}.type", "is not a kind of input item that the proxy knows")


def _read_message(message: _Message, path: str, conversation: Conversation) -> None:
    parts = _parts(message.content, path)
    if message.role == "user":
        conversation.ask(parts)
    elif message.role != "assistant":
        conversation.instruct(message.role, parts)
    elif all(part["type"] == "text" for part in parts):
        conversation.say("".join(part["text"] for part in parts))
    else:
        raise invalid(path, "must be only text in an assistant's message")


def _parts(given: list[Json], path: str) -> list[Json]:
    return [_part(part, f"{path}[{at}]") for at, part in enumerate(given)]


def _result_parts(given: list[Json], path: str) -> list[Json]:
    """Returns the parts of a tool's result, with a note in place of each that could not be sent to an engine."""
    parts = []
    for at, part in enumerate(given):
        try:
            parts.append(_part(part, f"{path}[{at}]"))
        except ApiError:
            parts.append(text_part(text) if isinstance(text := part.get("text"), str) else unreadable_part("file"))
    return parts


def _part(part: Json, path: str) -> Json:
    """Returns a content part as Chat has it."""
    match kind := type_of(part):
        case "input_text" | "output_text" | "text":
            return text_part(checked(Text, part, path).text)
        case "input_image" | "image_url":
            image = checked(_Image, part, path)
            detail = {"detail": image.detail} if image.detail in ("low", "high") else {}  # Chat knows no others
            return {"type": "image_url", "image_url": {**detail, **image.image_url}}
        case "refusal":
            return text_part(checked(_Refusal, part, path).refusal)
    if kind not in _CHAT_PARTS:
        raise invalid(f"{path}.type", "must be input_text, output_text, input_image or input_audio")
    return part
