"""The real engines' chunks take the fast lane, for each kind of stream in the benchmark, and give the same reply."""

import contextlib
import json

import pytest

from tests.engines import rig
from tests.support.apis import APIS
from tests.support.harness import SUM, SUM_ANSWER, SUM_THOUGHT, TOOLS, scripted
from tests.support.lanes import Repeater, on_both_paths
from tests.support.replicas import RESUMABLE, shared

PROSE = 'First we add them.\n\nThen "check" it, as a < b. ' * 8 + "Done."
CHINESE = "我们先检查答案。\n鹦鹉 🦜 说是五 🎉 " * 8 + "好"
CODE = 'def add(a, b):\n    print("sum", a)\n    return a + b\n\n' * 12


@contextlib.asynccontextmanager
async def before(engine, redis):
    """Gives a client of a proxy that gets the very same chunks whenever it repeats a request to the engine."""
    async with scripted(engine.name, settings=shared(redis)) as client:
        client.engine.intercept = Repeater(client, engine)
        yield client


async def assert_mostly_carried(client, tag, **fields):
    reply, carried = await on_both_paths(client, tag, stream=True, **fields)
    chunks = list(client.engine.intercept.streams.values())[-1].count(b"\n\n")
    assert carried > 0.6 * chunks
    return reply


async def assert_arguments_are_carried(engine, redis):
    async with before(engine, redis) as client:
        for client.api in APIS:
            tag = engine.script(thought="Hm.", call=True, calls=[["get_weather", {"city": CODE}]])
            reply = await assert_mostly_carried(client, tag, tools=TOOLS)
            assert json.loads(reply.calls[0][1]) == {"city": CODE}


async def test_text_in_every_api(puppet, redis):
    async with before(puppet, redis) as client:
        for client.api in APIS:
            for text in (PROSE, CHINESE):
                reply = await assert_mostly_carried(client, puppet.script(thought=text, answer=text))
                assert reply.split == (text, text)


async def test_ids_and_resumable_streams(puppet, redis):
    ids = {"return_token_ids" if puppet.name == "vllm" else "return_output_ids_in_sglext": True}
    async with before(puppet, redis) as client:
        for fields in (ids, {"headers": RESUMABLE}):
            reply = await assert_mostly_carried(client, puppet.script(thought=PROSE, answer=PROSE), **fields)
            assert reply.split == (PROSE, PROSE)


@pytest.mark.parametrize("top", [0, 3])
async def test_logprobs(engine, top, redis):
    """This needs the trained model, since the puppet gives vLLM no logprobs."""
    async with before(engine, redis) as client:
        reply = await assert_mostly_carried(client, SUM, logprobs=True, top_logprobs=top)
    assert reply.split == (SUM_THOUGHT, SUM_ANSWER) and len(reply.logprobs) > 30


async def test_arguments_that_the_engine_parses(puppet, redis):
    await assert_arguments_are_carried(puppet, redis)


@pytest.mark.parametrize("name", rig.ENGINES)
async def test_arguments_that_the_proxy_parses(name, redis):
    with rig.serve_puppet(name, "qwen3", tool_parser=False) as engine:
        await assert_arguments_are_carried(engine, redis)
