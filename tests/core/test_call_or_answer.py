"""The gate and the cut, where a model may call a tool in place of an answer that has a grammar."""

import pytest

from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable
from middleware.output import cuts
from middleware.output.choice import Choice
from middleware.output.gate import MAX_PREAMBLE, Cause, GateRules
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import CallFragment, Evidence, Step
from tests.core.support import parts_of, resolved, steps_of
from tests.support.scripted import Tokenizer

FORMAT = Format(name="think", start="<think>", end="</think>", tool_start="<tool_call>", reopen=True)
TOKENIZER = Tokenizer()
TABLE = MarkerTable(FORMAT, TOKENIZER.ids)
THOUGHT = "<think>One two.</think>"
CALL = Step(tool_calls=[CallFragment(0, "call_1", "f", "{}", {})])


def fed(output, then=None, size=1, **rules):
    """Returns a choice that was given this output, followed by the step `then` or else by the end of the turn."""
    traits = StreamTraits(Evidence.IDS, TokenText({}), True)
    choice = Choice(0, Splitter.new(TABLE), traits, View(), GateRules(awaits_call=True, **rules))
    steps = list(steps_of(TOKENIZER, [*TOKENIZER.script(output), TOKENIZER.ids["<|im_end|>"]], [size], Evidence.IDS))
    if then:
        last = steps[-1]
        steps[-1:] = Step(text=last.text, tokens=last.tokens - 1, ids=last.ids[:-1]), then
    for step in steps:
        resolved(TOKENIZER, choice.admit, step)
        resolved(TOKENIZER, choice.read_ready)
    return choice


def kept_by_the_cut(choice):
    ids = choice.ids_with_held()
    place = resolved(TOKENIZER, cuts.place, choice, ids, TABLE, choice.traits.token_text)
    return TOKENIZER.decode(ids[: place.keep])


@pytest.mark.parametrize("size", [1, 3, 50])
def test_a_call_releases_its_preamble(size):
    choice = fed(f"{THOUGHT}Let me look.", CALL, size)
    assert choice.gate.cause is None
    assert parts_of(choice.take_events()) == [("thinking", "One two."), ("text", "Let me look."), ("tool_call", "f{}")]


def test_the_thinking_is_not_held():
    assert parts_of(fed(f"{THOUGHT}Let me look.", Step()).take_events()) == [("thinking", "One two.")]


@pytest.mark.parametrize("size", [1, 3, 500])
@pytest.mark.parametrize(
    ("text", "then", "rules"),
    [
        ("It is five.", None, {}),
        ("", None, {}),
        ('\n\n {"answer"', CALL, {}),
        ("word " * (MAX_PREAMBLE // 5 + 1), CALL, {}),
        ("Let me look.", CALL, {"stops": [" me l"]}),
        ("Well.<think>Three.</think>It is five.", None, {}),
    ],
    ids=["prose", "nothing", "JSON", "long", "stop string", "thinking again"],
)
def test_an_answer_is_cut_back_to_the_thinking(text, then, rules, size):
    choice = fed(THOUGHT + text, then, size, **rules)
    assert (choice.gate.cause, choice.answered) == (Cause.SCHEMA, False)
    assert kept_by_the_cut(choice) == THOUGHT


def test_a_budget_that_ends_in_a_second_thought_does_not_release_the_text_before_it():
    choice = fed(f"{THOUGHT}Well.<think>" + "More. " * 200, limit=200)
    assert (choice.gate.cause, choice.answered) == (Cause.BUDGET, False)
    assert kept_by_the_cut(choice) == THOUGHT


def test_a_turn_that_ends_in_the_thinking_may_still_call_if_it_must_answer():
    assert fed("<think>One two.", must_answer=True).gate.cause is Cause.NO_ANSWER
    assert fed("<think>One two.").gate.cause is Cause.SCHEMA
