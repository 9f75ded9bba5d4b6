"""Puts the thinking of an earlier turn where a chat template will read it."""

from typing import Literal

from middleware.request.model import text_of
from middleware.types import Json

# These are the places in an assistant's message from which templates read its thinking.
HistoryField = Literal["reasoning_content", "thinking", "tool_plan", "content[].thinking", "content.blocks"]


def with_thinking(field: HistoryField, message: Json, thinking: str) -> Json:
    """Returns a copy of an assistant's message with the thinking in `field`, and under the two usual names."""
    message = {**message, "reasoning_content": thinking, "reasoning": thinking}
    if field == "reasoning_content":
        return message
    text = text_of(message)
    if field == "content[].thinking":
        parts = [{"type": "thinking", "thinking": thinking}, *([{"type": "text", "text": text}] if text else [])]
        return {**message, "content": parts}
    if field == "content.blocks":
        blocks = [{"type": "thoughts", "text": thinking}, *([{"type": "response", "text": text}] if text else [])]
        return {**message, "content": {"blocks": blocks}}
    if field == "thinking" and text and message.get("tool_calls"):
        return message  # gpt-oss's template refuses a tool call that has both thinking and text
    return {**message, field: thinking}


def moved_to(field: HistoryField, message: Json) -> Json:
    """Returns the message with its `reasoning_content` copied to `field`, where this template reads it.

    The message is left alone if it fills that field already, or if its content is more than text.
    """
    thinking = message.get("reasoning_content")
    content = message.get("content") or ""
    plain = isinstance(content, str) or (isinstance(content, list) and all(map(_is_text, content)))
    if (
        message.get("role") == "assistant"
        and thinking
        and isinstance(thinking, str)
        and plain
        and not message.get(field)
    ):
        return with_thinking(field, message, thinking)
    return message


def _is_text(part: object) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "text")
