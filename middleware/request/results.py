"""Rewrites tools' results that hold more than text, where the model or its template could not take them.

An agent sends each result again with every request, so a refusal would end its conversation.
"""

from itertools import groupby

from middleware.request.model import Request, text_of
from middleware.types import Json

_FOLLOWS = {"type": "text", "text": "[The file follows.]"}


def unreadable_part(thing: str) -> Json:
    return {"type": "text", "text": f"[A {thing} was left out here, because this model cannot read its format.]"}


def have_media(request: Request) -> bool:
    return any(_media_in(message) for message in request.messages if message["role"] == "tool")


def with_media_left_out(request: Request) -> Request:
    """Returns the request with a note in place of each image in a result."""
    note = unreadable_part("file")
    messages = [_as_text(message, note) if message["role"] == "tool" else message for message in request.messages]
    return request.with_fields(messages=messages)


def with_media_moved(request: Request) -> Request:
    """Returns the request with the images of each run of results in a user's message after them."""
    messages: list[Json] = []
    for are_results, group in groupby(request.messages, lambda message: message["role"] == "tool"):
        run = list(group)
        media = [part for message in run for part in _media_in(message)] if are_results else []
        messages += [*(_as_text(each, _FOLLOWS) for each in run), {"role": "user", "content": media}] if media else run
    return request.with_fields(messages=messages)


def _is_media(part: str | Json) -> bool:
    return isinstance(part, dict) and "text" not in part


def _media_in(message: Json) -> list[Json]:
    return list(filter(_is_media, message["content"])) if isinstance(message.get("content"), list) else []


def _as_text(result: Json, note: Json) -> Json:
    if not _media_in(result):
        return result
    parts = [note if _is_media(part) else part for part in result["content"]]
    return {**result, "content": text_of({"content": parts})}
