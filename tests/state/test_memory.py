"""Thinking that a client drops is put back, and sessions add up. Each test runs on every kind of store."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web

from backends.answers import Answers
from middleware.request.history import moved_to
from state.local.store import LocalStore
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.store import COUNTS, Limits, Miss, Report
from tests.support.harness import (
    OFF,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    assistant,
    bearer,
    proxy_before,
    until,
    user,
)
from tests.support.history import KEY, prompt_for, sent_back
from tests.support.scripted import TINY_TEMPLATE, Engine, Model
from tests.support.scripted.constraints import tool_call

PLAN = "I need the weather tool."
IN_SESSION = {**KEY, "X-Session-Id": "s/1 é"}
SESSION = "/v1/sessions/s%2F1%20%C3%A9"
LATER = [user(SUM), assistant(SUM_ANSWER), user("Why?")]
ONES = dict.fromkeys(COUNTS, 1)


@contextlib.asynccontextmanager
async def replicas(store, dialect="vllm", model=None, settings=(), **options):
    """Two proxies that share Redis, or one proxy twice."""
    settings = {**store, **dict(settings)}
    async with (
        Engine(dialect, model, tool_parser=True, **options) as engine,
        proxy_before(engine, **settings) as one,
        proxy_before(engine, **settings) as other,
    ):
        yield one, other if store else one


@pytest.mark.every_api
@pytest.mark.parametrize("stream", [True, False])
async def test_the_next_prompt_extends_what_was_generated(store, dialect, stream, log):
    async with replicas(store, dialect) as (one, other):
        await other.chat()
        reply = await one.chat(WEATHER, tools=TOOLS, headers=KEY, stream=stream, include_reasoning=stream)
        first = one.engine.generations[-1]
        await prompt_for(other, sent_back(reply))
        before = first.prompt_ids + first.tokens
        assert one.engine.generations[-1].prompt_ids[: len(before)] == before
        assert log[-1]["restore"] == {"restored": 1}


@pytest.mark.every_api(quick=False)
async def test_a_match_survives_what_agents_change(store):
    async with replicas(store) as (one, other):
        reply = await one.chat(WEATHER, tools=TOOLS, headers=KEY)
        messages = [{"role": "system", "content": "New"}, *sent_back(reply, '{ "city":"\\u0050aris" }')]
        messages[1] = user([{"type": "text", "text": WEATHER}])
        assert PLAN in await prompt_for(other, messages)


@pytest.mark.every_api(quick=False)
async def test_anything_else_is_another_turn(store):
    async with replicas(store, settings={"tenant_header": "X-Tenant"}) as (one, other):
        reply = await one.chat(WEATHER, tools=TOOLS, headers=KEY)
        messages = sent_back(reply)
        for headers in (bearer("bob"), {}, {**KEY, "X-Tenant": "t"}, {**bearer("bob"), "X-Api-Key": "alice"}):
            assert PLAN not in await prompt_for(other, messages, headers)
        assert PLAN not in await prompt_for(other, sent_back(reply, '{"city": "Rome"}'))
        reply.choices[0].call_ids = ["call_0"]
        assert PLAN not in await prompt_for(other, [user("And the weather?"), *sent_back(reply)[1:]])


NOTE = "<system-reminder>\nBe brief.\n</system-reminder>"


def with_id(reply, change):
    messages = sent_back(reply)
    call = messages[1]["tool_calls"][0]
    call["id"] = change(call["id"])
    return messages


@pytest.mark.every_api(quick=False)
async def test_a_call_is_found_whatever_happens_to_its_id(store, dialect, api):
    async with replicas(store, dialect) as (one, other):
        reply = await one.chat(f"{WEATHER}\n{NOTE}", tools=TOOLS, headers=KEY)
        changes = [stripped, lambda given: given[:9], lambda _: "call_0"]
        for change in [*changes, lambda _: None] if api == "chat" else changes:  # the others require an id
            assert PLAN in await prompt_for(other, with_id(reply, change), max_tokens=1)


def stripped(call_id):
    return call_id.replace("-", "").replace("_", "")


@pytest.mark.every_api(quick=False)
async def test_a_call_that_keeps_its_id_is_found_whatever_happens_to_the_text(dialect):
    async with replicas({}, dialect) as (one, _):
        reply = await one.chat(f"It is noon. {WEATHER}", tools=TOOLS, headers=KEY)
        _, call, result = with_id(reply, lambda given: f"toolu_{stripped(given)}")
        assert PLAN in await prompt_for(one, [user("A summary."), {**call, "content": "(calling)"}, result])


@pytest.mark.every_api(quick=False)
async def test_only_their_ids_tell_two_equal_calls_apart(store, log):
    async with replicas(store) as (one, other):
        first = await one.chat(WEATHER, tools=TOOLS, headers=KEY)
        one.engine.model.reply = "<think>\nOnce more.\n</think>\n\n" + tool_call("get_weather", {"city": "Paris"})
        second = await one.chat(WEATHER, tools=TOOLS, headers=KEY)
        assert PLAN in await prompt_for(other, with_id(first, stripped), max_tokens=1)
        assert "Once more." in await prompt_for(other, with_id(second, stripped), max_tokens=1)
        assert "<think>" not in await prompt_for(other, with_id(first, lambda _: "call_0"), max_tokens=1)
        assert log[-1]["restore"] == {"ambiguous": 1}


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("headers", [KEY, {}])
@pytest.mark.parametrize("call_id", ["x", "chatcmpl-tool-0123456789abcdef"])
async def test_the_same_call_in_another_conversation_is_another_turn(headers, call_id):
    mine, other = ([user(first), assistant("Fine."), user(WEATHER)] for first in ("Mine", "Another"))
    async with replicas({}) as (client, _):
        reply = await client.chat(messages=mine, tools=TOOLS, headers=headers)
        turn = with_id(reply, lambda _: call_id)[1:]
        assert reply.thinking not in await prompt_for(client, [*other, *turn], headers)
        assert (reply.thinking in await prompt_for(client, [*mine, *turn], headers)) == bool(headers)


@pytest.mark.every_api(quick=False)
async def test_one_thought_is_not_given_to_two_turns(log):
    async with replicas({}) as (one, _):
        messages = with_id(await one.chat(WEATHER, tools=TOOLS, headers=KEY), lambda _: "call_0")
        assert PLAN not in await prompt_for(one, [*messages, *messages[1:]])
        assert log[-1]["restore"] == {"ambiguous": 2}


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    ("injected", "needs_key"),
    [
        ([user(f"{NOTE}\n{SUM} <environment_details>noon</environment_details>")], False),
        ([user([{"type": "text", "text": SUM}, {"type": "text", "text": NOTE}])], False),
        ([user(NOTE), user(SUM), user(NOTE)], False),
        ([user(f"Context: none.\n\n{SUM}\nKeep it short.")], True),
        ([user(SUM), user("Keep it short.")], True),
    ],
)
async def test_an_answer_is_found_after_an_agent_adds_or_removes_text(injected, needs_key):
    for headers in (KEY, {}):
        for then, now in ((injected, [user(SUM)]), ([user(SUM)], injected)):
            async with replicas({}) as (one, _):
                await one.chat(headers=bearer("warm"))
                one.engine.model.reply = f"<think>\n{SUM_THOUGHT}\n</think>\n\n{SUM_ANSWER}"
                await one.chat(messages=then, headers=headers)
                prompt = await prompt_for(one, [*now, *LATER[1:]], headers, max_tokens=1)
                assert (SUM_THOUGHT in prompt) == (bool(headers) or not needs_key)


@pytest.mark.every_api(quick=False)
async def test_the_same_answer_to_another_question_is_another_turn(store):
    async with replicas(store) as (one, other):
        await one.chat(f"Add up.\n{SUM}", headers=KEY)
        assert SUM_THOUGHT in await prompt_for(other, [user(SUM), assistant(SUM_ANSWER + NOTE), user("Why?")])
        assert SUM_THOUGHT not in await prompt_for(other, [user("Add up.\nWhat is 1 + 4?"), *LATER[1:]])


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    ("call_id", "name"),
    [
        ("chatcmpl-tool-0123456789abcdef", "835601a28818fc7567b5720a11a1e30d"),
        ("f:0", "0d4359398f68da055c2949ae0b49b4fb"),
    ],
)
async def test_a_call_that_the_first_release_stored_is_found(redis, call_id, name):
    """The names are the ones that release 5e0a671 gives these turns."""
    key = f"thinkproxy:v1:{{241e3f4b69f4773eb0034b020c2fd0e9}}:turn:{name}"
    redis.client.set(key, '{"v":1,"thinking":"An old plan."}')
    call = {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    messages = [user(f"{WEATHER} {NOTE}"), assistant("Wait.", tool_calls=[call]), {"role": "tool", "content": "Sun"}]
    async with replicas({"redis": redis.url, "redis_timeout": 5}) as (one, _):
        assert "An old plan." in await prompt_for(one, messages)


@pytest.mark.every_api
@pytest.mark.parametrize(
    ("given", "used"), [("My own.", "My own."), (" tool.", PLAN), ("", PLAN), ("I need", "I need")]
)
async def test_whole_thinking_wins_and_a_last_fragment_does_not(store, given, used):
    async with replicas(store) as (one, other):
        reply = await one.chat(WEATHER, tools=TOOLS, headers=KEY)
        assert f"<think>\n{used}\n</think>" in await prompt_for(other, sent_back(reply, reasoning=given))


@pytest.mark.every_api(quick=False)
async def test_plain_turns_and_ambiguity(store, log):
    async with replicas(store) as (one, other):
        later = [user(SUM), assistant(SUM_ANSWER + "\n"), user("Why?")]
        for _ in range(2):
            await one.chat(headers=KEY)
            assert SUM_THOUGHT in await prompt_for(other, later)
        await one.chat(headers=KEY, thinking_budget=3)
        assert "Start" not in await prompt_for(other, later)
        assert log[-1]["restore"] == {"ambiguous": 1}


@pytest.mark.every_api(quick=False)
async def test_only_turns_that_the_template_renders_are_fetched(store, log):
    template = TINY_TEMPLATE.replace("and m.reasoning_content", "and m.reasoning_content and (m.tool_calls or all)")
    async with replicas(store, model=Model(template)) as (one, other):
        later, every = [user(SUM), assistant(SUM_ANSWER), user("Why?")], {"chat_template_kwargs": {"all": True}}
        await one.chat(headers=KEY, **every)
        assert SUM_THOUGHT not in await prompt_for(other, later) and "restore" not in log[-1]
        assert SUM_THOUGHT in await prompt_for(other, later, **every)


@pytest.mark.every_api(quick=False)
async def test_it_can_be_turned_off(store):
    async with replicas(store, settings={"remember": False}) as (one, other):
        assert PLAN not in await prompt_for(other, sent_back(await one.chat(WEATHER, tools=TOOLS, headers=KEY)))


@pytest.mark.every_api(quick=False)
async def test_restoring_that_overflows_the_context_is_undone(store, dialect, log):
    async with replicas(store, dialect) as (one, other):
        messages = sent_back(await one.chat(WEATHER, tools=TOOLS, headers=KEY))
        await prompt_for(other, messages)
        one.engine.context = len(one.engine.generations[-1].prompt_ids)
        assert PLAN not in await prompt_for(other, messages, max_tokens=2, stream=True)
        assert log[-1]["restore"] == {"overflow": 1}


@pytest.mark.every_api(quick=False)
async def test_a_max_tokens_that_has_to_be_lowered_costs_no_thinking(dialect, log):
    async with replicas({}, dialect, context=4096) as (client, _):
        reply = await client.chat(WEATHER, tools=TOOLS, headers=KEY)
        assert PLAN in await prompt_for(client, sent_back(reply), max_tokens=4090)
        assert log[-1]["restore"] == {"restored": 1}


@pytest.mark.every_api(quick=False)
async def test_what_was_used_longest_ago_goes_first(store):
    async with replicas(store, settings={"scope_mb": 1000 / 2**20}) as (one, other):
        turns = []
        for number in range(3):
            question = f"{WEATHER} {number}"
            turns.append([user(question), *sent_back(await one.chat(question, tools=TOOLS, headers=KEY))[1:]])
            await asyncio.sleep(0.005)
            await prompt_for(other, turns[0], max_tokens=1)
        assert [PLAN in await prompt_for(other, turn, max_tokens=1) for turn in turns] == [True, False, True]


@pytest.mark.every_api(quick=False)
async def test_state_expires(store):
    async with replicas(store, settings={"state_ttl": 0.05}) as (one, other):
        messages = sent_back(await one.chat(WEATHER, tools=TOOLS, headers=IN_SESSION))
        await asyncio.sleep(0.1)
        assert PLAN not in await prompt_for(other, messages)
        assert (await other.get(SESSION, KEY)).status == 404


@pytest.mark.every_api(quick=False)
async def test_totals_are_exact_under_concurrency(store, log):
    async with replicas(store) as pair:
        replies = await asyncio.gather(*(pair[n % 2].chat(headers=IN_SESSION, stream=n % 3 == 0) for n in range(40)))
        assert log[-1]["session_id"] == "s/1 é"
        session = await (await pair[0].get(SESSION, KEY)).json()
        usage = {"requests": 40, "prompt_tokens": 40 * replies[0].usage["prompt_tokens"]}
        assert session["usage"] == {**usage, "completion_tokens": 40 * 35, "reasoning_tokens": 40 * 25}
        assert (session["id"], session["streams"]) == ("s/1 é", [])


@pytest.mark.every_api
@pytest.mark.parametrize(("tokens", "phase"), [(5, "thinking"), (11, "answer"), (30, "tool_call")])
async def test_a_live_stream_shows_its_phase_and_counts_when_it_is_cut(store, dialect, tokens, phase):
    async with replicas(store, dialect) as (one, other):
        await one.chat()
        one.engine.fail_after = (tokens, "hang")

        async def session_when(condition):
            async with asyncio.timeout(10):
                while not condition(session := await (await other.get(SESSION, KEY)).json()):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
            return session

        response = await one.post(one.path, one.body(WEATHER, tools=TOOLS, stream=True), IN_SESSION)
        await until(lambda: len(one.engine.generations[-1].tokens) == tokens)
        (live,) = (await session_when(lambda s: [each["phase"] for each in s.get("streams", ())] == [phase]))["streams"]
        assert 0 < live["reasoning_tokens"] < live["completion_tokens"] <= tokens
        response.close()
        usage = (await session_when(lambda s: not s["streams"]))["usage"]
        assert (usage["requests"], usage["reasoning_tokens"]) == (1, min(tokens - 1, 8))


@pytest.mark.every_api(quick=False)
async def test_delete_erases_all_that_the_session_stored(store):
    async with replicas(store) as (one, other):
        messages = sent_back(await one.chat(WEATHER, tools=TOOLS, headers=IN_SESSION))
        statuses = [
            (await other.session.delete(other.url + SESSION, headers=key)).status for key in (bearer("bob"), KEY, KEY)
        ]
        assert statuses == [404, 200, 404]
        assert PLAN not in await prompt_for(one, messages)


@pytest.mark.every_api(quick=False)
async def test_who_may_read_a_session(store, dialect):
    async with replicas(store, dialect) as (one, other):
        await one.chat(headers=IN_SESSION)
        await one.chat(headers={"X-Session-Id": "open"})
        assert [(await other.get(SESSION, key)).status for key in (KEY, bearer("bob"), {})] == [200, 404, 404]
        assert "anonymous_sessions" in await (await other.get("/v1/sessions/open")).text()
        one.engine.api_key = "rotated"
        assert (await other.get(SESSION, KEY)).status == 401
        assert (await one.chat(headers={**KEY, "X-Session-Id": "refused"})).status == 401
        one.engine.api_key = None
        assert (await other.get("/v1/sessions/refused", KEY)).status == 404


@pytest.mark.every_api(quick=False)
async def test_sessions_for_callers_with_no_key(store):
    async with replicas(store, settings={"anonymous_sessions": True}) as (one, other):
        await one.chat(headers={"X-Session-Id": "open"})
        assert json.loads(await (await other.get("/v1/sessions/open")).text())["usage"]["requests"] == 1


@contextlib.asynccontextmanager
async def opened(store, **limits):
    if not store:
        yield LocalStore(Limits(**limits), 1 << 30)
        return
    connection = Connection(store["redis"], 5, lambda: None)
    await connection.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        yield RedisStore(connection, Limits(**limits))


async def test_a_live_report_that_its_ending_overtook_is_ignored(store):
    async with opened(store) as kept:
        await kept.write("a", "w", [Report("r", "s", ONES, ended=True, number=1)])
        await kept.write("a", "w", [Report("r", "s", ONES, number=0), Report("next", "s", ONES, number=1)])
        session = await kept.session("a", "s")
        assert (session.usage["requests"], len(session.streams)) == (1, 1)


async def test_delete_erases_a_turn_that_outlived_its_session(store):
    async with opened(store, scope_bytes=2000) as kept:
        await kept.write("a", "w", [Report("r", "s", ONES, True, {"t": "x"}, 1)])
        for number in range(2, 8):
            await asyncio.sleep(0.002)
            await kept.write("a", "w", [Report("r", f"s{number}", ONES, True, {}, number)])
        assert (await kept.session("a", "s"), await kept.recall("a", ["t"])) == (None, ["x"])
        assert await kept.erase("a", "s")
        assert await kept.recall("a", ["t"]) == [Miss.ABSENT]


async def test_delete_erases_a_large_session_and_no_other(store):
    async with opened(store) as kept:
        thoughts = {f"t{number}": "x" for number in range(600)}
        await kept.write(
            "a", "w", [Report("r", "s", ONES, True, thoughts, 1), Report("q", "s2", ONES, True, {"u": "y"}, 2)]
        )
        assert [await kept.erase("a", "s") for _ in range(2)] == [True, False]
        assert await kept.recall("a", [*thoughts, "u"]) == [Miss.ABSENT] * 600 + ["y"]


@pytest.mark.every_api(quick=False)
async def test_delete_voids_running_requests_but_not_later_ones(store):
    async with replicas(store) as (one, other):
        await one.chat()
        one.engine.fail_after = (5, "hang")
        response = await one.post(one.path, one.body(stream=True), IN_SESSION)
        async with asyncio.timeout(10):
            while (await one.get(SESSION, KEY)).status != 200:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        await asyncio.sleep(0.5)  # Redis takes a request to be younger than it is, by the time that a report travels
        assert (await other.session.delete(other.url + SESSION, headers=KEY)).status == 200
        one.engine.fail_after = None
        await response.read()
        assert (await one.get(SESSION, KEY)).status == 404
        assert SUM_THOUGHT not in await prompt_for(other, LATER)
        await one.chat(headers=IN_SESSION)
        assert (await (await other.get(SESSION, KEY)).json())["usage"]["requests"] == 1
        assert SUM_THOUGHT in await prompt_for(other, LATER)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("shows", [{"return_token_ids": True}, {"prompt_logprobs": 0}])
async def test_a_caller_with_no_key_cannot_read_thinking_from_its_prompt(shows):
    async with replicas({}) as (one, _):
        for headers in ({}, KEY):
            await one.chat(headers=headers)
            assert SUM_THOUGHT in await prompt_for(one, LATER, headers, return_token_ids=False)
            assert (SUM_THOUGHT in await prompt_for(one, LATER, headers, **shows)) == bool(headers)


@pytest.mark.every_api(quick=False)
async def test_a_tokenizer_fault_costs_only_the_restoring():
    async def busy(request, body):
        return web.json_response({}, status=503) if request.path == "/tokenize" and "Zebra" in str(body) else None

    async with replicas({}) as (one, _):
        await one.chat(headers=KEY)
        one.engine.intercept = busy
        assert SUM_THOUGHT not in await prompt_for(one, LATER)
        one.engine.intercept = None
        assert SUM_THOUGHT in await prompt_for(one, LATER)


@pytest.mark.parametrize("fate", ["answered", "failed", "cancelled"])
async def test_requests_share_an_answer_but_not_a_failure(fate):
    answers, reply = Answers(), asyncio.get_running_loop().create_future()

    async def own():
        return "own"

    first, *others = (asyncio.create_task(answers.remembered("q", ask)) for ask in (lambda: reply, own, own))
    await asyncio.sleep(0)
    {
        "answered": lambda: reply.set_result("first"),
        "failed": lambda: reply.set_exception(OSError()),
        "cancelled": first.cancel,
    }[fate]()
    await asyncio.gather(first, return_exceptions=True)
    assert await asyncio.gather(*others) == ["first" if fate == "answered" else "own"] * 2


@pytest.mark.every_api(quick=False)
async def test_a_call_that_no_answer_followed_is_restored():
    answered = "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list"
    template = TINY_TEMPLATE.replace("and m.reasoning_content", f"and m.reasoning_content and not ({answered})")
    async with replicas({}, model=Model(template)) as (one, _):
        messages = sent_back(await one.chat(WEATHER, tools=TOOLS, headers=KEY))
        assert PLAN in await prompt_for(one, [*messages, user("More")])


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("tools", [True, False])
async def test_a_call_written_as_text_is_restored_where_there_are_tools(tools):
    template = TINY_TEMPLATE.replace(
        "and m.reasoning_content", "and m.reasoning_content and messages[-1].role == 'tool'"
    )
    async with replicas({}, model=Model(template)) as (one, _):
        await one.chat(headers=KEY, **({"tools": TOOLS} if tools else {}))
        assert (SUM_THOUGHT in await prompt_for(one, [*LATER[:2], {"role": "tool", "content": "5"}])) == tools


def test_thinking_moves_in_a_message_of_text_parts():
    text, image = {"type": "text", "text": "Hi"}, {"type": "image_url"}
    moved = moved_to("content[].thinking", assistant([text], reasoning_content="Hm"))
    assert moved["content"] == [{"type": "thinking", "thinking": "Hm"}, text]
    assert moved_to("content[].thinking", assistant([text, image], reasoning_content="Hm"))["content"] == [text, image]


@pytest.mark.every_api(quick=False)
async def test_a_reply_with_no_thinking_makes_its_twin_ambiguous(store, log):
    async with replicas(store) as (one, other):
        await one.chat(headers=KEY, **OFF)
        await prompt_for(other, LATER)
        assert log[-1]["restore"] == {"absent": 1}
        await one.chat(headers=KEY)
        await one.chat(headers=KEY, **OFF)
        await prompt_for(other, LATER)
        assert log[-1]["restore"] == {"ambiguous": 1}
