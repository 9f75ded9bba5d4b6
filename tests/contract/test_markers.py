"""Markers in odd places, and how the proxy closes the thinking at a cut."""

import pytest

from tests.support.harness import OFF, SCHEMA, TOOLS, scripted
from tests.support.pools import pair
from tests.support.scripted.harmony import ANALYSIS, CALL, FINAL, NEXT, harmony_model


async def thinking_of(client, thought, answer="Yes.", **fields):
    await client.chat()
    client.engine.model.reply = lambda prompt, _: answer if "</think>" in prompt else f"<think>{thought}</think>Yes."
    return await client.both(**fields)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("options", [{}, {"step": 7}, {"reasoning_parser": True}], ids=["plain", "batched", "parser"])
async def test_a_cut_closes_as_the_template_does(dialect, options):
    async with scripted(dialect, **options) as client:
        reply = await thinking_of(client, "a b c d e f. g h i j k l", " e.\n</think>\n\nYes.", thinking_budget=5)
        assert client.engine.generations[-1].prompt.endswith("<think>a b c d\n</think>\n\n")
        assert (reply.split, reply.reasoning_tokens) == (("a b c d", " e.\n\nYes."), 5)

        reply = await thinking_of(client, " a" * 99, "One two three four", max_tokens=20, answer_reserve=5)
        assert (reply.content, reply.finish, reply.usage["completion_tokens"]) == ("One two three four", "stop", 20)

        for ending, count in [(".", 282), ("\n\n", 281)]:
            kept = " a" * 274 + ". So it is all a" + ending
            reply = await thinking_of(client, kept + "\0 Then 3.14" + " b" * 99, thinking_budget=300)
            assert (reply.split, reply.reasoning_tokens) == ((kept.rstrip("\n"), "Yes."), count)
        assert (await thinking_of(client, " a" * 250 + "." + " b" * 99, thinking_budget=300)).reasoning_tokens == 300

        client.engine.generations.clear()
        reply = await thinking_of(client, " a." * 145, thinking_budget=300)
        assert (reply.reasoning_tokens, len(client.engine.generations)) == (290, 3)


@pytest.mark.every_api(quick=False)
async def test_nothing_is_added_to_the_models_own_closer_before_a_schema(dialect):
    async with scripted(dialect) as client:
        reply = await thinking_of(client, "a b", '{"answer": 1}', response_format=SCHEMA)
        assert client.engine.generations[-1].prompt.endswith("<think>a b</think>")
        assert (reply.split, reply.reasoning_tokens) == (("a b", '{"answer": 1}'), 2)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("parser", [False, True])
async def test_a_budget_holds_for_a_second_thought(dialect, parser):
    again = "<think>a b c d e f g h</think>No."
    async with scripted(dialect, reasoning_parser=parser) as client:
        await client.chat()
        client.engine.model.reply = lambda prompt, _: "Yes." if "a b" in prompt else again
        reply = await client.both(thinking_budget=3, **OFF)
        assert (reply.thinking[:3], reply.content, reply.reasoning_tokens) == ("a b", "Yes.", 3)

        client.engine.model.reply = lambda prompt, _: "Yes." if prompt.count("</think>") > 1 else again
        reply = await client.both(thinking_budget=3)
        assert (reply.thinking[:3], reply.content, reply.reasoning_tokens) == ("a b", "Yes.", 3)


@pytest.mark.every_api(quick=False)
async def test_a_stop_string_that_holds_the_closer_does_not_make_a_spelled_one_real(dialect):
    async with scripted(dialect) as client:
        reply = await thinking_of(client, "It is </\0think> spelled", stop=["</think>never"])
        assert (reply.split, reply.reasoning_tokens) == (("It is </think> spelled", "Yes."), 6)


@pytest.mark.every_api(quick=False)
async def test_the_same_holds_for_a_spelled_end_of_a_message():
    async with scripted("sglang", harmony_model()) as client:
        await client.chat()
        client.engine.model.reply = f"{ANALYSIS}It is <|\0end|> spelled{NEXT}{FINAL}Yes."
        reply = await client.both(stop=["<|end|>never"])
        assert reply.split == ("It is <|end|> spelled", "Yes.")


@pytest.mark.parametrize("step", [2, 5, 100])
async def test_final_ids_tell_a_spelled_closer_in_a_whole_reply(step):
    async with scripted("sglang", step=step) as client:
        await client.chat()
        client.engine.model.reply = "<think>It is 🦜 </\0think> spelled\n</think>\n\nYes </\0think>."
        reply = await client.chat(stop=["</think>never"], n=2)
        assert [(said.thinking, said.content) for said in reply.choices.values()] == [
            ("It is 🦜 </think> spelled", "Yes </think>.")
        ] * 2
        assert (reply.reasoning_tokens, reply.estimated) == (20, False)


@pytest.mark.every_api(quick=False)
async def test_a_cut_that_came_too_early_does_not_rule_out_the_call(log):
    def reply(prompt, _):
        if ANALYSIS not in prompt:  # a header in the middle of a step is counted as thinking
            return f"{ANALYSIS}a b{NEXT}{ANALYSIS}" + " a" * 40
        return CALL if prompt.endswith(NEXT) else " a" * 40

    options = {"reasoning_parser": "harmony", "tool_parser": True, "step": [4, 10, *[1] * 60]}
    async with scripted("vllm", harmony_model(), **options) as client:
        await client.chat()
        client.engine.model.reply = reply
        result = await client.chat(tools=TOOLS, thinking_budget=20)
        assert (result.finish, result.reasoning_tokens, log[-1]["legs"]) == ("tool_calls", 20, 3)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("dialects", [["vllm", "sglang"], ["sglang", "vllm"]], ids="-".join)
async def test_the_closer_that_follows_a_cut_is_dropped_after_a_failover(dialects, log):
    def reply(prompt, _):
        if "</think>" not in prompt:
            return "<think>" + " a" * 40
        client.engine.fail_after = 2, "error"
        return "b c d e\n</think>\n\nYes.".removeprefix(prompt.rpartition("</think>\n\n")[2])

    async with pair(dialects) as client:
        client.engine.model.reply = client.spare.model.reply = reply
        result = await client.chat(stream=True, thinking_budget=3)
        assert (result.split, log[-1]["leg_causes"]) == ((" a a", "b c d e\n\nYes."), "budget,failover")


async def test_a_stop_string_in_the_thinking_does_not_shorten_the_count(dialect):
    async with scripted(dialect) as client:
        await client.chat()
        client.engine.model.reply = "\n<think>I will not STOP here.</think>\nBefore. STOP After."
        for client.engine.step in (1, 5, 100):
            reply = await client.both(stop=["STOP"])
            assert (reply.split, reply.reasoning_tokens) == (("I will not STOP here.", "Before. "), 6)
            if dialect == "vllm" or client.engine.step == 1:  # SGLang's counts cannot divide a step
                assert reply.usage["completion_tokens"] == 13
