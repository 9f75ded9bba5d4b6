"""Named callers: their keys, their state, and their limits on one proxy and on several."""

import asyncio
import contextlib
import hashlib
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.config import sources
from proxy.config.settings import SettingsError
from state import slots
from state.redis.connection import Connection
from state.redis.slots import RedisLedger
from tests.support.harness import (
    CHAT,
    FOREVER,
    SUM,
    SUM_ANSWER,
    bearer,
    chat_body,
    connected,
    proxy_before,
    proxy_process,
    scripted,
    until,
    user,
)
from tests.support.redis_servers import redis_server
from tests.support.replicas import replica, shared
from tests.support.scripted import Engine

KEY, OTHER = bearer("secret-1"), bearer("secret-2")
BODIES = {
    CHAT: {"messages": [user(SUM)]},
    "/v1/responses": {"input": SUM},
    "/v1/messages": {"messages": [user(SUM)], "max_tokens": 100},
    "/v1/messages/count_tokens": {"messages": [user(SUM)]},
    "/v1/completions": {"prompt": SUM, "max_tokens": 4},
    "/tokenize": {"prompt": SUM},
}


def callers(**limits):
    return {"callers": [{"name": "search", "key": "secret-1", **limits}, {"name": "ads", "key": "secret-2"}]}


def sha256(key):
    return hashlib.sha256(key.encode()).hexdigest()


async def status(request):
    async with request as response:
        await response.read()
        return response.status


async def becomes(client, wanted):
    async with asyncio.timeout(20):
        while (await client.chat(headers=KEY)).status != wanted:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def metric(client, name, **labels):
    async with client.get("/metrics") as response:
        samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
    return sum(s.value for s in samples if s.name == f"thinkproxy_{name}" and labels.items() <= s.labels.items())


def endless(client, headers=KEY):
    return client.post(CHAT, chat_body(FOREVER, stream=True), headers)


def slow_engine():
    return Engine("vllm", delay=0.002)


def loaded(tmp_path, text, environ=None):
    (path := tmp_path / "config.toml").write_text(text.replace("DIR", str(tmp_path)))
    return sources.load({}, environ or {}, str(path))


async def test_every_way_to_give_a_key_names_the_same_caller(tmp_path, log):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# the team's\r\nfile-1\r\n\r\nfile-2\r\n")
    text = f"""[[callers]]
        name = "search"
        key = ["plain-1", "plain-2"]
        key_file = "DIR/keys"
        key_env = "KEYS"
        key_sha256 = "{sha256("hashed").upper()}"
    """
    (entry,) = loaded(tmp_path, text, {"KEYS": "env-1, env-2\n"}).callers
    keys = ["plain-1", "plain-2", "file-1", "file-2", "env-1", "env-2", "hashed"]
    table = {"name": entry.name, "key": entry.key, "key_sha256": entry.key_sha256}
    async with scripted(settings={"callers": [table]}) as client:
        assert [await status(client.get("/v1/models", bearer(key))) for key in keys] == [200] * 7
        for wrong in ({}, bearer(""), bearer("search"), bearer(sha256("hashed"))):
            assert await status(client.get("/v1/models", wrong)) == 401
    assert [line.get("caller") for line in log if line["event"] == "request"] == ["search"] * 7 + [None] * 4
    assert not any(key in repr(log) + repr(entry) for key in keys)


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        ('{name="a"}', "callers[1]: needs a key"),
        ('{name="a", key="secret 1"}', "callers[1].key[1]: must be printable"),
        ('{name="a ", key="secret"}', "callers[1].name: must be"),
        ('{name="a", key_sha256="secret"}', "64 hexadecimal digits"),
        (f'{{name="a", key_sha256="{sha256("")}"}}', "hash of an empty key"),
        ('{name="a", key_env="secret"}', "callers[1].key_env: names a variable that is not set"),
        ('{name="a", key_file="DIR/none"}', "callers[1].key_file: cannot read"),
        ('{name="a", key_file="DIR/empty"}', "holds no key"),
        ('{name="a", key="secret", models=[]}', "empty `models`"),
        ('{name="a", key="secret", max_streams=0}', "callers[1].max_streams"),
        ('{name="a", key="secret-1"}, {name="a", key="secret-2"}', "two callers have the name `a`"),
        (f'{{name="a", key="secret"}}, {{name="b", key_sha256="{sha256("secret")}"}}', "of `b` is also a key of `a`"),
        ('{name="a", key="secret-1"}, {name="b", key_env="KEY"}', "of `b` is also a key of `a`"),
        (
            '{name="\u00e9 1", key="secret-1"}, {name="e\u0301 1", key="secret-2"}',
            "two callers have the name `\u00e9 1`",
        ),
        ('{name="a", key="secret-0"}', "of `a` is also a key of `api_key`"),
    ],
)
def test_a_wrong_entry_is_named_without_its_key(tmp_path, tables, problem):
    (tmp_path / "empty").write_text("# nobody\n")
    with pytest.raises(SettingsError) as caught:
        loaded(tmp_path, f'api_key = "secret-0"\ncallers = [{tables}]', {"KEY": "secret-1"})
    assert problem in str(caught.value)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


async def test_the_log_and_the_metrics_say_who_spent_what(log):
    settings = {"callers": [{"name": "spender", "key": "secret-1"}], "api_key": "plain", "tenant_header": "X-Team"}
    async with scripted(settings=settings) as client:
        before = await metric(client, "caller_tokens_total", caller="spender", kind="reasoning")
        asked = await metric(client, "caller_requests_total", caller="spender", model="tiny-think", status="200")
        reply = await client.chat(headers={**KEY, "X-Team": "blue"})
        assert (await client.chat(headers={**bearer("plain"), "X-Team": "red"})).status == 200
        spent = await metric(client, "caller_tokens_total", caller="spender", kind="reasoning") - before
        assert spent == reply.reasoning_tokens > 0
        assert await metric(client, "caller_requests_total", caller="spender", status="200") == asked + 1
    lines = [line for line in log if line.get("route") == CHAT]
    assert [(line.get("caller"), line["tenant"]) for line in lines] == [("spender", "blue"), (None, "red")]


async def test_state_follows_the_name_and_not_the_key(redis):
    async with Engine("vllm") as engine:
        async with proxy_before(engine, **callers(), **shared(redis)) as client:
            body = {"input": SUM, "include": ["reasoning.encrypted_content"]}
            async with client.post("/v1/responses", body, {**KEY, "X-Session-Id": "s"}) as response:
                stored = await response.json()
        paths = ["/v1/sessions/s", f"/v1/responses/{stored['id']}"]
        rotated = [{"name": "search", "key": "new"}, {"name": "ads", "key": "secret-1"}]
        async with proxy_before(engine, callers=rotated, api_key="search", **shared(redis)) as client:
            for key, wanted in ("new", 200), ("secret-1", 404), ("search", 404):
                assert [await status(client.get(path, bearer(key))) for path in paths] == [wanted] * 2
            sealed = {**stored["output"][0], "summary": [], "content": [], "id": "rs_unknown"}
            body = {"input": [user(SUM), sealed, {"role": "assistant", "content": "Five."}, user(SUM)]}
            for key, opens in ("new", True), ("secret-1", False):
                await status(client.post("/v1/responses", body, bearer(key)))
                assert ("Start at 2" in str([r.body for r in engine.requests if r.path == CHAT][-1])) == opens


@pytest.mark.parametrize("path", BODIES)
async def test_a_caller_gets_only_its_models_on_every_route(dialect, path):
    settings = {"callers": [{"name": "a", "key": "secret-1", "models": "qwen-*"}]}
    settings["callers"].append({"name": "b", "key": "secret-2", "models": ["x", "tiny-*"]})
    async with scripted(dialect, settings=settings) as client:
        # SGLang would serve the last name with the one model that it has.
        names = {"tiny-think": 403, None: 403, "": 403, "qwen-any": 403 if dialect == "sglang" else 404}
        for name, wanted in names.items():
            body = BODIES[path] if name is None else {**BODIES[path], "model": name}
            assert await status(client.post(path, body, KEY)) == wanted, name
        for body in BODIES[path], {**BODIES[path], "model": "tiny-think"}:
            assert await status(client.post(path, body, OTHER)) == 200


@pytest.mark.parametrize(
    ("glob", "usable"), [("fast", ["fast"]), ("tiny-*", ["tiny-think", "fast", "slow"]), ("other", [])]
)
async def test_an_alias_is_allowed_by_its_name_or_its_model(dialect, glob, usable):
    aliases = [{"name": name, "model": "tiny-think"} for name in ("fast", "slow")]
    async with scripted(dialect, settings={**callers(models=[glob]), "aliases": aliases}) as client:
        async with client.get("/v1/models", KEY) as response:
            assert [model["id"] for model in (await response.json())["data"]] == usable
        for name in "tiny-think", "fast", "slow":
            assert await status(client.get(f"/v1/models/{name}", KEY)) == (200 if name in usable else 404)
            for path in CHAT, "/v1/completions":
                got = await status(client.post(path, {**BODIES[path], "model": name}, KEY))
                assert got == (200 if name in usable else 403)


@pytest.mark.parametrize(("own", "models"), [(3, None), (3, 6), (6, 3)])
async def test_the_lower_cap_on_thinking_holds(own, models):
    settings = {**callers(max_budget=own), "models": [{"match": "*", "max_budget": models}]}
    async with scripted(settings=settings) as client:
        for fields in {}, {"thinking_budget": 1000}, {"thinking_budget": -1}:
            assert (await client.chat(headers=KEY, **fields)).reasoning_tokens == 3
        assert ((await client.chat(headers=OTHER)).reasoning_tokens == 3) == (models == 3)
        for limit, wanted in (3, 200), (4, 403), (None, 403), ("4", 403), (-1, 403):
            assert await status(client.post("/v1/completions", {"prompt": SUM, "max_tokens": limit}, KEY)) == wanted
        assert await status(client.post("/v1/completions", {"prompt": SUM, "max_tokens": 9}, OTHER)) == 200
        assert await status(client.post("/tokenize", {"prompt": SUM}, KEY)) == 200


@pytest.mark.parametrize("relay_api", [["responses", "messages"], []])
async def test_a_capped_caller_cannot_reach_an_engines_own_api(relay_api):
    async with scripted(settings={**callers(max_budget=3), "relay_api": relay_api}) as client:
        body = {"input": SUM, "max_tokens": 1, "tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}
        assert await status(client.post("/v1/responses", body, KEY)) == 403
        assert await status(client.post("/v1/messages", BODIES["/v1/messages"], KEY)) == (403 if relay_api else 200)
        assert not {"/v1/responses", "/v1/messages"} & {request.path for request in client.engine.requests}


async def test_a_caller_at_its_limit_is_refused_alone(store):
    async with slow_engine() as engine, proxy_before(engine, **callers(max_streams=2), **store) as client:
        async with endless(client), endless(client):
            refused = await client.chat(headers=KEY)
            assert (refused.status, refused.error["code"], refused.headers["Retry-After"]) == (429, "caller_limit", "1")
            assert await status(client.post("/v1/completions", BODIES["/v1/completions"], KEY)) == 429
            assert await status(client.get("/v1/models", KEY)) == 200
            assert await metric(client, "caller_open_requests", caller="search") == 2
            assert SUM_ANSWER in str((await client.chat(headers=OTHER)).choices)
        await becomes(client, 200)


@pytest.mark.parametrize("kind", ["resumable", "background", "background stream"])
async def test_work_that_runs_on_counts_once_until_it_ends(kind):
    async with slow_engine() as engine, proxy_before(engine, **callers(max_streams=1)) as client:
        async with contextlib.AsyncExitStack() as stack:
            if kind == "resumable":
                async with endless(client, {**KEY, "X-Resumable": "true"}) as response:
                    end = ("DELETE", f"/v1/streams/{response.headers['X-Stream-Id']}")
            else:
                body = {"input": FOREVER, "background": True, "stream": kind != "background"}
                response = await stack.enter_async_context(client.post("/v1/responses", body, KEY))
                text = (await response.content.readuntil(b"\n\n")).decode()
                end = ("POST", f"/v1/responses/resp_{text.partition('resp_')[2].partition(chr(34))[0]}/cancel")
            await asyncio.sleep(0.05)
            assert (await client.chat(headers=KEY)).status == 429
            assert await metric(client, "caller_open_requests", caller="search") == 1
            assert await status(client.session.request(end[0], client.url + end[1], headers=KEY)) == 200
        await becomes(client, 200)


async def test_replicas_share_a_limit(redis):
    settings = {**callers(max_streams=3), **shared(redis)}
    async with slow_engine() as engine, proxy_before(engine, **settings) as a, proxy_before(engine, **settings) as b:
        responses = await asyncio.gather(*(endless(client) for client in [a, b] * 6))
        assert sorted(response.status for response in responses) == [200] * 3 + [429] * 9
        (key,) = redis.client.keys("thinkproxy:v1:{*}:open")
        assert int(redis.client.hget(key, "v")) == 1 and redis.client.pttl(key) > 0
        for response in responses:
            response.close()
        await until(lambda: redis.client.hlen(key) == 1)


@pytest.mark.slow
async def test_a_stream_that_is_taken_over_keeps_its_caller_and_its_limits(redis, log):
    settings = callers(max_streams=1, max_budget=12, models=["fast"])
    settings["aliases"] = [{"name": "fast", "model": "tiny-think"}]
    body = chat_body(model="fast", stream=True)
    async with Engine("vllm") as engine, proxy_before(engine, **settings, **shared(redis)) as heir:
        async with replica(engine, redis, **settings) as (url, leaving), connected(url) as first:
            assert await status(first.post(CHAT, body, KEY)) == 200
            engine.fail_after = 4, "hang"
            async with first.post(CHAT, body, {**KEY, "X-Resumable": "true"}) as response:
                await response.content.readuntil(b"reasoning_content")
                leaving.set()
                await response.read()
        engine.fail_after, asked = (2, "hang"), len(engine.generations)
        async with heir.get(f"/v1/streams/{response.headers['X-Stream-Id']}", KEY) as resumed:
            await until(lambda: len(engine.generations) > asked)
            assert await status(heir.post(CHAT, body, KEY)) == 429
            engine.fail_after = None
            assert (await resumed.text()).endswith("data: [DONE]\n\n")
        await until(lambda: any(line.get("taken_over") for line in log))
        assert await status(heir.post(CHAT, body, KEY)) == 200
    (line,) = [line for line in log if line.get("taken_over")]
    assert (line["caller"], line["reasoning_tokens"], line.get("error")) == ("search", 12, None)


async def test_one_request_after_another_is_never_refused(redis):
    settings = {**callers(max_streams=1), **shared(redis)}
    async with Engine("vllm") as engine, proxy_before(engine, **settings) as a, proxy_before(engine, **settings) as b:
        assert {(await client.chat(headers=KEY, stream=True)).status for client in [a, a, b] * 5} == {200}


async def test_a_damaged_or_expired_count_blocks_nobody(redis):
    settings = {**callers(max_streams=1), **shared(redis)}
    key = f"thinkproxy:v1:{{{sha256('search')[:32]}}}:open"
    async with scripted(settings=settings) as client:
        redis.client.hset(key, mapping={"process:a": "1 5", "process:b": "junk", "process:c": f"{2**50} 1"})
        assert (await client.chat(headers=KEY)).status == 429
        redis.client.hdel(key, "process:c")
        assert (await client.chat(headers=KEY)).status == 200
        redis.client.set(key, "junk")
        assert (await client.chat(headers=KEY)).status == 200


async def test_a_request_that_leaves_while_it_waits_for_a_slot_holds_none(redis):
    await (connection := Connection(redis.url, 5, lambda: None)).start()
    one, other = slots.Slots(RedisLedger(connection)), slots.Slots(RedisLedger(connection))
    for turns in range(40):
        taking = asyncio.create_task(one.take("search", 1))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not taking.cancel():
            taking.result().release()
        await asyncio.wait([taking])
        await until(lambda: not any(one.counts().values()))
    await until(lambda: all(redis.client.hlen(key) == 1 for key in redis.client.keys("*:open")))
    assert await one.take("search", 1)
    assert not await other.take("search", 1)
    await one.close()
    assert await other.take("search", 1)
    await other.close()
    await connection.close()


@pytest.mark.slow
async def test_without_redis_each_replica_counts_alone_and_then_they_agree_again(monkeypatch):
    monkeypatch.setattr(slots, "LEASE_SECONDS", 1)
    with redis_server() as redis:
        settings = {**callers(max_streams=1), **shared(redis)}
        async with (
            slow_engine() as engine,
            proxy_before(engine, **settings) as a,
            proxy_before(engine, **settings) as b,
        ):
            redis.kill()
            async with endless(a) as response:
                assert response.status == 200
                assert [(await client.chat(headers=KEY)).status for client in (a, b)] == [429, 200]
                redis.start()
                await becomes(b, 429)
                await asyncio.sleep(1.5)  # the lease is renewed
                assert (await b.chat(headers=KEY)).status == 429


@pytest.mark.slow
async def test_a_killed_replicas_slots_come_back(redis, tmp_path):
    (config := tmp_path / "config.toml").write_text('[[callers]]\nname="search"\nkey="secret-1"\nmax_streams=1')
    async with (
        slow_engine() as engine,
        proxy_before(engine, **callers(max_streams=1), **shared(redis)) as survivor,
        proxy_process(
            "--backend", engine.url, "--redis", redis.url, "--redis-timeout", "5", "--config", config
        ) as lost,
        endless(lost),
    ):
        lost.process.kill()
        assert (await survivor.chat(headers=KEY)).status == 429
        await becomes(survivor, 200)


@pytest.mark.slow
async def test_a_reload_rotates_a_key_and_never_opens_the_proxy(tmp_path):
    (config := tmp_path / "config.toml").write_text('[[callers]]\nname="search"\nkey="secret-1"')
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--config", config) as client:
        await client.chat(headers={**KEY, "X-Session-Id": "s"})
        for text, event in ('[[callers]]\nname="search"\nkey="secret-2"', "reloaded"), ("", "reload_failed"):
            config.write_text(text)
            client.process.send_signal(signal.SIGHUP)
            await until(lambda event=event: any(line["event"] == event for line in client.lines))
            assert [await status(client.get("/v1/sessions/s", key)) for key in (OTHER, KEY, {})] == [200, 401, 401]
        assert "secret" not in str(client.lines)


async def test_metrics_can_have_a_key_of_their_own():
    async with scripted(settings={**callers(), "metrics_key": "scraper"}) as client:
        assert [await status(client.get("/metrics", key)) for key in (bearer("scraper"), KEY, {})] == [200, 401, 401]
        assert await status(client.get("/v1/models", bearer("scraper"))) == 401
        assert await status(client.get("/health")) == 200
