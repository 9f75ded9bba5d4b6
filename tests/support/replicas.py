"""Proxies that share one Redis, and requests for their resumable streams."""

import asyncio
import contextlib

from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from tests.faults import KEY
from tests.support.harness import until

RESUMABLE = {**KEY, "X-Resumable": "true"}


def shared(redis):
    return {"redis": redis.url, "redis_timeout": 5}


def stream_keys(redis):
    return redis.client.keys("*}:stream:*")


def after(event):
    return {**KEY, "Last-Event-ID": str(event)}


async def refusal(request):
    async with request as response:
        return response.status, (await response.json())["error"]["code"]


@contextlib.asynccontextmanager
async def replica(engine, redis, **settings):
    """A proxy in this process, as its URL and the event that makes it leave."""
    app = create_app(sources.load({"backend": engine.url, **shared(redis), **settings}, {}))
    async with server.listening(app, "127.0.0.1", 0) as url:
        yield url, app[SERVICE].leaving


async def held_at(engine, tokens, readers):
    """Until every generation hangs, and its output has had the time to reach its reader."""

    def hanging():
        live = [generation for generation in engine.generations if not generation.done]
        return len(live) >= len(readers) and all(len(generation.tokens) == tokens for generation in live)

    await until(lambda: hanging() and all(reader.chunks for reader in readers))
    await asyncio.sleep(0.2)
