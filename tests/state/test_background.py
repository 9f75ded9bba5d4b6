"""Background responses: polled, streamed, ended early, and taken over."""

import asyncio

import pytest
import pytest_asyncio

from state.redis.responses import RedisResponses
from state.store import Unavailable
from tests.faults import KEY
from tests.state.response_support import answer_in, read, responses_before, responses_replica
from tests.support.harness import SUM_ANSWER, SUM_THOUGHT, bearer, until
from tests.support.replicas import stream_keys
from tests.support.scripted import Engine

pytestmark = pytest.mark.asyncio(loop_scope="module")

GRACE = 0.05


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_api(shared_redis):
    async with Engine("vllm", step=4) as engine, responses_replica(engine, shared_redis, resume_grace=GRACE) as api:
        await api.create()
        yield api


@pytest.fixture
def api(shared_api, redis):
    yield shared_api
    shared_api.engine.fail_after = None


async def held(api, **fields):
    """Starts a response whose engine waits inside the thinking. Returns its id and the engine's generation."""
    engine, before = api.engine, len(api.engine.generations)
    engine.fail_after = 12, "hang"
    name = await api.new_id(background=True, **fields)
    await until(lambda: len(engine.generations) > before and len(engine.generations[-1].tokens) == 12)
    return name, engine.generations[-1]


def posts(log):
    return [line for line in log if line["event"] == "request" and line["route"] == "/v1/responses"]


async def test_a_response_runs_with_no_reader_and_is_logged_once_when_it_ends(api, log):
    name, generation = await held(api)
    await asyncio.sleep(0.6)  # the recorder looks for readers twice a second
    running = await api.get(name)
    assert (running["status"], running["background"], running["output"]) == ("in_progress", True, [])
    assert not generation.aborted and posts(log) == []
    api.engine.fail_after = None
    response = await api.ended(name)
    assert (response["status"], answer_in(response)) == ("completed", SUM_ANSWER)
    await until(lambda: posts(log))
    [line] = posts(log)
    assert (line["status"], line["completion_tokens"]) == (200, response["usage"]["output_tokens"])
    assert await api.ask("POST", f"{name}/cancel") == response, "it is too late to cancel"
    assert SUM_THOUGHT in await api.prompt_for("Why?", previous_response_id=name)


async def test_a_response_is_streamed_and_can_be_streamed_again_from_any_event(api):
    result = await api.create(background=True, stream=True)
    name, frames = result.final["id"], [f"{frame}\n\n" for frame in result.raw.split("\n\n")[:-1]]
    assert result.split == (SUM_THOUGHT, SUM_ANSWER) and await api.get(name) == result.final
    for seen in (None, 0, 5, result.events[-1]["sequence_number"]):
        query = "" if seen is None else f"&starting_after={seen}"
        async with api.request("GET", f"{name}?stream=true{query}") as http:
            assert await http.text() == "".join(frames[0 if seen is None else seen + 1 :])
    assert await api.get(f"{name}?stream=true&starting_after=first") == (400, "invalid_value")
    assert (await api.with_headers(bearer("bob")).get(f"{name}?stream=true"))[0] == 404


async def test_cancelling_stops_the_engine_and_ends_the_stream(api):
    name, generation = await held(api)
    assert (await api.create(previous_response_id=name)).error["param"] == "previous_response_id"
    async with api.request("GET", f"{name}?stream=true") as http:
        cancelled = await api.ask("POST", f"{name}/cancel")
        assert (await read(http)).error["code"] == "stream_cancelled"
    await until(lambda: generation.aborted)
    assert cancelled["status"] == "cancelled"
    assert await api.get(name) == await api.ask("POST", f"{name}/cancel") == cancelled


@pytest.mark.parametrize("by_session", [False, True])
async def test_deleting_a_running_response_stops_the_engine_and_leaves_nothing(api, redis, by_session):
    name, generation = await held(api, prompt_cache_key="s")
    path = "/v1/sessions/s" if by_session else f"/v1/responses/{name}"
    async with api.client.session.delete(api.client.url + path, headers=KEY) as http:
        assert http.status == 200
    await until(lambda: generation.aborted)
    assert await api.get(name) == (404, "response_not_found")
    assert redis.client.keys("*}:segment:*") == []


@pytest.mark.parametrize(
    ("fields", "code", "kept"), [({}, "server_error", ["reasoning"]), ({"temperature": -1}, "invalid_prompt", [])]
)
async def test_an_engines_error_fails_the_response(api, log, fields, code, kept):
    api.engine.fail_after = 12, "error"
    response = await api.ended(await api.new_id(background=True, **fields))
    assert (response["status"], response["error"]["code"]) == ("failed", code)
    assert [item["type"] for item in response["output"]] == kept
    await until(lambda: any(line.get("error") == "engine_error" for line in posts(log)))


async def test_polling_another_replica_takes_a_response_over(api, redis):
    async with responses_replica(api.engine, redis) as first:
        earlier = await first.new_id("Hello?")
        name, generation = await held(first, include_reasoning=False, previous_response_id=earlier)
        async with first.request("GET", f"{name}?stream=true") as http:
            await http.content.readuntil(b"response.output_item.added")
        first.leaving.set()
        await until(lambda: generation.aborted)
    api.engine.fail_after = None
    response = await api.ended(name)
    assert "Hello?" in generation.prompt
    assert api.engine.generations[-1].prompt.startswith(f"{generation.prompt}<think>\nStart")
    async with api.request("GET", f"{name}?stream=true") as http:
        result = await read(http)
    assert result.final == response and result.split == ("", SUM_ANSWER)
    assert SUM_THOUGHT in await api.prompt_for("Why?", previous_response_id=name)


async def test_a_response_whose_stream_is_lost_fails_instead_of_running_for_ever(api, redis):
    name, generation = await held(api)
    redis.client.delete(*stream_keys(redis))
    assert (await api.get(name))["error"]["code"] == "server_error"
    await until(lambda: generation.aborted)


async def test_a_short_outage_as_a_response_ends_does_not_lose_it(api, monkeypatch):
    async def fail_once(*_):
        monkeypatch.undo()
        raise Unavailable

    monkeypatch.setattr(RedisResponses, "finish", fail_once)
    assert (await api.ended(await api.new_id(background=True)))["status"] == "completed"


async def test_one_proxy_needs_no_redis_for_it(api):
    async with responses_before(api.engine) as local:
        queued = (await local.create(background=True)).final
        assert queued["status"] == "queued" and answer_in(await local.ended(queued["id"])) == SUM_ANSWER
