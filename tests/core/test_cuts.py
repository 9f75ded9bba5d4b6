"""Where a cut falls once the gate has closed, and which text and tokens it leaves to show."""

import pytest

from middleware.events import Tokens
from middleware.output import cuts
from middleware.output.gate import GateRules
from middleware.output.stops import Hit
from middleware.split.token_text import NeedsText, TokenText
from middleware.steps import Evidence, Step
from tests.core.support import TOKENIZER, choice_for, cut, feed, resolved, split_of, steps_for, steps_of


def kept(script, format="think", **rules):
    """Returns the raw output that is left after the cut."""
    choice = feed(choice_for(format, rules=GateRules(**rules)), steps_for(script, ends=True))
    cut(choice)
    return TOKENIZER.decode(choice.ids)


@pytest.mark.parametrize(
    ("thinking", "rules", "expected"),
    [
        pytest.param("a b c d e f", {"limit": 4}, "a b c d", id="at-the-limit"),
        pytest.param("a b c d e f", {"limit": 0}, "", id="no-thinking"),
        pytest.param("a b c d e f", {"limit": 4, "newlines": 1}, "a b c", id="room-for-the-newline"),
        pytest.param("a b c\nd e", {"limit": 4, "newlines": 1}, "a b c\n", id="the-model-wrote-the-newline"),
        pytest.param("a b c d e f", {"limit": 1, "newlines": 1}, "a", id="a-newline-never-takes-all"),
        pytest.param("a b c d e f", {"limit": 4, "wrap_up": 3, "newlines": 1}, "a", id="room-for-the-phrase"),
        pytest.param("a b c d e f", {"limit": 4, "wrap_up": 5}, "a b c d", id="the-phrase-does-not-fit"),
        pytest.param("a b🦜 c", {"limit": 4}, "a b", id="inside-a-character"),
        pytest.param("a b🦜 c", {"limit": 5}, "a b🦜", id="after-a-character"),
        pytest.param("a. b c d e", {"limit": 4}, "a. b c", id="a-small-budget-does-not-back-up"),
    ],
)
def test_a_cut_keeps_as_much_thinking_as_the_budget_allows(thinking, rules, expected):
    assert kept("<think>" + thinking, **rules) == "<think>" + expected


@pytest.mark.parametrize(
    ("words", "ending", "expected"),
    [
        pytest.param(190, ". a! b", ". a!", id="the-last-sentence"),
        pytest.param(190, ". a\nb", ". a\n", id="a-line"),
        pytest.param(190, "。a", "。", id="a-chinese-stop"),
        pytest.param(190, ". a.b", ".", id="not-inside-a-name"),
        pytest.param(179, ".", ".", id="at-the-start-of-the-final-tenth"),
        pytest.param(178, ".", "." + " x" * 21, id="before-the-final-tenth"),
    ],
)
def test_a_large_budget_backs_up_to_the_end_of_a_sentence(words, ending, expected):
    start = "<think>" + " w" * words
    assert kept(start + ending + " x" * 30, limit=200) == start + expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param("<think>a</think>\n\nYes", "<think>a</think>", id="the-closer-stays"),
        pytest.param("<think>a b", "<think>a b", id="the-end-of-the-turn-goes"),
        pytest.param("Yes", "", id="no-thinking"),
    ],
)
def test_a_cut_for_a_grammar_discards_the_answer_that_was_written_without_it(script, expected):
    assert kept(script, until_answer=True) == expected


@pytest.mark.parametrize(
    ("header", "stays"),
    [("<|end|><|start|>assistant<|channel|>final<|message|>", True), ("<|end|> to=functions.f<|message|>", False)],
)
def test_a_cut_for_a_grammar_keeps_the_header_of_an_answer_but_not_of_a_call(header, stays):
    thought = "<|channel|>analysis<|message|>a"
    choice = choice_for("harmony", rules=GateRules(until_answer=True))
    cut(feed(choice, steps_for(thought + header + "{}", [99])))
    assert TOKENIZER.decode(choice.ids) == thought + header * stays


def test_the_thinking_goes_on_if_the_ids_show_that_its_closer_was_spelled():
    script = "<think>a</\0think> b"
    choice = choice_for(evidence=Evidence.COUNTS, rules=GateRules(until_answer=True))
    feed(choice, steps_for(script, [1, 1, 4], Evidence.COUNTS))
    place = resolved(TOKENIZER, cuts.place, choice, TOKENIZER.script(script), choice.table, TokenText({}))
    assert place == cuts.Place(keep=6, over=False, goes_on=True)


def test_a_cut_that_needs_text_changes_nothing():
    choice = feed(choice_for(rules=GateRules(limit=2)), steps_for("<think>a b c"))
    with pytest.raises(NeedsText):
        cuts.place(choice, choice.ids_with_held(), choice.table, TokenText({}))
    assert cut(choice) == cuts.Place(keep=3, over=True)
    assert split_of(choice.take_events()) == ("a b", "")


def test_catching_up_shows_the_text_that_the_engine_had_kept_back():
    ids = TOKENIZER.script("<think>one two three four five six seven eight nine ten")
    choice = choice_for(rules=GateRules(limit=9))
    choice.traits.lagging = True
    cut(feed(choice, steps_of(TOKENIZER, ids, [1], Evidence.IDS, lag=3, ends=False)))
    assert split_of(choice.take_events()) == ("one two three four five six seven eight nine", "")


def test_only_the_tokens_that_stay_keep_their_logprobs():
    steps = steps_for("<think>a b c d e", [2])
    for step in steps:
        step.logprobs = [{"token": TOKENIZER.decode([token])} for token in step.ids]
    choice = feed(choice_for(rules=GateRules(limit=2)), steps)
    cut(choice)
    entries = [entry for event in choice.take_events() if isinstance(event, Tokens) for entry in event.logprobs]
    assert entries == [{"token": "<think>"}, {"token": "a"}, {"token": " b"}]


@pytest.mark.parametrize(
    ("output", "hit", "after"),
    [
        pytest.param("a END b c", Hit("END", 4), 2, id="two-tokens-follow"),
        pytest.param("a b END", Hit("END", 3), 0, id="none-follows"),
        pytest.param("a ENDING b", Hit("END", 3), 1, id="it-ends-inside-a-token"),
        pytest.param("a E\0ND b", Hit("END", 2), 1, id="it-began-in-an-earlier-step"),
        pytest.param("END a END b", Hit("END", 3), 1, id="an-earlier-one-did-not-count"),
    ],
)
def test_the_tokens_after_a_stop_string_are_counted(output, hit, after):
    assert resolved(TOKENIZER, cuts.past_stop, TOKENIZER.script(output), hit, TokenText({})) == after


def test_a_failover_takes_back_a_call_of_which_the_client_has_seen_nothing():
    choice = feed(choice_for(), steps_for("<think>a</think>Yes"))
    assert cuts.before_unseen_call(choice, choice.table) == 4
    resolved(TOKENIZER, choice.read, Step(ids=TOKENIZER.script("<tool_call>\n"), tokens=2))
    assert (choice.tokens, cuts.before_unseen_call(choice, choice.table)) == (6, 4)


def test_a_failover_keeps_a_call_whose_opener_was_shown_as_text():
    choice = feed(choice_for(), steps_for("<think>a</think>Yes<tool_call>\n"))
    assert cuts.before_unseen_call(choice, choice.table) == 6
