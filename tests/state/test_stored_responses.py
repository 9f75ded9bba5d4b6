"""Stored responses, as a client of the Responses API uses them."""

import asyncio

import pytest
import pytest_asyncio

from tests.faults import KEY
from tests.state.response_support import WEATHER_TOOL, answer_in, responses_before, responses_replica
from tests.support.harness import SUM, SUM_ANSWER, SUM_THOUGHT, WEATHER, assistant, bearer, user
from tests.support.redis_servers import load_stored, redis_server
from tests.support.replicas import shared
from tests.support.scripted import Engine

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOT_FOUND = 404, "response_not_found"
NO_PREVIOUS = 400, "previous_response_not_found"
# The ids of the responses in responses-v1.json.
SAMPLE = {
    "first": "resp_tp5b800a42b9257369e12e032849175e81",
    "second": "resp_tpf6fd4c3be6c4fff0d6d0b3a5b2075836",
    "running": "resp_tpd04ff1c785c1fe4bf90321eeb6fadfb7",
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    async with Engine("vllm", tool_parser=True, step=8) as running:
        yield running


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def replicas(engine, shared_redis):
    key = {"seal_key": "k" * 32}  # each test empties Redis, which would otherwise hold their secret
    async with (
        responses_replica(engine, shared_redis, **key) as one,
        responses_replica(engine, shared_redis, **key) as other,
    ):
        yield one, other


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def alone(engine):
    async with responses_before(engine) as api:
        yield api


@pytest.fixture(params=["local", "redis"])
def pair(request, alone, replicas, redis):
    """A client that makes responses, and one that reads them. On Redis each has a replica of its own."""
    return replicas if request.param == "redis" else (alone, alone)


def refusal(result):
    return result.status, result.error["code"]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_response_is_stored_as_its_client_got_it_until_it_is_deleted(pair, stream):
    maker, reader = pair
    response = (await maker.create(stream=stream, metadata={"topic": "sums"})).final
    assert response["store"] and await reader.get(response["id"]) == response
    assert await reader.ask("POST", f"{response['id']}/cancel") == (400, "not_background")
    assert await reader.ask("DELETE", response["id"]) == {"id": response["id"], "object": "response", "deleted": True}
    assert await maker.get(response["id"]) == await maker.ask("DELETE", response["id"]) == NOT_FOUND


async def test_a_request_or_the_operator_can_turn_storing_off(engine, replicas, redis):
    async with responses_replica(engine, redis, store_responses=False) as forgetful:
        for api, fields in ((replicas[0], {"store": False}), (forgetful, {"store": True})):
            result = await api.create(**fields)
            assert not result.final["store"] and result.sealed, "the client must carry the thinking"
            assert await api.get(result.final["id"]) == NOT_FOUND
            assert refusal(await api.create(previous_response_id=result.final["id"])) == NO_PREVIOUS
        assert (await forgetful.create(background=True)).error["param"] == "background"
    assert redis.client.keys("*response*") == redis.client.keys("*segment*") == []


@pytest.mark.parametrize("hidden", [False, True])
async def test_naming_a_response_or_its_items_gives_the_prompt_that_sending_them_gives(pair, hidden):
    maker, reader = pair
    tools = {"tools": [WEATHER_TOOL]}
    first = (await maker.create(WEATHER, instructions="Only once.", include_reasoning=not hidden, **tools)).final
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Sun"}
    prompt = await reader.prompt_for([user(WEATHER), *first["output"], result], **tools)
    assert all(words in prompt for words in ("I need the weather tool.", '"Paris"', "Sun"))
    assert await reader.prompt_for([result], previous_response_id=first["id"], **tools) == prompt
    [question] = (await reader.get(f"{first['id']}/input_items"))["data"]
    named = [{"id": question["id"]}, *map(reference, first["output"]), result]
    assert await reader.prompt_for(named, **tools) == prompt


async def test_a_conversation_may_branch_and_outlives_its_earlier_responses(pair):
    maker, reader = pair
    first = await maker.new_id()
    left, right = [await maker.new_id(side, previous_response_id=first) for side in ("Left?", "Right?")]
    assert (await reader.ask("DELETE", first))["deleted"] and (await reader.ask("DELETE", right))["deleted"]
    prompt = await reader.prompt_for("And?", previous_response_id=left)
    assert SUM_ANSWER in prompt and "Left?" in prompt and "Right?" not in prompt


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize("same_id", [None, "msg_1"])
async def test_input_items_are_listed_in_pages(alone, order, same_id):
    first = await alone.new_id([{**each, "id": same_id} for each in (user("One"), assistant("Two"), user(SUM))])
    path = f"{await alone.new_id('Why?', previous_response_id=first)}/input_items"
    pages = [await alone.get(f"{path}?order={order}&limit=2")]
    while pages[-1]["has_more"] and len(pages) < 5:
        pages.append(await alone.get(f"{path}?order={order}&limit=2&after={pages[-1]['last_id']}"))
    items = [item for page in pages for item in page["data"]][:: 1 if order == "asc" else -1]
    parts = [(item.get("content") or item["summary"])[0] for item in items]
    assert len(pages) == 3 and [(part["type"], part["text"]) for part in parts] == [
        ("input_text", "One"),
        ("output_text", "Two"),
        ("input_text", SUM),
        ("summary_text", SUM_THOUGHT),
        ("output_text", SUM_ANSWER),
        ("input_text", "Why?"),
    ]
    assert (await alone.get(path))["data"] == items[::-1]
    for query in ("limit=0", "limit=101", "order=up", "after=msg_none"):
        assert await alone.get(f"{path}?{query}") == (400, "invalid_value")


async def test_another_caller_can_do_nothing_with_a_response(pair):
    maker, reader = pair
    response = (await maker.create()).final
    name = response["id"]
    for other in (reader.with_headers(bearer("bob")), reader.with_headers({})):
        for method, path in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
            assert await other.ask(method, name + path) == NOT_FOUND
        assert refusal(await other.create(previous_response_id=name)) == NO_PREVIOUS
        assert refusal(await other.create([reference(response["output"][0]), user(SUM)])) == (404, "item_not_found")
    assert await reader.get(name) == response


async def test_names_that_stand_for_nothing_are_refused(alone):
    name = await alone.new_id()
    assert await alone.get("resp_1") == NOT_FOUND
    assert refusal(await alone.create(previous_response_id="resp_1")) == NO_PREVIOUS
    for item_id in ("msg_1", 7, f"msg_{name.removeprefix('resp_')}_9"):
        result = await alone.create([user(SUM), reference({"id": item_id})])
        assert (result.status, result.error["param"]) == (404, "input[1].id")


async def test_erasing_a_session_erases_its_responses_and_no_others(pair):
    maker, reader = pair
    erased, kept = [await maker.new_id(prompt_cache_key=session) for session in ("erased", "kept")]
    async with maker.client.session.delete(f"{maker.client.url}/v1/sessions/erased", headers=KEY) as http:
        assert http.status == 200
    assert await reader.get(erased) == NOT_FOUND
    assert SUM in await reader.prompt_for("Why?", previous_response_id=kept)


async def test_a_response_expires(engine, redis):
    async with (
        responses_before(engine, state_ttl=0.1) as local,
        responses_before(engine, state_ttl=0.1, **shared(redis)) as on_redis,
    ):
        made = {api: await api.new_id() for api in (local, on_redis)}
        await asyncio.sleep(0.2)
        assert [await api.get(name) for api, name in made.items()] == [NOT_FOUND, NOT_FOUND]
    assert redis.client.keys("*}:segment:*") == []


@pytest.mark.parametrize("resending", [False, True])
async def test_each_turn_of_a_conversation_is_stored_once(replicas, redis, resending):
    history, previous, turns = [], None, 12
    for turn in range(turns):
        history.append(user(f"Question {turn}."))
        api = replicas[turn % 2]
        result = await (api.create(history) if resending else api.create(history[-1:], previous_response_id=previous))
        history, previous = history + result.final["output"], result.final["id"]
    records = [*redis.client.keys("*}:segment:*"), *redis.client.keys("*}:response:*")]
    stored = b"".join(value for key in records for value in redis.client.hvals(key))
    assert [stored.count(b"Question %d." % turn) for turn in range(turns)] == [1] * turns
    assert stored.count(b"Hello there.") == 2 * turns - 1, "an answer is in its response, and in the next one's input"
    assert len((await replicas[0].get(f"{previous}/input_items?limit=100"))["data"]) == len(history) - 2


async def test_a_history_stays_whole_where_its_chain_of_segments_begins_again(pair, monkeypatch):
    monkeypatch.setattr("proxy.archive.keeping._LONGEST_CHAIN", 5)
    previous, questions = None, [f"Question {turn}." for turn in range(5)]
    for question in questions:
        previous = await pair[0].new_id(question, previous_response_id=previous)
    items = (await pair[1].get(f"{previous}/input_items?order=asc"))["data"]
    assert [item["content"][0]["text"] for item in items[::3]] == questions


async def test_without_redis_only_the_requests_that_need_it_fail(engine):
    with redis_server() as redis:
        async with responses_replica(engine, redis) as api:
            first = (await api.create(include=["reasoning.encrypted_content"])).final
            redis.kill()
            for stream in (True, False):  # the first of these discovers the outage
                result = await api.create([user(SUM), *first["output"], user(SUM)], stream=stream)
                assert result.content == SUM_ANSWER and SUM_THOUGHT in engine.generations[-1].prompt
            assert not result.final["store"] and result.sealed
            api.client.api = "messages"
            assert (await api.client.both()).content == SUM_ANSWER
            down = 503, "store_unavailable"
            assert await api.get(first["id"]) == down
            assert refusal(await api.create(previous_response_id=first["id"])) == down
            assert refusal(await api.create([reference(first["output"][0]), user(SUM)])) == down
            assert refusal(await api.create(background=True)) == down


async def test_responses_of_format_1_can_still_be_read_continued_and_taken_over(engine, redis):
    load_stored(redis, "responses-v1.json")
    async with responses_replica(engine, redis) as api:
        await api.create()  # the scripted tokenizer knows an id only once it has seen the piece
        assert answer_in(await api.get(SAMPLE["first"])) == answer_in(await api.ended(SAMPLE["running"])) == SUM_ANSWER
        # The first response hid its thinking, so this comes from a seal with the stored secret.
        prompt = await api.prompt_for("And?", previous_response_id=SAMPLE["second"], prompt_cache_key="s")
        assert all(words in prompt for words in (SUM, SUM_THOUGHT, SUM_ANSWER, "Why?", "Hello there."))
        segments = [redis.client.hget(key, "items") for key in redis.client.keys("*}:segment:*")]
        assert sum(b"Why?" in items for items in segments) == 1, "the stored history is shared, and not copied"


async def test_a_response_with_only_instructions_is_stored_and_can_be_continued(pair):
    maker, reader = pair
    first = await maker.new_id([], instructions=SUM)
    assert (await reader.get(f"{first}/input_items"))["data"] == []
    second = await reader.new_id(WEATHER, previous_response_id=first)
    assert [item.get("role") for item in (await maker.get(f"{second}/input_items"))["data"][:2]] == [
        "user",
        "assistant",
    ]


async def test_references_cannot_add_up_to_more_than_a_body_may_hold(engine):
    async with responses_before(engine, max_body_mb=1) as api:
        first = await api.new_id([{"type": "web_search_call", "query": "a" * 400_000}, user(SUM)])
        item = {"id": (await api.get(f"{first}/input_items?order=asc"))["data"][0]["id"]}
        assert (await api.create([item, item, user(SUM)])).status == 200
        assert refusal(await api.create([item, item, item, user(SUM)])) == (413, "body_too_large")


async def test_workers_with_no_store_say_that_there_is_no_previous_response(engine):
    async with responses_before(engine, workers=2) as api:
        first = (await api.create()).final
        assert (first["store"], refusal(await api.create(previous_response_id=first["id"]))) == (False, NO_PREVIOUS)


async def test_the_engine_is_not_given_a_previous_response_that_only_the_proxy_has(alone):
    result = await alone.create(previous_response_id=await alone.new_id(), tools=[{"type": "mcp"}])
    assert (result.status, result.error["param"]) == (400, "previous_response_id")
