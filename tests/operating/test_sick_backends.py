"""Backends that pass their health checks, and yet fail or hang."""

import asyncio
import contextlib
import errno
import itertools
import json

import aiohttp
import pytest
from aiohttp import web

from backends import standing
from backends.standing import Standing
from tests.support.harness import (
    CHAT,
    CHINESE,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    bearer,
    proxy_before,
    scripted,
    until,
)
from tests.support.pools import pool
from tests.support.scripted import Engine

NAMES = itertools.count()


def events(log, name):
    return [line["backend"] for line in log if line["event"] == name]


def failing(status, only="", headers=None):
    """Returns an interceptor that fails the generations whose request holds `only`."""

    async def intercept(request, body):
        if request.path.endswith("completions") and only in json.dumps(body):
            if status == "hang":
                await asyncio.Event().wait()
            return web.json_response({"error": {"message": "Sick"}}, status=status, headers=headers)
        return None

    return intercept


async def frozen(*_):
    await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def probed(*dialects, **settings):
    """Yields a client and its engines, each of which has served a request."""
    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(dialect)) for dialect in dialects]
        client = await stack.enter_async_context(proxy_before(*engines, remember=False, **settings))
        while not all(engine.generations for engine in engines):
            await ask(client)
        yield client, engines


def ask(client, *question, **fields):
    """Sends a request of a new conversation."""
    return client.chat(*question, **{"max_tokens": 2, "headers": {"X-Session-Id": str(next(NAMES))}, **fields})


def chats(engine):
    return sum(request.path == CHAT for request in engine.requests)


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("fault", [500, 429, "hang"])
async def test_no_client_sees_an_error_when_half_of_a_pool_fails(fault, at_once, log):
    async with probed("vllm", "sglang", "vllm", "sglang", hang_timeout=1) as (client, engines):
        for engine in engines[:2]:
            engine.intercept = failing(fault)
        asked = []
        for _ in range(60):
            asked.append(asyncio.create_task(ask(client)))
            await asyncio.sleep(0 if at_once else 0.005)
        assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
        await until(lambda: len(events(log, "backend_ejected")) == 2)
        before = [chats(engine) for engine in engines[:2]]
        assert {(await ask(client)).status for _ in range(12)} == {200}
        assert [chats(engine) for engine in engines[:2]] == before
        assert (
            f'thinkproxy_backend_ejected{{backend="{engines[0].url}"}} 1' in await (await client.get("/metrics")).text()
        )
    assert set(events(log, "backend_ejected")) == {engine.url for engine in engines[:2]}


@pytest.mark.parametrize("on_both", [False, True])
@pytest.mark.parametrize("status", [400, 500])
async def test_bad_requests_eject_nobody(status, on_both, log):
    async with probed("sglang", "vllm") as (client, engines):
        for engine in engines[: 1 + on_both]:
            engine.intercept = failing(status, only="Chinese")
        for _ in range(25):
            await ask(client, CHINESE)
    assert not events(log, "backend_ejected")


async def test_a_pool_that_fails_as_a_whole_ejects_nobody_and_passes_retry_after_on(log):
    async with probed("vllm", "vllm") as (client, engines):
        for engine in engines:
            engine.intercept = failing(429, headers={"Retry-After": "7"})
        replies = [await ask(client, stream=stream) for stream in (False, True) * 6]
    assert {(reply.status, reply.headers["Retry-After"]) for reply in replies} == {(429, "7")}
    assert not events(log, "backend_ejected")


async def test_an_ejected_backend_returns_when_the_last_other_one_fails(log):
    async with probed("vllm", "vllm") as (client, (first, second)):
        for count, (sick, well) in enumerate([(first, second), (second, first)], 1):
            sick.intercept, well.intercept = failing(500), None
            while len(events(log, "backend_ejected")) < count:
                assert (await ask(client)).status == 200
    assert (events(log, "backend_ejected"), events(log, "backend_returned")) == ([first.url, second.url], [first.url])


async def test_a_backend_that_fails_only_real_requests_is_ejected_too(log):
    async with pool(Engine("vllm"), Engine("vllm"), eject_seconds=10) as client:
        client.engine.fail_after = 3, "error"
        assert {(await client.chat()).content for _ in range(5)} == {SUM_ANSWER}
    assert events(log, "backend_ejected") == [client.engine.url]


async def test_a_backend_stays_out_until_it_is_well(log):
    async with probed("vllm", "vllm", eject_seconds=0.05) as (client, (sick, _)):
        sick.intercept = failing(500)
        while not events(log, "backend_ejected"):
            await ask(client)
        failovers, before = len(events(log, "failover")), chats(sick)
        while chats(sick) == before:  # until its ejection has run out, and it is tested
            await ask(client)
        assert len(events(log, "failover")) == failovers and not events(log, "backend_returned")
        sick.intercept = None
        while log[-1].get("backend") != sick.url or log[-1]["event"] != "request":
            await ask(client)
    assert events(log, "backend_returned") == [sick.url]


def test_ejections_grow_longer_and_a_share_returns_gradually(monkeypatch):
    now = 1000
    monkeypatch.setattr(standing.time, "monotonic", lambda: now)
    record = Standing(10)
    assert [record.eject() for _ in range(7)] == [10, 20, 40, 80, 160, 320, 320]
    assert (record.share, record.is_due_back) == (0, False)
    record.let_back()
    shares = []
    for now in (1000, 1005, 1010, 1100):  # noqa: B007
        shares.append(record.share)
    assert (shares, record.eject()) == ([0.1, 0.5, 1, 1], 10)


@pytest.mark.every_api
async def test_a_stream_on_an_engine_that_freezes_goes_on_elsewhere(dialect, log):
    async with pool(Engine(dialect), Engine(dialect), hang_timeout=0.5) as client:
        client.engine.fail_after = 8, "hang"
        reply = asyncio.create_task(client.chat(stream=True))
        await until(lambda: len(client.engine.generations[-1].tokens) == 8 and not client.engine.generations[-1].done)
        client.engine.intercept = frozen
        assert (await reply).split == (SUM_THOUGHT, SUM_ANSWER)
    assert [line["error"] for line in log if line["event"] == "failover"] == ["engine_hung"]


async def test_a_request_that_waits_for_the_probe_of_a_hung_engine_moves():
    async with (
        Engine("vllm", intercept=failing("hang")) as hung,
        Engine("vllm") as well,
        proxy_before(hung, well, hang_timeout=0.5) as client,
    ):
        while not chats(hung):
            assert (await ask(client)).status == 200


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"thinking_budget": 4}, {"stop": [" is 5"]}], ids=str)
async def test_a_request_moves_whichever_of_its_questions_the_engine_hangs_on(dialect, fields):
    """Besides its legs, a request has the engine tokenize, decode and show what it can do."""
    for answered in itertools.count():
        asked = []

        async def hang_in_turn(request, _, asked=asked, answered=answered):
            asked.append(request.path)
            return await frozen() if len(asked) > answered else None

        async with pool(Engine(dialect), Engine(dialect), hang_timeout=0.2) as client:
            client.engine.intercept = hang_in_turn
            async with asyncio.timeout(10):
                reply = await client.chat(stream=True, **fields)
            assert reply.error is None and reply.content.startswith("The answer"), asked
            assert reply.thinking and SUM_THOUGHT.startswith(reply.thinking), asked
        if len(asked) <= answered:
            break
    assert answered > 0


@pytest.mark.parametrize("reason", ["the engine passes a test", "no other works", "it cannot be continued"])
async def test_a_silent_request_keeps_waiting_if(reason, log):
    async with pool(Engine("vllm", tool_parser=True), Engine("vllm", tool_parser=True), hang_timeout=0.2) as client:
        length = (await client.chat(WEATHER, tools=TOOLS)).usage["completion_tokens"]
        client.engine.fail_after = (at := length - 4 if "continued" in reason else 3), "hang"
        reply = asyncio.create_task(client.chat(WEATHER, stream=True, tools=TOOLS))
        await until(lambda: len(client.engine.generations[-1].tokens) == at)
        client.engine.intercept = None if "passes" in reason else frozen
        client.spare.intercept = frozen if "no other" in reason else None
        before = chats(client.engine)
        await until(lambda: chats(client.engine) > before + 2)  # a third test shows that the first has been judged
        client.engine.fail_after = None
        assert (await reply).finish == "tool_calls" and not events(log, "failover")


@pytest.mark.parametrize("fault", [500, "hang"])
async def test_a_relayed_request_moves_too(fault):
    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=0.5) as client:
        client.engine.intercept = failing(fault)
        async with client.post("/v1/completions", {"model": "tiny-think", "prompt": "Hi", "max_tokens": 1}) as response:
            assert response.status == 200


async def test_tests_end_when_the_requests_to_a_failing_pool_do():
    async with probed("vllm", "vllm", "vllm") as (client, engines):
        for engine in engines:
            engine.intercept = failing(500)
        assert (await ask(client)).status == 500
        await until(lambda: not any("Outliers._examine" in repr(task) for task in asyncio.all_tasks()))


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_an_engines_refusal_is_not_traded_for_a_backend_that_is_known_to_hang(path, log):
    async with probed("vllm", "vllm", hang_timeout=0.4) as (client, (busy, hung)):
        hung.intercept = frozen
        while not events(log, "backend_ejected"):
            await ask(client)
        busy.intercept = failing(429, headers={"Retry-After": "7"})
        async with asyncio.timeout(10), client.post(path, client.body(prompt="Hi")) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "7")
            assert (await response.json())["error"]["message"] == "Sick"


@pytest.mark.slow
async def test_a_pause_of_the_whole_pool_ejects_nobody(log):
    resumed = asyncio.Event()

    async def paused(*_):
        await resumed.wait()

    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=2, eject_seconds=10) as client:
        client.engine.intercept = client.spare.intercept = paused
        before, reply = chats(client.spare), asyncio.create_task(client.chat())
        await until(lambda: chats(client.spare) > before)  # the first has failed its test, and the other is tested
        resumed.set()
        assert (await reply).content == SUM_ANSWER
    assert not events(log, "backend_ejected") + events(log, "failover")


async def test_a_wrong_key_does_not_hide_a_hang():
    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=0.5) as client:
        while not client.spare.generations:
            await ask(client)
        client.engine.intercept, client.spare.api_key = frozen, "right"
        before, wrong = chats(client.engine), asyncio.create_task(client.chat(headers=bearer("wrong")))
        await until(lambda: chats(client.engine) > before)
        async with asyncio.timeout(10):
            assert ((await client.chat(headers=bearer("right"))).status, (await wrong).status) == (200, 401)


@pytest.mark.slow
async def test_requests_for_a_model_that_cannot_chat_leave_a_frozen_engine():
    async def embedding(request, _):
        status = {CHAT: 404, "/v1/embeddings": 200}.get(request.path)
        return status and web.json_response({}, status=status)

    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=0.5, health_interval=0.2) as client:
        client.engine.intercept, client.spare.intercept = frozen, embedding
        async with asyncio.timeout(20), client.post("/v1/embeddings", {"input": "Hi"}) as response:
            assert response.status == 200
        assert any(request.path == "/v1/embeddings" for request in client.engine.requests)


async def test_a_backend_that_fails_only_to_tokenize_is_not_ejected(log):
    async def no_tokenize(request, _):
        return web.json_response({}, status=500) if request.path == "/tokenize" else None

    async with pool(Engine("vllm"), Engine("vllm"), eject_seconds=10) as client:
        client.engine.intercept = no_tokenize
        for _ in range(6):
            async with client.post("/tokenize", {"model": "tiny-think", "prompt": "Hi"}) as response:
                assert response.status == 200
    assert (len(events(log, "failover")), events(log, "backend_ejected")) == (6, [])


async def test_a_retry_that_meets_a_hang_ends():
    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=0.4) as client:
        while not client.spare.generations:
            await ask(client)
        client.engine.intercept, client.spare.intercept = failing(429, only="Chinese"), frozen
        async with asyncio.timeout(10):
            assert (await client.chat(CHINESE)).error["code"] == "engine_hung"


async def test_an_engine_that_hangs_after_the_headers_of_a_relayed_stream_is_ejected(log):
    async with pool(Engine("vllm"), Engine("vllm"), hang_timeout=0.4, eject_seconds=10) as client:
        client.engine.fail_after = 0, "hang"
        body = {"model": "tiny-think", "prompt": "Hi", "max_tokens": 2, "stream": True}
        async with client.post("/v1/completions", body) as response:
            await until(lambda: events(log, "backend_ejected") == [client.engine.url])
            client.engine.fail_after = None
            assert (await response.text()).endswith("data: [DONE]\n\n")


async def test_ready_does_not_wait_for_a_hung_engine():
    waiting = []

    async def hang(request, _):
        waiting.append(request)
        try:
            await asyncio.Event().wait()
        finally:
            waiting.remove(request)

    async with probed("vllm", "sglang") as (client, engines):
        for engine in engines:
            engine.intercept = hang
            assert (await client.get("/ready")).status == 200
            await until(lambda: waiting)  # the check has not timed out yet
    async with Engine("vllm", intercept=frozen) as engine, proxy_before(engine) as client:
        response = await client.get("/ready")
        assert (response.status, response.headers["Retry-After"]) == (503, "1")


async def test_a_broken_stream_makes_no_request_wait_for_a_probe(dialect, log):
    async with scripted(dialect) as client:
        await client.chat()
        client.engine.fail_after = 3, "cut"
        assert (await client.chat()).status == 502
        client.engine.fail_after, client.engine.intercept = None, failing("hang", only="2 + 3")  # a probe asks that
        assert (await client.chat(CHINESE)).status == (await client.get("/ready")).status == 200
    assert not events(log, "backend_down")


async def test_one_refusal_during_a_probe_fails_nobody(dialect):
    refusals = [failing(429)]

    async def once(request, body):
        return await refusals.pop()(request, body) if refusals and request.path == CHAT else None

    async with scripted(dialect, intercept=once) as client:
        assert {reply.status for reply in await asyncio.gather(*(ask(client) for _ in range(5)))} == {200}


async def test_running_out_of_descriptors_is_not_blamed_on_the_engine(log, monkeypatch):
    async with scripted() as client:
        await client.chat()
        connect, port = aiohttp.TCPConnector.connect, client.engine.port

        async def refuse(connector, request, *arguments, **options):
            if request.url.port == port:
                raise aiohttp.ClientConnectorError(request.connection_key, OSError(errno.EMFILE, "Too many open files"))
            return await connect(connector, request, *arguments, **options)

        monkeypatch.setattr(aiohttp.TCPConnector, "connect", refuse)
        reply = await client.chat()
        assert (reply.status, reply.error["code"], reply.headers["Retry-After"]) == (503, "out_of_descriptors", "1")
        assert (await client.get("/ready")).status == 200
    assert not events(log, "backend_down")
