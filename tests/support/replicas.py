"""Proxies that share one Redis, and requests for their resumable streams."""

import contextlib

from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from tests.faults import KEY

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
