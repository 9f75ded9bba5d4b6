"""A reply that is not streamed is the same in coarse steps as in single tokens, through the real engines' parsers."""

import asyncio
import os

import pytest

from backends.stream.chunks import ChunkReader
from tests.engines import rig
from tests.engines.matrix.checks.thinking import spelled
from tests.engines.matrix.setups import ALL
from tests.support.harness import TOOLS, proxy_before, until

SOME = [
    "qwen3+vllm+parser",
    "deepseek-r1-distill-qwen+vllm+parser",
    "gpt-oss+vllm+parser",
    "qwen3.6+vllm+bare",
    "qwen3+sglang",
    "gpt-oss+sglang+parser",
]
SET_UPS = list(ALL) if os.environ.get("TEST_EVERY_SET_UP") else SOME
LONG = "Start at 2 and count: 3, 4, 5. A parrot 🦜 says 五.\n" * 7


def cases(family):
    """Gives each case's script, and the fields of its request."""
    closer = spelled(family.closer)
    yield from (({"thought": thought}, {}) for thought in (LONG, "Hmm.", f"The tag {closer} is only text."))
    yield {"thought": f"The tag {closer} is only text. {LONG}"}, {}
    yield {"thought": f"The tag {spelled(family.opener)} is only text."}, {}
    yield {"answer": f"It is {closer}, as text."}, {}
    yield {"raw": "${open}One.${close}${reopen}Two.${close}${lead}Yes."}, {}
    if family.interrupts:
        yield {"raw": "${open}One.${close}${lead}Before\n${interrupt}Two.${close}${lead}\nAfter"}, {}
    yield {"raw": "${open}${close}${lead}Yes."}, {}
    yield {"thought": f"I have no {family.tool_opener} to make."}, {}
    yield {"close": False}, {}
    yield {}, {"enable_thinking": False}
    yield {}, {"n": 2, "include_reasoning": False}
    yield {}, {"max_tokens": 14}
    yield {}, {"stop": [" is "]}
    yield {"thought": LONG}, {"thinking_budget": 100}
    yield {}, {"tools": TOOLS}
    yield {"call": True}, {"tools": TOOLS}
    yield {"call": True}, {"tools": TOOLS, "tool_choice": "required"}
    yield {"call": True, "close": False}, {"tools": TOOLS}
    yield {"call": True, "thought": f"The tag {closer} is only text."}, {"tools": TOOLS}
    yield {"thought": f"I could write {family.tool_opener} here."}, {"tools": TOOLS}
    two = [["get_weather", {"city": "Paris"}], ["get_weather", {"city": "Rome"}]]
    yield {"call": True, "calls": two, "around_calls": ["Let me look.\n\n", "\nDone."]}, {"tools": TOOLS}


def seen(reply):
    if reply.error:
        return reply.status
    said = [(each.thinking, each.content, each.calls, each.finish) for each in reply.choices.values()]
    return said, reply.reasoning_tokens, reply.usage["completion_tokens"], reply.estimated


async def differences(engine):
    """Gives the cases in which the two ways differ, with the reply of each."""

    async def compare(script, fields, seconds_per_token=0):
        tag = engine.script(**script, seconds_per_token=seconds_per_token)
        fields = {"max_tokens": 300, **({"enable_thinking": True} if engine.family.reasons else {}), **fields}
        replies = await asyncio.gather(*(client.chat(f"What is 2 + 3? {tag}", **fields) for client in (fine, coarse)))
        expected, actual = map(seen, replies)
        return None if expected == actual else (script, fields, expected, actual)

    async with proxy_before(engine, coarse_steps=False) as fine, proxy_before(engine) as coarse:
        found = await asyncio.gather(*(compare(*case) for case in cases(engine.family)))
        # A busy engine joins tokens by chance, so the fine steps get another try at a pace that it can keep.
        return list(filter(None, [await compare(*each[:2], seconds_per_token=0.004) for each in found if each]))


@pytest.mark.parametrize("name", SET_UPS)
async def test_coarse_steps_give_the_same_reply(name):
    with ALL[name].serve() as engine:
        assert await differences(engine) == []


async def test_the_probe_finds_the_way_to_coarse_steps(puppet_client, monkeypatch):
    await puppet_client.chat()
    chunks, read = [], ChunkReader.read
    monkeypatch.setattr(ChunkReader, "read", lambda reader, data: chunks.append(data) or read(reader, data))
    reply = await puppet_client.chat(f"Count. {puppet_client.engine.script(thought=LONG)}")
    assert reply.thinking == LONG.strip() and reply.usage["completion_tokens"] > 128
    assert len(chunks) <= (1 if puppet_client.engine.name == "sglang" else 6)


async def test_a_client_that_leaves_ends_the_generation_and_is_counted(puppet_client, log):
    engine = puppet_client.engine
    await puppet_client.chat()
    tag = engine.script(thought=LONG, repeat=20, seconds_per_token=0.005)
    asking = asyncio.create_task(puppet_client.chat(f"Count. {tag}"))
    await until(lambda: any(len(leg.ids) > 140 for leg in engine.transcripts(tag)), 60)
    asking.cancel()
    await until(lambda: log[-1].get("status") == 499)
    await asyncio.sleep(0.5)
    written = len(engine.transcripts(tag)[0].ids)
    await asyncio.sleep(0.5)
    assert len(engine.transcripts(tag)[0].ids) == written
    assert 128 <= log[-1]["reasoning_tokens"] <= written + 1


async def test_a_full_sglang_is_seen_to_work():
    """A test of the engine waits in its queue, and the reply takes several times as long as the time-out."""
    with rig.serve_puppet("sglang", flags=["--max-running-requests", "1"]) as engine:
        async with proxy_before(engine, engine_timeout=2) as client:
            await client.chat()
            tag = engine.script(thought=LONG, seconds_per_token=0.04)
            reply = await client.chat(f"Count. {tag}", return_token_ids=True)
            assert reply.thinking == LONG.strip()
