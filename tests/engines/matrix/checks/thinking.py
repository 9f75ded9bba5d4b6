"""The split and the count, and the switches."""

import asyncio

from tests.engines.matrix.exchange import ANYTHING, AS_IN_THE_IDS, QUESTION, THOUGHT, Such
from tests.support.harness import user

from .controls import LONG, within
from .registry import check

SEVERAL_A_STEP = [user(f"{QUESTION} stride:5")]
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def has_several_tokens_a_step(set_up, family):
    return set_up.engine == "vllm" or set_up.stream_interval > 1


def spelled(marker):
    """Makes the model write a marker in ordinary tokens."""
    return f"{marker[:2]}¦{marker[2:]}"


@check()
async def thinking_on(ask):
    (await ask()).expect()


@check()
async def thinking_off(ask):
    (await ask(enable_thinking=False)).expect(thinking="", reasoning_tokens=0)


@check()
async def thinking_by_default(ask):
    exchange = await ask(enable_thinking=None)
    (alone,) = (await exchange.at_the_engine_alone()).legs
    exchange.expect(thinking=THOUGHT if THOUGHT in alone.text else "", prompt=alone.prompt)


@check()
async def hidden_thinking(ask):
    (await ask(include_reasoning=False)).expect(thinking="", reasoning_tokens=Such("some", bool))


@check()
async def every_effort(ask):
    async def ask_for(effort):
        exchange = await ask({"thought": "Hmm.", "answer": "Yes."}, enable_thinking=None, reasoning_effort=effort)
        prompt = ANYTHING
        if ask.family.name == "gpt-oss" and effort in ("low", "medium", "high"):
            prompt = Such(f"one with the effort {effort}", lambda text: f"Reasoning: {effort}\n" in text)
        return exchange, {"thinking": "" if effort == "none" else "Hmm.", "prompt": prompt}

    for exchange, expected in await asyncio.gather(*map(ask_for, ("none", *EFFORTS))):
        exchange.expect(content="Yes.", must_be_served=True, **expected)


@check(applies=has_several_tokens_a_step)
async def several_tokens_a_step(ask):
    (await ask(messages=SEVERAL_A_STEP)).expect()


@check(applies=has_several_tokens_a_step)
async def several_tokens_a_step_and_a_budget(ask):
    (await ask(LONG, SEVERAL_A_STEP, thinking_budget=13)).expect(AS_IN_THE_IDS, reasoning_tokens=within(13))


@check(needs_quiet=True)
async def spelled_closer(ask):
    thought = f"The tag {spelled(ask.family.closer)} is only text."
    (await ask({"thought": thought})).expect(thought.replace("¦", ""))


@check(needs_quiet=True)
async def spelled_closer_and_a_stop_string_that_holds_it(ask):
    thought = f"The tag {spelled(ask.family.closer)} is only text."
    (await ask({"thought": thought}, stop=[f"{ask.family.closer} Never said"])).expect(thought.replace("¦", ""))


@check()
async def length_cut(ask):
    thought = "one two three four five six seven eight nine ten " * 3
    start = Such(f"a start of {thought!r}", lambda text: text and thought.startswith(text))
    (await ask({"thought": thought}, max_tokens=14)).expect(start, content="", finish="length", completion_tokens=14)
