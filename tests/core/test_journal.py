"""A journal that has been through JSON brings another proxy to the same events and the same state."""

import orjson
import pytest

from middleware.events import FinishReason, PartStart, Tokens, Usage
from middleware.formats.table import StateName
from middleware.output.gate import Cause
from middleware.output.output import Output
from middleware.output.replay import Replay
from middleware.request.plan import Plan
from middleware.split.readers import StreamTraits
from middleware.split.token_text import TokenText
from middleware.steps import CallFragment, Evidence, Step
from tests.core.support import (
    FORMATS,
    OPENINGS,
    TOKENIZER,
    any_batches,
    any_script,
    cut,
    end_at_stop,
    feed,
    ids_of,
    parts_of,
    request_for,
    resolved,
    seeded,
    start_for,
    steps_for,
)
from tests.support.harness import TOOLS

CALL = {"index": 0, "id": "call_1", "function": {"name": "f", "arguments": "{}"}}


class Owner:
    """Stands for the proxy that owns a stream. It keeps the events that its client has, and the stored journal."""

    def __init__(self, plan, format="think"):
        self.format, self.output = format, Output(plan, journaled=True)
        self.events, self.stored = [], []

    def begin(self, evidence=Evidence.IDS, index=0):
        return self.output.begin(index, *start_for(self.format, evidence))

    def send(self):
        """Collects the new events of all the choices, stores their entries, and returns those events."""
        events = [event for choice in self.output.choices.values() for event in self.output.collect(choice)]
        self.events += events
        self.stored += orjson.loads(orjson.dumps(self.output.take_journal()))
        return events

    def taken_over(self):
        """Returns another owner that has replayed the journal, and had to ask for all the text that it needed."""
        self.send()
        heir = Owner(self.output.plan, self.format)
        heir.stored = list(self.stored)
        heir.events = resolved(TOKENIZER, Replay(self.stored, heir.output, FORMATS[self.format], TokenText({})).run)
        return heir

    def state(self):
        """Returns all that two owners must agree on. Parts compare by identity, so the events are given as text."""
        names = ("ids", "tokens", "thinking_tokens", "thought", "phase", "finish", "called", "cuts", "causes")
        choices = [{name: getattr(choice, name) for name in names} for choice in self.output.choices.values()]
        return list(map(repr, self.events)), choices


def close_thinking(choice):
    """Cuts the thinking of a choice whose gate has closed, writes the closer, and begins another leg."""
    choice.note_cause(choice.gate.cause)
    cut(choice)
    closer = choice.reader.splitter.handover().translate(choice.table.names)
    ids = TOKENIZER.script(closer)
    resolved(TOKENIZER, choice.read, Step(text=closer, tokens=len(ids), ids=ids, cut=True))
    resolved(TOKENIZER, choice.attach, choice.traits, choice.table)


def test_the_stored_keys_do_not_change():
    owner = Owner(Plan(request_for(), stops=("END",)), "think_strict")
    start, _ = start_for("think_strict")
    first = StreamTraits(Evidence.IDS, TokenText({}), True, True, unwanted={"</think>"}, printed={4, 3}, vocabulary="v")
    choice = owner.output.begin(2, start, first)
    choice.read(Step(text="<think>", tokens=1, ids=[3], logprobs=[{"token": "<think>"}], delta_fields={"a": 1}))
    choice.note_cause(Cause.BUDGET)
    choice.read(Step(text="</think>", tokens=1, ids=[4], cut=True))
    choice.drop_leg(Cause.FAILOVER)
    choice.expect_repeats(1)
    choice.expect_repeats(2)
    choice.learn_ids([3, 4])
    choice.attach(StreamTraits(Evidence.COUNTS, TokenText({})), start.table, StateName.ANSWER)
    choice.read(Step(text="END", tokens=2))
    choice.end_at_stop(Step(finish=FinishReason.STOP, stop_string="END", choice_fields={"stop_reason": "END"}), 1)
    owner.send()

    atoms = {"<think>": 3, "</think>": 4}
    assert owner.stored == [
        {"choice": 2, "begin": {
            "evidence": "ids", "has_ids": True, "lagging": True, "unwanted": ["</think>"], "printed": [3, 4],
            "vocabulary": "v", "atoms": atoms, "state": "start", "after_marker": False, "opener": 0, "header": "",
            "reading": {"tools": False, "legacy": False},
        }},
        {"choice": 2, "read": {
            "text": "<think>", "tokens": 1, "ids": [3], "logprobs": [{"token": "<think>"}], "delta_fields": {"a": 1},
        }},
        {"choice": 2, "read": {"text": "</think>", "tokens": 1, "ids": [4]}, "cut": True, "causes": ["budget"]},
        {"choice": 2, "ids": [3, 4], "causes": ["failover"], "repeats": 3},
        {"choice": 2, "attach": {
            "evidence": "counts", "has_ids": False, "lagging": False, "unwanted": [], "printed": [], "vocabulary": "",
            "atoms": atoms, "state": "answer",
        }},
        {"choice": 2, "read": {"text": "END", "tokens": 2}},
        {"choice": 2, "stop_string": "END", "stop": {
            "step": {"finish": "stop", "choice_fields": {"stop_reason": "END"}}, "discard": 1,
        }},
    ]  # fmt: skip
    assert owner.taken_over().state() == owner.state()


def test_the_stored_keys_of_what_an_engines_parsers_send_do_not_change():
    owner = Owner(Plan(request_for(tools=TOOLS)))
    choice = owner.begin(Evidence.ENGINE)
    choice.read(Step(thinking="a", tokens=1))
    choice.read(Step(tool_calls=[CallFragment.from_fields(CALL)], tokens=1))
    choice.read(Step(finish=FinishReason("other"), end_of_turn=True, stop_token=7, stop_string="END"))
    heir = owner.taken_over()
    assert owner.stored[1:] == [
        {"choice": 0, "read": {"thinking": "a", "tokens": 1}},
        {"choice": 0, "read": {"tool_calls": [CALL], "tokens": 1}},
        {"choice": 0, "read": {"finish": "other", "end_of_turn": True, "stop_token": 7}, "stop_string": "END"},
    ]
    assert heir.state() == owner.state()


def test_the_stored_names_of_causes_and_evidence_do_not_change():
    assert {cause.value for cause in Cause} >= {"budget", "schema", "no_answer", "failover"}
    assert {evidence.value for evidence in Evidence} >= {"ids", "counts", "text", "engine"}


@pytest.mark.parametrize(
    ("format", "prompt", "script", "parts"),
    [
        pytest.param("think", "<think>", "\na</think>b", [("thinking", "a"), ("text", "b")], id="after-a-marker"),
        pytest.param("harmony", "<|channel|>analysis", "<|message|>a", [("thinking", "a")], id="inside-a-header"),
    ],
)
def test_a_replay_begins_where_the_prompt_left_the_model(format, prompt, script, parts):
    owner, (splitter, traits) = Owner(Plan(request_for()), format), start_for(format)
    splitter.push(splitter.table.mark(prompt), 0, [])
    feed(owner.output.begin(0, splitter.for_output(), traits), steps_for(script, ends=True))
    assert parts_of(owner.taken_over().events) == parts


@pytest.mark.parametrize(
    ("reading", "parts"),
    [
        ({"tools": True, "legacy": False}, [("thinking", "ab"), ("text", "<tool_call>")]),
        ({"tools": False, "legacy": False}, [("thinking", "ab<tool_call>")]),
        (None, [("thinking", "a"), ("text", "<think>b<tool_call>")]),
    ],
    ids=["tools", "no-tools", "not-recorded"],
)
def test_a_replay_reads_by_the_rules_that_the_journal_was_written_under(reading, parts):
    owner = Owner(Plan(request_for(tools=TOOLS)))
    feed(owner.begin(), steps_for("<think>a</think><think>b<tool_call>", ends=True))
    owner.send()
    del owner.stored[0]["begin"]["reading"]
    if reading:
        owner.stored[0]["begin"]["reading"] = reading
    assert parts_of(owner.taken_over().events) == parts


def test_the_token_that_ends_the_turn_is_not_replayed_as_thinking():
    owner = Owner(Plan(request_for()))
    feed(owner.begin(), steps_for("<think>a b", ends=True))
    assert owner.taken_over().output.usage() == Usage(completion_tokens=4, reasoning_tokens=2)


def test_a_call_keeps_the_id_that_the_proxy_made_up():
    owner = Owner(Plan(request_for(tools=TOOLS)), "harmony")
    feed(owner.begin(), steps_for(" to=functions.f<|message|>{}", [99]))
    heir = owner.taken_over()
    [sent], [replayed] = ([e.part.call_id for e in each.events if isinstance(e, PartStart)] for each in (owner, heir))
    assert [sent] == [replayed] == owner.stored[1]["calls"]


def test_the_causes_of_legs_and_the_count_of_cuts_survive_two_takeovers():
    owner = Owner(Plan(request_for(), budget=2))
    close_thinking(feed(owner.begin(), steps_for("<think>a b c")))
    heir = owner.taken_over()
    choice = heir.output.choices[0]
    choice.drop_leg(Cause.FAILOVER)
    choice.attach(choice.traits, choice.table)

    choice = heir.taken_over().output.choices[0]
    assert (choice.causes, choice.cuts) == ([Cause.BUDGET, Cause.FAILOVER], 1)
    # The heir also knows that the closer was the proxy's, so it drops the model's own.
    assert parts_of(feed(choice, steps_for("So</think> yes")).take_events()) == [("text", "So yes")]


def test_notes_apply_once_when_a_replay_has_to_wait_for_text():
    owner = Owner(Plan(request_for()))
    choice = feed(owner.begin(), steps_for("<think>a"))
    choice.note_cause(Cause.FAILOVER)
    [step] = steps_for(" b</think> c", [99])
    step.text = " b c"  # only the text of the ids can show where the closer was
    feed(choice, [step])
    assert owner.taken_over().output.choices[0].causes == [Cause.FAILOVER]


@pytest.mark.parametrize("repeated", [0, 1, 2])
def test_ids_and_logprobs_that_a_leg_repeats_are_not_sent_again_after_a_takeover(repeated):
    steps = steps_for("a b c d")
    for step in steps:
        step.logprobs = [{"token": step.text}]
    owner = Owner(Plan(request_for(return_token_ids=True)))
    choice = feed(owner.begin(), steps[:3])
    choice.learn_ids(choice.ids[:1])
    choice.expect_repeats(2)
    choice.attach(choice.traits, choice.table)
    feed(choice, steps[1 : 1 + repeated])

    events = feed(owner.taken_over().output.choices[0], steps[1 + repeated :]).take_events()
    assert ids_of(events) == TOKENIZER.script(" d")
    assert [entry for event in events if isinstance(event, Tokens) for entry in event.logprobs] == [{"token": " d"}]


def test_steps_that_the_gate_holds_are_not_stored():
    owner = Owner(Plan(request_for(), budget=6))
    feed(owner.begin(), steps_for("<think>a b c d"))
    assert parts_of(owner.taken_over().events) == [("thinking", "a b")]


def test_each_entry_goes_to_its_own_choice():
    owner = Owner(Plan(request_for(n=2)))
    choices = [owner.begin(index=index) for index in (0, 1)]
    for steps in zip(steps_for("<think>a b"), steps_for("c d e"), strict=True):
        for choice, step in zip(choices, steps, strict=True):
            feed(choice, [step])
        owner.send()
    heir = owner.taken_over()
    assert parts_of(heir.events) == [("text", "c d e"), ("thinking", "a b")]
    assert heir.state() == owner.state()


def test_a_replay_stores_nothing_again():
    owner = Owner(Plan(request_for()))
    feed(owner.begin(), steps_for("<think>a"))
    heir = owner.taken_over()
    assert (heir.send(), heir.stored) == ([], owner.stored)


def test_a_replay_passes_over_keys_that_a_later_release_may_add():
    owner = Owner(Plan(request_for()))
    feed(owner.begin(), steps_for("<think>a</think>b", ends=True))
    owner.send()
    owner.stored = [{**entry, "novelty": 1} for entry in owner.stored]
    assert parts_of(owner.taken_over().events) == [("thinking", "a"), ("text", "b")]


@pytest.mark.parametrize("format", ["think", "think_reopen", "harmony"])
def test_a_takeover_at_any_step_gives_the_same_reply(format):
    markers = [marker for marker in FORMATS[format].markers if marker in TOKENIZER.ids]
    pieces = [*markers, *markers, "a", " b", " b c d", "\n", "🦜", "E", "ND", "analysis", "final"]
    for rng in seeded(80, format):
        evidence = rng.choice([Evidence.IDS, Evidence.IDS, Evidence.COUNTS, Evidence.TEXT])
        script, batches = OPENINGS.get(format, "<think>") + any_script(rng, pieces), any_batches(rng)
        fields = {"return_token_ids": True, "include_reasoning": rng.random() < 0.7, "tools": rng.choice([[], TOOLS])}
        budget = rng.choice([None, 3]) if evidence is Evidence.IDS else None
        owner = Owner(Plan(request_for(**fields), budget=budget, stops=rng.choice([(), ("END", "c")])), format)
        steps = steps_for(script, batches, evidence, ends=True)
        at, case = rng.randrange(len(steps)), (script, batches, evidence, owner.output.plan)

        choice = end_at_stop(feed(owner.begin(evidence), steps[:at]))
        if choice.gate.cause and not choice.finish:
            close_thinking(choice)
        heir = owner.taken_over()
        assert heir.state() == owner.state(), (at, case)

        # What a reader or a stop string was holding back shows only in the events that follow.
        rest = [*choice.gate.held, *steps[at:]]
        for each in (owner, heir):
            choice = each.output.choices[0]
            for step in rest:
                if not end_at_stop(choice).finish:
                    resolved(TOKENIZER, choice.read, step)
            each.send()
        assert heir.state() == owner.state(), (at, case)
