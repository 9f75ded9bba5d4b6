"""Holds the short conversations with which engines are probed."""

from middleware.types import Json

QUESTION = {"role": "user", "content": "What is 2 + 3?"}
PLAIN: Json = {"messages": [QUESTION]}
TOOL: Json = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}


def tool_round(call_id: str = "a1b2c3d4e") -> list[Json]:
    """Returns two messages: an assistant's tool call, and its result.

    The id has nine letters and digits, because Mistral's templates insist on that.
    """
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Done"},
    ]


# This is a black square of 64 pixels, since some models refuse smaller images.
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
IMAGE: Json = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_PNG}"}}
