"""However the same tokens and bytes are batched, the result is the same."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.stream.sse import SseReader
from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable, Reading
from middleware.output.choice import Choice
from middleware.request.model import View
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Evidence
from proxy.config import catalogue
from tests.core.support import OPENINGS, ids_of, parts_of, resolved, split_of, steps_of
from tests.support.scripted import Tokenizer

THINK = Format(name="think", start="<think>", end="</think>", tool_start="<tool_call>")
WORDS = ["a", " b", "\n", "\n\n", " ", "<", "🦜", " 你", "x y z"]
AGAIN = "</think>\0\n\0<think>"
HEADER_WORDS = ["analysis", "final", " to=functions.f", "long " * 60]
LAGS = st.sampled_from([0, 0, 3, 20])
sizes = st.lists(st.integers(1, 7), min_size=1, max_size=6)


def spelled(marker):
    return "\0".join([marker[:2], marker[2:]])


def outputs(*parts):
    return st.lists(st.sampled_from([*WORDS, *parts]), max_size=14).map("\0".join)


def split(format, tokenizer, script, batches, evidence, tools=True, **options):
    """Returns the thinking, the answer, the calls and the settled count."""
    ids = [*tokenizer.script(script), tokenizer.add("<|stop|>", special=True)]
    token_text = TokenText({})

    table = MarkerTable(format, {} if evidence is Evidence.TEXT else tokenizer.ids)
    stream = StreamTraits(evidence, token_text, evidence is Evidence.IDS, lagging=bool(options.get("lag")))
    choice = Choice(0, Splitter.new(table, reading=Reading(tools)), stream, View(ids=True))
    for step in steps_of(tokenizer, ids, batches, evidence, **options):
        resolved(tokenizer, choice.read, step)
    events = choice.take_events()
    if evidence is Evidence.IDS:
        assert ids_of(events) == ids
    if not choice.reader.splitter.exact or evidence is Evidence.TEXT:
        choice.learn_ids(ids)
        resolved(tokenizer, choice.recount, table)
    calls = "".join(text for kind, text in parts_of(events) if kind == "tool_call")
    return *split_of(events), calls, choice.thinking_tokens


def by_the_contract(tokenizer, script, tools=True):
    """The <think> rules, written out plainly."""
    ids, opener, closer, call = tokenizer.script(script), *(tokenizer.ids[tag] for tag in THINK.markers)

    def until(ids, wanted):
        at = next((n for n, token in enumerate(ids) if wanted(token)), len(ids))
        return ids[:at], ids[at:]

    def until_text(ids):
        return until(ids, lambda token: tokenizer.piece(token).strip())

    def joined(pieces):
        """Each piece is its text, and whether a marker stands before it and after it."""
        whole, dropped = "", 0
        for text, after_marker, before_marker in pieces:
            rest = text.lstrip("\n") if after_marker else text
            body = rest.rstrip("\n") if before_marker else rest
            dropped += len(text) - len(rest)
            if body:
                whole, dropped = whole + "\n" * min(dropped, 2) * bool(whole.strip()) + body, 0
            dropped += len(rest) - len(body)
        return whole

    thinking, answer, count, after_marker = [], [], 0, False
    while (marker := until_text(ids)[1][:1]) in ([opener], [closer]):
        blank, ids = until_text(ids)
        answer.append((tokenizer.decode(blank), after_marker, True))
        ids, after_marker = ids[1:], True
        if marker == [opener]:
            thought, ids = until(ids, lambda token: token == closer or (tools and token == call))
            thinking.append((tokenizer.decode(thought), True, bool(ids)))
            count += len(thought)
            if ids[:1] != [closer]:
                break
            ids = ids[1:]
    return joined(thinking), joined([*answer, (tokenizer.decode(ids), after_marker, False)]), "", count


@settings(max_examples=1500)
@given(outputs(*THINK.markers, AGAIN, *map(spelled, THINK.markers)), st.booleans(), sizes, LAGS, st.booleans())
def test_ids_give_the_contract_in_any_batching(script, opener, batches, lag, tools):
    tokenizer, script = Tokenizer(), ("<think>" if opener else "w\0") + script
    assert split(THINK, tokenizer, script, batches, Evidence.IDS, tools, lag=lag) == by_the_contract(
        tokenizer, script, tools
    )


@settings(max_examples=500)
@given(outputs("</think>", "a" + spelled("</think>")), sizes, st.sampled_from([0, 3, 20]))
def test_markers_without_text_are_found_in_any_batching(script, batches, lag):
    tokenizer, script = Tokenizer(added=["<tool_call>"], special=["<think>", "</think>"]), "<think>w\0" + script
    expected = split(THINK, tokenizer, script, [1], Evidence.IDS, skip_special=True)
    assert split(THINK, tokenizer, script, batches, Evidence.IDS, lag=lag, skip_special=True) == expected
    assert expected[::3] == by_the_contract(tokenizer, script)[::3]


@settings(max_examples=500)
@given(outputs(*THINK.markers, AGAIN), sizes, st.sampled_from([Evidence.COUNTS, Evidence.TEXT]))
def test_counts_and_text_give_the_contract_in_any_batching(script, batches, evidence):
    tokenizer, script = Tokenizer(), "<think>" + script
    assert split(THINK, tokenizer, script, batches, evidence) == by_the_contract(tokenizer, script)


@given(outputs(*THINK.markers, *map(spelled, THINK.markers)))
def test_counts_tell_spelled_tags_at_one_token_a_step(script):
    tokenizer, script = Tokenizer(), "<think>" + script
    assert split(THINK, tokenizer, script, [1], Evidence.COUNTS) == by_the_contract(tokenizer, script)


@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
@settings(max_examples=40)
@given(data=st.data())
def test_every_format_in_any_batching(format, tokens, data):
    tokenizer = Tokenizer(added=[tag for tag in format.tags if tokens or not tag.isascii()])
    opening = OPENINGS.get(format.name) or format.start[0]
    script = opening + "\0" + data.draw(outputs(*format.markers, format.handover or format.end[0], *HEADER_WORDS))
    expected = split(format, tokenizer, script, [1], Evidence.IDS)
    for evidence, lag in [(Evidence.IDS, 0), (Evidence.IDS, 5), (Evidence.COUNTS, 0)]:
        assert split(format, tokenizer, script, data.draw(sizes), evidence, lag=lag) == expected
    as_text = split(format, tokenizer, script, [1], Evidence.TEXT)[:3]
    assert split(format, tokenizer, script, data.draw(sizes), Evidence.TEXT)[:3] == as_text


@given(st.lists(st.text("ab{}é:", min_size=1), max_size=5), st.sampled_from(["\n", "\r\n"]), sizes)
def test_events_survive_any_cutting_of_their_bytes(events, newline, batches):
    data = "".join(f": comment\nid: 1\ndata: {event}\n\n\n" for event in events).replace("\n", newline).encode()
    reader, found, cuts = SseReader(), [], itertools.cycle(batches)
    while data:
        size = next(cuts)
        found, data = found + reader.feed(data[:size]), data[size:]
    assert found == [event.encode() for event in events]
