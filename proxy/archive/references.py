"""Looks up what a Responses request only names: an earlier response, and items of earlier responses."""

import asyncio

import orjson

from middleware.apis.responses import ids
from middleware.apis.responses.history import is_reference, items_in
from middleware.errors import ApiError, invalid
from middleware.types import Json
from state.responses import StoredResponse
from state.store import Store

_AT_ONCE = 16  # how many responses are fetched together, so that one request does not take every connection


async def earlier_items(store: Store, scope: str, body: Json) -> list[Json]:
    """Returns the input and the output of the response from which a request goes on."""
    if not (previous := body.get("previous_response_id")):
        return []
    name = ids.name_in(previous)
    stored = await store.responses.get(scope, name, history=True) if name else None
    if stored is None:
        message = "There is no such previous response for this key. It may have expired, or not have been stored."
        raise ApiError(400, "previous_response_not_found", message, param="previous_response_id")
    if stored.running:
        raise invalid("previous_response_id", "names a response that has not ended yet")
    return [*items_in(stored.history), *_output_of(stored)]


async def with_items_looked_up(store: Store, scope: str, body: Json) -> Json:
    """Returns the body with each item reference in its input replaced by the item."""
    items = body.get("input")
    if not (isinstance(items, list) and any(map(is_reference, items))):
        return body
    places = {at: ids.place_of(item.get("id")) for at, item in enumerate(items) if is_reference(item)}
    sources = list(dict.fromkeys((place.response, place.is_input) for place in places.values() if place))
    found: dict[tuple[str, bool], list[Json]] = {}
    for start in range(0, len(sources), _AT_ONCE):
        batch = sources[start : start + _AT_ONCE]
        fetched = await asyncio.gather(*(_items_of(store, scope, name, is_input=side) for name, side in batch))
        found.update(zip(batch, fetched, strict=True))
    items = items.copy()
    for at, place in places.items():
        if place is None or place.position >= len(listed := found[place.response, place.is_input]):
            message = f"`input[{at}]` names no item that is stored for this key. It may have expired."
            raise ApiError(404, "item_not_found", message, param=f"input[{at}].id")
        items[at] = listed[place.position]
    return {**body, "input": items}


async def _items_of(store: Store, scope: str, name: str, *, is_input: bool) -> list[Json]:
    if (stored := await store.responses.get(scope, name, history=is_input)) is None:
        return []
    return items_in(stored.history) if is_input else _output_of(stored)


def _output_of(stored: StoredResponse) -> list[Json]:
    output: list[Json] = orjson.loads(stored.record)["output"]
    return output
