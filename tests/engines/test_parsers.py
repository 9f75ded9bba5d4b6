"""Compares the catalogue's split with each engine's own parser classes, on the same whole outputs.

The markers here are written out again rather than read from the catalogue, so a typo there shows.
"""

import json
import os
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from middleware.formats.table import MarkerTable, any_of
from middleware.split.splitter import Splitter
from middleware.split.start import continue_with
from middleware.steps import Channel
from proxy.config import catalogue
from tests.engines.rig import ENGINES, engine_python

WORKER = Path(__file__).with_name("parser_worker.py")
CATALOGUE = catalogue.built_in()
FORMAT_OF = {name: format for format in CATALOGUE for name in (format.name, *format.aliases)}
METADATA_DRIVEN = {"vllm": "hf", "sglang": "response_template"}

THOUGHT, ANSWER, CALL = "Two and two.", "It is four.", '{"name": "add"}'


class Split(NamedTuple):
    thinking: str = ""
    content: str = ""
    calls: tuple = ()


class Case(NamedTuple):
    output: str
    ours: Split


@dataclass(frozen=True)
class Delimited:
    start: str = "<think>"
    end: str = "</think>"
    tool: str = "<tool_call>"
    tool_ends: bool = True
    wrapper: tuple = ("", "")
    reopens: bool = False
    opened: bool = True  # by the prompt
    pieces: tuple | None = None  # the vocabulary, if it is not one token for each marker
    more: tuple = ()  # other tokens that a parser looks up
    gap: str = "\n"

    @property
    def tokens(self):
        whole = (self.start, self.end, self.tool, *filter(None, self.wrapper))
        return (*(whole if self.pieces is None else self.pieces), *self.more)

    @property
    def prompt(self):
        return self.start if self.opened else ""

    @property
    def cases(self):
        gap, (wrap, unwrap) = self.gap, self.wrapper
        thought = ("" if self.opened else self.start + gap) + THOUGHT
        closed = thought + gap + self.end + gap
        call, again = self.tool + CALL, f"{self.start}Or five.{self.end}"
        cases = {
            "typical": Case(closed + ANSWER, Split(THOUGHT, ANSWER)),
            "cut": Case(thought, Split(THOUGHT)),
            "call": Case(closed + call, Split(THOUGHT, call)),
            "call_in_thinking": Case(thought + call, Split(THOUGHT, call) if self.tool_ends else Split(THOUGHT + call)),
        }
        if wrap:
            cases["unwrapped"] = cases["typical"]
            cases["typical"] = Case(closed + wrap + gap + ANSWER + gap + unwrap, Split(THOUGHT, ANSWER))
            cases["cut_answer"] = Case(closed + wrap + gap + ANSWER, Split(THOUGHT, ANSWER))
        else:
            twice = Split(THOUGHT + "Or five.", ANSWER + "No.")
            rest = ANSWER + again + "No."
            cases["second_block"] = Case(thought + self.end + rest, twice if self.reopens else Split(THOUGHT, rest))
        return cases


@dataclass(frozen=True)
class Routed:
    tokens: tuple
    prompt: str
    thinking: str
    answer: str
    next: str
    others: dict
    opened: bool = False

    @property
    def cases(self):
        thought = self.thinking + THOUGHT
        answer = self.next + self.answer + ANSWER
        return {
            "typical": Case(thought + answer, Split(THOUGHT, ANSWER)),
            "cut": Case(thought, Split(THOUGHT)),
            "no_thinking": Case(self.answer + ANSWER, Split("", ANSWER)),
            "second_block": Case(
                thought + self.next + self.thinking + "Or five." + answer, Split(THOUGHT + "Or five.", ANSWER)
            ),
            **{name: Case(thought + rest, ours) for name, (rest, ours) in self.others.items()},
        }


THINK = Delimited(more=("</tool_call>",))
STRICT = replace(THINK, tool_ends=False)
REOPEN = replace(THINK, reopens=True)
DSML = replace(REOPEN, pieces=("<think>", "</think>", "｜DSML｜"), more=())
HUNYUAN = Delimited("<think:opensource>", "</think:opensource>", "<tool_calls:opensource>")
COHERE = Delimited("<|START_THINKING|>", "<|END_THINKING|>", "<|START_ACTION|>", gap="")

NEXT = "<|end|><|start|>assistant"
ARGUMENTS = '{"a": 2}'
ADD = Split(THOUGHT, "", (("add", ARGUMENTS),))
HARMONY = Routed(
    tokens=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"),
    prompt="<|start|>assistant",
    thinking="<|channel|>analysis<|message|>",
    answer="<|channel|>final<|message|>",
    next=NEXT,
    others={
        "preamble": (f"{NEXT}<|channel|>commentary<|message|>{ANSWER}<|end|>", Split(THOUGHT, ANSWER)),
        "constrained": (
            f"{NEXT}<|channel|>final <|constrain|>json<|message|>{ARGUMENTS}<|return|>",
            Split(THOUGHT, ARGUMENTS),
        ),
        "call": (
            f"{NEXT}<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            ADD,
        ),
        "call_recipient_first": (
            f"{NEXT} to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
            ADD,
        ),
        "call_glued": (
            f"{NEXT}<|channel|>commentary to=functions.add<|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            ADD,
        ),
        "call_built_in": (
            f"{NEXT}<|channel|>analysis to=python code<|message|>2+2<|call|>",
            Split(THOUGHT, "", (("python", "2+2"),)),
        ),
        "no_header_end": (f"{NEXT}<|channel|>final {ANSWER}<|return|>", Split(THOUGHT, ANSWER)),
    },
)
BEAM_CALL = '<rfl:parameter name="a">\n2\n</rfl:parameter>'
BEAM = replace(
    HARMONY,
    others={
        "call": (
            f"{NEXT} to=add<|channel|>analysis <|constrain|>xml<|message|>{BEAM_CALL}<|call|>",
            Split(THOUGHT, "", (("add", BEAM_CALL),)),
        )
    },
)
MUSE_CALL = '<atem:function_calls><atem:invoke name="add"></atem:invoke></atem:function_calls>'
MUSE = Routed(
    tokens=("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
    prompt="<|start|>assistant",
    thinking=" to=self<|message|>",
    answer=" to=user<|message|>",
    next="<|eom|><|start|>assistant",
    others={
        "call": (f"<|eom|><|start|>assistant to=add<|message|>{MUSE_CALL}", Split(THOUGHT, MUSE_CALL)),
        "no_recipient": (f"<|eom|><|start|>assistant<|message|>{ANSWER}", Split(THOUGHT, ANSWER)),
        "no_message_end": (f"<|start|>assistant to=user<|message|>{ANSWER}", Split(THOUGHT, ANSWER)),
        "bare_header": (f"to=user<|message|>{ANSWER}", Split(THOUGHT, ANSWER)),
    },
)
INKLING = Routed(
    tokens=(
        "<|message_model|>",
        "<|content_thinking|>",
        "<|content_text|>",
        "<|content_invoke_tool_json|>",
        "<|end_message|>",
        "<|content_model_end_sampling|>",
    ),
    prompt="<|message_model|>",
    thinking="<|content_thinking|>",
    answer="<|content_text|>",
    next="<|end_message|><|message_model|>",
    others={
        "call": (
            f"<|end_message|><|message_model|>add<|content_invoke_tool_json|>{CALL}<|end_message|>",
            Split(THOUGHT, CALL),
        )
    },
)

# (vLLM's parsers, SGLang's parsers, what the model writes)
FAMILIES = [
    ("deepseek_r1 step3 holo2", "deepseek-r1 step3 gigachat35 gigachat4 iquest_q1 qwen4", STRICT),
    ("olmo3", "", replace(STRICT, pieces=(), more=("Ġ</", "</", "think"))),
    ("qwen3 mimo minicpmv", "qwen3 qwen3-thinking mimo dots interns1 nanbeige flint xing4_0", THINK),
    ("nemotron_v3 granite_thinking_parser", "nemotron_3 granite_thinking_parser", THINK),
    ("step3p5 step5 deepseek_v3", "step3p5 step5 deepseek-v3", THINK),
    ("poolside_v1", "poolside_v1", replace(THINK, more=("<assistant>",))),
    (
        "minimax_m2 minimax_m2_append_think",
        "minimax minimax-append-think",
        Delimited(tool="<minimax:tool_call>"),
    ),
    ("zaya", "", Delimited(tool="<zyphra_tool_call>")),
    ("kimi_k2", "kimi_k2", Delimited(tool="<|tool_calls_section_begin|>")),
    ("glm45 glm47 ling3", "glm45 ling3", REOPEN),
    ("deepseek_v4", "deepseek-v4", replace(DSML, tool="<｜DSML｜tool_calls>")),
    ("deepseek_v41", "deepseek-v41", replace(DSML, tool="<｜DSML｜ calls>")),
    ("ripple", "", Delimited(reopens=True, opened=False, pieces=())),
    ("ernie45", "", replace(THINK, wrapper=("<response>", "</response>"))),
    (
        "hunyuan_a13b",
        "",
        Delimited(wrapper=("<answer>", "</answer>"), opened=False, pieces=()),
    ),
    ("hy_v3 hy_v4", "hunyuan", HUNYUAN),
    ("seed_oss", "", Delimited("<seed:think>", "</seed:think>", "<seed:tool_call>")),
    ("minimax_m3", "minimax-m3", Delimited("<mm:think>", "</mm:think>", tool_ends=False, opened=False)),
    ("", "ernie55", Delimited("<ernie:think>", "</ernie:think>", "<ernie:tool_call>")),
    ("", "kimi", Delimited("◁think▷", "◁/think▷", tool_ends=False, opened=False, pieces=())),
    ("k2_horizon", "k2_horizon", Delimited("<ifm|think>", "</ifm|think>", "<ifm|tool_calls>")),
    ("mistral", "mistral", Delimited("[THINK]", "[/THINK]", "[TOOL_CALLS]", reopens=True, opened=False)),
    (
        "gemma4",
        "gemma4",
        Delimited(
            "<|channel>thought\n",
            "<channel|>",
            "<|tool_call>",
            reopens=True,
            opened=False,
            pieces=("<|channel>", "<channel|>", "<|tool_call>"),
        ),
    ),
    (
        "",
        "apertus2509",
        Delimited(
            "<|inner_prefix|>",
            "<|inner_suffix|>",
            "<|tools_prefix|>[",
            reopens=True,
            opened=False,
            pieces=("<|inner_prefix|>", "<|inner_suffix|>", "<|tools_prefix|>"),
        ),
    ),
    (
        "plamo3",
        "",
        Delimited(
            "<|plamo:begin_think:plamo|>",
            "<|plamo:end_think:plamo|>",
            "<|plamo:begin_tool_requests:plamo|>",
            reopens=True,
            pieces=("<|plamo:begin_", "<|plamo:end_", ":plamo|>", "<|plamo:tag|>"),
        ),
    ),
    ("", "ergo", Delimited("<ctrl1>", "<ctrl2>", tool_ends=False, reopens=True)),
    ("cohere_command3", "", replace(COHERE, wrapper=("<|START_RESPONSE|>", "<|END_RESPONSE|>"))),
    ("cohere_command4", "cohere_command4", replace(COHERE, wrapper=("<|START_TEXT|>", "<|END_TEXT|>"))),
    (
        "kimi_k3",
        "kimi_k3",
        Delimited(
            "<|open|>think<|sep|>",
            "<|close|>think<|sep|>",
            "<|open|>tools<|sep|>",
            wrapper=("<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"),
            pieces=("<|open|>", "<|close|>", "<|sep|>"),
            gap="",
        ),
    ),
    (
        "granite",
        "",
        Delimited("Here is my thought process:", "Here's my response:", tool_ends=False, opened=False, pieces=()),
    ),
    ("openai_gptoss", "gpt-oss", HARMONY),
    ("beam", "beam", BEAM),
    ("muse musespark muse_glimmer", "muse", MUSE),
    ("inkling", "inkling", INKLING),
]
SAMPLES = {
    (engine, parser): sample
    for vllm, sglang, sample in FAMILIES
    for engine, parsers in (("vllm", vllm), ("sglang", sglang))
    for parser in parsers.split()
}

# Parsers that cannot be built here, each with the reason and a word of the error that it gives.
UNBUILT = {
    ("vllm", "cohere_command3"): ("It needs the optional cohere_melody package.", "cohere_melody"),
    ("vllm", "cohere_command4"): ("It needs the optional cohere_melody package.", "cohere_melody"),
    ("vllm", "beam"): ("It reads its grammar from the checkpoint's tokenizer settings.", "response_template"),
}

# (reason, cases, vLLM's parsers, SGLang's parsers)
DIFFERENCES = [
    (
        "These parsers split nothing on purpose: they put <think> in front of the content.",
        "typical cut call call_in_thinking second_block",
        "minimax_m2_append_think",
        "minimax-append-think",
    ),
    (
        "The engine turns unclosed thinking into content, which a stream could do only by buffering it.",
        "cut",
        "granite hunyuan_a13b olmo3",
        "ling3 xing4_0",
    ),
    (
        "No closer comes here either, so vLLM makes it all content.",
        "call_in_thinking",
        "granite hunyuan_a13b olmo3",
        "",
    ),
    (
        "A tool opener ends the thinking for us if it does in either engine.",
        "call_in_thinking",
        "deepseek_v3 hy_v3 hy_v4 kimi_k3 poolside_v1 step5",
        "deepseek-v4 deepseek-v41 gemma4 minimax mistral step3p5",
    ),
    (
        "After the closer, tags are text. vLLM drops all that came before an opener in the answer.",
        "second_block",
        "deepseek_r1 deepseek_v3 holo2 hy_v3 hy_v4 poolside_v1 step5",
        "",
    ),
    (
        "After the closer, tags are text. vLLM drops a closer from the answer.",
        "second_block",
        "granite_thinking_parser kimi_k2 mimo minicpmv minimax_m2 nemotron_v3 qwen3 seed_oss step3p5 zaya",
        "",
    ),
    (
        "Thinking may re-open for us if it does in either engine.",
        "second_block",
        "",
        "deepseek-v4 deepseek-v41 gemma4 glm45 ling3",
    ),
    ("SGLang re-opens on Ergo's ids, outside this class, which sees only text.", "second_block", "", "ergo"),
    ("vLLM removes the label from the first block only.", "second_block", "gemma4", ""),
    (
        "The engine puts a newline between two messages. We add no text that the model did not write.",
        "second_block",
        "muse_glimmer openai_gptoss",
        "muse",
    ),
    (
        "The answer's wrapper is optional. Without it vLLM splits nothing.",
        "unwrapped call",
        "hunyuan_a13b",
        "",
    ),
    (
        "The answer's wrapper is optional. Without it SGLang drops the answer.",
        "unwrapped",
        "",
        "cohere_command4",
    ),
    ("vLLM leaves the wrapper's opener in an answer that was cut short.", "cut_answer", "ernie45", ""),
    (
        "We make the tool call. SGLang leaves the raw message for its tool parser.",
        "call call_built_in call_glued call_recipient_first",
        "",
        "gpt-oss",
    ),
    ("We make the tool call, with its XML. SGLang leaves the raw message.", "call", "", "beam"),
    (
        "Any recipient makes a call. vLLM takes a built-in tool's message for thinking.",
        "call_built_in",
        "openai_gptoss",
        "",
    ),
    (
        "We keep the text of a message with no <|message|>. The engines lose it.",
        "no_header_end",
        "openai_gptoss",
        "gpt-oss",
    ),
    (
        "Markers are never content. The engines keep a call's markers for their tool parsers.",
        "call",
        "inkling muse muse_glimmer musespark",
        "inkling muse",
    ),
    (
        "With no recipient we follow SGLang, so that an answer is never hidden or dropped.",
        "no_recipient",
        "muse muse_glimmer musespark",
        "",
    ),
    ("<|start|> begins a header even with no <|eom|> before it.", "no_message_end", "muse_glimmer", "muse"),
    ("Like vLLM, we take a header with no <|eom|> or <|start|> before it.", "bare_header", "", "muse"),
    ("These write Qwen's tool opener, which ends the thinking for us.", "call_in_thinking", "ernie45", ""),
]
REASONS = {
    (engine, parser, case): reason
    for reason, cases, vllm, sglang in DIFFERENCES
    for engine, parsers in (("vllm", vllm), ("sglang", sglang))
    for parser in parsers.split()
    for case in cases.split()
}
EVERY_CASE = [(engine, parser, case) for (engine, parser), sample in SAMPLES.items() for case in sample.cases]


def our_split(format, sample, output):
    """Feeds the splitter token by token: the sample's own tokens, and one for each other character."""
    table = MarkerTable(format, {token: n for n, token in enumerate(sample.tokens)})
    splitter, spans = continue_with(Splitter.new(table), sample.prompt), []
    for piece in re.findall(f"{any_of(sample.tokens)}|.", output, re.DOTALL):
        splitter.push(table.mark(piece), 1, spans)
    splitter.finish(spans)

    text, calls = dict.fromkeys(Channel, ""), []
    for span in spans:
        if span.tool:
            calls.append([span.tool, ""])
        elif span.channel is Channel.TOOL and span.text and not span.padding:
            calls[-1][1] += span.text
        elif not span.padding:
            text[span.channel] += span.text
    return Split(text[Channel.THINKING], text[Channel.ANSWER], tuple(map(tuple, calls)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @cache
    def of(engine):
        jobs = {
            f"{parser} {name}": {
                "parser": parser,
                "tokens": sample.tokens,
                "prompt": sample.prompt,
                "opened": sample.opened,
                "output": case.output,
            }
            for (owner, parser), sample in SAMPLES.items()
            if owner == engine
            for name, case in sample.cases.items()
        }
        folder = tmp_path_factory.mktemp(engine)
        (folder / "jobs.json").write_text(json.dumps(jobs))
        offline = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "SGLANG_USE_CPU_ENGINE": "1"}
        env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"} | offline
        command = [engine_python(engine), WORKER, engine, "jobs.json", "results.json"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
        return done, folder / "results.json"

    def read(engine):
        done, path = of(engine)
        assert done.returncode == 0, done.stderr
        return json.loads(path.read_text())

    return read


@pytest.mark.parametrize("engine", ENGINES)
def test_every_parser_of_the_engine_is_compared(results, engine):
    compared = {parser for owner, parser in SAMPLES if owner == engine}
    assert set(results(engine)["names"]) == compared | {METADATA_DRIVEN[engine]}


def test_every_format_is_compared_and_every_alias_is_one_parser():
    parsers = {parser for _, parser in SAMPLES}
    built = {parser for engine, parser in SAMPLES if (engine, parser) not in UNBUILT}
    assert {FORMAT_OF[parser].name for parser in built} == {format.name for format in CATALOGUE}
    assert {alias for format in CATALOGUE for alias in format.aliases} <= parsers
    assert len(FORMAT_OF) == sum(1 + len(format.aliases) for format in CATALOGUE)


def test_the_tables_name_only_cases_that_run():
    assert set(UNBUILT) <= set(SAMPLES)
    assert set(REASONS) <= {key for key in EVERY_CASE if key[:2] not in UNBUILT}


@pytest.mark.parametrize(("engine", "parser", "name"), EVERY_CASE)
def test_split(results, engine, parser, name):
    sample = SAMPLES[engine, parser]
    case = sample.cases[name]
    assert our_split(FORMAT_OF[parser], sample, case.output) == case.ours

    result = results(engine)["splits"][f"{parser} {name}"]
    if (engine, parser) in UNBUILT:
        assert UNBUILT[engine, parser][1] in result.get("unbuilt", ""), "it can be built now, so compare it"
        return
    assert "unbuilt" not in result, result["unbuilt"]
    # In these outputs, a newline at the edge of a field is one that touched a marker.
    theirs = Split(result["thinking"].strip("\n"), result["content"].strip("\n"), tuple(map(tuple, result["calls"])))
    if reason := REASONS.get((engine, parser, name)):
        assert theirs != case.ours, f"this difference is gone: {reason}"
    else:
        assert theirs == case.ours
