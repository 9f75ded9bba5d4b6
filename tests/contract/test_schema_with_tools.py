"""A request with a schema and optional tools: the model may call a tool, and any answer obeys the schema."""

import json

import pytest

from middleware.output.gate import MAX_PREAMBLE
from tests.faults import Reader
from tests.support.harness import (
    ANSWER,
    CHAT,
    JSON_SUM,
    SCHEMA,
    SUM,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    chat_body,
    proxy_before,
    scripted,
    sent,
    until,
)
from tests.support.pools import pair, pool
from tests.support.replicas import held_at, replica, shared
from tests.support.scripted import Engine, Model, Tokenizer, thinker
from tests.support.scripted.constraints import constraint, tool_call
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT, harmony_model
from tests.support.scripted.tiny import TINY_TEMPLATE

BOTH = {"tools": TOOLS, "response_format": SCHEMA}
THE_JSON = '{"answer": 5}'
THE_CALLS = [["get_weather", '{"city": "Paris"}']]
WRITTEN_CALL = tool_call("get_weather", {"city": "Paris"})


def legs(log):
    return [line["legs"] for line in log if "legs" in line][-1]


def outcome(reply):
    assert reply.error is None, reply.error
    return reply.content.strip(), reply.calls, reply.finish


CALLED, ANSWERED = ("", THE_CALLS, "tool_calls"), (THE_JSON, [], "stop")


@pytest.mark.every_api
@pytest.mark.parametrize(("parser", "step"), [(False, 4), (True, 1)])
async def test_the_model_calls_or_answers(dialect, parser, step, log, api):
    async with scripted(dialect, tool_parser=True, reasoning_parser=parser, step=step) as client:
        reply = await client.both(WEATHER, **BOTH)
        assert (reply.thinking, outcome(reply), legs(log)) == ("I need the weather tool.", CALLED, 1)
        assert reply.usage == (await client.chat(WEATHER, stream=True, tools=TOOLS)).usage
        for question in (SUM, JSON_SUM):
            reply = await client.both(question, **BOTH)
            assert (reply.thinking, outcome(reply), legs(log)) == (SUM_THOUGHT, ANSWERED, 2)
            assert not reply.estimated and "tools" not in sent(client.engine)
        for fields in ({"enable_thinking": False}, {"thinking_budget": 3}, {"answer_reserve": 50}, {"n": 2}):
            if "n" in fields and api != "chat":
                continue
            assert outcome(await client.chat(WEATHER, **BOTH, **fields)) == CALLED, fields
            assert outcome(await client.chat(SUM, stream=True, **BOTH, **fields)) == ANSWERED, fields


@pytest.mark.every_api(quick=False)
async def test_text_after_the_thinking(dialect, subtests):
    cases = {
        "a preamble": (f"Let me look.{WRITTEN_CALL}", {}, ("Let me look.", THE_CALLS, "tool_calls")),
        "too long for one": ("word " * (MAX_PREAMBLE // 4) + WRITTEN_CALL, {}, ANSWERED),
        "the wrong JSON": ('{"sum": "five"}', {}, ANSWERED),
        "nothing": ("", {}, ANSWERED),
        "up to the limit": ("word " * 50, {"max_tokens": 30}, ANSWERED),
        "a stop string": (f"Let me look.{WRITTEN_CALL}", {"stop": " look"}, ANSWERED),
    }
    async with scripted(dialect, tool_parser=True, step=3) as client:
        await client.chat(**BOTH)
        for name, (text, fields, expected) in cases.items():
            with subtests.test(name):
                client.engine.model.reply = thinker("Hm.", text)
                reply = await client.chat(stream=True, **BOTH, **fields)
                assert (reply.thinking, outcome(reply)) == ("Hm.", expected)


@pytest.mark.every_api(quick=False)
async def test_an_answer_with_no_thinking_before_it(dialect):
    async with scripted(dialect, tool_parser=True, reasoning_parser=True) as client:
        await client.chat(**BOTH)
        client.engine.model.reply = lambda _, body: THE_JSON if constraint(body) else "It is five."
        reply = await client.both(**BOTH)
        assert (reply.thinking, reply.reasoning_tokens, outcome(reply)) == ("", 0, ANSWERED)


@pytest.mark.every_api(quick=False)
async def test_the_discarded_answer_is_in_no_count_and_no_logprobs(dialect):
    async with scripted(dialect, tool_parser=True) as client:
        reply = await client.chat(stream=True, logprobs=True, **BOTH)
        without_tools = await client.chat(stream=True, logprobs=True, response_format=SCHEMA)
    assert reply.choices == without_tools.choices
    assert reply.usage["completion_tokens"] == without_tools.usage["completion_tokens"]


@pytest.mark.every_api(quick=False)
async def test_a_model_that_does_not_reason(dialect, log):
    def reply(prompt, body):
        return THE_JSON if constraint(body) else WRITTEN_CALL if "weather in" in prompt else "It is five."

    template = "{% for m in messages %}{{ m.content }}{% endfor %}:"
    model = Model(template, Tokenizer(added=("<tool_call>", "</tool_call>")), reply=reply)
    async with scripted(dialect, model, tool_parser=True) as client:
        assert (outcome(await client.both(WEATHER, **BOTH)), legs(log)) == (CALLED, 1)
        reply = await client.both(SUM, **BOTH)
        assert (outcome(reply), legs(log)) == (ANSWERED, 2)
        assert sent(client.engine)["messages"][-1]["content"] == SUM
        assert reply.usage == (await client.chat(SUM, stream=True, response_format=SCHEMA)).usage


@pytest.mark.every_api(quick=False)
async def test_the_answer_needs_no_tool_parser():
    """With no switch, SGLang's parser would wait for a second closer, so the answer takes the completions route."""
    model = Model(TINY_TEMPLATE.replace("enable_thinking is defined and enable_thinking is false", "false"))
    async with scripted("sglang", model, tool_parser=True, reasoning_parser=True) as client:
        assert outcome(await client.both(WEATHER, **BOTH)) == CALLED
        assert outcome(await client.both(SUM, **BOTH)) == ANSWERED
        assert sent(client.engine, "/v1/completions")["response_format"]["json_schema"]["schema"] == ANSWER


@pytest.mark.every_api(quick=False)
async def test_an_engine_that_ignores_ids_on_chat(dialect):
    async with scripted(dialect, tool_parser=True, ids_on_chat=False) as client:
        assert outcome(await client.both(WEATHER, **BOTH)) == CALLED
        assert outcome(await client.both(SUM, **BOTH)) == ANSWERED


@pytest.mark.every_api(quick=False)
async def test_the_prompt_is_counted_if_the_first_leg_is_cut_before_any_usage(dialect):
    async with scripted(dialect, tool_parser=True, ids=False, counts=False) as client:
        expected = (await client.chat(JSON_SUM, tools=TOOLS)).usage["prompt_tokens"]
        for fields in ({}, {"thinking_budget": 5}):
            assert (await client.both(JSON_SUM, **BOTH, **fields)).usage["prompt_tokens"] == expected


@pytest.mark.every_api(quick=False)
async def test_a_bad_schema_fails_before_any_thinking(dialect):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    async with scripted(dialect, tool_parser=True, reasoning_parser=True) as client:
        assert (await client.chat(WEATHER, stream=True, tools=TOOLS, response_format=bad)).status == 400


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    ("dialect", "options", "fields"),
    [
        ("vllm", {"settings": {"schema_after_thinking": False}}, {}),
        ("vllm", {}, {"prompt_logprobs": 0}),
        ("vllm", {}, {"tool_choice": "none"}),
        ("sglang", {"tool_parser": False, "settings": {"parse_tool_calls": False}}, {}),
    ],
)
async def test_the_engine_gets_both_where_no_call_can_be_awaited(dialect, options, fields, log):
    async with scripted(dialect, **{"tool_parser": True, "reasoning_parser": True, **options}) as client:
        assert (outcome(await client.chat(**BOTH, **fields)), legs(log)) == (ANSWERED, 1)
        assert sent(client.engine)["response_format"]["json_schema"]["schema"] == ANSWER


@pytest.mark.every_api(quick=False)
async def test_a_schema_that_the_engine_writes_into_the_prompt_stays_there(dialect):
    async def state_schema(request, body):
        if request.path == CHAT and "response_format" in body:
            body["messages"].insert(0, {"role": "system", "content": json.dumps(body["response_format"])})

    async with scripted(dialect, tool_parser=True, reasoning_parser=True, intercept=state_schema) as client:
        for question, expected in ((WEATHER, CALLED), (SUM, ANSWERED)):
            assert outcome(await client.both(question, **BOTH)) == expected
            assert "additionalProperties" in client.engine.generations[-1].prompt


@pytest.mark.every_api(quick=False)
async def test_a_parser_that_gives_no_ids():
    """The markers that the parser took out must be put back before the text is tokenized for the next leg."""
    async with scripted("vllm", tool_parser=True, reasoning_parser=True, ids=False) as client:
        reply = await client.both(SUM, **BOTH)
        assert (reply.thinking, outcome(reply)) == (SUM_THOUGHT, ANSWERED)
        assert outcome(await client.both(WEATHER, thinking_budget=5, **BOTH)) == CALLED


async def test_a_parser_that_drops_the_newline_before_the_closer():
    """The newline ends a step that the choice has read, so its text is still owed when the closer's step is cut."""
    async with scripted("vllm", tool_parser=True, reasoning_parser=True, trims_thinking=True) as client:
        await client.chat(**BOTH)
        client.engine.model.reply = thinker("Hm.", "It is five.")
        for step in range(1, 7):
            client.engine.step = step
            reply = await client.chat(stream=True, **BOTH)
            assert (reply.thinking, outcome(reply)) == ("Hm.", ANSWERED), step


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(("dialects", "parser"), [(["vllm", "sglang"], False), (["sglang", "vllm"], True)])
async def test_a_lost_engine_costs_neither_the_call_nor_the_schema(dialects, parser):
    async with pair(dialects, lambda: {"reasoning_parser": parser}, hold_tool_calls=True) as client:
        for question, expected in ((WEATHER, CALLED), (SUM, ANSWERED)):
            for fields in ({}, {"enable_thinking": False}):
                client.engine.fail_after = None
                length = (await client.chat(question, tools=TOOLS, **fields)).usage["completion_tokens"]
                for at in range(1, length, 8):
                    client.engine.fail_after = at, "error"
                    # A stream cannot take back a constrained answer that the client has begun to see.
                    stream = question == WEATHER or at > 10
                    assert outcome(await client.chat(question, stream=stream, **BOTH, **fields)) == expected, at


@pytest.mark.every_api(quick=False)
async def test_a_call_in_a_header_goes_on_without_the_schema():
    def reply(prompt, body):
        written = prompt.partition("<|start|>assistant")[2]
        return THE_JSON if constraint(body) else f"{ANALYSIS}Look it up.{NEXT}{CALL}".removeprefix(written)

    async with pool(Engine("sglang", harmony_model()), Engine("sglang", harmony_model())) as client:
        await client.chat(**BOTH)
        client.engine.fail_after = 3, "error"
        await client.chat(**BOTH)
        client.engine.model.reply = client.spare.model.reply = reply
        client.engine.fail_after = None
        length = (await client.chat(WEATHER, tools=TOOLS)).usage["completion_tokens"]
        for at in range(length - 10, length - 1, 2):
            client.engine.fail_after = at, "error"
            assert outcome(await client.chat(WEATHER, stream=True, **BOTH)) == CALLED, at


@pytest.mark.every_api
async def test_another_proxy_takes_over_while_a_call_is_awaited(dialect, redis, log):
    async with Engine(dialect, tool_parser=True) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            for urls in ([url], [heir.url]):
                await Reader(urls, chat_body(**BOTH)).result()
            engine.model.reply = by_question
            engine.fail_after = 9, "hang"  # this is inside the text that follows the thinking
            readers = [Reader([url, heir.url], chat_body(question, **BOTH)) for question in (WEATHER, SUM)]
            await held_at(engine, 9, readers)
            leaving.set()
            await until(lambda: all(generation.done for generation in engine.generations))
        engine.fail_after = None
        outcomes = [outcome(await reader.result()) for reader in readers]
    assert outcomes == [("Let me look for it.", THE_CALLS, "tool_calls"), ANSWERED]
    assert len([line for line in log if line.get("taken_over")]) == 2


def by_question(prompt, body):
    return thinker("Hm.", "Let me look for it." + WRITTEN_CALL * (WEATHER in prompt))(prompt, body)
