"""Batches that share a run of the Redis script each get the result that they would get alone."""

import asyncio
import contextlib

import pytest

from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.redis.streams import RedisStreams
from state.store import Limits, Rejected, Unavailable
from state.streams import Batch, Verdict
from tests.support.redis_servers import redis_server

NAMES = [f"s{n}" for n in range(70)]


@contextlib.asynccontextmanager
async def begun(url, scopes=("a",)):
    """Gives the streams of a store in which each scope has begun one with each name."""
    connection = Connection(url, 5, lambda: None)
    await connection.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        streams = RedisStore(connection, Limits()).streams
        for scope in scopes:
            for name in NAMES:
                await streams.append(scope, name, "me", Batch(0, b"first", 1, b"[]", b"{}", b"request"))
        yield streams


def second(streams, name, scope="a", owner="me"):
    text = f"{scope} {name}".encode()
    return streams.append(scope, name, owner, Batch(1, text, 2, b"journal " + text, b"checkpoint " + text, lease=-1))


async def test_many_streams_share_few_runs_and_keep_their_own_parts(redis):
    async with begun(redis.url, "ab") as streams:
        redis.client.config_resetstat()
        receipts = await asyncio.gather(*(second(streams, name, scope) for name in NAMES for scope in "ab"))
        assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 4
        assert {receipt.verdict for receipt in receipts} == {Verdict.STORED}
        for scope, name in [("a", "s0"), ("b", "s1"), ("a", "s69")]:
            text, left = f"{scope} {name}".encode(), await streams.claim(scope, name, "heir")
            assert (left.journals, left.checkpoint) == ([b"[]", b"journal " + text], b"checkpoint " + text)
            assert (await streams.read(scope, name, 0)).events == [b"first", text]


async def test_what_goes_wrong_with_one_stream_leaves_the_others_alone(redis):
    async with begun(redis.url) as streams:
        await streams.cancel("a", "s1")
        redis.client.set(*redis.client.keys("*}:stream:s2"), "damaged")
        tasks = [asyncio.create_task(second(streams, name)) for name in ("s0", "s1", "s2", "s3", "unknown", "s4")]
        tasks.append(asyncio.create_task(second(streams, "s5", owner="another")))
        await asyncio.sleep(0)
        tasks[3].cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [getattr(result, "verdict", type(result)) for result in results] == [
            *(Verdict.STORED, Verdict.CANCELLED, Rejected, asyncio.CancelledError),
            *(Verdict.GONE, Verdict.STORED, Verdict.FENCED),
        ]
        assert (await streams.read("a", "s3", 0)).events == [b"first"]


async def test_every_writer_learns_of_an_outage():
    with redis_server() as server:
        async with begun(server.url) as streams:
            server.client.config_set("min-replicas-to-write", 1)
            for task in [asyncio.create_task(second(streams, name)) for name in NAMES]:
                with pytest.raises(Unavailable):
                    await task


async def test_no_writer_waits_for_a_run_that_was_cancelled():
    async def cancelled(*_):
        raise asyncio.CancelledError

    streams = RedisStreams(cancelled, Limits())
    tasks = [asyncio.create_task(second(streams, name)) for name in NAMES]
    await asyncio.wait(tasks, timeout=1)
    assert all(task.cancelled() for task in tasks)
