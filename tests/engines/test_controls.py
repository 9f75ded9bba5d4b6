"""Each pair of controls on the real engines: streamed and whole, with and without their parser."""

import itertools
import json

import pytest

from tests.engines.puppet.scripts import Script, text_of
from tests.support.harness import SCHEMA, SUM, assistant, user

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
PAIRS = [pair for pair in itertools.combinations(CONTROLS, 2) if pair != ("off", "budget")]
# The most thinking that each control leaves. The reserve also leaves room for the two markers.
LIMITS = {"off": 0, "budget": BUDGET, "reserve": LIMIT - RESERVE - 2}


async def whole_thought(client, **script):
    """Gives the tag of a new script, and the pieces that the model thinks in when nothing cuts it."""
    tag = client.engine.script(**script)
    await client.chat(tag)
    pieces = client.engine.transcripts(tag)[0].pieces
    return tag, list(itertools.takewhile(lambda piece: b"</think>" not in piece, pieces[1:]))


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
async def test_pairs(puppet_client, pair):
    thought = "one and two and three and four " * 4 + "end"
    tag, pieces = await whole_thought(puppet_client, thought=thought, answer='{"answer": 5}')
    reply = await puppet_client.both(tag, **{"max_tokens": 80} | CONTROLS[pair[0]] | CONTROLS[pair[1]])

    assert (len(reply.choices), reply.estimated) == (2 if "two" in pair else 1, False)
    tokens = reply.reasoning_tokens // len(reply.choices)
    limit = min([len(pieces), *(LIMITS[name] for name in pair if name in LIMITS)])
    # A cut may write the template's newlines around the closer, and those take room too.
    assert tokens == limit if limit in (0, len(pieces)) else limit - 2 <= tokens <= limit
    thoughts = [text_of(pieces[:kept]).strip("\n") for kept in (tokens, max(tokens - 1, 0))]
    for said in reply.choices.values():
        assert said.thinking in ([""] if "hidden" in pair else thoughts)
        assert (json.loads(said.content + "}" * ("stop" in pair)), said.finish) == ({"answer": 5}, "stop")


async def test_a_cut_at_every_position_of_a_thought_with_split_characters(puppet_client):
    thought = "A parrot 🦜 says 你好, 鹦鹉🦜"
    tag, pieces = await whole_thought(puppet_client, thought=thought)
    messages = [{"role": "system", "content": "SECRET"}, user(tag)]
    for budget in range(1, len(pieces)):
        reply = await puppet_client.chat(messages=messages, thinking_budget=budget, stream=True)
        assert thought.startswith(reply.thinking) and budget - 4 <= reply.reasoning_tokens <= budget
        assert "SECRET" not in reply.raw and reply.content == Script.answer


async def test_a_bad_schema_fails_at_once(puppet_client):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    assert (await puppet_client.chat(response_format=bad, stream=True)).status == 400


async def test_an_echo_is_not_output(puppet_client):
    messages = [user(SUM), assistant("<think>\nStart at 2")]
    options = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    reply = await puppet_client.both(messages=messages, thinking_budget=4, max_tokens=30, **options)
    assert reply.thinking.startswith(" and count") and reply.reasoning_tokens == 4
