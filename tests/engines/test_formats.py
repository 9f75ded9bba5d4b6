"""Formats of special tokens on the real engines, with no configuration."""

import pytest

from tests.engines import rig
from tests.engines.truth import decode, generated_ids, truth
from tests.harness import CHINESE, OFF, SPELLED, SUM, TOOLS, WEATHER, checked, proxy_before

MESSAGE, END = 5, 6
# SGLang keeps <|call|> for its tool parser only under the real model's id.
KEEP_CALL = {"no_stop_trim": True}


@pytest.mark.parametrize("name", rig.ENGINES)
async def test_renamed_special_markers(name, log):
    with rig.serve(name, "inner") as engine:
        async with proxy_before(engine) as client:
            for question in (SUM, CHINESE):
                expected, reply = await truth(client, question), await client.both(question)
                assert reply.split == (expected.thinking, expected.content)
                assert (reply.reasoning_tokens, log[-1]["format"]) == (expected.reasoning_tokens, "apertus")
            assert (await client.both(**OFF)).thinking == ""


@pytest.mark.parametrize("question", [SUM, CHINESE, SPELLED])
async def test_harmony(harmony, question, log):
    async with proxy_before(harmony) as client:
        ids = await generated_ids(client, question)
        thought, answer = ids[ids.index(MESSAGE) + 1 : ids.index(END)], ids[len(ids) - ids[::-1].index(MESSAGE) : -1]
        reply = await client.both(question)
        assert reply.split == (await decode(client, thought), await decode(client, answer))
        assert (reply.reasoning_tokens, reply.estimated, log[-1]["format"]) == (len(thought), False, "harmony")


async def test_harmony_tool_call(harmony):
    async with proxy_before(harmony) as client:
        reply = await client.both(WEATHER, tools=TOOLS, **(KEEP_CALL if harmony.parser else {}))
        assert (reply.calls, reply.finish) == ([["get_weather", '{"city": "Paris"}']], "tool_calls")
        assert (reply.split, reply.reasoning_tokens) == (("I need the weather tool.", ""), 6)


async def test_check(engine):
    report = await checked(engine)
    (model,) = report["backends"][0]["models"]
    assert report["ok"] and (model["engine"], model["version"]) == (engine.name, rig.engine_version(engine.name))
    found = [model["format"], model["marker_ids"]["</think>"], model["switch"]["name"], model["history_field"]]
    assert found == ["think", 4, "enable_thinking", "reasoning_content"]
