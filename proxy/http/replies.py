"""Builds the responses that are not streams."""

from aiohttp import web

from middleware.apis.base import Api
from middleware.packed import Packed, to_json
from middleware.types import Json
from proxy.budget import Hold
from proxy.service import SERVICE

_LARGE = 1 << 18

API = web.RequestKey("api", Api)  # the request's errors take the shape of this API
IS_RELAYED = web.RequestKey("is_relayed", bool)  # this is set once the request has been passed to an engine as it is


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


async def send_whole(http: web.Request, data: bytes, headers: dict[str, str], status: int = 200) -> web.StreamResponse:
    """Replies with a body. A large one is sent from here, so that it counts against the budget until it has gone."""
    if len(data) < _LARGE:
        return web.Response(status=status, headers=headers, body=data)
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = len(data)
    with Hold(http.app[SERVICE].budget, len(data)):
        await response.prepare(http)
        for block in Packed([data]).blocks():
            await response.write(block)
    return response
