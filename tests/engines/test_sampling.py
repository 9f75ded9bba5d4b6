"""What needs a model with real logits: sampling, logprobs, and an answer that depends on where a cut falls."""

import pytest

from tests.engines.truth import truth
from tests.support.harness import CHINESE, OPENED, SPELLED, SUM, proxy_before


@pytest.mark.parametrize("question", [SUM, CHINESE, SPELLED])
async def test_split_and_count(client, question):
    expected, reply = await truth(client, question, max_tokens=80), await client.both(question, max_tokens=80)
    assert reply.split == (expected.thinking, expected.content) and reply.thinking
    assert (reply.reasoning_tokens, reply.estimated) == (expected.reasoning_tokens, False)
    assert reply.usage["completion_tokens"] == len(expected.ids)


async def test_two_choices(client):
    expected = await truth(client, SUM)
    reply = await client.both(n=2, temperature=1, top_k=1)
    assert [(said.thinking, said.content) for said in reply.choices.values()] == [
        (expected.thinking, expected.content)
    ] * 2
    assert reply.reasoning_tokens == 2 * expected.reasoning_tokens


async def test_hidden_thinking(client):
    expected = await truth(client, SUM)
    reply = await client.both(include_reasoning=False, logprobs=True)
    assert (reply.split, reply.reasoning_tokens) == (("", expected.content), expected.reasoning_tokens)
    assert "".join(reply.logprobs).removesuffix("<|im_end|>").strip() == expected.content


async def test_a_whole_reply_with_ids(client):
    expected = await truth(client, SPELLED)
    reply = await client.chat(SPELLED, return_token_ids=True)
    assert reply.ids == expected.ids
    if not (client.engine.parser and client.engine.name == "vllm"):  # whose own parser we cannot bypass
        assert reply.split == (expected.thinking, expected.content)


async def test_logprobs_and_a_wrap_up_across_legs(engine):
    async with proxy_before(engine, wrap_up=" So the sum is 5.") as client:
        reply = await client.both(thinking_budget=15, logprobs=True, max_tokens=60)
        assert reply.thinking.endswith(" So the sum is 5.") and reply.reasoning_tokens == 15
        said = "".join(reply.logprobs).removesuffix("<|im_end|>").replace("\n", "")
        assert said == f"<think>{reply.thinking}</think>{reply.content}"


async def test_a_model_that_ends_its_turn_while_thinking(client, log):
    # The bias makes it end every turn at once, so this shows the closing and the leg, not an answer.
    reply = await client.both(logit_bias={"2": 100}, answer_reserve=5, max_tokens=40, **OPENED)
    # The tokens are the template's newline, the closer, its blank line, and the end of the turn.
    assert (reply.usage["completion_tokens"], log[-1]["leg_causes"]) == (4, "no_answer")


async def test_a_regex_after_the_thinking(client):
    reply = await client.both(regex="The answer is [0-9]", max_tokens=80)
    assert reply.thinking and reply.content == "The answer is 5"


async def test_no_closer_reaches_the_answer_wherever_the_cut_falls(client):
    for budget in (4, 8, 12):
        reply = await client.both("What is 4 + 5?", thinking_budget=budget, max_tokens=80)
        assert 0 < reply.reasoning_tokens <= budget and "</think>" not in reply.content
