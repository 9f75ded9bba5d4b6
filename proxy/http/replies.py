"""Builds the responses that are not streams."""

import orjson
from aiohttp import web

from middleware.apis.base import Api
from middleware.types import Json

API = web.RequestKey("api", Api)  # the request's errors take the shape of this API
IS_RELAYED = web.RequestKey("is_relayed", bool)  # this is set once the request has been passed to an engine as it is


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")
