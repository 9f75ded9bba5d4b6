"""Markers in odd places, and how the proxy closes the thinking at a cut."""

import codecs
import itertools

import pytest

from middleware.formats.table import MarkerTable, Reading
from middleware.output.choice import Choice
from middleware.output.journal import Journal, JournaledChoice, Replay
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import NeedsText, TokenText
from middleware.steps import Evidence, Step
from proxy.config import catalogue
from tests.contract.test_failover import pair
from tests.core.test_batching import OPENINGS, steps_of
from tests.support.harness import OFF, SCHEMA, TOOLS, scripted
from tests.support.scripted import Tokenizer
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT, harmony_model

FORMATS = {format.name: format for format in catalogue.built_in() if not format.engine_only}
THINK = FORMATS["think"]
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


class Output:
    """A choice that reads scripts as an engine would send them, without sockets."""

    def __init__(self, format=THINK, evidence=Evidence.IDS, *, tools=True, view=None, stops=(), journal=None):
        whole = [tag for tag in format.tags if not any(part in tag and part != tag for part in format.tokens)]
        self.tokenizer, self.token_text = Tokenizer(added=whole), TokenText({})
        self.table = MarkerTable(format, {} if evidence is Evidence.TEXT else self.tokenizer.ids)
        self.stream = StreamTraits(evidence, self.token_text, evidence in (Evidence.IDS, Evidence.ENGINE))
        options = 0, Splitter.new(self.table, reading=Reading(tools)), self.stream, view or View(), None, 0, stops
        self.choice = JournaledChoice(journal, *options) if journal else Choice(*options)
        self.deltas, self.ids = [], []

    def resolve(self, call, *arguments):
        while True:
            try:
                return call(*arguments)
            except NeedsText as need:
                for run in need.runs:
                    self.token_text.record(run, self.tokenizer.decode(run))

    def read(self, steps):
        for step in steps:
            self.deltas += self.resolve(self.choice.read, step)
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
        for at in range(0, len(tokens), size):
            step = Step(ids=[token for token, _ in tokens[at : at + size]], tokens=len(tokens[at : at + size]))
            for token, field in tokens[at : at + size]:
                if field:
                    setattr(step, field, getattr(step, field) + decoder.decode(self.tokenizer.piece(token)))
            self.read([step])
        return self.read([Step(finish="length")])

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
        return tuple("".join(delta.text for delta in self.deltas if delta.thinking == side) for side in (True, False))

    @property
    def count(self):
        """The count as the proxy settles it at the end."""
        if not self.choice.reader.splitter.exact or self.stream.evidence is Evidence.TEXT:
            self.choice.learn_ids(self.ids)
            self.resolve(self.choice.recount, MarkerTable(self.table.format, self.tokenizer.ids))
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
        output = Output(format, evidence).say(script, size)
        assert (output.split, output.count) == (("One two", "Yes"), 2), (evidence, size)


def test_a_second_thought_is_hidden_too_and_a_tag_in_the_answer_is_text():
    output = Output(view=View(hide_thinking=True)).say("<think>One</think>\n<think>Two</think>Use <think>x</think>")
    assert (output.split, output.count) == (("", "Use <think>x</think>"), 2)


@every_format
def test_the_closer_that_follows_a_cut_is_dropped(format):
    opener, _, handover = markers_of(format)
    for evidence, size in each_way():
        output = Output(format, evidence).cut_after(opener + "One").say(f"two\0\n\0{handover}\0Yes", size)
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
    assert Output(THINK, evidence).cut_after("<think>One").say(script).split == ("One", answer)


def replayed(output, entries):
    """Gives `output` the choice that another proxy arrives at from the journal."""

    def begin(index, start, stream):
        output.choice = Choice(index, start, stream, View())
        return output.choice

    output.deltas.clear()
    replay = Replay(entries, THINK, output.token_text, begin, lambda _, deltas: output.deltas.extend(deltas))
    output.resolve(replay.run)
    return output


def test_a_new_owner_knows_of_the_cut():
    journal = Journal()
    output = Output(journal=journal).cut_after("<think>One")
    assert replayed(output, journal.entries).say("two\n</think>Yes").split == ("One", "two\nYes")


def test_a_journal_of_the_last_release_is_replayed_by_its_rules():
    journal = Journal()
    output = Output(tools=False, journal=journal).say("<think>One</think><think>Two")
    assert replayed(output, journal.entries).split == ("OneTwo", "")
    del journal.entries[0]["begin"]["reading"]
    assert replayed(output, journal.entries).split == ("One", "<think>Two")


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.tool_start])
def test_without_tools_a_tool_opener_ends_nothing(name):
    format = FORMATS[name]
    opener, _, handover = markers_of(format)
    for call, (evidence, size) in itertools.product(format.tool_start, each_way()):
        output = Output(format, evidence, tools=False).say(f"{opener}No \0{call}\0 here{handover}Yes", size)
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
        output = Output(THINK, Evidence.ENGINE, tools=tools).say_parsed(parts, size)
        assert (output.split, output.count) == ((thinking, "Yes"), count)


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
    output = Output(FORMATS["gemma4"], Evidence.ENGINE, tools=False).say_parsed(parts, size)
    assert (output.split[0].split(), output.split[1], output.count) == (thinking.split(), "Yes", count + 3)


@pytest.mark.parametrize("name", ["think", "gemma4", "granite", "plamo3"])
@pytest.mark.parametrize("size", [1, 3, 100])
def test_the_engines_parser_is_corrected_whatever_the_markers_are_made_of(name, size):
    opener, closer, _ = markers_of(FORMATS[name])
    output = Output(FORMATS[name], Evidence.ENGINE).cut_after(opener + "One")
    assert output.say_parsed([(f"two\n{closer}Yes", "text")], size).split == ("One", "two\nYes")
    if name != "plamo3":  # its parser is trusted to see an opener of several tokens
        parts = [(opener, None), ("One", "thinking"), (closer, None), (f"{opener} two{closer}Yes", "text")]
        output = Output(FORMATS[name], Evidence.ENGINE).say_parsed(parts, size)
        assert (output.split, output.count) == (("One two", "Yes"), 2)


@pytest.mark.parametrize("evidence", [Evidence.IDS, Evidence.ENGINE])
def test_an_opener_inside_a_call_that_the_engine_holds_back_is_not_thinking(evidence):
    thought = [("<think>", None), ("One", "thinking")] if evidence is Evidence.ENGINE else [("<think>One", "text")]
    parts = [*thought, ("</think>", None), ("write a file that holds <think> and more", None)]
    output = Output(THINK, evidence).say_parsed(parts, 1)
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
    assert Output(THINK, Evidence.COUNTS, stops=["</think>never"]).read(steps).choice.reader.thinking != real
    steps[1] = Step(text="a b", tokens=2)  # from an engine that sends several tokens a step, the count proves nothing
    assert not Output(THINK, Evidence.COUNTS, stops=["</think>never"]).read(steps).choice.reader.thinking


@pytest.mark.parametrize("name", ["mistral", "gemma4", "harmony"])
def test_thinking_that_interrupts_the_answer_fuses_no_words(name):
    opener, closer, handover = markers_of(FORMATS[name])
    first, interruption = ("<|channel|>final<|message|>", closer + opener) if name == "harmony" else ("", opener)
    for evidence, size in each_way():
        script = f"{first}Before\n{interruption}r{handover}\nAfter"
        assert Output(FORMATS[name], evidence).say(script, size).split == ("r", "Before\n\nAfter")


async def thinking_of(client, thought, answer="Yes.", **fields):
    await client.chat()
    client.engine.model.reply = lambda prompt, _: answer if "</think>" in prompt else f"<think>{thought}</think>Yes."
    return await client.both(**fields)


@pytest.mark.parametrize("options", [{}, {"step": 7}, {"reasoning_parser": True}], ids=["plain", "batched", "parser"])
async def test_a_cut_closes_as_the_template_does(dialect, options):
    async with scripted(dialect, **options) as client:
        reply = await thinking_of(client, "a b c d e f. g h i j k l", " e.\n</think>\n\nYes.", thinking_budget=5)
        assert client.engine.generations[-1].prompt.endswith("<think>a b c d\n</think>\n\n")
        assert (reply.split, reply.reasoning_tokens) == (("a b c d", " e.\n\nYes."), 5)

        reply = await thinking_of(client, " a" * 99, "One two three four", max_tokens=20, answer_reserve=5)
        assert (reply.content, reply.finish, reply.usage["completion_tokens"]) == ("One two three four", "stop", 20)

        for ending, count in [(".", 282), ("\n\n", 281)]:
            kept = " a" * 274 + ". So it is all a" + ending
            reply = await thinking_of(client, kept + "\0 Then 3.14" + " b" * 99, thinking_budget=300)
            assert (reply.split, reply.reasoning_tokens) == ((kept.rstrip("\n"), "Yes."), count)
        assert (await thinking_of(client, " a" * 250 + "." + " b" * 99, thinking_budget=300)).reasoning_tokens == 300

        client.engine.generations.clear()
        reply = await thinking_of(client, " a." * 145, thinking_budget=300)
        assert (reply.reasoning_tokens, len(client.engine.generations)) == (290, 3)


async def test_nothing_is_added_to_the_models_own_closer_before_a_schema(dialect):
    async with scripted(dialect) as client:
        reply = await thinking_of(client, "a b", '{"answer": 1}', response_format=SCHEMA)
        assert client.engine.generations[-1].prompt.endswith("<think>a b</think>")
        assert (reply.split, reply.reasoning_tokens) == (("a b", '{"answer": 1}'), 2)


@pytest.mark.parametrize("parser", [False, True])
async def test_a_budget_holds_for_a_second_thought(dialect, parser):
    again = "<think>a b c d e f g h</think>No."
    async with scripted(dialect, reasoning_parser=parser) as client:
        await client.chat()
        client.engine.model.reply = lambda prompt, _: "Yes." if "a b" in prompt else again
        reply = await client.both(thinking_budget=3, **OFF)
        assert (reply.thinking[:3], reply.content, reply.reasoning_tokens) == ("a b", "Yes.", 3)

        client.engine.model.reply = lambda prompt, _: "Yes." if prompt.count("</think>") > 1 else again
        reply = await client.both(thinking_budget=3)
        assert (reply.thinking[:3], reply.content, reply.reasoning_tokens) == ("a b", "Yes.", 3)


async def test_a_stop_string_that_holds_the_closer_does_not_make_a_spelled_one_real(dialect):
    async with scripted(dialect) as client:
        reply = await thinking_of(client, "It is </\0think> spelled", stop=["</think>never"])
        assert (reply.split, reply.reasoning_tokens) == (("It is </think> spelled", "Yes."), 6)


@pytest.mark.parametrize("step", [2, 5, 100])
async def test_final_ids_tell_a_spelled_closer_in_a_whole_reply(step):
    async with scripted("sglang", step=step) as client:
        await client.chat()
        client.engine.model.reply = "<think>It is 🦜 </\0think> spelled\n</think>\n\nYes </\0think>."
        reply = await client.chat(stop=["</think>never"], n=2)
        assert [(said.thinking, said.content) for said in reply.choices.values()] == [
            ("It is 🦜 </think> spelled", "Yes </think>.")
        ] * 2
        assert (reply.reasoning_tokens, reply.estimated) == (20, False)


async def test_a_cut_that_came_too_early_does_not_rule_out_the_call(log):
    def reply(prompt, _):
        if ANALYSIS not in prompt:  # a header in the middle of a step is counted as thinking
            return f"{ANALYSIS}a b{NEXT}{ANALYSIS}" + " a" * 40
        return CALL if prompt.endswith(NEXT) else " a" * 40

    options = {"reasoning_parser": "harmony", "tool_parser": True, "step": [4, 10, *[1] * 60]}
    async with scripted("vllm", harmony_model(), **options) as client:
        await client.chat()
        client.engine.model.reply = reply
        result = await client.chat(tools=TOOLS, thinking_budget=20)
        assert (result.finish, result.reasoning_tokens, log[-1]["legs"]) == ("tool_calls", 20, 3)


@pytest.mark.parametrize("dialects", [["vllm", "sglang"], ["sglang", "vllm"]], ids="-".join)
async def test_the_closer_that_follows_a_cut_is_dropped_after_a_failover(dialects, log):
    def reply(prompt, _):
        if "</think>" not in prompt:
            return "<think>" + " a" * 40
        client.engine.fail_after = 2, "error"
        return "b c d e\n</think>\n\nYes.".removeprefix(prompt.rpartition("</think>\n\n")[2])

    async with pair(dialects) as client:
        client.engine.model.reply = client.spare.model.reply = reply
        result = await client.chat(stream=True, thinking_budget=3)
        assert (result.split, log[-1]["leg_causes"]) == ((" a a", "b c d e\n\nYes."), "budget,failover")
