"""However the same tokens and bytes are batched, the result is the same."""

import itertools

import pytest

from backends.stream.sse import SseReader
from middleware.formats.schema import Format
from middleware.steps import Evidence
from proxy.config import catalogue
from tests.core.support import OPENINGS, any_batches, any_script, seeded, split
from tests.support.scripted import Tokenizer

THINK = Format(name="think", start="<think>", end="</think>", tool_start="<tool_call>")
WORDS = ["a", " b", "\n", "\n\n", " ", "<", "🦜", " 你", "x y z"]
AGAIN = "</think>\0\n\0<think>"
HEADER_WORDS = ["analysis", "final", " to=functions.f", "long " * 60]


def spelled(marker):
    return "\0".join([marker[:2], marker[2:]])


def any_output(rng, *parts):
    return any_script(rng, [*WORDS, *parts])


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


def test_ids_give_the_contract_in_any_batching():
    tokenizer = Tokenizer()
    for rng in seeded(1500):
        script = rng.choice(["<think>", "w\0"]) + any_output(rng, *THINK.markers, AGAIN, *map(spelled, THINK.markers))
        batches, lag, tools = any_batches(rng), rng.choice([0, 0, 3, 20]), rng.choice([True, False])
        found = split(THINK, tokenizer, script, batches, Evidence.IDS, tools, lag=lag)
        assert found == by_the_contract(tokenizer, script, tools), (script, batches, lag, tools)


def test_markers_without_text_are_found_in_any_batching():
    tokenizer = Tokenizer(added=["<tool_call>"], special=["<think>", "</think>"])
    for rng in seeded(500):
        script = "<think>w\0" + any_output(rng, "</think>", "a" + spelled("</think>"))
        batches, lag = any_batches(rng), rng.choice([0, 3, 20])
        expected = split(THINK, tokenizer, script, [1], Evidence.IDS, skip_special=True)
        found = split(THINK, tokenizer, script, batches, Evidence.IDS, lag=lag, skip_special=True)
        assert found == expected, (script, batches, lag)
        assert expected[::3] == by_the_contract(tokenizer, script)[::3], script


def test_counts_and_text_give_the_contract_in_any_batching():
    tokenizer = Tokenizer()
    for rng in seeded(500):
        script = "<think>" + any_output(rng, *THINK.markers, AGAIN)
        batches, evidence = any_batches(rng), rng.choice([Evidence.COUNTS, Evidence.TEXT])
        found = split(THINK, tokenizer, script, batches, evidence)
        assert found == by_the_contract(tokenizer, script), (script, batches, evidence)


def test_counts_tell_spelled_tags_at_one_token_a_step():
    tokenizer = Tokenizer()
    for rng in seeded(100):
        script = "<think>" + any_output(rng, *THINK.markers, *map(spelled, THINK.markers))
        assert split(THINK, tokenizer, script, [1], Evidence.COUNTS) == by_the_contract(tokenizer, script), script


@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
@pytest.mark.slow
def test_every_format_in_any_batching(format, tokens):
    tokenizer = Tokenizer(added=[tag for tag in format.tags if tokens or not tag.isascii()])
    opening = OPENINGS.get(format.name) or format.start[0]
    for rng in seeded(40, f"{format.name}{tokens}"):
        script = opening + "\0" + any_output(rng, *format.markers, format.handover or format.end[0], *HEADER_WORDS)
        expected = split(format, tokenizer, script, [1], Evidence.IDS)
        for evidence, lag in [(Evidence.IDS, 0), (Evidence.IDS, 5), (Evidence.COUNTS, 0)]:
            batches = any_batches(rng)
            found = split(format, tokenizer, script, batches, evidence, lag=lag)
            assert found == expected, (script, batches, evidence, lag)
        as_text, batches = split(format, tokenizer, script, [1], Evidence.TEXT)[:3], any_batches(rng)
        assert split(format, tokenizer, script, batches, Evidence.TEXT)[:3] == as_text, (script, batches)


def test_events_survive_any_cutting_of_their_bytes():
    for rng in seeded(100):
        events = ["".join(rng.choices("ab{}é:", k=rng.randint(1, 9))) for _ in range(rng.randint(0, 5))]
        newline, batches = rng.choice(["\n", "\r\n"]), any_batches(rng)
        data = "".join(f": comment\nid: 1\ndata: {event}\n\n\n" for event in events).replace("\n", newline).encode()
        reader, found, cuts = SseReader(), [], itertools.cycle(batches)
        while data:
            size = next(cuts)
            found, data = found + reader.feed(data[:size]), data[size:]
        assert found == [event.encode() for event in events], (newline, batches)
