"""Works out what is stored of a response's input, and how that is shown again. `state/responses.py` keeps it."""

import hashlib
from collections.abc import Sequence

import orjson

from middleware.apis.common.fields import type_of
from middleware.apis.responses import ids
from middleware.packed import to_tight_json
from middleware.types import Json


class History:
    """Holds a response's input items as JSON, with a name for each of their beginnings.

    A name depends on all the items up to it. So a later request that begins with the same items finds them in the
    store, whether it named the earlier response or sent them all again.
    """

    def __init__(self, items: Sequence[Json], session: str | None) -> None:
        """Sessions share no names, so that erasing one takes nothing from another."""
        self._items = list(map(to_tight_json, items))
        self.names: list[str] = []
        digest = hashlib.sha256(orjson.dumps(session))
        for item in self._items or [b""]:  # a request with only instructions has no items, but needs a name too
            digest.update(item)
            self.names.append(digest.hexdigest()[:32])

    def items_from(self, position: int) -> bytes:
        return b"[%b]" % b",".join(self._items[position:])


def items_in(segments: Sequence[bytes]) -> list[Json]:
    return [item for segment in segments for item in orjson.loads(segment)]


def is_reference(item: object) -> bool:
    """Whether an input item only names a stored one. The API lets such an item leave its type out."""
    if not isinstance(item, dict):
        return False
    return type_of(item) == "item_reference" or (not type_of(item) and "id" in item and "role" not in item)


def listed(items: Sequence[Json], response: str) -> list[Json]:
    """Returns input items as the API lists them, where each has an id, a type and a status, and content is a list.

    An item whose own id has been used already gets another, or a client that pages by ids would never reach the end.
    """
    result: dict[str, Json] = {}
    for position, given in enumerate(items):
        item = {"status": "completed", **{name: value for name, value in given.items() if value is not None}}
        usable = isinstance(own := item.get("id"), str) and own and own not in result
        item.update(id=own if usable else ids.input_id(response, position), type=type_of(item) or "message")
        if item["type"] == "message" and isinstance(text := item.get("content", ""), str):
            said = {"type": "output_text", "text": text, "annotations": []}
            item["content"] = [said if item["role"] == "assistant" else {"type": "input_text", "text": text}]
        result[item["id"]] = item
    return list(result.values())
