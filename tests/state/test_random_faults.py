"""A sample of `python -m tests.faults`, and proof that its check notices a reply that is wrong."""

import json
import random
from collections import Counter

import pytest

from tests.faults.asks import Ask
from tests.faults.round import WEIGHTS, part_of
from tests.faults.run import draw, run
from tests.support.apis.result import Result, Said, chat_usage


@pytest.mark.slow
async def test_every_kind_of_fault_leaves_the_requests_whole_or_ends_them_as_documented():
    rounds = await run([[fault] for fault in WEIGHTS], seed=1, deployments=2)
    assert [(played.faults, played.wrongs, played.warnings) for played in rounds if played.wrongs] == []
    met = [outcome for played in rounds for outcome in played.outcomes if outcome.faults]
    assert {part_of(outcome.faults[0]) for outcome in met} == set(map(part_of, WEIGHTS))
    assert {outcome.ask.api for outcome in met} == {"chat", "responses", "messages"}


def test_the_draw_follows_its_seed_and_the_weights():
    rounds = draw(10 * sum(WEIGHTS.values()), seed=3)
    assert rounds == draw(10 * sum(WEIGHTS.values()), seed=3)
    assert Counter(fault for faults in rounds for fault in faults) == {name: 10 * n for name, n in WEIGHTS.items()}
    assert {len(set(map(part_of, faults))) for faults in rounds if len(faults) > 1} == {2}


def right_reply(ask, error=None):
    thought = ask.thought.replace("?", "b")
    answer, notes = ask.conclusions(thought)
    said = Said(thought, answer, "tool_calls", [["note", json.dumps(note)] for note in notes], ["one", "two"])
    return Result(200, {}, "", choices={0: said}, usage=chat_usage(1, 0, 200, 100, False), error=error)


@pytest.mark.parametrize("error", [None, {"code": "engine_lost"}])
@pytest.mark.parametrize("place", ["thinking", "content", "arguments"])
def test_the_check_notices_text_that_is_lost_or_repeated(place, error):
    ask, chance = Ask("a", "chat", "stream", tools=True), random.Random(place)
    ask.check(right_reply(ask, error))
    for _ in range(50):
        said = (result := right_reply(ask, error)).choices[0]
        holder, key = (chance.choice(said.calls), 1) if place == "arguments" else (vars(said), place)
        at, shift = chance.randrange(3, len(holder[key]) - 6), chance.choice([-3, -1, 1, 3])
        holder[key] = holder[key][:at] + holder[key][at + shift :]
        with pytest.raises(AssertionError):
            ask.check(result)


def test_the_check_notices_another_callers_reply():
    ours, theirs = (Ask(name, "chat", "stream", tools=True) for name in "ab")
    with pytest.raises(AssertionError, match="the answer is"):
        ours.check(right_reply(theirs))
