"""Tests that one caller's slow or oversized use of the store costs no other request anything."""

import asyncio
import contextlib
import errno
import os

import pytest

from state.local.store import LocalStore
from state.redis import connection
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.reporter import Reporter
from state.responses import NewResponse, Segment
from state.store import COUNTS, Limits, Miss, Rejected, Report, Unavailable
from state.streams import Batch, Status, Verdict
from tests.faults import KEY
from tests.support.harness import FOREVER, SUM, SUM_ANSWER, SUM_THOUGHT, bearer, scripted, until, user
from tests.support.redis_servers import redis_server
from tests.support.replicas import RESUMABLE, after

ONES = dict.fromkeys(COUNTS, 1)
MIB = 1 << 20


@contextlib.asynccontextmanager
async def store_on(redis, seconds=0.25, **limits):
    link = Connection(redis.url, seconds, lambda: None)
    await link.start()
    await until(lambda: link.available)
    try:
        yield RedisStore(link, Limits(**limits))
    finally:
        await link.close()


def outages(log):
    return [line for line in log if line["event"] == "redis_unavailable"]


def ended(name, thoughts):
    return Report(name, "s", ONES, ended=True, thoughts=thoughts)


async def written(events):
    async with asyncio.timeout(30):
        for event in events:
            await event.wait()


async def running_stream(client, headers=RESUMABLE, **fields):
    response = await client.post(client.path, client.body(FOREVER, stream=True, **fields), headers)
    await response.content.readuntil(b"\n\n")
    return response


async def can_resume(client, response):
    async with client.get(f"/v1/streams/{response.headers['X-Stream-Id']}", after(1)) as rest:
        return rest.status == 200 and (await rest.content.readline()) == b"id: 2\n"


@pytest.mark.slow
async def test_a_huge_report_is_counted_and_stored_in_part_with_no_outage(redis, log):
    async with store_on(redis) as store:
        reporter, thoughts = Reporter(store), {f"t{n}": f"{n}" + "x" * (MIB // 4) for n in range(256)}
        await written(reporter.end("big", None, ended("earlier", {"kept": "x", "t255": "another"})))
        huge = reporter.end("big", None, ended("huge", {"longest": "x" * 20 * MIB, **thoughts}))
        for scope in ("big", "other"):
            await written(reporter.end(scope, None, ended("small", {"small": "y"})))
            assert await store.recall(scope, ["small"]) == ["y"]
        await written(huge)
        found = await store.recall("big", ["kept", "longest", *thoughts])
        assert found[:34] == ["x", Miss.ABSENT, *list(thoughts.values())[:32]] and found[-1] is Miss.AMBIGUOUS
        assert (await store.session("big", "s")).usage["requests"] == 3
        await reporter.close()
    assert outages(log) == []


async def test_a_write_that_hangs_holds_up_no_other_scope():
    class Hanging(LocalStore):
        async def write(self, scope, writer, reports):
            await (asyncio.Event().wait() if scope == "slow" else super().write(scope, writer, reports))

    reporter = Reporter(store := Hanging(Limits(), MIB))
    reporter.end("slow", None, ended("a", {"a": "x"}))
    await written(reporter.end("other", None, ended("b", {"b": "y"})))
    await reporter.flush("other", live=True)
    assert await store.recall("other", ["b"]) == ["y"]


@pytest.mark.parametrize("error", [Rejected, Unavailable])
async def test_thinking_that_keeps_failing_is_given_up_and_its_request_still_counts(error):
    class Choking(LocalStore):
        async def write(self, scope, writer, reports):
            if any("bad" in report.thoughts for report in reports):
                raise error
            await super().write(scope, writer, reports)

    reporter = Reporter(store := Choking(Limits(), MIB))
    reporter.end("a", None, ended("bad", {"bad": "x"}))
    for _ in range(4):
        await reporter.flush()
    await written(reporter.end("a", None, ended("good", {"good": "y"})))
    assert await store.recall("a", ["bad", "good"]) == [Miss.ABSENT, "y"]
    assert (await store.session("a", "s")).usage["requests"] == 2
    await reporter.close()


async def test_a_full_backlog_costs_the_caller_who_filled_it(monkeypatch):
    monkeypatch.setattr("state.reporter._BACKLOG_BYTES", 10_000)
    reporter = Reporter(store := LocalStore(Limits(), MIB))
    store.available = False
    reporter.end("quiet", None, ended("a", {"a": "x"}))
    for n in range(20):
        reporter.end("loud", None, ended(str(n), {str(n): "x" * 1000}))
    store.available = True
    await reporter.close()
    assert await store.recall("quiet", ["a"]) == ["x"]
    assert await store.recall("loud", ["0", "19"]) == [Miss.ABSENT, "x" * 1000]


async def test_a_value_that_the_server_will_not_take_fails_alone(log):
    with redis_server("proto-max-bulk-len 1mb") as redis:
        async with store_on(redis, 5) as store:
            with pytest.raises(Rejected):
                await store.streams.append("big", "a", "o", Batch(0, b"e", request=b"x" * 2 * MIB))
            assert store.available and await store.session("other", "s") is None
    assert outages(log) == []


async def test_an_operation_that_gets_no_answer_fails_alone(redis, monkeypatch, log):
    async def deaf(client, key, operation, *arguments):
        return await (asyncio.Event().wait() if operation == "erase" else evaluate(client, key, operation, *arguments))

    evaluate = connection.evaluate
    monkeypatch.setattr(connection, "evaluate", deaf)
    async with store_on(redis) as store:
        with pytest.raises(Rejected):
            await store.erase("a", "s")
        assert store.available and await store.session("a", "s") is None
    assert outages(log) == []


async def test_a_lack_of_descriptors_is_no_outage(redis, monkeypatch, log):
    async def open_connection(*arguments, **options):
        if refusals:
            raise OSError(refusals.pop(), os.strerror(errno.EMFILE))
        return await real(*arguments, **options)

    refusals, real = [errno.EMFILE] * 12, asyncio.open_connection
    async with store_on(redis, 5) as store:
        monkeypatch.setattr(asyncio, "open_connection", open_connection)
        assert await asyncio.gather(*(store.session("a", "s") for _ in range(8))) == [None] * 8
    assert len(refusals) < 12 and outages(log) == []


@pytest.mark.slow
async def test_streams_outlast_a_server_that_someone_else_holds_up(redis, log):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 0.2}, delay=0.01) as client:
        streams = [await running_stream(client) for _ in range(3)]
        with redis.stalled():
            await asyncio.sleep(0.5)
        await asyncio.sleep(0.2)
        assert [await can_resume(client, each) for each in streams] == [True] * 3
    assert outages(log) == []


@pytest.mark.slow
@pytest.mark.parametrize(("size", "reason"), [(28, None), (50, "too_large")])
async def test_a_large_request_leaves_other_streams_resumable(redis, size, reason, log):
    async with scripted(settings={"redis": redis.url}, delay=0.01) as client:
        streams = [await running_stream(client) for _ in range(3)]
        large = await running_stream(client, {**bearer("b"), "X-Resumable": "true"}, metadata={"a": "x" * size * MIB})
        assert large.headers.get("X-Not-Resumable") == reason and ("X-Stream-Id" in large.headers) == (not reason)
        assert [await can_resume(client, each) for each in streams] == [True] * 3
    assert outages(log) == []


@pytest.mark.slow
async def test_many_turns_and_large_batches_are_read_in_pages(redis):
    async with store_on(redis, 5) as store:
        await store.write("a", "w", [ended("r", {"0": "x" * 3 * MIB, "2999": "y"})])
        assert await store.recall("a", list(map(str, range(3000)))) == ["x" * 3 * MIB, *[Miss.ABSENT] * 2998, "y"]
        for each in (LocalStore(Limits(), 64 * MIB), store):
            for number in range(5):
                batch = Batch(number, b"e" * MIB, number, b"j" * MIB, b"c", b"request", lease=-1)
                await each.streams.append("a", "n", "o", batch)
            assert len((await each.streams.read("a", "n", 0)).events) == 2
        assert (await store.streams.claim("a", "n", "heir")).journals == [b"j" * MIB] * 5


@pytest.mark.slow
@pytest.mark.every_api(quick=False)
async def test_a_new_stream_is_not_resumable_where_it_would_evict_a_running_one(store, log):
    async with scripted(settings={**store, "scope_mb": 0.03}) as client:
        await client.chat()
        client.engine.fail_after, streams = (12, "hang"), []
        while not streams or "X-Stream-Id" in streams[-1].headers:
            streams.append(await running_stream(client))
            await asyncio.sleep(0.05)
        refused = streams.pop()
        assert refused.headers["X-Not-Resumable"] == "scope_full" and len(streams) > 1
        assert "X-Stream-Id" in (await running_stream(client, {**RESUMABLE, **bearer("other")})).headers
        assert all([await can_resume(client, each) for each in streams])
        refused.close()
        await until(lambda: any(line.get("not_resumable") == "scope_full" for line in log))
        assert 'thinkproxy_not_resumable_total{reason="scope_full"}' in await (await client.get("/metrics")).text()

        for each in streams:
            await client.session.delete(f"{client.url}/v1/streams/{each.headers['X-Stream-Id']}", headers=KEY)
        client.engine.fail_after = None
        again = await client.chat(stream=True, headers=RESUMABLE)
        assert again.split == (SUM_THOUGHT, SUM_ANSWER) and "X-Stream-Id" in again.headers


@pytest.mark.parametrize("kind", ["local", "local in all", "redis"])
async def test_only_streams_that_nobody_needs_make_room(redis, kind):
    async def append(name, number=0, status=Status.OPEN):
        batch = Batch(number, b"e" * 1000, request=b"r", status=status)
        await asyncio.sleep(0.002)  # Redis tells a read from a write by the millisecond
        return (await store.streams.append("a", name, "o", batch)).verdict

    async with store_on(redis, 5, scope_bytes=3000) as remote:
        local = LocalStore(Limits(scope_bytes=3000), MIB) if kind == "local" else LocalStore(Limits(), 3000)
        store = remote if kind == "redis" else local
        assert [await append(name) for name in "xyz"] == [Verdict.STORED, Verdict.STORED, Verdict.FULL]
        await store.streams.read("a", "x", 0)
        assert [await append("y", 1), await append("x", 1, Status.DONE)] == [Verdict.STORED] * 2
        await store.streams.cancel("a", "y")
        assert await append("z") is Verdict.FULL, "the reader of x has not seen its end"
        assert (await store.streams.read("a", "x", 1)).status is Status.DONE
        assert await append("z") is Verdict.STORED and await store.streams.read("a", "x", 0) is None


@pytest.mark.parametrize("kind", ["local", "redis"])
@pytest.mark.parametrize("large", ["record", "history"])
async def test_a_running_response_is_not_evicted_until_it_is_taken_for_lost(redis, kind, large, monkeypatch):
    async def add(name, running, parent=None):
        record, items = (b"x" * 10_000, b"i") if large == "record" else (b"r", b"x" * 10_000)
        return await store.responses.add("a", NewResponse(name, record, Segment(name, parent, items), running, None, 0))

    async with store_on(redis, 5, scope_bytes=25_000) as remote:
        store = remote if kind == "redis" else LocalStore(Limits(scope_bytes=25_000), MIB)
        assert await store.responses.add("a", NewResponse("root", b"r", Segment("root", None, b"i"), False, None, 0))
        assert [await add("p", True, "root"), await add("q", False), await add("r", True)] == [True] * 3
        assert [await add("s", True), await add("t", False)] == [False] * 2
        assert await store.responses.get("a", "q") is None
        assert await store.responses.finish("a", "p", b"y" * 20_000)
        assert len((await store.responses.get("a", "p", history=True)).history) == 2
        assert (await store.responses.get("a", "r", history=True)).running

        monkeypatch.setattr("state.local.responses.RUNNING_SECONDS", -1)
        monkeypatch.setitem(remote._common, "running_ttl", -1000)
        assert [await add("u", False), await add("v", False)] == [True] * 2
        assert await store.responses.get("a", "r") is None


@pytest.mark.slow
async def test_a_burst_of_background_responses_is_refused_in_part_and_the_rest_all_end(store):
    async def create(n):
        body = {"model": "tiny-think", "input": [user(f"{n}" + "x" * 20_000), user(SUM)], "background": True}
        async with client.post("/v1/responses", body, KEY) as reply:
            return reply.status, (await reply.json()).get("id")

    async def status(name):
        return (await (await client.get(f"/v1/responses/{name}", KEY)).json()).get("status")

    async with scripted(settings={**store, "scope_mb": 0.25}) as client:
        await client.chat()
        client.engine.fail_after = 12, "hang"
        replies = await asyncio.gather(*map(create, range(20)))
        names = [name for code, name in replies if code == 200]
        assert 1 < len(names) < 20 and {code for code, _ in replies} <= {200, 413, 503}
        assert [await status(name) for name in names] == ["in_progress"] * len(names)
        client.engine.fail_after = None
        for name in names:
            async with client.get(f"/v1/responses/{name}?stream=true", KEY) as events:
                assert "response.completed" in await events.text()
            assert await status(name) == "completed"
