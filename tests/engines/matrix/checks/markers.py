"""Markers in odd places."""

import re

from tests.engines.matrix.exchange import ANYTHING, QUESTION, Such
from tests.support.harness import user

from .controls import LONG, within
from .registry import check, on_vllm, only_if

REOPENED = {"raw": "${open}One.${close}${reopen}Two.${close}${lead}Yes."}
BOTH_THOUGHTS = Such("One. and Two.", re.compile(r"One\.\s*Two\.").fullmatch)


@check()
async def reopened(ask):
    (await ask(REOPENED)).expect(BOTH_THOUGHTS, "Yes.")


@check()
async def reopened_and_hidden(ask):
    (await ask(REOPENED, include_reasoning=False)).expect("", "Yes.")


@check(applies=on_vllm)
async def reopened_with_several_tokens_a_step(ask):
    for stride in range(2, 7):
        (await ask(REOPENED, [user(f"{QUESTION} stride:{stride}")])).expect(BOTH_THOUGHTS, "Yes.")


@check()
async def reopened_and_a_budget(ask):
    script = {"raw": "${open}One.${close}${reopen}" + "Two. " * 20 + "${close}${lead}Too late."}
    thoughts = Such("One. and a start of the second thought", re.compile(r"One\.\s*Two[Two. ]*").fullmatch)
    (await ask(script, thinking_budget=16)).expect(thoughts, reasoning_tokens=within(16))


@check()
async def second_closer_after_a_cut(ask):
    """The rest of the thought may already have been sent as the answer, but the closer never is."""
    exchange = await ask(LONG | {"after_cut": "and done.${close}${lead}Yes."}, thinking_budget=8)
    answer = Such("Yes., perhaps after the rest of the thought", re.compile(r"(and done\.\s*)?Yes\.").fullmatch)
    no_closer = Such("no closer", lambda text: ask.family.closer not in text)
    exchange.expect(no_closer, answer, counted_tokens=ANYTHING, reasoning_tokens=within(8))


@check()
async def tool_opener_with_no_tools(ask):
    thought = f"I have no {ask.family.tool_opener} to make."
    # An engine leaves out the text of a special token.
    thinking = Such(repr(thought), (thought, thought.replace(ask.family.tool_opener, "")).count)
    (await ask({"thought": thought, "answer": "Yes."})).expect(thinking, "Yes.")


@check(applies=only_if(lambda family: family.interrupts))
async def thinking_interrupts_the_answer(ask):
    script = {"raw": "${open}One.${close}${lead}Before\n${interrupt}Two.${close}${lead}\nAfter"}
    (await ask(script)).expect(BOTH_THOUGHTS, Such("Before and After, apart", re.compile(r"Before\s+After").fullmatch))


@check(applies=only_if(lambda family: not family.interrupts))
async def tags_in_the_answer(ask):
    answer = f"Write {ask.family.opener.strip()} and {ask.family.closer} around it."
    script = {"raw": "${open}One.${close}${lead}" + answer}
    exchange = await ask(script)
    first_thought = Such(
        "those of the first thought", lambda tokens: 0 < tokens < exchange.counted().reasoning_tokens[0]
    )
    exchange.expect("One.", answer, counted_tokens=first_thought)
