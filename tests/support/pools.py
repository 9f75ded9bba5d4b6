"""A proxy in front of several scripted engines, for tests of failover."""

import contextlib
import itertools

from tests.support.harness import proxy_before
from tests.support.scripted import Engine


@contextlib.asynccontextmanager
async def pool(*engines, **settings):
    """Starts the engines, and a proxy in front of them.

    The client's requests belong to a session that prefers the first engine, which is `client.engine`. The second
    engine is `client.spare`. Nothing is ejected, so a test can fail the first engine again and again.
    """
    async with contextlib.AsyncExitStack() as stack:
        for engine in engines:
            await stack.enter_async_context(engine)
        settings = {"retry_budget": 1, "eject_seconds": 0, "remember": False, **settings}
        client = await stack.enter_async_context(proxy_before(*engines, **settings))
        client.spare = engines[1]
        for name in itertools.count():
            client.session.headers["X-Session-Id"] = str(name)
            await client.chat(max_tokens=1)
            if client.engine.generations:
                break
        yield client


def pair(dialects, options=dict, **settings):
    """Returns a `pool` with one engine for each dialect. `options` is called for each engine's arguments."""
    return pool(*(Engine(dialect, tool_parser=True, **options()) for dialect in dialects), **settings)
