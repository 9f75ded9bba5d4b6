"""Resumable streams: a lost client, a lost proxy and a lost Redis."""

import asyncio
import itertools
import json
import re
import signal
import sys

import openai
import pytest

from examples import resume
from state.redis import streams
from state.store import FORMAT
from tests.faults import (
    KEY,
    LETTERS,
    RAMBLE,
    THOUGHT,
    VARIANTS,
    Reader,
    SteeredEngine,
    answer_to,
    check,
    ramble,
    rambler,
)
from tests.support.harness import (
    CHAT,
    CHINESE,
    FOREVER,
    OPENED,
    SCHEMA,
    SPELLED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    bearer,
    chat_body,
    connected,
    heartbeats,
    proxy_before,
    proxy_process,
    read_reply,
    scripted,
    until,
    user,
)
from tests.support.history import prompt_for, sent_back
from tests.support.redis_servers import load_stored, redis_server
from tests.support.replicas import RESUMABLE, after, held_at, refusal, replica, shared, stream_keys
from tests.support.scripted import Engine, Model
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT, harmony_model

SESSION = {"X-Session-Id": "s"}


def flags(engine, redis):
    return "--backend", engine.url, "--redis", redis.url, "--redis-timeout", "5"


def end_leases(redis):
    """Spares a test the wait."""
    for key in stream_keys(redis):
        redis.client.hset(key, "lease", 0)


async def begin(client, question=SUM, headers=(), events=3):
    """The response, the stream's path, and its first events."""
    response = await client.post(client.path, client.body(question, stream=True), {**RESUMABLE, **dict(headers)})
    seen = [(await response.content.readuntil(b"\n\n")).decode() for _ in range(events)]
    return response, f"/v1/streams/{response.headers['X-Stream-Id']}", "".join(seen)


async def begin_and_outlast_a_stall(client, redis):
    """As `begin`, for a stream that has gone on without Redis, which now knows that."""
    response, path, seen = await begin(client, FOREVER)
    with redis.stalled():
        while not re.search(r"id: \d{13}", seen):
            seen += (await response.content.readuntil(b"\n\n")).decode()
    await until(lambda: redis.client.hget(stream_keys(redis)[0], "status") == b"broken")
    return response, path, seen


async def joined(seen, response):
    return read_reply(response.status, response.headers, seen + await response.text())


@pytest.mark.every_api(quick=False)
async def test_only_a_resumable_stream_has_ids(store, api):
    async with scripted(settings=store, delay=0.005) as client:
        plain, resumable = await client.chat(stream=True), await client.chat(stream=True, headers=RESUMABLE)
    assert "X-Stream-Id" not in plain.headers and not re.search("^id:", plain.raw, re.M)
    assert re.fullmatch("[0-9a-f]{32}" if api == "chat" else f"{api}_[0-9a-f]{{32}}", resumable.headers["X-Stream-Id"])
    numbers = list(map(int, re.findall("^id: (.*)", resumable.raw, re.M)))
    assert numbers == list(range(1, resumable.raw.count("\n\n") + 1))
    assert (resumable.choices, resumable.usage) == (plain.choices, plain.usage)


@pytest.mark.every_api(quick=False)
async def test_a_request_that_fails_at_once_has_a_status():
    async with scripted() as client:
        assert (await client.chat(headers=RESUMABLE)).status == 400
        assert (await client.chat(stream=True, headers={"X-Resumable": "maybe"})).status == 400
        assert (await client.chat(stream=True, headers=RESUMABLE, temperature=-1)).status == 400


@pytest.mark.every_api
async def test_exactly_the_rest_from_any_event(store):
    async with scripted(settings=store, delay=0.005) as client, proxy_before(client.engine, **store) as other:
        whole = await client.chat(stream=True, headers=RESUMABLE)
        path, events = f"/v1/streams/{whole.headers['X-Stream-Id']}", re.findall(".*?\n\n", whole.raw, re.S)
        replica = other if store else client
        for seen in range(len(events) + 1):
            async with replica.get(path, after(seen) if seen else KEY) as response:
                assert await response.text() == "".join(events[seen:])
                assert response.status == (200 if seen < len(events) else 204)
        for bad in ("x", "-1", "1.5", "9" * 30):
            assert (await replica.get(path, after(bad))).status == 400
        assert await refusal(replica.get(path, after(len(events) + 1))) == (410, "stream_not_resumable")


@pytest.mark.every_api
async def test_a_client_comes_back_and_follows_live(store):
    async with scripted(settings=store) as client, proxy_before(client.engine, **store) as other:
        await client.chat()
        client.engine.fail_after, before = (12, "hang"), len(client.engine.generations)
        response, path, seen = await begin(client)
        response.close()
        async with (other if store else client).get(path, after(3)) as rest:
            seen += (await rest.content.readuntil(b"\n\n")).decode()
            client.engine.fail_after = None
            assert (await joined(seen, rest)).split == (SUM_THOUGHT, SUM_ANSWER)
        assert len(client.engine.generations) == before + 1


@pytest.mark.every_api(quick=False)
async def test_a_client_comes_back_to_a_proxy_that_its_own_stream_fills(log):
    async with scripted(settings={"max_streams": 1}) as client:
        await client.chat()
        client.engine.fail_after = 12, "hang"
        response, path, seen = await begin(client)
        response.close()
        async with client.get(path, after(3)) as rest:
            client.engine.fail_after = None
            assert (await joined(seen, rest)).split == (SUM_THOUGHT, SUM_ANSWER)
    assert [line["status"] for line in log if line.get("method") == "POST"] == [200, 499]


@pytest.mark.every_api(quick=False)
async def test_the_grace_period_runs_only_while_nobody_reads(store):
    async with scripted(settings={**store, "resume_grace": 0.6}, delay=0.01) as client:
        response, path, seen = await begin(client, FOREVER)
        response.close()
        async with client.get(path, after(3)):
            await asyncio.sleep(0.9)
            assert not client.engine.generations[-1].done
        await until(lambda: client.engine.generations[-1].aborted)
        result = await joined(seen, await client.get(path, after(3)))
        assert result.error["code"] == "stream_abandoned" and result.thinking


@pytest.mark.every_api
async def test_delete_cancels(store):
    async with scripted(settings=store, delay=0.01) as client:
        response, path, seen = await begin(client, FOREVER)
        follower = await client.get(path, KEY)
        assert (await client.session.delete(client.url + path, headers=KEY)).status == 200
        for result in (await joined(seen, response), await joined("", follower)):
            assert result.error["code"] == "stream_cancelled"
        await until(lambda: client.engine.generations[-1].aborted)
        assert await refusal(client.get(path, KEY)) == (404, "stream_not_found")
        assert await refusal(client.session.delete(client.url + path, headers=KEY)) == (404, "stream_not_found")


@pytest.mark.every_api(quick=False)
async def test_a_stream_is_its_callers_while_the_key_is_good(store):
    async with scripted(settings=store) as client:
        response, path, _ = await begin(client)
        await response.read()
        for method in ("GET", "DELETE"):
            for where, headers in ((path, bearer("other")), (path, {}), ("/v1/streams/x", KEY)):
                request = client.session.request(method, client.url + where, headers=headers)
                assert await refusal(request) == (404, "stream_not_found")
        assert (await client.get(path, KEY)).status == 200
        client.engine.api_key = "new"
        assert (await client.get(path, KEY)).status == 401
        assert (await client.session.delete(client.url + path, headers=KEY)).status == 401


@pytest.mark.every_api(quick=False)
async def test_erasing_a_session_erases_its_streams(store):
    async with scripted(settings=store) as client:
        response, path, _ = await begin(client, headers=SESSION)
        await response.read()
        assert (await client.get(path, KEY)).status == 200
        assert (await client.session.delete(client.url + "/v1/sessions/s", headers=KEY)).status == 200
        assert await refusal(client.get(path, KEY)) == (404, "stream_not_found")


async def test_the_openai_client_reads_a_resumable_stream():
    async with scripted() as client, openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="key") as sdk:
        stream = await sdk.chat.completions.create(
            model="tiny-think", messages=[user(SUM)], stream=True, extra_headers={"X-Resumable": "true"}
        )
        assert "X-Stream-Id" in stream.response.headers
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == SUM_ANSWER


async def test_the_example_runs_as_a_program():
    async with scripted() as client:
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        command = sys.executable, resume.__file__, "tiny-think", SUM, client.url
        process = await asyncio.create_subprocess_exec(*command, **pipes)
        assert await process.communicate() == (f"{SUM_ANSWER}\n".encode(), SUM_THOUGHT.encode())


async def test_the_example_passes_over_a_full_replica():
    async with scripted(delay=0.005) as client, proxy_before(client.engine, max_streams=1) as full:
        async with full.post(CHAT, chat_body(FOREVER, stream=True)):
            result = await Reader([full.url, client.url], chat_body()).result()
        assert result.split == (SUM_THOUGHT, SUM_ANSWER)


@pytest.mark.every_api(quick=False)
async def test_without_redis_a_stream_is_an_ordinary_one():
    with redis_server() as redis:
        redis.kill()
        async with scripted(settings={"redis": redis.url}) as client:
            result = await client.chat(stream=True, headers=RESUMABLE)
            assert result.split == (SUM_THOUGHT, SUM_ANSWER) and "X-Stream-Id" not in result.headers
            assert await refusal(client.get("/v1/streams/" + "0" * 32, KEY)) == (503, "store_unavailable")


@pytest.mark.every_api(quick=False)
async def test_a_stream_outlives_a_stalled_redis_and_is_no_longer_resumable(redis, log):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 0.5}, delay=0.005) as client:
        response, path, seen = await begin_and_outlast_a_stall(client, redis)
        for last in (3, re.findall(r"id: (\d+)", seen)[-1]):
            assert await refusal(client.get(path, after(last))) == (410, "stream_not_resumable")
        assert await response.content.readany() and not client.engine.generations[-1].done
        response.close()
        await until(lambda: client.engine.generations[-1].aborted)


@pytest.mark.every_api(quick=False)
async def test_delete_cancels_a_stream_that_is_no_longer_resumable(redis):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 0.5}, delay=0.005) as client:
        response, path, seen = await begin_and_outlast_a_stall(client, redis)
        assert (await client.session.delete(client.url + path, headers=KEY)).status == 200
        await until(lambda: client.engine.generations[-1].aborted, 5)
        assert (await joined(seen, response)).error["code"] == "stream_cancelled"


@pytest.mark.every_api(quick=False)
async def test_a_redis_that_goes_back_to_an_older_copy_ends_the_resuming(redis):
    """As it does when a replica that lags is promoted."""
    async with scripted(settings=shared(redis), fail_after=(12, "hang")) as client:
        response, path, seen = await begin(client)
        await asyncio.sleep(0.1)
        older = redis.client.dump(key := stream_keys(redis)[0])
        client.engine.fail_after = (20, "hang")
        await until(lambda: int(redis.client.hget(key, "last_event")) > 15)
        redis.client.restore(key, 60_000, older, replace=True)
        client.engine.fail_after = None
        assert (await joined(seen, response)).split == (SUM_THOUGHT, SUM_ANSWER)
        assert await refusal(client.get(path, after(3))) == (410, "stream_not_resumable")


@pytest.mark.every_api(quick=False)
@pytest.mark.slow
async def test_a_killed_proxy_is_taken_over_twice(dialect, redis, log, api):
    variants = list(VARIANTS) if api == "chat" else ["plain", "budget", "stop"]
    async with (
        Engine(dialect, rambler(), fail_after=(35, "hang")) as engine,
        proxy_process(*flags(engine, redis)) as first,
        proxy_process(*flags(engine, redis)) as second,
        proxy_before(engine, **shared(redis)) as third,
    ):
        readers = [ramble([first.url, second.url, third.url], variant, headers=SESSION) for variant in variants]
        for owner in (first, second):
            await held_at(engine, 35, readers)
            owner.process.kill()
            await until(lambda: all(generation.done for generation in engine.generations))
            end_leases(redis)
        engine.fail_after = None
        results = [await reader.result() for reader in readers]
        session = await (await third.get("/v1/sessions/s", KEY)).json()
    for variant, result in zip(variants, results, strict=True):
        assert result.error is None and result.estimated == (dialect == "sglang")
        check(result, variant)
    assert len([line for line in log if line.get("taken_over")]) == len(readers)
    assert session["streams"] == [] and session["usage"] == {
        "requests": len(results),
        "prompt_tokens": sum(result.usage["prompt_tokens"] for result in results),
        "completion_tokens": sum(result.usage["completion_tokens"] for result in results),
        "reasoning_tokens": sum(result.reasoning_tokens for result in results),
    }


@pytest.mark.every_api
@pytest.mark.parametrize("parser", [False, True])
@pytest.mark.slow
async def test_a_proxy_that_leaves_hands_over_at_any_token(dialect, parser, redis, log):
    requests = [
        chat_body(CHINESE, logprobs=dialect == "vllm"),
        chat_body(SPELLED, **OPENED),
        chat_body(SUM, include_reasoning=False),
        chat_body(SUM, response_format=SCHEMA),
        chat_body(WEATHER, tools=TOOLS),
    ]
    async with (
        Engine(dialect, reasoning_parser=parser, tool_parser=True) as engine,
        proxy_before(engine, **shared(redis)) as heir,
    ):
        unbroken = [await Reader([heir.url], body).result() for body in requests]
        for tokens in (1, 4, 7):
            async with replica(engine, redis, heartbeat=0.05) as (url, leaving):
                await Reader([url], chat_body()).result()
                engine.fail_after = tokens, "hang"
                readers = [Reader([url, heir.url], body) for body in requests]
                await held_at(engine, tokens, readers)
                leaving.set()
                await until(lambda: all(generation.done for generation in engine.generations))
                engine.fail_after = None
                for reader, expected in zip(readers, unbroken, strict=True):
                    result = await reader.result()
                    assert (result.error, result.choices) == (None, expected.choices)
                    assert result.estimated or result.usage == expected.usage
                    assert result.sealed == expected.sealed
    assert len([line for line in log if line.get("taken_over")]) == 3 * len(requests)


async def test_a_request_that_names_no_model_keeps_its_model_across_a_takeover(redis):
    async with (
        Engine("vllm", rambler()) as engine,
        Engine("vllm", rambler(), name="other") as other,
        proxy_before(other, engine, **shared(redis)) as heir,
    ):
        async with replica(engine, redis) as (url, leaving):
            engine.fail_after = 35, "hang"
            reader = Reader([url, heir.url], {"messages": [user(RAMBLE)]})
            await held_at(engine, 35, [reader])
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        check(result := await reader.result())
    assert result.error is None and not other.generations


async def leave_after_a_heartbeat(engine, reader, leaving):
    """Makes a replica with a hanging leg leave, once a heartbeat has taken all of its journal to the store."""
    await until(lambda: not engine.generations[-1].done)
    chunks = len(reader.chunks)
    await until(lambda: heartbeats(reader.chunks[chunks:][-2:]) == 2)
    leaving.set()
    await until(lambda: engine.generations[-1].done)


async def test_a_takeover_after_a_cut_still_bans_the_opener(redis, log):
    settings = {"models": [{"match": "*", "format": "think_reopen"}], "heartbeat": 0.05}
    async with (
        Engine("vllm", rambler()) as engine,
        replica(engine, redis, **settings) as (url, leaving),
        proxy_before(engine, **shared(redis), **settings) as heir,
    ):
        for each in (url, heir.url):
            await Reader([each], chat_body()).result()
        engine.fail_after = 8, "hang"  # the first leg is cut before this, and the second gets there
        reader = Reader([url, heir.url], chat_body(RAMBLE, thinking_budget=2))
        await until(lambda: any(chunk["choices"][0]["delta"].get("content") for chunk in reader.chunks))
        await leave_after_a_heartbeat(engine, reader, leaving)
        engine.fail_after, engine.generations = None, []
        result = await reader.result()
    assert result.content == answer_to(result.thinking)
    assert engine.generations[-1].body["logit_bias"] == {"3": -100}
    assert [line["leg_causes"] for line in log if line.get("taken_over")] == ["failover"], "the cut counts only once"


@pytest.mark.every_api(quick=False)
async def test_a_takeover_gives_a_model_that_keeps_reopening_no_more_legs(redis):
    settings = {"models": [{"match": "*", "format": "think_reopen"}], "heartbeat": 0.05}
    body = chat_body(thinking_budget=2, seed=1)

    def legs():
        return sum("seed" in generation.body for generation in engine.generations)

    async def hang_the_fifth_leg(*_):
        engine.fail_after = (0, "hang") if legs() == 4 else engine.fail_after

    async with (
        Engine("vllm", Model(reply="<think>a b c</think>d")) as engine,
        replica(engine, redis, **settings) as (url, leaving),
        proxy_before(engine, **shared(redis), **settings) as heir,
    ):
        await Reader([heir.url], body).result()
        unbroken, engine.generations, engine.intercept = legs(), [], hang_the_fifth_leg
        reader = Reader([url, heir.url], body)
        await until(lambda: legs() == 5)
        await leave_after_a_heartbeat(engine, reader, leaving)
        engine.fail_after = None
        assert (await reader.result()).finish == "length"
        assert 5 < legs() <= unbroken + 1  # the leg that hung is run again


async def test_ids_that_one_takeover_took_back_are_not_sent_again_after_the_next(redis):
    body = chat_body(CHINESE, return_token_ids=True)
    async with (
        Engine("vllm") as engine,
        replica(engine, redis, heartbeat=0.05) as (first, first_leaving),
        replica(engine, redis, heartbeat=0.05) as (second, second_leaving),
        proxy_before(engine, **shared(redis)) as third,
    ):
        unbroken, _ = [await Reader([url], body).result() for url in (first, second)]
        decode = engine.model.tokenizer.decode
        inside_a_character = next(at for at in itertools.count() if decode(unbroken.ids[:at]).endswith("\ufffd"))
        # The step has text too, or its ids would wait for the rest of the character.
        engine.step, engine.fail_after = inside_a_character, (inside_a_character, "hang")
        reader = Reader([first, second, third.url], body)
        await until(lambda: any(chunk["choices"][0].get("token_ids") for chunk in reader.chunks))
        await leave_after_a_heartbeat(engine, reader, first_leaving)
        engine.fail_after = 0, "hang"
        await leave_after_a_heartbeat(engine, reader, second_leaving)
        engine.fail_after = None
        assert (await reader.result()).choices == unbroken.choices


@pytest.mark.every_api(quick=False)
async def test_a_long_journal_is_inherited_in_pages(redis, monkeypatch):
    monkeypatch.setattr(streams, "PAGE", 2)
    async with Engine("vllm", rambler(), delay=0.01) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            engine.fail_after = 35, "hang"
            reader = ramble([url, heir.url])
            await held_at(engine, 35, [reader])
            assert int(redis.client.hget(stream_keys(redis)[0], "batches")) > 2
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after, engine.delay = None, 0
        check(result := await reader.result())
    assert result.error is None


@pytest.mark.every_api
async def test_the_thinking_before_a_call_is_kept_under_the_id_that_the_client_has(redis):
    async with Engine("sglang", harmony_model()) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            await Reader([url], chat_body()).result()
            await heir.chat()
            output = f"{ANALYSIS}Look it up.{NEXT}{CALL}"
            engine.model.reply = lambda prompt, _: output.removeprefix(prompt.partition("<|start|>assistant")[2])
            tokens = len(engine.model.tokenizer.encode(output)) - 3
            engine.fail_after = tokens, "hang"
            reader = Reader([url, heir.url], chat_body(WEATHER, tools=TOOLS))
            await held_at(engine, tokens, [reader])
            assert "call_" in str(reader.chunks)
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        result = await reader.result()
        assert result.calls == [["get_weather", '{"city": "Paris"}']]
        assert "Look it up." in await prompt_for(heir, sent_back(result), KEY)


@pytest.mark.every_api(quick=False)
async def test_a_paused_owner_that_wakes_does_no_harm(redis):
    async with (
        SteeredEngine("vllm", rambler()) as engine,
        proxy_process(*flags(engine, redis)) as owner,
        proxy_before(engine, **shared(redis)) as heir,
    ):
        engine.marks["a"] = 50
        response, path, seen = await begin(owner, f"{RAMBLE} a.", SESSION)
        await until(lambda: engine.held)
        owner.process.send_signal(signal.SIGSTOP)
        engine.marks.clear()  # the rest of its own reply waits for it
        await until(lambda: not engine.serving())
        end_leases(redis)
        taken = await joined(seen, await heir.get(path, after(3)))
        owner.process.send_signal(signal.SIGCONT)
        old = await joined(seen, response)
        await until(lambda: any(line.get("error") == "stream_moved" for line in owner.lines))
        assert await (await owner.get(path, KEY)).text() == taken.raw
        session = await (await owner.get("/v1/sessions/s", KEY)).json()
    check(taken)
    assert taken.error is None and old.error["code"] == "stream_moved" and taken.thinking.startswith(old.thinking)
    assert (session["usage"]["requests"], session["streams"]) == (1, [])


@pytest.mark.every_api(quick=False)
async def test_the_example_follows_a_stream_that_has_moved(redis, log):
    async with scripted("vllm", rambler(), settings=shared(redis), fail_after=(35, "hang")) as client:
        reader = ramble([client.url])
        await held_at(client.engine, 35, [reader])
        redis.client.hset(stream_keys(redis)[0], mapping={"owner": "another", "lease": 0})
        client.engine.fail_after = None
        check(result := await reader.result())
    assert result.error is None and "stream_moved" in [line.get("error") for line in log]


@pytest.mark.every_api(quick=False)
async def test_a_request_counts_once_if_its_proxy_dies_between_its_report_and_its_last_events(redis):
    async with scripted(settings=shared(redis), fail_after=(12, "hang")) as client:
        response, path, seen = await begin(client, headers=SESSION)
        earlier = redis.client.hgetall(key := stream_keys(redis)[0])
        client.engine.fail_after = None
        await response.read()
        redis.client.hset(key, mapping={**earlier, b"lease": 0})
        assert (await joined(seen, await client.get(path, after(3)))).split == (SUM_THOUGHT, SUM_ANSWER)
        session = await (await client.get("/v1/sessions/s", KEY)).json()
    assert (session["usage"]["requests"], session["streams"]) == (1, [])


async def test_streams_of_format_1_can_still_be_taken_over(redis):
    load_stored(redis, "streams-v1.json")
    names = sorted(key.decode()[-32:] for key in stream_keys(redis))
    assert len(names) == 2  # one began on each engine
    async with scripted("vllm", rambler(), settings=shared(redis)) as client:
        for name in names:
            # The scripted tokenizer knows an id only once it has seen the piece.
            words = map("".join, itertools.product(LETTERS, repeat=2))
            client.engine.model.tokenizer.encode(" ".join([THOUGHT, *words]))
            result = await joined("", await client.get(f"/v1/streams/{name}", KEY))
            check(result)
            assert result.error is None and len(result.thinking) == len(THOUGHT)


async def orphan(engine, redis):
    """Leaves a stream whose owner has gone. Returns its path, its first three events, and its stored request."""
    async with replica(engine, redis) as (url, leaving), connected(url) as owner:
        await owner.chat()
        engine.fail_after = 12, "hang"
        response, path, seen = await begin(owner)
        leaving.set()
        await response.read()
    engine.fail_after = None
    return path, seen, json.loads(redis.client.hget(stream_keys(redis)[0], "request"))


def store_request(redis, request):
    redis.client.hset(stream_keys(redis)[0], "request", json.dumps(request))


async def test_a_stream_is_stored_with_its_api_and_one_without_is_chat(redis):
    async with Engine("vllm") as engine, proxy_before(engine, **shared(redis)) as heir:
        path, seen, request = await orphan(engine, redis)
        assert request.pop("api") == "chat"
        store_request(redis, request)
        assert (await joined(seen, await heir.get(path, after(3)))).split == (SUM_THOUGHT, SUM_ANSWER)


LATER_RELEASES = {"api": {"api": "later"}, "format": {"v": FORMAT + 1, "options": None}, "body": {"body": {"n": 0}}}


@pytest.mark.parametrize("unknown", LATER_RELEASES)
async def test_a_stream_of_a_later_release_is_left_for_a_replica_that_knows_it(redis, unknown, log):
    def content():
        fields = redis.client.hgetall(stream_keys(redis)[0])
        return {name: value for name, value in fields.items() if name not in (b"owner", b"lease", b"read_at")}

    async with Engine("vllm") as engine, proxy_before(engine, **shared(redis)) as heir:
        path, seen, request = await orphan(engine, redis)
        store_request(redis, {**request, **LATER_RELEASES[unknown]})
        before, generations = content(), len(engine.generations)
        refused = await joined(seen, await heir.get(path, after(3)))
        assert (refused.error["code"], refused.error["type"]) == ("takeover_refused", "server_error")
        assert refused.raw.split("\n\n")[-3].startswith("data: "), "the error has no id, as it is not stored"
        assert (content(), len(engine.generations)) == (before, generations)
        seconds, microseconds = redis.client.time()
        assert int(redis.client.hget(stream_keys(redis)[0], "lease")) <= seconds * 1000 + microseconds // 1000

        store_request(redis, request)
        assert (await joined(seen, await heir.get(path, after(3)))).split == (SUM_THOUGHT, SUM_ANSWER)


@pytest.mark.every_api(quick=False)
async def test_the_example_tries_again_when_a_takeover_is_refused(redis, log):
    async with Engine("vllm", rambler()) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            engine.fail_after = 35, "hang"
            reader = ramble([url, heir.url])
            await held_at(engine, 35, [reader])
            request = json.loads(redis.client.hget(stream_keys(redis)[0], "request"))
            store_request(redis, {**request, "api": "later"})
            leaving.set()
            await until(lambda: "takeover_refused" in [line.get("error") for line in log])
        engine.fail_after = None
        store_request(redis, request)
        check(result := await reader.result())
    assert result.error is None
