"""Runs the proxy's transport and nothing else: `python -m bench.gateways.bare ENGINE_URL PORT`.

It relays bytes without reading them, so it shows the part of the proxy's cost that a faster parser cannot remove.
"""

import asyncio
import sys

import uvloop
from aiohttp import web

from backends.client import EngineClient, new_session
from proxy.http.server import listening
from proxy.transport.client import ClientStream
from proxy.transport.engine import EngineStream


async def serve(engine: str, port: str) -> None:
    async def relay(request: web.Request) -> web.StreamResponse:
        outgoing = ClientStream(request)
        reply = await client.generate(request.path, await request.read(), {})
        with EngineStream(reply, outgoing.send) as incoming:
            while await incoming.run(client.silence):
                await outgoing.drain()
        return outgoing.response

    app = web.Application(client_max_size=64 << 20)
    app.router.add_post("/v1/chat/completions", relay)
    async with new_session() as session, listening(app, "127.0.0.1", int(port)):
        client = EngineClient(session, engine, silence=600)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
