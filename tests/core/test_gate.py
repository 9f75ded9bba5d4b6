"""The gate keeps from a choice the steps that a cut might discard, so that a choice is never rolled back."""

import pytest

from middleware.events import FinishReason
from middleware.output.gate import Cause, GateRules
from middleware.steps import CallFragment, Evidence, Step
from tests.core.support import (
    END_OF_TURN,
    TOKENIZER,
    any_batches,
    choice_for,
    cut,
    feed,
    ids_of,
    parts_of,
    seeded,
    split_of,
    steps_for,
)


def gated(script, *, ends=False, format="think", **rules):
    """Returns a choice whose gate has been given the script, one token a step."""
    return feed(choice_for(format, rules=GateRules(**rules)), steps_for(script, ends=ends))


def shown(choice):
    """Returns the thinking and the answer that the choice has given since the last look."""
    return split_of(choice.take_events())


def held(choice):
    return "".join(step.text for step in choice.gate.held)


def test_steps_far_from_the_limit_pass_at_once():
    choice = gated("<think>a b c d e f", limit=10)
    assert shown(choice) == ("a b c d e f", "")
    assert choice.gate.at_rest
    assert choice.gate.room(choice.reader) == 4


def test_the_last_four_tokens_before_the_limit_are_held():
    choice = gated("<think>a b c d e f g h i j", limit=10)
    assert shown(choice) == ("a b c d e f", "")
    assert (held(choice), choice.gate.cause, choice.gate.at_rest) == (" g h i j", None, False)


@pytest.mark.parametrize("added", [{"wrap_up": 3}, {"newlines": 3}, {"wrap_up": 3, "newlines": 1}], ids=str)
def test_holding_begins_earlier_by_what_a_cut_would_add(added):
    assert held(gated("<think>a b c d e f", limit=10, **added)) == " d e f"


def test_thinking_that_ends_exactly_at_the_limit_loses_nothing():
    choice = gated("<think>a b c d e f g h i j</think>Yes it is", limit=10)
    assert shown(choice) == ("a b c d e f g h i j", "Yes it is")
    assert choice.gate.at_rest


def test_the_end_of_a_choice_releases_what_was_held():
    choice = feed(gated("<think>a b c d e f g h", limit=10), [Step(finish=FinishReason.LENGTH)])
    assert shown(choice) == ("a b c d e f g h", "")
    assert choice.finish is FinishReason.LENGTH


def test_one_token_past_the_limit_closes_the_gate_to_all_later_steps():
    choice = gated("<think>a b c d e f g h i j k", limit=10)
    assert choice.gate.cause is Cause.BUDGET
    for step in steps_for("</think>Yes", ends=True):
        choice.admit(step)
        choice.read_ready()
    assert (shown(choice), held(choice), choice.finish) == (("a b c d e f", ""), " g h i j k", None)


def test_the_answer_does_not_count_against_the_limit():
    choice = gated("<think>a</think>b c d e f g", limit=2)
    assert (shown(choice), choice.gate.cause) == (("a", "b c d e f g"), None)


def test_a_second_thought_shares_the_limit_with_the_first():
    script = "<think>a b</think>Yes<think>c"
    assert gated(script, format="think_reopen", limit=3).gate.cause is None
    assert gated(script + " d", format="think_reopen", limit=3).gate.cause is Cause.BUDGET


def test_a_limit_below_what_earlier_legs_spent_does_not_cut_the_answer():
    choice = gated("<think>a b c d e</think>")
    choice.gate.set_limit(2)
    choice.attach(choice.traits, choice.table)
    assert shown(feed(choice, steps_for("Yes", ends=True))) == ("a b c d e", "Yes")


def test_the_final_tenth_of_a_large_budget_passes_a_sentence_at_a_time():
    choice = gated("<think>" + " w" * 176 + " a b c", limit=200)
    assert (shown(choice), held(choice)) == ((" w" * 176, ""), " a b c")
    assert shown(feed(choice, steps_for(" 3.5 d."))) == ("", "")
    assert (shown(feed(choice, steps_for(" e f"))), held(choice)) == ((" a b c 3.5 d.", ""), " e f")


def test_the_first_bytes_of_a_character_after_a_chinese_stop_can_still_be_cut():
    sentence = " w" * 184 + "。"
    steps = steps_for(f"<think>{sentence}🦜" + " x" * 20, [185, 4, 2, *[1] * 20])
    choice = feed(choice_for(rules=GateRules(limit=200)), steps)
    cut(choice)
    assert shown(choice) == (sentence, "")


@pytest.mark.parametrize(("limit", "leeway"), [(None, 0), (199, 0), (200, 20), (4000, 400), (100_000, 512)])
def test_a_cut_may_back_up_by_a_tenth_of_a_large_budget(limit, leeway):
    assert GateRules(limit=limit).leeway == leeway


def test_tokens_without_text_wait_for_the_rest_of_their_character():
    *first, last = steps_for("<think>a🦜")
    choice = feed(choice_for(), first)
    assert choice.tokens == 2
    assert feed(choice, [last]).tokens == 5


def test_a_waiting_grammar_closes_the_gate_at_the_first_word_of_the_answer():
    choice = gated("<think>a b</think>\n\n", until_answer=True)
    assert (shown(choice), choice.gate.cause) == (("a b", ""), None)
    feed(choice, steps_for("Yes"))
    assert (shown(choice), held(choice), choice.gate.cause) == (("", ""), "</think>\n\nYes", Cause.SCHEMA)


@pytest.mark.parametrize(
    ("script", "rules", "cause"),
    [
        ("<think>a", {"must_answer": True}, Cause.NO_ANSWER),
        ("<think>a</think>\n", {"must_answer": True}, Cause.NO_ANSWER),
        ("<think>a</think>Yes", {"must_answer": True}, None),
        ("", {"must_answer": True}, None),
        ("<think>a", {"until_answer": True}, Cause.SCHEMA),
        ("<think>a", {}, None),
    ],
)
def test_the_end_of_a_turn_is_kept_back_if_an_answer_is_still_due(script, rules, cause):
    choice = gated(script, ends=True, **rules)
    assert (choice.gate.cause, choice.finish) == (cause, None if cause else FinishReason.STOP)


@pytest.mark.parametrize("rule", ["must_answer", "until_answer"])
def test_the_callers_own_stop_token_ends_a_choice_inside_its_thinking(rule):
    steps = steps_for("<think>a", ends=True)
    steps[-1].stop_token = END_OF_TURN
    choice = feed(choice_for(rules=GateRules(stop_tokens=[END_OF_TURN], **{rule: True})), steps)
    assert (choice.gate.cause, choice.finish) == (None, FinishReason.STOP)


def test_an_answer_that_may_have_to_start_again_waits_for_its_end():
    choice = gated("<think>a b</think>Yes it is", hold_answer=True)
    assert shown(choice) == ("a b", "")
    assert shown(feed(choice, steps_for("", ends=True))) == ("", "Yes it is")


def test_a_call_in_a_header_waits_for_its_end():
    script = "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|message|>{}"
    choice = gated(script, format="harmony", hold_calls=True)
    assert parts_of(choice.take_events()) == [("thinking", "a")]
    assert parts_of(feed(choice, steps_for("", ends=True)).take_events()) == [("tool_call", "f{}")]


def test_a_call_that_the_engine_parses_waits_for_its_end():
    call = Step(tokens=1, tool_calls=[CallFragment(0, "id", "f", "{}", {})])
    choice = choice_for(evidence=Evidence.COUNTS, rules=GateRules(hold_calls=True))
    feed(choice, [Step(text="Yes", tokens=1), call])
    assert parts_of(choice.take_events()) == [("text", "Yes")]
    assert parts_of(feed(choice, [Step(finish=FinishReason.TOOL_CALLS)]).take_events()) == [("tool_call", "f{}")]


def test_a_lost_leg_takes_its_held_steps_with_it():
    choice = gated("<think>a b c d e f g h", limit=10)
    choice.drop_leg(Cause.FAILOVER)
    assert shown(feed(choice, steps_for(" x</think>Yes"))) == ("a b c d e f x", "Yes")


def test_a_tag_among_several_tokens_waits_for_the_ids_that_show_it_was_spelled():
    script = "<think>a</\0think> b</think>Yes"
    choice = choice_for(evidence=Evidence.COUNTS, rules=GateRules(wait_for_ids=True))
    feed(choice, steps_for(script, [1, 1, 3, 1, 1, 1, 1], Evidence.COUNTS, ends=True))
    assert shown(choice) == ("a", "")
    choice.receive_leg_ids([*TOKENIZER.script(script), END_OF_TURN])
    assert shown(choice) == ("</think> b", "Yes")


def promised_cut(thinking, limit, wrap_up, newlines):
    """Returns how many of the thinking's ids stay, by the rules for budgets in docs/controls.md."""

    def text(end):
        return TOKENIZER.decode(thinking[:end])

    def ends_sentence(end):
        spaced = TOKENIZER.piece(thinking[end])[:1].isspace()
        return text(end).endswith(("\n", "。")) or (text(end).endswith(".") and spaced)

    keep = limit
    if 0 < wrap_up <= limit:
        keep -= wrap_up
    elif newlines < limit and not text(limit).endswith("\n"):
        keep -= newlines
    if limit >= 200:
        keep = next(filter(ends_sentence, range(keep, limit - wrap_up - limit // 10 - 1, -1)), keep)
    while text(keep).endswith("\ufffd"):
        keep -= 1
    return keep


@pytest.mark.parametrize(("limits", "cases"), [(range(16), 250), (range(200, 230), 120)], ids=["small", "large"])
def test_a_budget_cuts_at_the_promised_token_in_any_batching(limits, cases):
    for rng in seeded(cases):
        limit, wrap_up, newlines = rng.choice(limits), rng.choice([0, 0, 3, 6]), rng.choice([0, 1, 2])
        plain = max(limit - 40, 0)
        words = rng.choices([" a", "b", "🦜", ".", "\n", "。"], [30, 6, 4, 2, 1, 1], k=limit - plain + 9)
        script, batches = "\0".join([" w" * plain, *words]), any_batches(rng)
        thinking, case = TOKENIZER.script(script), (script, batches, limit, wrap_up, newlines)
        choice = choice_for(rules=GateRules(limit, wrap_up, newlines), ids=True, exact_text=True)

        steps = steps_for(f"<think>{script}</think>Yes", [plain + 1, *batches * 99], ends=True)
        assert feed(choice, steps).gate.cause is Cause.BUDGET, case
        cut(choice)
        choice.read(Step(finish=FinishReason.LENGTH))

        # These are all the events, so they would show any token that had passed the gate and was then cut.
        events, kept = choice.take_events(), thinking[: promised_cut(thinking, limit, wrap_up, newlines)]
        assert ids_of(events) == [TOKENIZER.ids["<think>"], *kept], case
        assert split_of(events) == (TOKENIZER.decode(kept), ""), case
        assert choice.thinking_tokens == len(kept), case
