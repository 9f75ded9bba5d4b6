"""Puts a note in place of a part of a tool's result that the model cannot read.

An agent sends the result again with every request, so a refusal would end its conversation.
"""

from middleware.request.model import Request, text_of
from middleware.types import Json


def unreadable_part(thing: str) -> Json:
    return {"type": "text", "text": f"[A {thing} was left out here, because this model cannot read its format.]"}


def with_text_results(request: Request) -> Request | None:
    """Returns the request with only text in its tools' results, or None if they have nothing else."""
    messages = [_as_text(message) if message["role"] == "tool" else message for message in request.messages]
    return request.with_fields(messages=messages) if messages != request.messages else None


def _as_text(result: Json) -> Json:
    parts = result["content"] if isinstance(result.get("content"), list) else []
    readable = [part if isinstance(part, str) or "text" in part else unreadable_part("file") for part in parts]
    return {**result, "content": text_of({"content": readable})} if readable != parts else result
