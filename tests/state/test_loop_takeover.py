"""A proxy that takes a stream over goes on watching its thinking for loops."""

import pytest

from middleware.output.loops import WINDOW
from tests.contract.test_loops import assert_cut, looping
from tests.faults import Reader
from tests.support.harness import chat_body, proxy_before, until
from tests.support.replicas import held_at, replica, shared
from tests.support.scripted import Engine


@pytest.mark.slow
async def test_a_takeover_does_not_restart_the_window(dialect, redis, log):
    async with Engine(dialect, looping(), step=5) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            await Reader([url], chat_body("Hello.")).result()
            engine.fail_after = 1100, "hang"
            reader = Reader([url, heir.url], chat_body(stop_loops=True))
            await held_at(engine, 1100, [reader])
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        assert_cut(reply := await reader.result())
    assert len(reply.thinking) < 1.9 * WINDOW
    assert [line["leg_causes"] for line in log if line.get("taken_over")] == ["failover,loop"]
