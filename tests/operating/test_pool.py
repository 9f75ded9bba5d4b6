"""Several backends: who gets a request, who is well, and reloading."""

import asyncio
import json
import signal

import pytest
from aiohttp import web

from backends import pool
from tests.support.harness import (
    CHAT,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    assistant,
    bearer,
    proxy_before,
    proxy_process,
    until,
    user,
)
from tests.support.scripted import Engine

NAMES = [f"conversation {number}" for number in range(20)]


@pytest.fixture
async def engines():
    async with Engine("vllm") as first, Engine("sglang") as second:
        yield first, second


def session(name):
    return {"X-Session-Id": name}


async def served_by(client, log, question=SUM, **fields):
    reply = await client.chat(question, max_tokens=1, **fields)
    assert reply.status == 200, reply.raw
    return log[-1]["backend"]


async def spread(client, log, **fields):
    return [await served_by(client, log, headers=session(name), **fields) for name in NAMES]


async def models(client, headers=None):
    async with client.get("/v1/models", headers) as response:
        return [model["id"] for model in (await response.json())["data"]] if response.ok else response.status


@pytest.mark.every_api(quick=False)
async def test_routing_by_model(engines, log):
    async with Engine("sglang", name="other") as other, proxy_before(*engines, other) as client:
        assert set(await spread(client, log)) == {engine.url for engine in engines}
        assert set(await spread(client, log, model="other")) == {other.url}
        assert await served_by(client, log, model="other:adapter") == other.url
        assert (await client.chat(model="nobody")).error["code"] == "model_not_found"
        other.name = "renamed"
        assert await served_by(client, log, model="renamed") == other.url


async def test_models_are_merged(engines):
    async with Engine("sglang", name="other") as other, proxy_before(*engines, other) as client:
        assert await models(client) == ["tiny-think", "other"]
        await engines[0].stop()
        await other.stop()
        assert await models(client) == ["tiny-think"]
        await engines[1].stop()
        assert await models(client) == 502


async def test_a_malformed_list_of_models_is_left_out(engines):
    async def garble(*_):
        return web.json_response({"data": ["a name alone"]})

    engines[0].intercept = garble
    async with proxy_before(*engines) as client:
        assert await models(client) == ["tiny-think"]


async def test_any_name_serves_for_sglang_even_with_a_backend_down(log):
    async with Engine("sglang") as first, Engine("sglang") as second, proxy_before(first, second) as client:
        assert set(await spread(client, log, model="default")) == {first.url, second.url}
        await first.stop()
        assert set(await spread(client, log, model="default")) == {second.url}


async def test_a_backend_that_hangs_from_the_start_does_not_hold_up_the_others(engines, monkeypatch):
    async def hang(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(pool, "_LISTING_SECONDS", 0.5)
    engines[0].intercept = hang
    async with proxy_before(*engines) as client, asyncio.timeout(10):
        assert (await client.chat()).content == SUM_ANSWER
        assert (await client.get(f"/v1/streams/{'0' * 32}")).status == 404


@pytest.mark.every_api(quick=False)
async def test_two_proxies_agree_on_where_a_conversation_goes(engines, log):
    async with proxy_before(*engines) as one, proxy_before(*reversed(engines)) as two:
        by_session = await spread(one, log)
        assert by_session == await spread(two, log, question="Another question") and len(set(by_session)) == 2
        by_message = [await served_by(one, log, name) for name in NAMES]
        turns = ([{"role": "system", "content": "Hi"}, user(name), assistant("Yes"), user(SUM)] for name in NAMES)
        assert by_message == [await served_by(two, log, messages=messages) for messages in turns]
        assert len(set(by_message)) == 2


async def test_a_relayed_conversation_stays_on_its_backend(engines, log):
    async def relayed(messages):
        async with client.post("/v1/messages", {"model": "tiny-think", "messages": messages}) as response:
            await response.read()
            return log[-1]["backend"]

    async with proxy_before(*engines, relay_api="messages") as client:
        homes = [await served_by(client, log, name) for name in NAMES]
        assert homes == [await relayed([user(name), assistant("Yes"), user(SUM)]) for name in NAMES]
        for malformed in (None, 1, "text", [1], [user(None)]):
            assert await relayed(malformed) in homes


async def test_a_busy_backend_spills_over(engines, log):
    async with proxy_before(*engines) as client:
        await spread(client, log)
        home = await served_by(client, log)
        for engine in engines:
            engine.generations.clear()
            engine.fail_after = 3, "hang"
        replies = asyncio.gather(*(client.chat() for _ in range(16)))
        await until(lambda: sum(len(engine.generations) for engine in engines) == 16)
        assert sorted((len(engine.generations), engine.url == home) for engine in engines) == [(6, False), (10, True)]
        for engine in engines:
            engine.fail_after = None
        assert {reply.content for reply in await replies} == {SUM_ANSWER}
        assert await served_by(client, log) == home


@pytest.mark.parametrize("lost", [0, 1])
async def test_health_checks_generate_nothing_and_notice_a_return(engines, lost, log):
    def changes():
        return [(line["event"], line["backend"]) for line in log if line["event"].startswith("backend_")]

    vllm, sglang = engines
    async with proxy_before(*engines, health_interval=0.05) as client:
        await until(lambda: len(vllm.requests) > 2 and len(sglang.requests) > 2)
        assert {request.path for request in vllm.requests} == {"/health", "/v1/models"}
        assert {request.path for request in sglang.requests} == {"/v1/models"}
        before = await spread(client, log)
        await engines[lost].stop()
        await until(changes)
        assert set(await spread(client, log)) == {engines[1 - lost].url}
        await engines[lost].start()
        await until(lambda: len(changes()) == 2)
        assert await spread(client, log) == before
        assert changes() == [("backend_down", engines[lost].url), ("backend_up", engines[lost].url)]
        assert not any(line["event"] == "failover" for line in log)


async def test_a_vllm_whose_engine_is_dead_is_down_though_it_lists_models(engines, log):
    async def dead(request, _):
        return web.Response(status=503) if request.path == "/health" else None

    async with proxy_before(*engines, health_interval=0.05) as client:
        engines[0].intercept = dead
        await until(lambda: any(line["event"] == "backend_down" for line in log))
        assert set(await spread(client, log)) == {engines[1].url}


async def test_a_vllm_behind_a_gateway_that_hides_its_health_route_is_up(engines, log):
    async def hidden(request, _):
        return web.Response(status=404) if request.path == "/health" else None

    engines[0].intercept = hidden
    async with proxy_before(*engines, health_interval=0.05) as client:
        await until(lambda: sum(request.path == "/health" for request in engines[0].requests) > 1)
        assert set(await spread(client, log)) == {engine.url for engine in engines}


async def test_one_callers_wrong_key_harms_nobody_else(engines, log):
    for engine in engines:
        engine.api_key = "right"
    async with proxy_before(*engines) as client:
        for _ in range(2):  # before the models are known, and after
            assert (await client.chat(headers=bearer("wrong"))).status == await models(client, bearer("wrong")) == 401
            async with client.get("/ready") as ready:
                assert ready.status == 200
            used = {await served_by(client, log, name, headers=bearer("right")) for name in NAMES}
            assert used == {engine.url for engine in engines}
        assert not any(line["event"] in ("backend_down", "failover") for line in log)


async def test_relayed_routes_go_by_model_and_around_a_lost_backend(engines, log):
    async def relayed(model, name):
        async with client.post("/tokenize", {"model": model, "prompt": "Hi"}, session(name)) as response:
            await response.read()
            return log[-1]["backend"] if response.ok else response.status

    async with Engine("vllm", name="other") as other, proxy_before(*engines, other) as client:
        assert [await relayed("tiny-think", name) for name in NAMES] == await spread(client, log)
        assert (await relayed("other", "a"), await relayed("nobody", "a")) == (other.url, 404)
        await engines[0].stop()
        assert {await relayed("tiny-think", name) for name in NAMES} == {engines[1].url}
        await other.stop()
        assert await relayed("other", "a") == 502


def configure(path, engine, key):
    path.write_text(f'api_key = {json.dumps(key)}\n[[backends]]\nurl = "{engine.url}/v1"\nkey = "{engine.api_key}"\n')


async def hang_up(client):
    """Sends SIGHUP, and returns the log's line about it."""
    client.lines.clear()
    client.process.send_signal(signal.SIGHUP)
    await until(lambda: any(line["event"].startswith("reload") for line in client.lines))
    return next(line for line in client.lines if line["event"].startswith("reload"))


async def test_a_reload_changes_backends_and_keys_and_a_bad_one_changes_nothing(engines, tmp_path):
    (old, new), path = engines, tmp_path / "proxy.toml"
    old.api_key, new.api_key = "old-engine", "new-engine"
    configure(path, old, ["old"])
    async with proxy_process("--config", str(path)) as client:
        assert (await client.chat(headers=bearer("old"))).content == SUM_ANSWER
        for new.api_key in ("new-engine", "rotated"):
            configure(path, new, ["new"])
            assert (await hang_up(client))["backends"] == [new.url]
            assert (await client.chat(headers=bearer("old"))).status == 401
            assert (await client.chat(headers=bearer("new"))).content == SUM_ANSWER and new.generations

        for spoil in (lambda: configure(path, old, []), lambda: path.write_text("[[backends"), path.unlink):
            spoil()
            assert (await hang_up(client))["event"] == "reload_failed"
            assert (await client.chat()).status == 401
            assert (await client.chat(headers=bearer("new"))).content == SUM_ANSWER


@pytest.mark.parametrize("killed", [False, True])
async def test_a_removed_backend_drains(engines, tmp_path, killed):
    (old, new), path = engines, tmp_path / "proxy.toml"
    path.write_text(f'backend = ["{old.url}"]')
    async with proxy_process("--config", str(path)) as client:
        await client.chat()
        old.generations.clear()
        old.fail_after = 8, "hang"
        running = asyncio.create_task(client.chat(stream=True))
        await until(lambda: old.generations and len(old.generations[0].tokens) == 8)
        path.write_text(f'backend = ["{new.url}"]')
        await hang_up(client)
        assert ((await client.chat()).content, len(old.generations), running.done()) == (SUM_ANSWER, 1, False)
        before = sum(request.path == CHAT for request in new.requests)
        if killed:
            await old.stop()
        old.fail_after = None
        assert (await running).split == (SUM_THOUGHT, SUM_ANSWER)
        assert sum(request.path == CHAT for request in new.requests) == before + killed
