"""Seeded garbage for the SSE reader, the splitter and the request handling. `FUZZ_ROUNDS` makes it run longer."""

import contextlib
import json
import os
import random
import tracemalloc

import pytest

from backends.stream.chunks import ChunkReader
from backends.stream.sse import SseReader
from middleware.errors import ApiError
from middleware.formats.table import MarkerTable, is_symbol
from middleware.split.splitter import MAX_HEADER, Splitter
from proxy.config import catalogue
from tests.support import captures
from tests.support.harness import (
    CHAT,
    DIALECTS,
    SCHEMA,
    SUM,
    answering,
    assistant,
    chat_body,
    read_reply,
    scripted,
    user,
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2**63 - 1,
    1.5,
    "",
    "x",
    "\ufffd",
    "<think>",
    "none",
    [],
    [None],
    [[]],
    ["x"],
    [1],
    {},
]
VALUES += [{"type": kind} for kind in ("function", "json_object", "enabled", 5)] + [
    [{}],
    [{"text": 1}],
    [{"function": 1}],
]
FIELDS = [
    "model", "n", "stream", "stream_options", "stop", "stop_token_ids", "max_tokens", "max_completion_tokens", "seed",
    "min_tokens", "logprobs", "top_logprobs", "logit_bias", "tools", "tool_choice", "response_format", "regex", "echo",
    "structured_outputs", "chat_template_kwargs", "continue_final_message", "add_generation_prompt", "reasoning",
    "thinking", "reasoning_effort", "thinking_budget", "answer_reserve", "include_reasoning", "return_token_ids",
    "prompt_logprobs", "skip_special_tokens",
]  # fmt: skip


def mangled(rng, value):
    """`value`, with one part somewhere inside it replaced."""
    if isinstance(value, dict) and value and rng.random() < 0.85:
        name = rng.choice(list(value))
        return {**value, name: mangled(rng, value[name])}
    if isinstance(value, list) and value and rng.random() < 0.85:
        at = rng.randrange(len(value))
        return [*value[:at], mangled(rng, value[at]), *value[at + 1 :]]
    return rng.choice(VALUES)


def test_damaged_bytes_give_events_or_a_clean_error():
    rng, read = random.Random(1), 0
    streams = [record["response"].encode() for engine in DIALECTS for record in captures.load(engine).values()]
    for _ in range(400 * ROUNDS):
        data = bytearray(rng.choice(streams))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(9)] = rng.choice([b"\n", b"\r\n\r\n", b"data:", b'"', b"\xff", b"]", b""])
        reader, at = SseReader(), rng.randrange(len(data) + 1)
        events = reader.feed(bytes(data[:at])) + reader.feed(bytes(data[at:]))
        assert events == SseReader().feed(bytes(data))
        for event in events:
            with contextlib.suppress(ApiError):
                read += len(ChunkReader({}).read(event).steps)
    assert read > 1000


def test_an_event_of_short_lines_takes_no_more_memory_than_its_bytes():
    reader, lines = SseReader(), b"data:ab\n" * 1000
    tracemalloc.start()
    try:
        for _ in range(100):
            reader.feed(lines)
        assert tracemalloc.get_traced_memory()[0] < 100 * len(lines)
    finally:
        tracemalloc.stop()
    assert reader.feed(b"\n") == [b"\n".join([b"ab"] * 100_000)]


@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
def test_the_splitter_places_every_token_and_holds_little(format):
    rng = random.Random(format.name)
    for _ in range(30 * ROUNDS):
        table = MarkerTable(format, {tag: n for n, tag in enumerate(format.tags) if rng.random() < 0.6})
        parts = [
            *format.markers,
            *(m[: rng.randrange(len(m))] for m in format.markers),
            "\n",
            " ",
            "é",
            "to=f",
            "a" * 99,
        ]
        splitter, spans, pieces = Splitter.new(table), [], rng.choices(parts, k=60)
        for piece in pieces:
            splitter.push(table.mark(piece), 1, spans)
            assert len(splitter.held) < 128 and len(splitter.header) <= MAX_HEADER + 128
        splitter.finish(spans)
        assert sum(span.tokens for span in spans) == len(pieces)
        assert not any(map(is_symbol, "".join(span.text for span in spans)))


async def test_any_request_gets_a_reply_or_a_clean_error(dialect):
    rng, statuses = random.Random(dialect), set()
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [user(SUM), assistant("a", tool_calls=[call], reasoning="b"), {"role": "tool", "content": "c"}]
    async with scripted(dialect, tool_parser=True, context=300) as client:
        for _ in range(250 * ROUNDS):
            fields = {name: rng.choice(VALUES) for name in rng.sample(FIELDS, rng.randrange(3))}
            fields.update(
                rng.choice([{}, {"thinking_budget": 3}, {"enable_thinking": True}, {"response_format": SCHEMA}])
            )
            messages = history[: rng.randint(1, 3)]
            fields["messages"] = mangled(rng, messages) if rng.random() < 0.5 else messages
            async with client.post(CHAT, chat_body(**fields)) as response:
                reply = read_reply(response.status, response.headers, await response.text())
            assert (reply.error or {}).get("code") != "internal_error", fields
            statuses.add(reply.status)
    assert statuses >= {200, 400}


async def test_any_engine_reply_fails_cleanly_or_not_at_all(dialect):
    rng, statuses = random.Random(dialect), set()
    records = [captures.load(dialect)[f"parser__chat_{case}_stream"] for case in ("tool_auto", "ids")]
    async with scripted(dialect) as client:
        await client.chat()
        for _ in range(150 * ROUNDS):
            events = [
                json.loads(e[6:]) for e in rng.choice(records)["response"].split("\n\n") if e.startswith("data: {")
            ]
            for at in (rng.choice([0, -1, -2, rng.randrange(len(events))]) for _ in range(2)):
                events[at] = mangled(rng, events[at])
            answering(client.engine, *events, b"data: [DONE]\n\n")
            async with client.post(CHAT, chat_body(stream=rng.random() < 0.5)) as response:
                assert "internal_error" not in await response.text(), events
                statuses.add(response.status)
    assert statuses >= {200, 502}
