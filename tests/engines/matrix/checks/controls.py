"""Budgets, the reserve, stop strings, schemas and the output limit."""

from tests.engines.matrix.exchange import ANYTHING, AS_IN_THE_IDS, Such
from tests.engines.matrix.setups import CONTEXT
from tests.support.harness import SCHEMA

from .registry import check

LONG = {"thought": "Wait, let me check that again, 鹦鹉🦜 and all.\n\nYes. ", "repeat": 3}
THE_JSON = Such('{"answer": 5}, with any spacing', lambda text: "".join(text.split()) == '{"answer":5}')


def within(budget):
    """The counts that a cut may give. It stops short of a character of up to four tokens, or to close the line."""
    return Such(f"{budget}, or up to 5 fewer", lambda tokens: max(1, budget - 5) <= tokens <= budget)


@check()
async def budget(ask):
    (await ask(LONG, thinking_budget=12)).expect(AS_IN_THE_IDS, reasoning_tokens=within(12))


@check()
async def budget_not_reached(ask):
    (await ask(thinking_budget=100)).expect()


@check()
async def reserve(ask):
    leaves_room = Such("from 1 to 25", lambda tokens: 1 <= tokens <= 25)
    (await ask(LONG, max_tokens=45, answer_reserve=20)).expect(AS_IN_THE_IDS, reasoning_tokens=leaves_room)


@check()
async def turn_ended_while_thinking(ask):
    (await ask({"close": False}, answer_reserve=20)).expect(completion_tokens=ANYTHING)


@check()
async def stop_string(ask):
    script = {"thought": "I will not STOP here.", "answer": "Before. STOP After."}
    (await ask(script, stop=["STOP"])).expect(script["thought"], "Before. ", completion_tokens=ANYTHING)


@check()
async def schema(ask):
    """The script's own answer is prose, so JSON shows that the grammar was bound."""
    (await ask(response_format=SCHEMA)).expect(content=THE_JSON)


@check()
async def schema_and_a_budget(ask):
    exchange = await ask(LONG, response_format=SCHEMA, thinking_budget=12)
    exchange.expect(AS_IN_THE_IDS, THE_JSON, reasoning_tokens=within(12))


@check()
async def schema_and_thinking_off(ask):
    (await ask(response_format=SCHEMA, enable_thinking=False)).expect("", THE_JSON)


@check()
async def max_tokens_beyond_the_context(ask):
    (await ask(max_tokens=10 * CONTEXT)).expect(must_be_served=True)
