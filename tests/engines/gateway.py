"""A gateway to put between the proxy and a real engine, which can refuse routes and change what passes."""

import contextlib
import json
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from proxy.http.server import listening


def unchanged(value):
    return value


@dataclass
class Gateway:
    engine: object
    statuses: dict = field(default_factory=dict)  # by path: the gateway answers these itself
    change_request: object = unchanged  # takes and gives the body of a POST
    change_reply: object = unchanged  # takes and gives each line of a reply, as bytes
    url: str = None
    bodies: list = field(default_factory=list)  # of the POSTs that it passed on

    async def relay(self, request, session):
        if status := self.statuses.get(request.path):
            return web.Response(status=status, text="The gateway answered.")
        body = self.change_request(json.loads(await request.read())) if request.method == "POST" else None
        self.bodies += [body] if body else []
        async with session.request(request.method, self.engine.url + request.path, json=body) as upstream:
            response = web.StreamResponse(status=upstream.status, headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            async for line in upstream.content:
                await response.write(self.change_reply(line))
            return response


@contextlib.asynccontextmanager
async def gateway_before(engine, **options):
    gateway = Gateway(engine, **options)
    # An engine may close its connection after an error, so none is used twice.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), read_bufsize=1 << 20) as session:

        async def relay(request):
            return await gateway.relay(request, session)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", relay)
        async with listening(app, "127.0.0.1", 0) as gateway.url:
            yield gateway
