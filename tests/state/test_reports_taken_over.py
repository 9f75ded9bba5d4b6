"""What a request asked for, and what the proxy did to it, both reach the proxy that takes its stream over."""

import pytest

from tests.faults import KEY, Reader
from tests.support.harness import SUM, SUM_ANSWER, assistant, chat_body, proxy_before, until, user
from tests.support.replicas import replica, shared
from tests.support.reports import ASK, TOKENS, check_positions, reports_in
from tests.support.scripted import Engine, Model, thinker

pytestmark = pytest.mark.slow
ANSWER = "one two three four five six seven eight nine ten " * 3


async def taken_over(engine, redis, heir, body, *, once, headers=(), **settings):
    """Returns the reply to a stream whose first proxy leaves once some text has reached the client."""
    async with replica(engine, redis, heartbeat=0.05, **settings) as (url, leaving):
        await Reader([url], chat_body("Hello", max_tokens=2)).result()
        engine.fail_after = 20, "hang"
        reader = Reader([url, heir.url], body, headers)
        await until(lambda: once in str(reader.chunks))
        engine.fail_after = None
        leaving.set()
        return await reader.result()


@pytest.mark.every_api
@pytest.mark.parametrize("limit", [{"thinking_budget": 8}, {"answer_reserve": 50, "max_tokens": 61}], ids=str)
async def test_a_report_is_the_same_after_a_takeover(dialect, api, limit, redis, log):
    settings = {"models": [{"match": "*", "wrap_up": "So."}]}
    has_tokens = (api, dialect) == ("chat", "vllm")
    body = chat_body(**limit, **({**TOKENS, "n": 2} if has_tokens else ASK))
    async with (
        Engine(dialect, Model(reply=thinker(None, ANSWER))) as engine,
        proxy_before(engine, **shared(redis), **settings) as heir,
    ):
        expected = reports_in(await Reader([heir.url], body).result())
        reply = await taken_over(engine, redis, heir, body, once="five", **settings)
        await until(lambda: any(line.get("taken_over") for line in log))
    (line,) = [line for line in log if line.get("taken_over")]
    assert line["thinking_end"] == expected[0]["thinking_end"] == ("reserve" if "max_tokens" in limit else "budget")
    assert line["budget"] == 8 and len(expected[0]["inserted"]) == 5
    found = check_positions(reply) if has_tokens else reports_in(reply)
    if dialect == "vllm":
        assert found == expected
    else:  # the heir tokenizes the text again, which may move a boundary
        assert found[0]["estimated"] and found[0]["inserted"] == expected[0]["inserted"]
        assert abs(found[0]["answer_start"] - expected[0]["answer_start"]) <= 1


async def test_restoring_stays_off_after_a_takeover(redis, log):
    body = chat_body(messages=[user(SUM), assistant(SUM_ANSWER), user("What is 4 + 9?")])
    async with Engine("vllm") as engine, proxy_before(engine, **shared(redis)) as heir:
        await heir.chat(headers=KEY)
        reply = await taken_over(engine, redis, heir, body, once="count", headers={"X-Restore-Thinking": "false"})
        assert "Start at 4" in engine.generations[-1].prompt and "Start at 2" not in engine.generations[-1].prompt
        await heir.send(body, KEY)
        assert "Start at 2" in engine.generations[-1].prompt
    assert reply.content == "The answer is 13."
    assert [line["restore"] for line in log if line.get("taken_over")] == [{"off": 1}]


async def test_the_tokens_of_a_stream_that_was_handed_over_are_counted_once(redis, log):
    async with (
        Engine("vllm", Model(reply=thinker(None, ANSWER))) as engine,
        proxy_before(engine, **shared(redis)) as heir,
    ):
        reply = await taken_over(engine, redis, heir, chat_body(thinking_budget=8), once="five")
        await until(lambda: any(line.get("taken_over") for line in log))
    (request_id,) = [line["request_id"] for line in log if line.get("taken_over")]
    lines = [line for line in log if line["event"] == "request" and line["request_id"] == request_id]
    logged = [sum(line.get(f"{kind}_tokens", 0) for line in lines) for kind in ("prompt", "completion", "reasoning")]
    assert len(lines) == 2 and logged == [reply.usage["prompt_tokens"], reply.usage["completion_tokens"], 8]
