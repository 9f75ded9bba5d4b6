"""The call parser keeps its rules on damaged calls and on markers in any order. `FUZZ_ROUNDS` runs it for longer."""

import json
import os
import re

import orjson
import pytest

from middleware import is_compiled
from middleware.calls.draft import MAX_HELD
from middleware.calls.parser import STREAMED_HOLD, Copying
from middleware.calls.patterns import Pattern
from middleware.events import FinishReason
from middleware.steps import Channel, Span
from tests.core.call_support import SPELLED, SYNTAXES, TABLES, gathered, parser_for, tools_with, written
from tests.core.support import seeded

CASES = 40 * int(os.environ.get("FUZZ_ROUNDS", 1))
TOOLS = tools_with(a={"type": "string"}, b={"type": "array"}, c={"type": ["integer", "string"]})
WITNESS = "§"  # no marker holds this, so each one that goes in must come out
VALUES = [WITNESS, f'x "{WITNESS}"\n', "", "é🦜\\", WITNESS * 70, 5, None, [1, {"k": WITNESS}], [WITNESS] * 120]
ENDINGS = [FinishReason.STOP, FinishReason.LENGTH]
NOISE = [
    *"{}[],:;'\"\\<>/= \n\tf5",
    *(WITNESS, WITNESS, "\n\n", "\n" * 70, " " * 70, "x" * 300, "7" * 600, "true", "None", "```"),
    *("\\ud83e", "\\udd9c", "\\u00e9", "\\x41", "\\U0001f99c", '"{\\"a\\": 1}"'),
]


def any_text(rng, syntax):
    """Returns calls with a few faults, or else pieces of calls in any order."""
    calls = [
        (rng.choice("ffgh"), {key: rng.choice(VALUES) for key in rng.sample("abcd", rng.randint(0, 3))})
        for _ in range(rng.randint(1, 2))
    ]
    text = written(syntax, calls, rng.choice([syntax.call[0], *syntax.call]))
    if not (syntax.argument or syntax.quote) and rng.random() < 0.2:
        text = written(syntax, [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls])
    pieces = re.findall("|".join([*map(re.escape, syntax.tags), r"<[^<>]*>|\w+|."]), text, re.DOTALL)
    others = [*syntax.tags, *(tag[0] + SPELLED + tag[1:] for tag in syntax.tags), *rng.choices(pieces, k=8), *NOISE]
    if rng.random() < 0.15:
        return "".join(rng.choices(others, k=rng.randint(1, 30)))
    for _ in range(rng.randint(0, 3)):
        at = rng.choice([0, len(pieces), max(len(pieces) - rng.randint(1, 6), 0), *[rng.randint(0, len(pieces))] * 3])
        pieces[at : at + rng.choice([0, 0, 1, 1, 3])] = rng.choices(others, k=rng.randint(0, 2))
    return "".join(pieces)


def cases_for(name):
    """Yields a source of randomness, some marked text, and options for a parser."""
    for rng in seeded(CASES, name):
        marked = TABLES[name].mark(any_text(rng, SYNTAXES[name])).replace(SPELLED, "")
        streamed = rng.random() < 0.5
        options = {"by_text": rng.random() < 0.5, "streamed": streamed, "hold": STREAMED_HOLD if streamed else MAX_HELD}
        yield rng, marked, options


def divided(text, rng):
    longest, at = rng.choice([1, 4, 40]), 0
    while at < len(text):
        yield text[at : (at := at + rng.randint(1, longest))]


def spans_for(parser, pieces, finish=None):
    return [span for piece in pieces for span in parser.read([Span(Channel.ANSWER, piece)])] + parser.read([], finish)


def check(name, marked, options, finish, rng):
    plain = marked.translate(TABLES[name].names)
    whole = gathered(spans_for(parser_for(name, TOOLS, **options), [marked], finish))
    in_pieces = gathered(spans_for(parser_for(name, TOOLS, **options), divided(marked, rng), finish))
    assert in_pieces == whole, (plain, options, finish)
    output = whole.text + "".join(tool + arguments for tool, arguments in whole.calls)
    assert not re.search("[\ud800-\udfff]", output)
    if not whole.calls:
        assert whole.text == plain
    if finish is FinishReason.STOP:
        assert output.count(WITNESS) == plain.count(WITNESS), (plain, options, whole)
    may_be_broken = whole.broken + (finish is FinishReason.LENGTH)
    assert sum(not is_object(arguments) for _, arguments in whole.calls) <= may_be_broken, (plain, options, whole)
    assert options["streamed"] or not whole.broken


def is_object(text):
    """Whether a strict reader takes the text for an object. Its numbers may be too large for a float."""
    try:
        value = json.loads(text, parse_int=str, parse_float=str, parse_constant=int)
        return isinstance(value, dict) and bool(orjson.dumps(value))
    except (ValueError, TypeError):
        return False


@pytest.mark.parametrize("name", SYNTAXES)
def test_damaged_calls_are_read_alike_in_any_pieces_and_nothing_is_lost(name):
    for rng, marked, options in cases_for(name):
        check(name, marked, options, FinishReason.STOP, rng)
        check(name, marked[: rng.randint(0, len(marked))], options, rng.choice(ENDINGS), rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_can_be_cut_at_every_place(name):
    marked = TABLES[name].mark(written(SYNTAXES[name], [("f", {"a": WITNESS, "b": [5]}), ("g", {})]))
    for length, rng in enumerate(seeded(len(marked))):
        options = {"by_text": length % 3 == 0, "streamed": False}
        for finish in ENDINGS:
            check(name, marked[:length], options, finish, rng)


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_passage_says_what_the_parser_does_with_more_text(name):
    seen = set()
    for rng, marked, options in cases_for(name):
        parser = parser_for(name, TOOLS, **options)
        for piece in divided(marked[:300], rng):
            parser.read([Span(Channel.ANSWER, piece)])
            if not (passage := parser.passage()) or rng.random() < 0.7:
                continue
            seen.add(passage.copying)
            banned = passage.alerts | (set('"\\\n\t') if passage.copying is Copying.JSON else set())
            text = "x" + "".join(each for each in "".join(rng.choices(NOISE[:20], k=6)) if each not in banned)
            twin = parser.copy()
            spans = twin.read([Span(Channel.ANSWER, text)])
            sent = "" if passage.held else text.rstrip("\n") if passage.holds_newlines else text
            expected = json.dumps(sent, ensure_ascii=False)[1:-1] if passage.copying is Copying.ESCAPED else sent
            channel = Channel.ANSWER if passage.copying is Copying.TEXT else Channel.TOOL
            assert "".join(span.text for span in spans) == expected
            assert all(span.channel is channel and not (span.tool or span.padding) for span in spans)
            assert text.endswith("\n") or twin.passage() == passage
    assert seen - {Copying.TEXT}


@pytest.mark.skipif(is_compiled(), reason="calls inside compiled code cannot be counted")
@pytest.mark.parametrize("run", ["<", "[", "{", " ", "\n", "\\", "7", "a call", "its start", "its end"])
@pytest.mark.parametrize("name", ["hermes", "mistral", "gemma4", "qwen_xml", "glm"])
def test_no_long_run_is_held_or_read_again_and_again(name, run, monkeypatch):
    """Patterns do the work that could repeat, and each looks only a bounded way ahead. So their uses are counted."""
    call = written(SYNTAXES[name], [("f", {"a": WITNESS})])
    start, _, end = call.partition(WITNESS)
    run = {"a call": call, "its start": start, "its end": end}.get(run, run)
    uses, match = [], Pattern.match
    monkeypatch.setattr(Pattern, "match", lambda self, text, *rest: uses.append(len(text)) or match(self, text, *rest))
    for before in ("", start, call):
        uses.clear()
        text = before + run * (1500 // len(run))
        pieces = (text[at : at + 50] for at in range(0, len(text), 50))
        spans_for(parser_for(name, TOOLS, by_text=True), pieces, FinishReason.STOP)
        assert len(uses) < 10 * len(text)
        assert max(uses, default=0) < 500
