"""Markers in odd places, in every format and with every kind of evidence."""

import codecs
import itertools

import pytest

from middleware.events import FinishReason
from middleware.formats.table import MarkerTable, Reading
from middleware.output.choice import Choice
from middleware.output.journal import Journal
from middleware.output.output import Output
from middleware.output.replay import Replay
from middleware.output.stops import StopRules
from middleware.request.model import View
from middleware.request.plan import Plan
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Evidence, Step
from proxy.config import catalogue
from tests.core.support import OPENINGS, any_batches, request_for, resolved, seeded, split_of, steps_of
from tests.support.harness import TOOLS
from tests.support.scripted import Tokenizer

FORMATS = {format.name: format for format in catalogue.built_in() if not format.engine_only}
THINK = FORMATS["think"]
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


class Scripted:
    """A choice that reads scripts as an engine would send them, without sockets."""

    def __init__(self, format=THINK, evidence=Evidence.IDS, *, tools=True, view=None, stops=(), journal=None):
        whole = [tag for tag in format.tags if not any(part in tag and part != tag for part in format.tokens)]
        self.tokenizer, self.token_text = Tokenizer(added=whole), TokenText({})
        self.table = MarkerTable(format, {} if evidence is Evidence.TEXT else self.tokenizer.ids)
        self.stream = StreamTraits(evidence, self.token_text, evidence in (Evidence.IDS, Evidence.ENGINE))
        start = Splitter.new(self.table, reading=Reading(tools))
        self.choice = Choice(0, start, self.stream, view or View(), stops=StopRules(engines=stops), journal=journal)
        self.events, self.ids = [], []

    def read(self, steps):
        for step in steps:
            resolved(self.tokenizer, self.choice.read, step)
        self.events += self.choice.take_events()
        return self

    def say(self, script, size=1):
        """Reads the rest of the output, `size` tokens a step."""
        ids = [*self.tokenizer.script(script), self.tokenizer.ids["<|im_end|>"]]
        self.ids += ids
        return self.read(steps_of(self.tokenizer, ids, [size], self.stream.evidence))

    def say_parsed(self, parts, size):
        """Each part is a script and the field that the engine's parser puts its text in, if any."""
        tokens = [(token, field) for script, field in parts for token in self.tokenizer.script(script)]
        decoder = codecs.getincrementaldecoder("utf-8")()
        self.ids += [token for token, _ in tokens]
        sizes = itertools.cycle(size if isinstance(size, list) else [size])
        while tokens:
            batch, tokens = tokens[: (count := next(sizes))], tokens[count:]
            step = Step(ids=[token for token, _ in batch], tokens=len(batch))
            for token, field in batch:
                if field:
                    setattr(step, field, getattr(step, field) + decoder.decode(self.tokenizer.piece(token)))
            self.read([step])
        return self.read([Step(finish=FinishReason.LENGTH)])

    def cut_after(self, script):
        """Reads `script` and the proxy's own closer, and then begins another leg."""
        ours = StreamTraits(Evidence.IDS, self.token_text, True, printed=set(self.tokenizer.names))
        exact = MarkerTable(self.table.format, self.tokenizer.ids)
        self.choice.attach(ours, exact)
        closer = self.choice.reader.splitter.handover().translate(exact.names)
        for text in (script, closer):
            self.ids += (ids := self.tokenizer.script(text))
            self.read([Step(text=text, ids=ids, tokens=len(ids), cut=text is closer)])
        self.choice.attach(self.stream, self.table)
        return self

    @property
    def split(self):
        return split_of(self.events)

    @property
    def count(self):
        """The count as the proxy settles it at the end."""
        if not self.choice.reader.splitter.exact or self.stream.evidence is Evidence.TEXT:
            self.choice.learn_ids(self.ids)
            resolved(self.tokenizer, self.choice.recount, MarkerTable(self.table.format, self.tokenizer.ids))
        return self.choice.thinking_tokens


def each_way():
    return itertools.product([Evidence.IDS, Evidence.COUNTS, Evidence.TEXT], [1, 2, 3, 100])


def markers_of(format):
    """Returns an opener, a closer, and what a model writes to go from its thinking to its answer."""
    if format.routed:
        closer = format.tool_handover
        return OPENINGS[format.name], closer, format.handover
    return format.start[0], format.end[0], (format.handover or format.end[0]).lstrip("\n")


@every_format
def test_an_opener_before_the_answer_begins_the_thinking_again(format):
    opener, closer, handover = markers_of(format)
    for evidence, size in each_way():
        script = "\0".join([opener, "One", closer, opener, " two", handover, "Yes"])
        output = Scripted(format, evidence).say(script, size)
        assert (output.split, output.count) == (("One two", "Yes"), 2), (evidence, size)


def test_a_second_thought_is_hidden_too_and_a_tag_in_the_answer_is_text():
    output = Scripted(view=View(hide_thinking=True)).say("<think>One</think>\n<think>Two</think>Use <think>x</think>")
    assert (output.split, output.count) == (("", "Use <think>x</think>"), 2)


@every_format
def test_the_closer_that_follows_a_cut_is_dropped(format):
    opener, _, handover = markers_of(format)
    for evidence, size in each_way():
        output = Scripted(format, evidence).cut_after(opener + "One").say(f"two\0\n\0{handover}\0Yes", size)
        thinking, answer = output.split
        assert (thinking, answer.split()) == ("One", ["two", "Yes"]), (evidence, size)


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ("two</think>Use </think>.", "twoUse </think>."),
        ("\n</think>\n\nUse </think>.", "Use </think>."),
        ("Use </\0think>.", "Use </think>."),
        ("Use\n\n\n<think>x</think>.", "Use\n\n\n<think>x</think>."),
    ],
)
@pytest.mark.parametrize("evidence", [Evidence.IDS, Evidence.COUNTS])
def test_other_tags_after_a_cut_are_text(script, answer, evidence):
    assert Scripted(THINK, evidence).cut_after("<think>One").say(script).split == ("One", answer)


def replayed(output, entries):
    """Gives `output` the choice that another proxy arrives at from the journal."""
    other = Output(Plan(request_for(**({"tools": TOOLS} if output.choice.start.reading.tools else {}))))
    output.events = resolved(output.tokenizer, Replay(entries, other, THINK, output.token_text).run)
    output.choice = other.choices[0]
    return output


def test_a_new_owner_knows_of_the_cut():
    journal = Journal(0)
    output = Scripted(journal=journal).cut_after("<think>One")
    assert replayed(output, journal.take()).say("two\n</think>Yes").split == ("One", "two\nYes")


def test_a_journal_of_the_last_release_is_replayed_by_its_rules():
    journal = Journal(0)
    output = Scripted(tools=False, journal=journal).say("<think>One</think><think>Two")
    entries = journal.take()
    assert replayed(output, entries).split == ("OneTwo", "")
    del entries[0]["begin"]["reading"]
    assert replayed(output, entries).split == ("One", "<think>Two")


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.tool_start])
def test_without_tools_a_tool_opener_ends_nothing(name):
    format = FORMATS[name]
    opener, _, handover = markers_of(format)
    for call, (evidence, size) in itertools.product(format.tool_start, each_way()):
        output = Scripted(format, evidence, tools=False).say(f"{opener}No \0{call}\0 here{handover}Yes", size)
        assert output.split == (f"No {call} here", "Yes")
        assert output.count == 3 + len(output.tokenizer.script(call))


OPEN = [("<think>", None), ("One 🦜\n", "thinking")]
PARSED = {
    "second-thought": ([*OPEN, ("</think>", None), ("\n<think>Two</think>\n\nYes", "text")], "One 🦜\nTwo", 6),
    "closer-dropped": (
        [*OPEN, ("</think>", None), ("<think>Two", "text"), ("</think>", None), ("Yes", "text")], "One 🦜\nTwo", 6
    ),
    "swallowed": (
        [*OPEN, ("<tool_call> no" + " 🦜" * 20 + "</think>Yes", None)], "One 🦜\n<tool_call> no" + " 🦜" * 20, 67
    ),
    "mislabelled": ([("<think>One 🦜\n", "text"), ("</think>", None), ("Yes", "text")], "One 🦜", 5),
    "empty": ([("<think>", None), ("</think>", None), ("\n\nYes", "text")], "", 0),
    "no-tools": ([*OPEN, ("<tool_call> no</think>Yes", "text")], "One 🦜\n<tool_call> no", 7),
}  # fmt: skip


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 100])
@pytest.mark.parametrize("case", PARSED)
def test_ids_correct_the_engines_parser(case, size):
    parts, thinking, count = PARSED[case]
    for tools in {False, "<tool_call>" not in thinking}:
        output = Scripted(THINK, Evidence.ENGINE, tools=tools).say_parsed(parts, size)
        assert (output.split, output.count) == ((thinking, "Yes"), count)


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("blank_field", ["text", None], ids=["blanks sent", "blanks withheld"])
def test_a_parser_that_finds_the_second_thought_is_followed_in_any_batching(blank_field, tools):
    """vLLM's parser for GLM withholds the whitespace between two thoughts, until the answer has some text."""

    def thought(text):
        return [("\n", blank_field), ("<think>", None), (text, "thinking"), ("</think>", None)]

    for rng in seeded(300):
        sizes = any_batches(rng)
        parts = [*thought("One."), *thought("Two. Two. Two."), ("\nYes", "text")]
        output = Scripted(THINK, Evidence.ENGINE, tools=tools).say_parsed(parts, sizes)
        assert ("".join(output.split[0].split()), output.split[1].strip()) == ("One.Two.Two.Two.", "Yes"), sizes
        assert output.choice.thinking_tokens == 8, sizes


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize(
    ("lost", "thinking", "count"),
    [
        (" <|tool_call><channel|>Yes", "One <|tool_call>", 3),
        ("<channel|><|channel>thought\n two<channel|>Yes", "One two", 2),
    ],
)
def test_text_that_the_engines_parser_loses_is_taken_from_the_ids(lost, thinking, count, size):
    parts = [("<|channel>thought\n", None), ("One\0 \0 \0 ", "thinking"), (lost, None)]
    output = Scripted(FORMATS["gemma4"], Evidence.ENGINE, tools=False).say_parsed(parts, size)
    assert (output.split[0].split(), output.split[1], output.count) == (thinking.split(), "Yes", count + 3)


@pytest.mark.parametrize("name", ["think", "gemma4", "granite", "plamo3"])
@pytest.mark.parametrize("size", [1, 3, 100])
def test_the_engines_parser_is_corrected_whatever_the_markers_are_made_of(name, size):
    opener, closer, _ = markers_of(FORMATS[name])
    output = Scripted(FORMATS[name], Evidence.ENGINE).cut_after(opener + "One")
    assert output.say_parsed([(f"two\n{closer}Yes", "text")], size).split == ("One", "two\nYes")
    if name != "plamo3":  # its parser is trusted to see an opener of several tokens
        parts = [(opener, None), ("One", "thinking"), (closer, None), (f"{opener} two{closer}Yes", "text")]
        output = Scripted(FORMATS[name], Evidence.ENGINE).say_parsed(parts, size)
        assert (output.split, output.count) == (("One two", "Yes"), 2)


@pytest.mark.parametrize("evidence", [Evidence.IDS, Evidence.ENGINE])
def test_an_opener_inside_a_call_that_the_engine_holds_back_is_not_thinking(evidence):
    thought = [("<think>", None), ("One", "thinking")] if evidence is Evidence.ENGINE else [("<think>One", "text")]
    parts = [*thought, ("</think>", None), ("write a file that holds <think> and more", None)]
    output = Scripted(THINK, evidence).say_parsed(parts, 1)
    assert (output.split, output.count) == (("One", ""), 1)


@pytest.mark.parametrize(
    ("held", "tokens", "real"),
    [
        (" </think> spelled", 4, False),
        ("</think>.", 3, False),
        (" `</think>`", 3, False),
        ("</think>\n\n", 2, True),
        (".\n</think>\n\nYes", 5, True),
        ("</think>🦜", 5, True),
        ("</think>nevada", 3, True),
        ("\n</think>\n\nEiffel", 6, True),
    ],
)
def test_the_count_of_a_held_step_tells_a_spelled_closer(held, tokens, real):
    steps = [Step(text="<think>", tokens=1), Step(text="a", tokens=1), Step(text=held, tokens=tokens)]
    assert Scripted(THINK, Evidence.COUNTS, stops=("</think>never",)).read(steps).choice.reader.thinking != real
    steps[1] = Step(text="a b", tokens=2)  # from an engine that sends several tokens a step, the count proves nothing
    assert not Scripted(THINK, Evidence.COUNTS, stops=("</think>never",)).read(steps).choice.reader.thinking


@pytest.mark.parametrize("name", ["mistral", "gemma4", "harmony"])
def test_thinking_that_interrupts_the_answer_fuses_no_words(name):
    opener, closer, handover = markers_of(FORMATS[name])
    first, interruption = ("<|channel|>final<|message|>", closer + opener) if name == "harmony" else ("", opener)
    for evidence, size in each_way():
        script = f"{first}Before\n{interruption}r{handover}\nAfter"
        assert Scripted(FORMATS[name], evidence).say(script, size).split == ("r", "Before\n\nAfter")
