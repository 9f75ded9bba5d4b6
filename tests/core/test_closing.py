"""What the proxy writes to close a choice's thinking."""

import pytest

from middleware.output.closing import (
    Closing,
    Insertion,
    closing_for,
    inserted_step,
    insertions,
    offers_call,
    stop_within,
)
from middleware.output.gate import GateRules
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Evidence, Step
from tests.core.support import TOKENIZER, choice_for, feed, request_for, resolved, split_of, start_for, steps_for
from tests.support.harness import TOOLS

CLOSING = Closing("\n", "</think>", "\n\n")
NEWLINE, PHRASE = Insertion("\n", optional=True), Insertion(" Time is up.\n")


@pytest.mark.parametrize(
    ("format", "tools", "expected"),
    [
        ("think", False, ("\n", "</think>", "\n\n")),
        ("think", True, ("\n", "</think>", "\n\n")),
        ("hunyuan_a13b", False, ("\n", "</think>\n<answer>\n", "")),
        ("harmony", False, ("", "<|end|><|start|>assistant<|channel|>final<|message|>", "")),
        ("harmony", True, ("", "<|end|><|start|>assistant", "")),
    ],
)
def test_the_closing_has_the_templates_newlines_unless_the_format_has_a_handover(format, tools, expected):
    splitter, _ = start_for(format, Evidence.TEXT)
    assert closing_for(splitter, ("\n", "\n\n"), tools=tools) == expected


def test_the_closer_matches_the_opener_that_the_model_wrote():
    choice = feed(choice_for("k2_horizon", Evidence.TEXT), [Step(text="<ifm|think_fast>a")])
    assert closing_for(choice.reader.splitter, ("", "")).marker == "</ifm|think_fast>"
    assert closing_for(Splitter.new(choice.table), ("", "")).marker == "</ifm|think>"


@pytest.mark.parametrize(("phrase", "expected"), [("Done.", "Done.\n"), ("Done.\n", "Done.\n"), ("", "")])
def test_the_operators_phrase_ends_as_the_template_ends_thinking(phrase, expected):
    assert CLOSING.last_words(phrase) == expected


@pytest.mark.parametrize(
    ("thinking", "rules", "over", "first"),
    [
        pytest.param("a b", GateRules(7, wrap_up=5, newlines=1), True, [PHRASE], id="the-phrase-fits"),
        pytest.param("a b", GateRules(6, wrap_up=5, newlines=1), True, [NEWLINE], id="the-phrase-does-not-fit"),
        pytest.param("a b", GateRules(7, wrap_up=5, newlines=1), False, [NEWLINE], id="the-budget-was-not-passed"),
        pytest.param("a b", GateRules(3, newlines=1), True, [NEWLINE], id="the-newline-fits"),
        pytest.param("a b", GateRules(2, newlines=1), True, [], id="the-newline-does-not-fit"),
        pytest.param("a\n", GateRules(9, newlines=1), True, [], id="the-model-wrote-the-newline"),
        pytest.param("a\n", GateRules(3, newlines=1), True, [NEWLINE], id="the-newline-fills-the-budget"),
        pytest.param("a b", GateRules(), False, [NEWLINE], id="there-is-no-budget"),
    ],
)
def test_what_comes_before_the_closer_stays_within_the_budget(thinking, rules, over, first):
    choice = choice_for(rules=rules)
    for step in steps_for("<think>" + thinking):
        resolved(TOKENIZER, choice.read, step)
    rest = [Insertion("</think>", cut=True), Insertion("\n\n", optional=True)]
    assert insertions(choice, CLOSING, " Time is up.", over=over) == first + rest


@pytest.mark.parametrize(
    ("fields", "calls_need_header", "offered"),
    [
        ({}, True, False),
        ({"tools": TOOLS}, False, True),
        ({"tools": TOOLS, "tool_choice": "none"}, True, False),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, True, False),
        ({"tools": TOOLS, "tool_choice": "required"}, False, False),
        ({"tools": TOOLS, "tool_choice": "required"}, True, True),
    ],
)
def test_the_closing_offers_a_call_if_the_model_may_begin_one_there(fields, calls_need_header, offered):
    assert offers_call(choice_for(), request_for(**fields), calls_need_header=calls_need_header) is offered


def after_cut():
    choice = feed(choice_for(), steps_for("<think>a"))
    choice.read(inserted_step(TOKENIZER.script("</think>"), "</think>", TokenText({}), logprobs=False, cut=True))
    return choice


def test_a_call_is_offered_only_at_the_first_cut():
    assert not offers_call(after_cut(), request_for(tools=TOOLS), calls_need_header=False)


def test_a_closer_that_the_model_repeats_after_a_cut_is_dropped():
    choice = feed(after_cut(), steps_for("So</think> yes", ends=True))
    assert split_of(choice.take_events()) == ("a", "So yes")


@pytest.mark.parametrize(
    ("fields", "stop"),
    [({}, None), ({"stop": ["x", "think>"]}, "think>"), ({"stop_token_ids": [8]}, 8), ({"stop_token_ids": [9]}, None)],
)
def test_the_proxys_own_text_meets_the_stops_that_the_engine_has(fields, stop):
    assert stop_within(request_for(**fields), "\n</think>", [7, 8]) == stop


def test_inserted_tokens_have_a_logprob_of_zero():
    ids = TOKENIZER.script("a\n")
    step = resolved(TOKENIZER, lambda text: inserted_step(ids, "a\n", text, logprobs=True, cut=False), TokenText({}))
    logprobs = [
        {"token": "a", "logprob": 0.0, "bytes": [97], "top_logprobs": []},
        {"token": "\n", "logprob": 0.0, "bytes": [10], "top_logprobs": []},
    ]
    assert step == Step(text="a\n", tokens=2, ids=ids, logprobs=logprobs, inserted=True)
