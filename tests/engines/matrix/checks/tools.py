"""Tool calls, and the loops that follow them."""

import json

from tests.engines.matrix.exchange import ANYTHING, AS_IN_THE_IDS, THOUGHT, Such
from tests.support.harness import CITY, SCHEMA, TOOLS, WEATHER, assistant, user

from .controls import LONG, THE_JSON, within
from .registry import check, on_vllm, only_if

CALL = {"call": True}
ASKED = [user(WEATHER)]
NAMED = {"type": "function", "function": {"name": "get_weather"}}
NAMED_FINISH = Such("tool_calls, or stop as OpenAI gives", ("tool_calls", "stop").count)
STRICT_TOOLS = [
    {
        "type": "function",
        "function": {**TOOLS[0]["function"], "strict": True, "parameters": {**CITY, "additionalProperties": False}},
    }
]
BLANK = Such("nothing but whitespace", lambda text: not text.strip())
PLAN = "The zebra plan is to ask the tool."


def expect_the_call(exchange, thinking=THOUGHT, finish="tool_calls", **others):
    exchange.expect(thinking, BLANK, [("get_weather", {"city": "Paris"})], finish, **others)


@check(needs_thinking=False)
async def tool_used(ask):
    expect_the_call(await ask(CALL, ASKED, tools=TOOLS))


@check(applies=on_vllm, needs_thinking=False)
async def tool_used_with_several_tokens_a_step(ask):
    expect_the_call(await ask(CALL, [user(f"{WEATHER} stride:5")], tools=TOOLS))


@check(needs_thinking=False)
async def tool_unused(ask):
    (await ask(tools=TOOLS)).expect()


@check(needs_thinking=False)
async def tool_strict(ask):
    expect_the_call(await ask(CALL, ASKED, tools=STRICT_TOOLS))


@check(needs_thinking=False)
async def tool_one_at_a_time(ask):
    expect_the_call(await ask(CALL, ASKED, tools=TOOLS, parallel_tool_calls=False))


@check(needs_thinking=False)
async def tool_required(ask):
    expect_the_call(await ask(CALL, ASKED, tools=TOOLS, tool_choice="required"))


@check(needs_thinking=False)
async def tool_named(ask):
    expect_the_call(await ask(CALL, ASKED, tools=TOOLS, tool_choice=NAMED), finish=NAMED_FINISH)


@check(applies=only_if(lambda family: not family.next_message))
async def tool_used_with_no_closer(ask):
    # Newlines before the call may count as thinking or not, so the text is judged and the count is not.
    expect_the_call(await ask(CALL | {"close": False}, ASKED, tools=TOOLS), counted_tokens=ANYTHING)


@check()
async def tool_used_after_a_cut(ask):
    exchange = await ask(LONG | CALL, ASKED, tools=TOOLS, thinking_budget=20)
    expect_the_call(exchange, AS_IN_THE_IDS, reasoning_tokens=within(20))


@check()
async def tool_unused_after_a_cut(ask):
    (await ask(LONG, tools=TOOLS, thinking_budget=5)).expect(AS_IN_THE_IDS, reasoning_tokens=within(5))


@check()
async def tool_required_after_a_cut_or_refused_at_once(ask):
    """Some engines cannot force a call on a second leg. The proxy must then say so before any thinking is paid for."""
    exchange = await ask(LONG | CALL, ASKED, tools=TOOLS, tool_choice="required", thinking_budget=20)
    if exchange.reply.status == 400 and exchange.reply.error["code"] == "unsupported_control" and not exchange.legs:
        return
    expect_the_call(exchange, AS_IN_THE_IDS, reasoning_tokens=within(20))


@check(needs_thinking=False)
async def tool_or_schema(ask):
    """The script's own answer is prose, so JSON shows that the grammar was bound once the model made no call."""
    expect_the_call(await ask(CALL, ASKED, tools=TOOLS))  # an engine that cannot parse this call is excused here
    both = {"tools": TOOLS, "response_format": SCHEMA}
    expect_the_call(await ask(CALL, ASKED, **both))
    (await ask(**both)).expect(content=THE_JSON)


def loop(question, call_id="abc123XYZ", content="", arguments='{"city": "Paris"}', **thinking):
    """Gives the messages of a loop's second request. Mistral's models need an id of nine letters or digits."""
    call = {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Sunny."}
    return [question, assistant(content, tool_calls=[call], **thinking), result]


# vLLM reads one of these fields, and SGLang the other.
PLAN_FOR_THE_ENGINE = {"reasoning": PLAN, "reasoning_content": PLAN}
THE_PLAN_ONCE = Such(f"one that holds {PLAN!r} exactly once", lambda prompt: prompt.count(PLAN) == 1)


@check(needs_thinking=False)
async def tool_loop(ask):
    exchange = await ask(messages=loop(user(WEATHER), reasoning_content=PLAN), tools=TOOLS)
    exchange.expect(AS_IN_THE_IDS)  # some templates close the thinking after a tool's result


@check()
async def tool_loop_with_the_thinking_kept(ask):
    alone = {"messages": loop(user(WEATHER), **PLAN_FOR_THE_ENGINE)}
    exchange = await ask(messages=loop(user(WEATHER), reasoning_content=PLAN), tools=TOOLS, alone=alone)
    exchange.expect_prompt(THE_PLAN_ONCE)


@check()
async def tool_loop_with_the_thinking_dropped(ask):
    first = await ask(CALL | {"thought": PLAN}, ASKED, tools=TOOLS)
    expect_the_call(first, PLAN)
    reply = first.reply
    turn = first.body["messages"][0], reply.call_ids[0], reply.content, json.dumps(json.loads(reply.calls[0][1]))
    exchange = await ask(messages=loop(*turn), tools=TOOLS, alone={"messages": loop(*turn, **PLAN_FOR_THE_ENGINE)})
    exchange.expect_prompt(THE_PLAN_ONCE)
