"""Builds the responses that are not streams."""

import orjson
from aiohttp import web

from middleware.types import Json


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")
