"""Thinking that repeats itself is closed, and the model answers."""

import json
import random

import pytest

from middleware.output.loops import INTERVAL, WINDOW
from tests.support.harness import DIALECTS, FOREVER, SCHEMA, scripted, sent
from tests.support.lanes import watch
from tests.support.pools import pair
from tests.support.scripted import Model, thinker

# The words are long, so that few tokens fill the window.
SENTENCE = "Notwithstanding counterarguments reconsideration characteristically overcomplicates straightforwardness. "
LOOP, ANSWER = (SENTENCE * 600).strip(), "So it is five."
EARLIEST = WINDOW + INTERVAL  # the place of the second check
CYCLES = {"repetition_detection": {"max_pattern_size": 10, "min_count": 3}}


def looping(thought=LOOP, answer=ANSWER):
    return Model(
        reply=lambda prompt, body: (thinker(thought, answer) if "2 + 3" in prompt else Model().reply)(prompt, body)
    )


def varied(size):
    rng = random.Random(size)
    return " ".join("".join(rng.choices("abcdefgh", k=15)) for _ in range(size // 16))


def assert_cut(reply, after=0):
    assert (reply.error, reply.content, reply.finish) == (None, ANSWER, "stop")
    assert EARLIEST <= len(reply.thinking) < after + EARLIEST + WINDOW


@pytest.mark.every_api
@pytest.mark.parametrize("engine", [{}, {"step": 5}, {"reasoning_parser": True}], ids=str)
async def test_a_loop_is_closed_at_a_sentence_and_the_model_answers(dialect, engine, log):
    async with scripted(dialect, looping(), **engine) as client:
        for stream in (True, False):
            assert_cut(reply := await client.chat(stop_loops=True, stream=stream))
            assert LOOP.startswith(reply.thinking) and reply.thinking.endswith(".")
            assert reply.reasoning_tokens == len(client.engine.model.tokenizer.encode(f"\n{reply.thinking}\n"))
            assert (log[-1]["legs"], log[-1]["leg_causes"], log[-1]["thinking_end"]) == (2, "loop", "loop")
            # The answer follows exactly the thinking that the client has.
            assert client.engine.generations[-1].prompt.endswith(f"<think>\n{reply.thinking}\n</think>\n\n")
        assert "stop_loops" not in sent(client.engine)


@pytest.mark.parametrize(
    ("settings", "fields", "cut"),
    [
        ({}, {}, False),
        ({"stop_loops": True}, {}, True),
        ({"stop_loops": True}, {"stop_loops": False}, False),
        ({"models": [{"match": "tiny-*", "stop_loops": True}]}, {}, True),
        ({"stop_loops": True, "models": [{"match": "tiny-*", "stop_loops": False}]}, {}, False),
    ],
    ids=str,
)
async def test_the_request_overrides_the_model_which_overrides_the_setting(settings, fields, cut):
    async with scripted("vllm", looping(), settings=settings, step=20) as client:
        reply = await client.chat(**fields)
    assert (reply.thinking != LOOP, reply.content) == (cut, ANSWER)


async def test_a_bad_value_is_refused():
    async with scripted() as client:
        reply = await client.chat(stop_loops="sometimes")
    assert reply.status == 400 and "stop_loops" in reply.raw


@pytest.mark.parametrize(
    ("thought", "answer"),
    [(varied(3 * WINDOW), ANSWER), (LOOP[: EARLIEST - 50].strip(), ANSWER), ("Short.", LOOP)],
    ids=["long-thinking", "a-loop-that-ends-in-time", "a-loop-in-the-answer"],
)
async def test_all_else_is_left_alone(dialect, thought, answer, log):
    async with scripted(dialect, looping(thought, answer), step=10) as client:
        reply = await client.both(stop_loops=True)
    assert (reply.split, log[-1]["legs"]) == ((thought, answer), 1)


async def test_a_late_loop_is_found_while_the_lane_carries_the_thinking(dialect):
    sound = varied(2 * WINDOW)
    async with scripted(dialect, looping(f"{sound} {LOOP}")) as client:
        with watch() as seen:
            reply = await client.chat(stop_loops=True, stream=True)
    assert_cut(reply, after=len(sound))
    assert reply.thinking.startswith(sound) and seen.carried > 0.8 * reply.reasoning_tokens


async def test_a_loop_ends_like_a_budget_and_the_lower_of_the_two_applies(dialect, log):
    async with scripted(dialect, looping(), settings={"stop_loops": True, "wrap_up": " Enough."}, step=10) as client:
        for budget, cause in [(300, "budget"), (4000, "loop")]:
            reply = await client.chat(thinking_budget=budget, answer_reserve=50)
            assert reply.thinking.endswith(". Enough.") and reply.reasoning_tokens <= budget
            assert (reply.content, log[-1]["leg_causes"]) == (ANSWER, cause)


async def test_each_choice_gets_its_answer_under_a_schema(dialect):
    async with scripted(dialect, looping(), step=10) as client:
        reply = await client.chat(stop_loops=True, n=2, response_format=SCHEMA)
    for choice in (reply.choices[0], reply.choices[1]):
        assert json.loads(choice.content) == {"answer": 5} and EARLIEST <= len(choice.thinking) < 2 * WINDOW


@pytest.mark.parametrize("dialects", [DIALECTS, DIALECTS[::-1]], ids="-".join)
async def test_a_failover_does_not_restart_the_window(dialects, log):
    async with pair(dialects, lambda: {"model": looping(), "step": 5}) as client:
        client.engine.fail_after = 1100, "error"
        reply = await client.chat(stop_loops=True, stream=True)
    assert_cut(reply)
    assert len(reply.thinking) < 1.9 * WINDOW and log[-1]["leg_causes"] == "failover,loop"


@pytest.mark.every_api
@pytest.mark.parametrize("parser", [False, True])
@pytest.mark.parametrize("fields", [{"stop_loops": True}, {"answer_reserve": 10}], ids=str)
async def test_vllms_repetition_finish_inside_the_thinking_gets_an_answer(fields, parser, log):
    async with scripted("vllm", reasoning_parser=parser) as client:
        reply = await client.both(FOREVER, **CYCLES, **fields)
    assert (reply.content, reply.finish, log[-1]["leg_causes"]) == ("I have thought enough.", "stop", "loop")


async def test_vllms_repetition_finish_stands_without_a_control_or_in_the_answer():
    async with scripted("vllm", looping("Short.", LOOP)) as client:
        unasked, answering = await client.both(FOREVER, **CYCLES), await client.both(stop_loops=True, **CYCLES)
    assert (unasked.finish, bool(unasked.content)) == ("repetition", False)
    assert (answering.finish, answering.thinking) == ("repetition", "Short.")


async def test_hidden_thinking_is_watched_and_may_not_begin_again(dialect):
    settings = {"models": [{"match": "*", "format": "think_reopen"}]}
    async with scripted(dialect, looping(), settings=settings, step=5) as client:
        reply = await client.chat(stop_loops=True, include_reasoning=False, stream=True)
        opener = client.engine.model.tokenizer.ids["<think>"]
        assert sent(client.engine)["logit_bias"] == {str(opener): -100}
    assert reply.split == ("", ANSWER) and reply.reasoning_tokens < len(LOOP.split()) / 2


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_an_api_with_no_word_for_vllms_repetition_finish_says_that_the_reply_was_cut(api):
    async with scripted("vllm", looping("Short.", LOOP)) as client:
        client.api = api
        for stream in (False, True):
            reply = await client.chat(stream=stream, **CYCLES)
            assert reply.finish == "length" and reply.content and "repetition_detected" not in reply.raw
