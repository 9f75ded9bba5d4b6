"""A choice's output becomes numbered parts, and the output of a reply hands their events on."""

import re
from dataclasses import replace

import pytest

from middleware.events import (
    ChoiceEnd,
    FinishReason,
    PartDelta,
    PartEnd,
    PartKind,
    PartStart,
    Started,
    StepEnd,
    Tokens,
    Usage,
)
from middleware.output.closing import ClosingSizes
from middleware.output.output import Output
from middleware.request.plan import Plan
from middleware.steps import CallFragment, Evidence, Step
from tests.core.support import (
    END_OF_TURN,
    TOKENIZER,
    any_batches,
    choice_for,
    feed,
    ids_of,
    parts_of,
    request_for,
    seeded,
    start_for,
    steps_for,
)
from tests.support.harness import TOOLS

HEADERS = {"thinking": "<|channel|>analysis", "text": "<|channel|>final", "tool_call": " to=functions.f"}


def outline(events):
    """Returns the events in a short form, without the ends of steps."""

    def line(event):
        match event:
            case PartStart(part):
                return f"start {part.number} {part.kind.value}"
            case PartDelta(part, text):
                return f"delta {part.number} {text}"
            case PartEnd(part):
                return f"end {part.number}"
            case ChoiceEnd(_, reason):
                return f"finish {reason.value}"

    return list(filter(None, map(line, events)))


def call_step(index, arguments, **named):
    fragment = CallFragment(index, named.get("id", ""), named.get("name", ""), arguments, {})
    return Step(tokens=1, tool_calls=[fragment])


def output_for(plan, script="<think>a b</think>c", **options):
    """Returns an output each of whose choices has read the script to its end."""
    output = Output(plan, **options)
    output.note_prompt(7, None)
    for index in range(plan.request.n):
        feed(output.begin(index, *start_for()), steps_for(script, ends=True))
    return output


def test_a_part_ends_when_the_next_one_starts_or_the_choice_ends():
    choice = feed(choice_for("think_reopen"), steps_for("<think>a b</think>c<think>d", ends=True))
    assert outline(choice.take_events()) == [
        *("start 0 thinking", "delta 0 a", "delta 0  b", "end 0"),
        *("start 1 text", "delta 1 c", "end 1"),
        *("start 2 thinking", "delta 2 d", "end 2"),
        "finish stop",
    ]


def test_thinking_that_is_only_padding_makes_a_part_only_with_exact_text():
    steps = steps_for("<think>\n\n</think>\n\na", ends=True)
    assert parts_of(feed(choice_for(), steps).take_events()) == [("text", "a")]
    assert parts_of(feed(choice_for(exact_text=True), steps).take_events()) == [("thinking", "\n\n"), ("text", "\n\na")]


def test_calls_that_the_engine_interleaves_end_only_with_their_choice():
    steps = [Step(text="a", tokens=1), call_step(0, "{"), call_step(1, "["), call_step(0, "}"), call_step(1, "]")]
    choice = feed(choice_for(evidence=Evidence.COUNTS), [*steps, Step(finish=FinishReason.TOOL_CALLS)])
    assert outline(choice.take_events()) == [
        *("start 0 text", "delta 0 a", "end 0"),
        *("start 1 tool_call", "delta 1 {", "start 2 tool_call", "delta 2 [", "delta 1 }", "delta 2 ]"),
        *("end 1", "end 2", "finish tool_calls"),
    ]


@pytest.mark.parametrize(
    ("steps", "calls"),
    [
        ([call_step(0, "", name="get"), call_step(0, "{}", id="x", name="_time")], [(0, "x", "get_time")]),
        (
            [call_step(None, "", id="x", name="f"), call_step(None, "", id="y", name="g")],
            [(0, "x", "f"), (1, "y", "g")],
        ),
    ],
    ids=["completed-late", "not-numbered"],
)
def test_an_engines_call_gets_its_index_id_and_name(steps, calls):
    events = feed(choice_for(evidence=Evidence.COUNTS), steps).take_events()
    parts = [event.part for event in events if isinstance(event, PartStart)]
    assert [(part.call_index, part.call_id, part.tool) for part in parts] == calls


@pytest.mark.parametrize(("given", "reason"), [("stop", "tool_calls"), ("length", "length")])
def test_calls_that_the_splitter_finds_get_ids_and_correct_the_finish_reason(given, reason):
    steps = steps_for(" to=functions.f<|message|>{}<|end|> to=functions.g<|message|>[]")
    events = feed(choice_for("harmony"), [*steps, Step(finish=FinishReason(given))]).take_events()
    first, second = (event.part for event in events if isinstance(event, PartStart))
    assert [(part.call_index, part.tool) for part in (first, second)] == [(0, "f"), (1, "g")]
    assert re.fullmatch("call_[0-9a-f]{24}", first.call_id) and first.call_id != second.call_id
    assert outline(events)[-1] == f"finish {reason}"


@pytest.mark.parametrize("size", [1, 2, 50])
def test_hidden_thinking_shows_neither_its_text_nor_its_ids_nor_its_logprobs(size):
    steps = steps_for("<think>secret 🦜</think>a b", [size], ends=True)
    for step in steps:
        step.logprobs = [{"id": token} for token in step.ids]
    events = feed(choice_for(hide_thinking=True, ids=True), steps).take_events()
    visible = [*TOKENIZER.script("a b"), END_OF_TURN]
    assert (parts_of(events), ids_of(events)) == ([("text", "a b")], visible)
    assert [entry["id"] for event in events if isinstance(event, Tokens) for entry in event.logprobs] == visible


def test_an_echoed_message_is_text_that_is_not_split():
    choice = feed(choice_for(), [Step(text="<think>Hi"), *steps_for("<think>a</think>b", ends=True)])
    assert parts_of(choice.take_events()) == [("text", "<think>Hi"), ("thinking", "a"), ("text", "b")]


def test_an_engines_own_fields_come_with_the_end_of_their_step_or_of_their_choice():
    step = Step(choice_fields={"a": 1}, delta_fields={"b": 2})
    choice = feed(choice_for(), [step, replace(step, finish=FinishReason.STOP, stop_string="END")])
    ending = ChoiceEnd(0, FinishReason.STOP, "END", {"a": 1})
    assert choice.take_events() == [StepEnd(0, {"a": 1}, {"b": 2}), ending, StepEnd(0, {}, {"b": 2})]


def script_for(format, messages):
    if format == "harmony":
        return "<|end|><|start|>assistant".join(f"{HEADERS[kind]}<|message|>{text}" for kind, text in messages)
    return "\0".join(f"<think>{text}</think>" if kind == "thinking" else text for kind, text in messages)


def joined(messages):
    """Returns the parts that these messages should make. Neighbours of one kind are one part, unless they are calls."""
    parts = []
    for kind, text in messages:
        if kind == "tool_call":
            parts.append((kind, "f" + text))
        elif parts and parts[-1][0] == kind:
            parts[-1] = (kind, parts[-1][1] + text)
        else:
            parts.append((kind, text))
    return parts


@pytest.mark.parametrize(("format", "kinds"), [("think_reopen", ["thinking", "text"]), ("harmony", list(HEADERS))])
def test_parts_start_grow_and_end_in_the_order_in_which_they_were_written(format, kinds):
    for rng in seeded(120, format):
        hide, evidence = rng.random() < 0.3, rng.choice([Evidence.IDS, Evidence.COUNTS, Evidence.TEXT])
        request = request_for(n=2, tools=TOOLS, include_reasoning=not hide, return_token_ids=True)
        output, events, expected, unsent = Output(Plan(request)), {0: [], 1: []}, {}, {}
        for index in events:
            messages = [(rng.choice(kinds), rng.choice(["a", "b c", "🦜"])) for _ in range(rng.randrange(6))]
            expected[index] = joined((kind, text) for kind, text in messages if not (hide and kind == "thinking"))
            unsent[index] = steps_for(script_for(format, messages), any_batches(rng), evidence, ends=True)
            output.begin(index, *start_for(format, evidence))
        while waiting := [index for index in unsent if unsent[index]]:
            index = rng.choice(waiting)
            events[index] += output.collect(feed(output.choices[index], [unsent[index].pop(0)]))

        for index, own in events.items():
            assert parts_of(own) == expected[index]
            pattern = "".join(rf"start {n} \w+;(delta {n} [^;]+;)+end {n};" for n in range(len(expected[index])))
            assert re.fullmatch(pattern + r"finish \w+", ";".join(outline(own)))
            # Only the end of that same step follows the end of a choice.
            assert [type(event) for event in own[-2:]] == [ChoiceEnd, StepEnd]
            assert {getattr(event, "part", event).choice for event in own if not isinstance(event, Started)} == {index}


def test_a_reply_starts_once_and_only_when_there_is_something_to_send():
    output = Output(Plan(request_for(n=2)))
    output.note_prompt(7, None)
    first, second = (output.begin(index, *start_for()) for index in (0, 1))
    assert output.collect(first) == []
    assert output.collect(feed(second, steps_for("<think>"))) == [Started(7, may_think=True), StepEnd(1)]
    assert output.collect(feed(first, steps_for("<think>"))) == [StepEnd(0)]


def test_usage_adds_up_the_choices_and_counts_the_prompt_once():
    output = output_for(Plan(request_for(n=2)))
    output.note_engine_usage(Usage(99, 99, 99, cached_tokens=3, extra={"a": 1}))
    output.note_uncounted(1)
    assert output.usage() == Usage(7, 13, 4, cached_tokens=3, extra={"a": 1})


def test_running_usage_comes_with_each_step():
    output = output_for(Plan(request_for(stream=True, stream_options={"continuous_usage_stats": True})))
    usages = [event.usage for event in output.collect(output.choices[0]) if isinstance(event, StepEnd)]
    assert usages == [Usage(7, 1, 0), Usage(7, 2, 1), Usage(7, 3, 2), Usage(7, 4, 2), Usage(7, 5, 2), Usage(7, 6, 2)]


def test_the_end_of_a_choice_can_wait_until_its_state_is_stored():
    output = output_for(Plan(request_for()), holds_endings=True)
    assert outline(output.collect(output.choices[0]))[-1] == "end 1"
    assert output.open_choice() == 0
    assert output.take_endings() == [ChoiceEnd(0, FinishReason.STOP), StepEnd(0)]
    assert output.take_endings() == []
    assert output_for(Plan(request_for())).open_choice() is None


def test_the_transcript_has_the_answer_without_the_thinking():
    output = output_for(Plan(request_for()), "<think>a</think>b c", transcribed=True)
    output.collect(output.choices[0])
    assert output.transcripts[0].message() == {"content": "b c", "tool_calls": []}
    assert output.transcripts[0].parts(PartKind.THINKING) == []


@pytest.mark.parametrize(("budget", "limit", "expected"), [(None, 50, 37), (20, 50, 20), (40, 50, 37), (None, 5, 0)])
def test_a_reserve_lowers_the_budget_until_it_fits_beside_the_markers(budget, limit, expected):
    output = Output(Plan(request_for(), budget=budget, reserve=10))
    output.allow_for_closing(ClosingSizes(markers=3), None)
    choice = output.begin(0, *start_for())
    output.note_prompt(7, limit)
    assert (choice.gate.rules.limit, output.plan.budget) == (expected, budget)
