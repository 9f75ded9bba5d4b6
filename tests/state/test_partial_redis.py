"""Tests a Redis that is restricted, full or being resharded, and stored state while no engine answers."""

import asyncio
import contextlib
import itertools
import re
from pathlib import Path

import pytest

from tests.faults import KEY
from tests.support.harness import (
    FOREVER,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    assistant,
    bearer,
    proxy_before,
    read_reply,
    scripted,
    until,
    user,
)
from tests.support.redis_servers import SlotMove, redis_cluster, redis_server
from tests.support.replicas import RESUMABLE, after, refusal, shared, stream_keys
from tests.support.scripted import Engine

ROOT = Path(__file__).parents[2]
IN_SESSION = {**RESUMABLE, "X-Session-Id": "s"}
NUMBERS = itertools.count()


def redis_events(log):
    return [line["event"] for line in log if line["event"].startswith("redis")]


async def store_everything(client):
    """Stores a turn, and returns the paths of a stream, a response and a session."""
    stream = await client.chat(stream=True, headers=IN_SESSION)
    async with client.post(
        "/v1/responses", {"model": "tiny-think", "input": SUM}, IN_SESSION | {"X-Resumable": "false"}
    ) as reply:
        response = (await reply.json())["id"]
    return [f"/v1/streams/{stream.headers['X-Stream-Id']}", f"/v1/responses/{response}", "/v1/sessions/s"]


async def statuses(client, method, paths, headers=KEY):
    found = []
    for path in paths:
        async with client.session.request(method, client.url + path, headers=headers) as reply:
            await reply.read()
            found.append(reply.status)
    return found


async def read_and_delete(client, paths):
    assert await statuses(client, "GET", [*paths, f"{paths[1]}/input_items"]) == [200] * 4
    assert await statuses(client, "DELETE", paths) == [200] * 3
    assert await statuses(client, "GET", paths) == [404] * 3


async def restores(client):
    question = f"Why {next(NUMBERS)}?"
    await client.chat(messages=[user(SUM), assistant(SUM_ANSWER), user(question)], headers=KEY)
    return any(question in each.prompt and SUM_THOUGHT in each.prompt for each in client.engine.generations)


def rules_in_the_manual():
    return re.search(r"ACL SETUSER thinkproxy on >PASSWORD (.*?)```", (ROOT / "docs/redis.md").read_text(), re.S)[1]


def test_the_manual_lists_every_command_of_the_script():
    script = "".join(path.read_text() for path in (ROOT / "state/redis/script").iterdir())
    commands = re.findall(r"(?:redis\.call|from_hash)[(,] ?'([A-Z]+)'", script)
    assert commands and {f"+{command.lower()}" for command in commands} <= set(rules_in_the_manual().split())


@pytest.mark.parametrize("rules", ["~* +@all -@dangerous", "manual"])
@pytest.mark.parametrize("kind", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
async def test_a_restricted_user_can_do_everything(request, redis, kind, rules, log):
    nodes = request.getfixturevalue("shared_cluster") if kind == "cluster" else [redis]
    for node in nodes:
        node.client.flushall()
        given = (rules_in_the_manual() if rules == "manual" else rules).split()
        node.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", ">word", *given)
    async with scripted(settings={**shared(redis), "redis": nodes[0].url.replace("//", "//limited:word@")}) as client:
        paths = await store_everything(client)
        assert await restores(client)
        await read_and_delete(client, paths)
    assert redis_events(log) == []


@pytest.mark.slow
@pytest.mark.parametrize("full_at_start", [False, True])
async def test_a_full_server_is_read_and_deleted_from(full_at_start, log):
    with redis_server("maxmemory-policy noeviction") as redis:
        async with scripted(settings=shared(redis), delay=0.002) as first, contextlib.AsyncExitStack() as stack:
            paths = await store_everything(first)
            running = await first.post(first.path, first.body(FOREVER, stream=True), RESUMABLE)
            redis.client.config_set("maxmemory", 1)
            client = first
            if full_at_start:
                client = await stack.enter_async_context(proxy_before(first.engine, **shared(redis)))
            new = await client.chat(stream=True, headers={**RESUMABLE, "X-Session-Id": "meanwhile"})
            assert new.split == (SUM_THOUGHT, SUM_ANSWER) and new.headers["X-Not-Resumable"] == "store_unavailable"
            async with client.post("/v1/responses", {"input": "Hi", "background": True}, KEY) as refused:
                assert refused.status == 503 and "full" in (await refused.json())["error"]["message"]
            assert await restores(client)
            await read_and_delete(client, paths)
            async with client.get(f"/v1/streams/{running.headers['X-Stream-Id']}", after(1)) as rest:
                assert await rest.content.readline() == b"id: 2\n"
            assert redis_events(log) == ["redis_unavailable"]
            assert "thinkproxy_store_up 0" in await (await client.get("/metrics")).text()

            redis.client.config_set("maxmemory", 0)
            await until(lambda: redis_events(log) == ["redis_unavailable", "redis_recovered"])
            assert (await (await client.get("/v1/sessions/meanwhile", KEY)).json())["usage"]["requests"] == 1


@pytest.mark.slow
async def test_resharding_under_traffic_loses_nothing(log):
    async def converse():
        while moving:
            reply = await client.chat(stream=True, headers=IN_SESSION)
            replies.append(reply)
            assert await restores(client)
            assert await statuses(client, "GET", paths) == [200] * 3

    with redis_cluster() as nodes:
        async with scripted(settings=shared(nodes[0]), delay=0.005) as client:
            paths, replies, moving = await store_everything(client), [], True
            key = next(key for node in nodes for key in stream_keys(node))
            traffic = asyncio.gather(*(converse() for _ in range(4)))
            for _ in range(4):
                await asyncio.sleep(0.3)
                (move := SlotMove(nodes, key)).begin()
                while move.move_keys(3):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                move.finish()
            moving = False
            await traffic
            for reply in replies:
                assert await (await client.get(f"/v1/streams/{reply.headers['X-Stream-Id']}", KEY)).text() == reply.raw
            assert (await (await client.get(paths[2], KEY)).json())["usage"]["requests"] == len(replies) + 2
    assert len(replies) >= 4 and redis_events(log) == []


@pytest.mark.slow
async def test_a_move_that_is_stuck_delays_only_its_own_caller_and_loses_nothing(monkeypatch, log):
    monkeypatch.setattr("state.redis.connection._POSTPONED_SECONDS", 0.3)
    with redis_cluster() as nodes:
        async with scripted(settings=shared(nodes[0])) as client:
            paths = await store_everything(client)
            (move := SlotMove(nodes, next(key for node in nodes for key in stream_keys(node)))).begin()
            move.move_keys(5)
            waiting = asyncio.create_task(client.chat(stream=True, headers=IN_SESSION))
            assert (await client.chat(headers={**KEY, "X-Session-Id": "s"})).status == 200
            assert await statuses(client, "GET", paths) == [503] * 3
            assert "X-Stream-Id" in (await client.chat(stream=True, headers=RESUMABLE | bearer("other"))).headers
            move.finish()
            assert "X-Stream-Id" in (await waiting).headers
            assert (await (await client.get(paths[2], KEY)).json())["usage"]["requests"] == 4
            await read_and_delete(client, paths)
    assert redis_events(log) == []


OWN_KEYS = {"api_key": [KEY["Authorization"].removeprefix("Bearer "), "other"]}


@pytest.mark.parametrize("fault", ["gone", pytest.param("hung", marks=pytest.mark.slow)])
async def test_stored_state_needs_no_engine_where_the_proxy_checks_keys(store, fault, monkeypatch):
    async def hang(*_):
        await released.wait()

    monkeypatch.setattr("proxy.http.auth._SECOND_CHECK_SECONDS", 0.05)
    released = asyncio.Event()
    async with contextlib.AsyncExitStack() as running:
        engine = await running.enter_async_context(Engine("vllm"))
        async with proxy_before(engine, **store, **OWN_KEYS) as client:
            paths = await store_everything(client)
            engine.intercept = hang
            if fault == "gone":
                await running.aclose()
            assert await statuses(client, "GET", paths, bearer("wrong")) == [401] * 3
            assert await statuses(client, "GET", paths, bearer("other")) == [404] * 3
            await read_and_delete(client, paths)
            released.set()


async def test_an_engine_that_answers_can_still_refuse_a_key_that_the_proxy_accepts():
    async with scripted(settings=OWN_KEYS) as client:
        paths = await store_everything(client)
        client.engine.api_key = "new"
        assert await statuses(client, "GET", paths) == [401] * 3


async def test_stored_state_stays_closed_where_only_an_engine_can_check_the_key():
    async with contextlib.AsyncExitStack() as running:
        engine = await running.enter_async_context(Engine("vllm"))
        async with proxy_before(engine) as client:
            paths = await store_everything(client)
            await running.aclose()
            assert [await refusal(client.get(path, KEY)) for path in paths] == [(503, "not_ready")] * 3


async def test_a_replica_with_no_engine_leaves_an_orphaned_stream_for_one_that_has(redis):
    async with Engine("vllm") as gone:
        pass
    async with (
        scripted(settings={**shared(redis), **OWN_KEYS}) as client,
        proxy_before(gone, **shared(redis), **OWN_KEYS) as cut_off,
    ):
        await client.chat(headers=KEY)
        client.engine.fail_after = 12, "hang"
        response = await client.post(client.path, client.body(stream=True), RESUMABLE)
        path = f"/v1/streams/{response.headers['X-Stream-Id']}"
        redis.client.hset(stream_keys(redis)[0], mapping={"owner": "another", "lease": 0})
        await response.read()
        client.engine.fail_after = None
        assert '"not_ready"' in await (await cut_off.get(path, KEY)).text()
        rest = await client.get(path, KEY)
        assert read_reply(rest.status, rest.headers, await rest.text()).split == (SUM_THOUGHT, SUM_ANSWER)
