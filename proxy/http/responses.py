"""Serves the routes of stored responses, under /v1/responses/{id}."""

from typing import Annotated, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, Field

from middleware.apis.common.fields import checked
from middleware.apis.responses import RESPONSES, ids
from middleware.apis.responses.history import items_in, listed
from middleware.errors import ApiError, invalid
from proxy.caller import Caller
from proxy.http import auth, background
from proxy.http.replies import json_response
from proxy.http.streams import send_stream
from proxy.resumable.stored import stream_name
from proxy.service import SERVICE
from state.responses import StoredResponse


class _Retrieval(BaseModel):
    stream: bool = False
    starting_after: Annotated[int, Field(ge=-1, lt=2**62)] = -1


class _Paging(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def get_response(http: web.Request) -> web.StreamResponse:
    query = checked(_Retrieval, dict(http.query))
    caller, name = await _reader(http)
    if query.stream:  # the stream's SSE events have ids from 1, and sequence numbers from 0
        return await send_stream(http, caller, stream_name(RESPONSES, name), query.starting_after + 1)
    stored = await _stored(http, caller, name)
    if stored.running and await background.take_over_or_fail(
        http.app[SERVICE], caller, name, orjson.loads(stored.record)
    ):
        stored = await _stored(http, caller, name)
    return web.Response(body=stored.record, content_type="application/json")


async def delete_response(http: web.Request) -> web.Response:
    """Deletes a response, and any stream that holds it too."""
    store, (caller, name) = http.app[SERVICE].store, await _reader(http)
    await store.streams.cancel(caller.scope, stream_name(RESPONSES, name))
    if not await store.responses.delete(caller.scope, name):
        raise _not_found()
    return json_response({"id": ids.response_id(name), "object": "response", "deleted": True})


async def cancel_response(http: web.Request) -> web.Response:
    caller, name = await _reader(http)
    response = orjson.loads((await _stored(http, caller, name)).record)
    if not response["background"]:
        raise ApiError(400, "not_background", "Only a response that was made with `background` can be cancelled.")
    await background.cancel(http.app[SERVICE], caller, name, response)
    return web.Response(body=(await _stored(http, caller, name)).record, content_type="application/json")


async def list_input_items(http: web.Request) -> web.Response:
    """Replies with a page of all that the model was given, including the items of earlier responses."""
    query = checked(_Paging, dict(http.query))
    caller, name = await _reader(http)
    items = listed(items_in((await _stored(http, caller, name, history=True)).history), name)
    if query.order == "desc":
        items.reverse()
    if query.after:
        last_seen = next((at for at, item in enumerate(items) if item["id"] == query.after), None)
        if last_seen is None:
            raise invalid("after", "must be the id of one of the response's input items")
        del items[: last_seen + 1]
    page = items[: query.limit]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return json_response({"object": "list", "data": page, **ends, "has_more": len(items) > len(page)})


async def refuse_websocket(_: web.Request) -> web.Response:
    """Answers with the one status after which Codex falls back to HTTP at once."""
    raise ApiError(426, "websocket_not_supported", "The proxy has no WebSocket mode. Use POST /v1/responses.")


async def _reader(http: web.Request) -> tuple[Caller, str]:
    """Returns the caller and the response's name. Callers with no key may read too, as the name cannot be guessed."""
    service = http.app[SERVICE]
    if (name := ids.name_in(http.match_info["id"])) is None:
        raise _not_found()
    await auth.confirm_key(http, service)
    return auth.caller_of(http, service.settings), name


async def _stored(http: web.Request, caller: Caller, name: str, *, history: bool = False) -> StoredResponse:
    if (stored := await http.app[SERVICE].store.responses.get(caller.scope, name, history=history)) is None:
        raise _not_found()
    return stored


def _not_found() -> ApiError:
    return ApiError(404, "response_not_found", "There is no such response for this API key. It may have expired.")
