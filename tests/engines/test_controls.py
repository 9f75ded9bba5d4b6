"""Each control, and each pair of them, on the real engines: streamed and whole, with and without their parser."""

import itertools
import json

import pytest

from tests.engines.truth import decode, generated_ids, truth
from tests.harness import (
    CHINESE,
    JSON_SUM,
    OPENED,
    SCHEMA,
    SUM,
    TOOLS,
    WEATHER,
    assistant,
    proxy_before,
    thinking_ids,
    user,
)

BUDGET, LIMIT, RESERVE = 12, 44, 22
CONTROLS = {
    "off": {"reasoning_effort": "none"},
    "budget": {"thinking_budget": BUDGET},
    "reserve": {"answer_reserve": RESERVE, "max_tokens": LIMIT},
    "schema": {"response_format": SCHEMA},
    "stop": {"stop": [" and", "}"]},  # the first comes up in the thinking
    "hidden": {"include_reasoning": False},
    "two": {"n": 2, "temperature": 1, "top_k": 1},
}
MIXES = [mix for size in (1, 2) for mix in itertools.combinations(CONTROLS, size) if mix != ("off", "budget")]
_unbroken = {}


@pytest.fixture
async def thought(client):
    """The ids of the thinking that the engine gives by itself."""
    if client.engine.url not in _unbroken:
        _unbroken[client.engine.url] = thinking_ids(await generated_ids(client, JSON_SUM))
    return _unbroken[client.engine.url]


@pytest.mark.parametrize("mix", MIXES, ids="+".join)
async def test_controls(client, thought, mix):
    reply = await client.both(
        JSON_SUM, **{"max_tokens": 80, **{k: v for name in mix for k, v in CONTROLS[name].items()}}
    )
    limits = {"off": 0, "budget": BUDGET, "reserve": LIMIT - RESERVE - 2}
    kept = thought[: min((limits[name] for name in mix if name in limits), default=None)]
    assert (reply.reasoning_tokens, reply.estimated) == (len(kept) * len(reply.choices), False)
    assert len(reply.choices) == (2 if "two" in mix else 1)
    for said in reply.choices.values():
        assert said.thinking == ("" if "hidden" in mix else (await decode(client, kept)).strip("\n"))
        assert said.content and said.finish == "stop" and "think>" not in said.content
        if "stop" in mix:
            assert "}" not in said.content
        if "schema" in mix or kept == thought:
            answer = json.loads(said.content + "}" * ("stop" in mix))
            assert answer == {"answer": 5} if kept == thought else list(answer) == ["answer"]


async def test_a_cut_at_every_position_of_the_emoji_reply(client):
    messages = [{"role": "system", "content": "SECRET"}, user(CHINESE)]
    whole = await truth(client, CHINESE, messages=messages, max_tokens=60)
    assert "🦜" in whole.thinking
    for budget in range(1, whole.reasoning_tokens):
        reply = await client.chat(
            messages=messages, thinking_budget=budget, max_tokens=whole.reasoning_tokens + 4, stream=True
        )
        assert whole.thinking.startswith(reply.split[0]) and budget - 3 <= reply.reasoning_tokens <= budget
        assert "SECRET" not in reply.raw and "\ufffd" not in reply.thinking


async def test_logprobs_and_a_wrap_up_across_legs(engine):
    async with proxy_before(engine, wrap_up=" So the sum is 5.") as client:
        reply = await client.both(thinking_budget=15, logprobs=True, max_tokens=60)
        assert reply.thinking.endswith(" So the sum is 5.") and reply.reasoning_tokens == 15
        said = "".join(reply.logprobs).removesuffix("<|im_end|>").replace("\n", "")
        assert said == f"<think>{reply.thinking}</think>{reply.content}"


async def test_a_named_tool_after_a_cut(client):
    named = {"type": "function", "function": {"name": "get_weather"}}
    for budget in (None, 5):
        reply = await client.both(WEATHER, tools=TOOLS, tool_choice=named, thinking_budget=budget, max_tokens=80)
        assert reply.thinking.startswith("I need") and reply.calls[0][0] == "get_weather"


async def test_a_regex_after_the_thinking(client):
    reply = await client.both(regex="The answer is [0-9]", max_tokens=80)
    assert reply.thinking and reply.content == "The answer is 5"


async def test_a_bad_schema_fails_at_once(client):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    assert (await client.chat(response_format=bad, stream=True)).status == 400


async def test_a_model_that_ends_its_turn_while_thinking(client, log):
    # The bias makes it end every turn at once, so this shows the closing and the leg, not an answer.
    reply = await client.both(logit_bias={"2": 100}, answer_reserve=5, max_tokens=40, **OPENED)
    assert (reply.usage["completion_tokens"], log[-1]["leg_causes"]) == (2, "no_answer")


async def test_an_echo_is_not_output(client):
    messages = [user(SUM), assistant("<think>\nStart at 2")]
    options = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    reply = await client.both(messages=messages, thinking_budget=4, max_tokens=30, **options)
    assert reply.thinking.startswith(" and count") and reply.reasoning_tokens == 4
