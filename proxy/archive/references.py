"""Looks up what a Responses request only names: an earlier response, and items of earlier responses."""

import asyncio
from collections import defaultdict

import orjson

from middleware.apis.responses import ids
from middleware.apis.responses.history import is_reference, items_in
from middleware.errors import ApiError, invalid
from middleware.types import Json
from state.responses import Responses

_AT_ONCE = 8  # how many responses are fetched together, so that one request does not take every connection

_Source = tuple[str, bool]  # a response's name, and whether its input is meant or its output


class References:
    """Fetches for one request. `responses` is None if this proxy can store nothing."""

    def __init__(self, responses: Responses | None, scope: str, most_bytes: int) -> None:
        self._responses = responses
        self._scope = scope
        self._bytes_left = most_bytes  # a short request could otherwise name a large item many times

    async def earlier_items(self, body: Json) -> list[Json]:
        """Returns the input and the output of the response from which a request goes on."""
        if not (previous := body.get("previous_response_id")):
            return []
        name = ids.name_in(previous)
        stored = await self._responses.get(self._scope, name, history=True) if name and self._responses else None
        if stored is None:
            message = (
                "There is no such previous response for this API key. It may have expired, or not have been stored."
            )
            raise ApiError(400, "previous_response_not_found", message, param="previous_response_id")
        if stored.running:
            raise invalid("previous_response_id", "names a response that has not ended yet")
        return [*items_in(stored.history), *orjson.loads(stored.record)["output"]]

    async def with_items_looked_up(self, body: Json) -> Json:
        """Returns the body with each item reference in its input replaced by the item."""
        items = body.get("input")
        if not (isinstance(items, list) and any(map(is_reference, items))):
            return body
        wanted: defaultdict[_Source, dict[int, int]] = defaultdict(dict)  # positions there, by positions in `items`
        for at in (at for at, item in enumerate(items) if is_reference(item)):
            if (place := ids.place_of(items[at].get("id"))) is None:
                raise _not_found(at)
            wanted[place.response, place.is_input][at] = place.position
        items, sources = items.copy(), list(wanted)
        for start in range(0, len(sources), _AT_ONCE):
            batch = sources[start : start + _AT_ONCE]
            for source, listed in zip(batch, await asyncio.gather(*map(self._items_of, batch)), strict=True):
                for at, position in wanted[source].items():
                    if position >= len(listed):
                        raise _not_found(at)
                    items[at] = listed[position]
                    self._charge(len(orjson.dumps(items[at])))
        return {**body, "input": items}

    async def _items_of(self, source: _Source) -> list[Json]:
        name, is_input = source
        if self._responses is None:
            return []
        if not is_input:
            record = await self._responses.record(self._scope, name)
            return orjson.loads(record)["output"] if record else []
        stored = await self._responses.get(self._scope, name, history=True)
        return items_in(stored.history) if stored else []

    def _charge(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ApiError(413, "body_too_large", "The items that `input` names add up to more than `max_body_mb`.")


def _not_found(at: int) -> ApiError:
    message = f"`input[{at}]` names no item that is stored for this API key. It may have expired."
    return ApiError(404, "item_not_found", message, param=f"input[{at}].id")
