"""Requests as clients really send them, on real engines with real templates."""

import json

import pytest

from tests.engines import rig
from tests.support.harness import SCHEMA, TOOLS, assistant, bearer, user

PLAN = "I need the zebra tool."
KEY = bearer("alice")
INLINE = {"X-Reasoning-Field": "inline"}


@pytest.fixture(
    scope="module",
    params=[(name, family) for name in rig.ENGINES for family in ("qwen3.6", "gemma-4")],
    ids="-".join,
)
def engine(request):
    """Qwen3.6 refuses late system messages and can keep all thinking. Gemma 4 has markers other than <think>."""
    with rig.serve_puppet(*request.param) as running:
        yield running


async def prompt_for(client, tag, messages, **fields):
    reply = await client.chat(messages=messages, max_tokens=2, think=True, **fields)
    assert reply.status == 200, reply.raw
    return client.engine.transcripts(tag)[-1].prompt


def tool_round(call_id="a1b2c3d4e", **fields):
    call = {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
    return [{**assistant("", tool_calls=[call]), **fields}, {"role": "tool", "tool_call_id": call_id, "content": "Sun"}]


async def test_loose_values_and_other_spellings(client):
    tag = client.engine.script(thought=PLAN, answer="Yes.")
    loose = {"max_tokens": "100", "n": 1.0, "echo": "false", "priority": 0, "stop": ""}
    for on in ({"thinking": True}, {"reasoning": "high"}, {"reasoning_effort": "ultra"}, {"reasoning_effort": 0.5}):
        assert (await client.both(tag, **loose, **on)).split == (PLAN, "Yes.")
    assert (await client.both(tag, think=False)).split == ("", "Yes.")
    reply = await client.both(tag, thinking_budget_tokens="4")
    assert 0 < reply.reasoning_tokens <= 4 and reply.content == "Yes."


async def test_what_only_pythons_json_reads(client):
    tag = client.engine.script(thought=PLAN, answer="Yes.")
    loose = {"user": "a\ud83e", "unknown": float("nan")}
    assert (await client.both(tag, think=True, **loose)).split == (PLAN, "Yes.")
    reply = await client.chat(tag, logit_bias={"9": float("-inf")})
    assert reply.status == 200 or "got -inf" in reply.error["message"]  # SGLang reads the number, and refuses it


async def test_instructions_anywhere_reach_the_prompt_and_keep_the_thinking(client):
    tag = client.engine.script()
    first = [{"role": "developer", "content": "Walrus"}, {"role": "system", "content": "Pelican"}, user(tag)]
    messages = [*first, *tool_round(reasoning_content=PLAN), {"role": "system", "content": "Ocelot"}]
    prompt = await prompt_for(client, tag, messages, tools=TOOLS)
    assert [prompt.count(text) for text in ("Walrus", "Pelican", PLAN, "Ocelot")] == [1] * 4


async def test_every_shape_of_earlier_thinking_gives_one_prompt(client):
    tag = client.engine.script()
    shapes = [
        {"reasoning_content": PLAN},
        {"reasoning_details": [{"type": "reasoning.text", "text": PLAN}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": PLAN}], "reasoning": PLAN},
        {"content": [{"type": "thinking", "thinking": PLAN}], "reasoning_content": PLAN},
        {"content": f"<think>\n{PLAN}\n</think>"},
    ]
    prompts = {await prompt_for(client, tag, [user(tag), *tool_round(**shape)], tools=TOOLS) for shape in shapes}
    assert [prompt.count(PLAN) for prompt in prompts] == [1]


async def test_inline_tags_leave_a_schema_whole(client):
    tag = client.engine.script(thought=PLAN, answer='{"answer": 5}')
    reply = await client.both(tag, think=True, response_format=SCHEMA, headers=INLINE)
    assert (reply.thinking, json.loads(reply.content)) == (PLAN, {"answer": 5})


async def test_memory_survives_an_agent(client):
    tag = client.engine.script(thought=PLAN, call=True)
    reminded = f"{tag}\n<system-reminder>Be brief.</system-reminder>"
    (call_id,) = (await client.chat(reminded, tools=TOOLS, think=True, headers=KEY)).call_ids
    for changed in (call_id.replace("-", "").replace("_", ""), call_id[:9], "call_0"):
        prompt = await prompt_for(client, tag, [user(tag), *tool_round(changed)], tools=TOOLS, headers=KEY)
        assert prompt.count(PLAN) == 1


async def test_remembered_thinking_follows_a_wish_to_keep_it(client):
    tag = client.engine.script(thought=PLAN, answer="Yes.")
    await client.chat(tag, think=True, preserve_thinking=True)
    later = [user(tag), assistant("Yes."), user("Why?")]
    assert PLAN not in await prompt_for(client, tag, later)
    kept = await prompt_for(client, tag, later, thinking={"clear_thinking": False})
    assert kept.count(PLAN) == (client.engine.family.name == "qwen3.6")
