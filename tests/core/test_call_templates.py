"""Calls that public templates render are read back exactly. `TEST_TEMPLATES` names the templates' folder."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from middleware.calls import detect
from middleware.calls.draft import MAX_HELD
from middleware.calls.parser import STREAMED_HOLD, CallRules
from middleware.calls.tools import Tools
from middleware.events import FinishReason
from middleware.formats.table import MarkerTable
from middleware.output.choice import Choice
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Evidence
from tests.core.call_support import SPELLED, SYNTAXES, TABLES
from tests.core.support import FORMATS, any_batches, parts_of, resolved, seeded, steps_of
from tests.support.scripted import Model, Tokenizer
from tests.support.scripted.model import Refusal

FOLDER = Path(os.environ["TEST_TEMPLATES"])
CASES = 6 * int(os.environ.get("FUZZ_ROUNDS", 1))
QUESTION, ANSWER = {"role": "user", "content": "quokka"}, "gazelle"
TEMPLATES = {
    "hermes": "qwen2.5 qwen3 qwen3-instruct-2507 qwen3-thinking-2507 qwq",
    "qwen_xml": "qwen3.5 qwen3.5-small qwen3.6 nemotron-3-nano",
    "glm": "glm-4.5 glm-4.6 glm-4.7-flash",
    "cohere": "cohere2-moe command-r7b",
    "deepseek_v3": "deepseek-r1-0528",
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "gemma4": "gemma-4",
    "kimi_k2": "kimi-k2.5",
    "llama3": "llama-3.1",
    "minimax_m2": "minimax-m2",
    "mistral": "ministral-3-reasoning",
    "nemotron_json": "nemotron-nano-v2",
    "seed_oss": "seed-oss",
}
SYNTAX_OF = {template: syntax for syntax, templates in TEMPLATES.items() for template in templates.split()}
# Gemma has values of its own, Kimi gives the name only in the call's id, and Llama refuses a second call.
NOT_INFERRED = {"gemma-4", "kimi-k2.5", "llama-3.1"}
WORDS = [
    *("null", "None", "007", "5", "true", "[1]", '{"a": 1}', "word", "é", "日本語", "🦜", "\u2028", "\x07", "&amp;"),
    *(*" \t\n\r\"'\\<>{}[],:", "\n\n", "\r\n", "\\n", "\\u0041", "```", "long " * 30),
]
NUMBERS = [0, -7, 9007199254740993, 10**40 + 1, 1.5, -2.5e-300, 1e22]
TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@cache
def model_of(name):
    return Model((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"), eos="</s>")


def rendered(name, samples, syntax=None):
    """Returns what a template writes from where an answer would begin up to the first result, or None."""

    def render(messages):
        try:
            return model_of(name).render([QUESTION, *messages], detect.TOOLS).partition(QUESTION["content"])[2]
        except Refusal:
            return None

    called = render(detect.turn_with(samples, syntax))
    answer, result = {"role": "assistant", "content": ANSWER}, detect.turn_with(detect.EASY[:1])[1]
    answered = render([answer, result]) or render([answer, QUESTION]) or ""
    return called and detect.after_common_start(called, answered.partition(ANSWER)[0]).partition(detect.RESULT)[0]


def hard_samples(name):
    return detect.HARD if rendered(name, detect.HARD) else detect.HARD[:1]


def reads_back(name, syntax):
    samples = hard_samples(name)
    return detect.reads_back(syntax, rendered(name, samples, syntax) or "", samples)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_a_template_is_matched_by_its_own_syntax_alone(name):
    found = [syntax for syntax in SYNTAXES if reads_back(name, SYNTAXES[syntax])]
    assert found == ([SYNTAX_OF[name]] if name in SYNTAX_OF else [])


def any_value(rng, tags, depth=0):
    """Returns a value whose strings may hold tags.

    A word follows each tag. That leaves out what cannot be told from a shorter value: a closing tag directly before
    another tag, Gemma's quote directly before punctuation, and the opening tag of another of the tool's arguments.
    """
    kind = rng.choice(["string"] * 4 + ["number", "word"] + ["array", "object"] * (depth < 3))
    if kind == "string":
        return "".join(rng.choices([*WORDS, *(f"{tag}Ω" for tag in tags * 2)], k=rng.randint(0, 6)))
    if kind in ("number", "word"):
        return rng.choice(NUMBERS if kind == "number" else [True, False, None])
    items = [any_value(rng, tags, depth + 1) for _ in range(rng.randint(0, 3))]
    return items if kind == "array" else dict(zip(["k", "two words", "é"], items, strict=False))


def any_calls(rng, syntax, most):
    """Returns some calls, and tools whose schemas fit them."""
    closers = [layout.partition("$value")[2].strip() for layout in syntax.argument[:1]]
    tags = [*closers * 4, *(tag for tag in syntax.tags if "$" not in tag)]
    samples, tools = [], []
    for name in rng.sample(["f", "get-weather", "mcp__files.read_2"], rng.randint(1, most)):
        keys = rng.sample(["a", "file_path", "-n", "name", "arguments"], rng.randint(0, 3))
        samples.append(detect.Sample(name, arguments := {key: any_value(rng, tags) for key in keys}))
        types = {key: {"type": TYPE_NAMES.get(type(value), "null")} for key, value in arguments.items()}
        schemas = {key: rng.choice([each, {"anyOf": [each]}]) for key, each in types.items()}
        tools.append({"type": "function", "function": {"name": name, "parameters": {"properties": schemas}}})
    return samples, tools


@cache
def vocabulary(syntax, evidence):
    """Returns a tokenizer in which the syntax's tags are tokens, and the table for a stream with some evidence."""
    tags = TABLES[syntax.name].by_text if syntax.name in TABLES else syntax.tags
    tokenizer = Tokenizer(added=["<think>", "</think>", *tags])
    return tokenizer, MarkerTable(FORMATS["think"], {} if evidence is Evidence.TEXT else tokenizer.ids, syntax)


def calls_through_a_choice(syntax, script, tools, evidence, rng):
    tokenizer, table = vocabulary(syntax, evidence)
    streamed = rng.random() < 0.5
    rules = CallRules(Tools.of({"tools": tools}), 0, streamed, STREAMED_HOLD if streamed else MAX_HELD)
    traits = StreamTraits(evidence, TokenText({}), evidence is Evidence.IDS)
    choice = Choice(0, Splitter.new(table), traits, View(), calls=rules)
    ids = [*tokenizer.script(f"<think>Hm.</think>{script}"), tokenizer.ids["<|im_end|>"]]
    for step in steps_of(tokenizer, ids, rng.choice([[1], any_batches(rng), [len(ids)]]), evidence):
        resolved(tokenizer, choice.read, step)
    assert choice.finish is FinishReason.TOOL_CALLS, script
    calls = (text.partition("{") for kind, text in parts_of(choice.take_events()) if kind == "tool_call")
    return [(name, json.loads("{" + rest)) for name, _, rest in calls]


def check_any_calls(name, syntax):
    for rng in seeded(CASES, name):
        samples, tools = any_calls(rng, syntax, len(hard_samples(name)))
        script = rendered(name, samples, syntax).rpartition("</think>")[2]
        if not syntax.opener:  # such a call must be the whole turn, so the next turn's header is taken off
            script = script[: script.rindex("}") + 1]
        if rng.random() < 0.5:  # the model spells the tags that are inside values
            for tag in syntax.tags:
                script = script.replace(f"{tag}Ω", f"{tag[0]}{SPELLED}{tag[1:]}Ω")
        for evidence in (Evidence.IDS, Evidence.COUNTS, Evidence.TEXT):
            found = calls_through_a_choice(syntax, script, tools, evidence, rng)
            assert json.dumps(found, sort_keys=True) == json.dumps(samples, sort_keys=True), (evidence, script)


@pytest.mark.parametrize("name", SYNTAX_OF)
def test_any_rendered_calls_are_read_back_exactly_in_any_batches(name):
    check_any_calls(name, SYNTAXES[SYNTAX_OF[name]])


def inferred_for(name):
    easy = rendered(name, detect.EASY)
    syntax = easy and detect.infer(easy)
    return syntax if syntax and reads_back(name, syntax) else None


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SYNTAX_OF, "hunyuan-hy3"])
def test_an_inferred_syntax_reads_any_calls_back(name):
    syntax = inferred_for(name)
    assert (syntax is None) == (name in NOT_INFERRED)
    if syntax:
        check_any_calls(name, syntax)
