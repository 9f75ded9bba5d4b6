"""Implements the demo's model, which has a tokenizer, a chat template and a few fixed replies."""

import json
import re

from middleware.request.model import text_of
from middleware.types import Json

SUM = "What is 2 + 3?"
TAG = "Which tag ends your thinking?"
WEATHER = "What is the weather in Paris?"
TOOL = "get_weather"
END_OF_TURN = "<|im_end|>"

_ASSISTANT = "<|im_start|>assistant\n"
_OPENER, _CLOSER = "<think>", "</think>"
_SPELLED_CLOSER = "<\0/think>"  # the null character is no token, and keeps this from being read as one
_CALL = '<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

# Each reply is a thought and an answer.
_TO_SUM = "Start at 2 and count: 3, 4, 5. So the sum is 5.", "The answer is 5."
_TO_TAG = f"It is {_SPELLED_CLOSER} in text.", f"It is {_SPELLED_CLOSER}."
_TO_WEATHER = "I need the weather tool.", _CALL.format(name=TOOL, arguments='{"city": "Paris"}')
_TO_RESULT = "The tool has answered.", "It is sunny in Paris."

_TAGS = ["<|im_start|>", END_OF_TURN, _OPENER, _CLOSER, "<tool_call>", "</tool_call>"]
_WORDS = re.findall(" ?[A-Za-z_]+", " ".join([*_TO_SUM, *_TO_TAG, *_TO_WEATHER, *_TO_RESULT, SUM, TAG, WEATHER]))
_PIECES = list(dict.fromkeys([*_TAGS, "\n\n", *_WORDS, "Start", "The", "It", "I"]))
_IDS = {piece: token for token, piece in enumerate(_PIECES)}
_PIECE = re.compile("|".join(map(re.escape, sorted(_PIECES, key=len, reverse=True))) + "|[^\0]")


def encode(text: str) -> list[int]:
    """Returns the ids of a text. The replies' words and the tags have an id each, and so has any other character."""
    return [_IDS[piece] if piece in _IDS else len(_PIECES) + ord(piece) for piece in _PIECE.findall(text)]


def decode(ids: list[int]) -> str:
    return "".join(_PIECES[token] if token < len(_PIECES) else chr(token - len(_PIECES)) for token in ids)


def render(chat: Json) -> str:
    """Returns the prompt for a chat request, laid out as Qwen3's template would."""
    tools = " ".join(tool["function"]["name"] for tool in chat.get("tools") or ())
    messages = [*([{"role": "system", "content": f"Tools: {tools}"}] if tools else []), *chat["messages"]]
    thinks = (chat.get("chat_template_kwargs") or {}).get("enable_thinking", True)
    return "".join(map(_turn, messages)) + _ASSISTANT + ("" if thinks else _thinking(""))


def generate(prompt: list[int]) -> list[int]:
    """Returns the rest of the reply that the prompt asks for. After a cut, the prompt holds its beginning."""
    conversation, _, _ = decode(prompt).rpartition(_ASSISTANT)
    thought, answer = _reply_to(conversation)
    said = prompt[len(prompt) - prompt[::-1].index(_IDS["<|im_start|>"]) :][len(encode("assistant\n")) :]
    reply = encode(_thinking(thought) + answer + END_OF_TURN)
    return reply[len(said) :] if reply[: len(said)] == said else encode(answer + END_OF_TURN)


def _reply_to(conversation: str) -> tuple[str, str]:
    last_turn = conversation.rpartition("<|im_start|>")[2]
    if last_turn.startswith("tool"):
        return _TO_RESULT
    if "weather" in last_turn and TOOL in conversation:
        return _TO_WEATHER
    return _TO_TAG if TAG in last_turn else _TO_SUM


def _turn(message: Json) -> str:
    thought = message.get("reasoning_content")
    calls = "\n".join(_call(call["function"]) for call in message.get("tool_calls") or ())
    text = (_thinking(thought) if thought else "") + text_of(message) + calls
    return f"<|im_start|>{message['role']}\n{text}{END_OF_TURN}\n"


def _thinking(thought: str) -> str:
    return f"{_OPENER}\n{thought}\n{_CLOSER}\n\n"


def _call(function: Json) -> str:
    arguments = function["arguments"]
    return _CALL.format(
        name=function["name"], arguments=arguments if isinstance(arguments, str) else json.dumps(arguments)
    )
