"""The fast paths give what the general ones give, and the transport's hold on aiohttp is sound."""

import asyncio
import codecs
import contextlib
import json
import random
import re

import aiohttp
import orjson
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from backends.engine_request import EngineRequest
from backends.stream.prompt_ids import without_prompt
from backends.stream.splice import Banned, shape_of
from proxy.config import catalogue
from proxy.lifecycle.lane import Lane
from proxy.transport.engine import EngineStream
from tests.core.support import OPENINGS
from tests.support.harness import CHAT, answering, heartbeats, read_reply, scripted, sent, until
from tests.support.scripted import Model, Tokenizer
from tests.support.scripted.harmony import ANALYSIS, FINAL, NEXT, harmony_model
from tests.support.scripted.server import GENERATING

WORDS = [
    " a",
    " word",
    "B",
    "\n",
    "\n\n",
    "x\n",
    '"',
    "\\",
    "\\n",
    "\t",
    " é",
    "🦜",
    " <",
    "</\0think>",
    "<|\0im_start|>",
    "<\0tool_call>",
    "<b>",
    " —",
    "\x01",
    "{#@}",
]
SPECIAL = Tokenizer(added=["<tool_call>"], special=["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
REQUESTS = [
    {},
    {"include_reasoning": False},
    {"headers": {"X-Reasoning-Field": "inline"}},
    {"stop": ["B word", '"\t']},
    {"thinking_budget": 150},
    {"max_tokens": 90},
    {"stop": ["</think>never"]},
]


def prose(rng):
    return "\0".join(rng.choices(WORDS, [30, 30, *[1] * (len(WORDS) - 2)], k=rng.choice([5, 80, 700])))


def comparable(reply):
    """Returns a reply's bytes without the id and the times that the proxy gives each response or message."""
    return re.sub(r'(_tp|"msg_)[0-9a-f]{32}|"(created|completed)_at":\d+', "", reply.raw)


class Repeater:
    """Makes an engine generate each distinct stream once, and send the same events whenever it is asked again."""

    def __init__(self, client):
        self.paced = True  # each event has a write of its own
        self._client, self._streams = client, {}

    async def __call__(self, request, body):
        if request.path not in GENERATING or not body.get("stream") or "X-Original" in request.headers:
            return None
        key = orjson.dumps({**body, "rid": None}, option=orjson.OPT_SORT_KEYS)
        if key not in self._streams:
            url = self._client.engine.url + request.path
            async with self._client.session.post(url, json=body, headers={"X-Original": "true"}) as original:
                self._streams[key] = await original.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for data in re.findall(b".+\n\n", self._streams[key]) if self.paced else [self._streams[key]]:
                await response.write(data)
                await asyncio.sleep(0)
        return response


@pytest.mark.every_api
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
async def test_the_lane_agrees_with_the_general_path(dialect, seed, monkeypatch):
    rng = random.Random(seed)
    kind = rng.choice(["think", "special", "text", "harmony"])
    tokenizer = {"special": SPECIAL, "text": Tokenizer(added=[])}.get(kind)
    model = harmony_model() if kind == "harmony" else Model(tokenizer=tokenizer)
    opener, closer = (ANALYSIS, NEXT + FINAL) if kind == "harmony" else ("<think>", "</think>")
    options = {"step": rng.choice([1, 1, [1, 3, 2]]), "reasoning_parser": kind == "think" and rng.random() < 0.5}
    carried, carry = [], Lane.carry
    monkeypatch.setattr(Lane, "carry", lambda lane, data: carried.append(1) or carry(lane, data))

    async with scripted(dialect, model, settings={"exact_text": seed % 5 == 0, "remember": False}, **options) as client:
        await client.chat()
        script = f"{opener}\0 a a a a\0{prose(rng)}\0{closer}\0{prose(rng)}"
        model.reply = lambda prompt, _: " done" if prompt.rstrip().endswith(closer) else script
        client.engine.intercept = repeater = Repeater(client)
        for request in rng.sample(REQUESTS, 2):
            for stream in (True, False):
                fast = await client.chat(stream=stream, **request)
                with monkeypatch.context() as patch:
                    patch.setattr(EngineRequest, "has_plain_chunks", False)
                    patch.delattr(Lane, "open")
                    patch.setattr(repeater, "paced", False)
                    general = await client.chat(stream=stream, **request)
                assert fast.error is None
                assert comparable(fast) == comparable(general)
    assert carried


@pytest.mark.every_api
@pytest.mark.parametrize("hidden", [False, True])
async def test_heartbeats_in_the_middle_of_a_lane(dialect, hidden, monkeypatch):
    """The engine pauses in the thinking and in the answer, and each time the same lane goes on afterwards."""
    lanes, carry = [], Lane.carry
    monkeypatch.setattr(Lane, "carry", lambda lane, data: lanes.append(lane) or carry(lane, data))
    words = " a" * 30
    async with scripted(dialect, settings={"heartbeat": 0.02}) as client:
        await client.chat()
        client.engine.model.reply = f"<think>{words}</think>{words}"
        client.engine.fail_after = 10, "hang"
        async with client.post(client.path, client.body(stream=True, include_reasoning=not hidden)) as response:
            paused = []
            for tokens, following in [(10, (45, "hang")), (45, None)]:
                await until(lambda tokens=tokens: len(client.engine.generations[-1].tokens) == tokens)
                await asyncio.sleep(0.1)
                paused.append(len(lanes))
                client.engine.fail_after = following
            reply = read_reply(response.status, response.headers, await response.text())
    assert (reply.split, reply.reasoning_tokens) == (("" if hidden else words, words), 30)
    assert heartbeats(reply.events) >= 2 and all(lanes[at - 1] is lanes[at] for at in paused)


def vllm_events(tokenizer, parts):
    """Returns one event for each token. A part is a script, and the field that gets its text, if any does."""
    events = []
    for script, field in parts:
        decoder = codecs.getincrementaldecoder("utf-8")()
        for token in tokenizer.script(script):
            delta = {field: decoder.decode(tokenizer.piece(token))} if field else {}
            events.append({"index": 0, "delta": delta, "finish_reason": None, "token_ids": [token]})
    events.append({"index": 0, "delta": {}, "finish_reason": "stop", "token_ids": [tokenizer.ids["<|im_end|>"]]})
    return b"".join(b"data: %b\n\n" % orjson.dumps({"id": "c", "created": 1, "choices": [event]}) for event in events)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
async def test_the_lane_carries_every_format_with_and_without_the_engines_parser(format, monkeypatch):
    # DeepSeek's tool openers have a token inside them, and are not tokens themselves.
    whole = [tag for tag in format.tags if not any(part in tag and part != tag for part in format.tokens)]
    model = Model(tokenizer=Tokenizer(added=whole))
    opener, closer = OPENINGS.get(format.name) or format.start[0], format.handover or format.end[0]
    thought = "".join(f" {first}{second}" for first in "abcdefghij" for second in "klmnopqrstuvwxyz") + " 🦜 a < b"
    carried, carry = [], Lane.carry
    monkeypatch.setattr(Lane, "carry", lambda lane, data: carried.append(1) or carry(lane, data))

    async with scripted("vllm", model, settings={"models": [{"match": "*", "format": format.name}]}) as client:
        await client.chat()
        for markup, thinking in [(None, "reasoning"), ("content", "content")][: 1 if format.engine_only else 2]:
            parts = [(opener, markup), (thought, thinking), (closer, markup), (thought.upper(), "content")]
            answering(client.engine, vllm_events(model.tokenizer, parts), b"data: [DONE]\n\n")
            carried.clear()
            client.engine.requests.clear()
            fast = await client.chat(stream=True)
            assert carried and sum(request.path == "/detokenize" for request in client.engine.requests) < 60
            with monkeypatch.context() as patch:
                patch.setattr(Lane, "open", lambda *_: None)
                assert comparable(fast) == comparable(await client.chat(stream=True))
            assert fast.split == (thought, thought.upper())
            assert fast.reasoning_tokens == len(model.tokenizer.script(thought)) + (format.name == "hunyuan_a13b")


@pytest.mark.parametrize(
    ("text", "token", "fits"),
    [
        (" <", 7, True),
        ("a<b>—", 7, True),
        ("x</think>", 7, False),
        ("◁think▷", 7, False),
        ("B", 7, False),
        ("a", 4, False),
    ],
)
def test_only_what_could_matter_closes_the_lane(text, token, fits):
    def event(text, token, created):
        choice = {"index": 0, "delta": {"content": text}, "token_ids": [token]}
        return orjson.dumps({"id": f"c{created}", "created": created, "choices": [choice]})

    banned = Banned(frozenset("B"), frozenset({"</think>", "◁think▷"}), frozenset({4}))
    shape = shape_of(event("Hi", 1, created=9), "Hi", True, banned, newlines_apart=True)
    data = b"data: %b\n\n" % event(text, token, created=10)
    assert shape(data) == [(text.encode(), b"", b"7", b"") if fits else (b"", b"", b"", data)]


@pytest.mark.every_api(quick=False)
async def test_one_large_read_does_not_carry_the_lane_past_a_budget(dialect):
    model = Model()
    async with scripted(dialect, model, step=[1] * 4 + [50] * 1000) as client:
        await client.chat()
        model.reply = lambda prompt, _: " done" if prompt.rstrip().endswith("</think>") else "<think>\0" + " a" * 6000
        await client.chat(stream=True, thinking_budget=50_000)
        whole = await (await client.session.post(client.engine.url + CHAT, json=sent(client.engine))).read()

        async def all_at_once(request, _):
            if request.path != CHAT:
                return None
            client.engine.intercept = None
            return web.Response(body=whole, content_type="text/event-stream")

        client.engine.intercept = all_at_once
        result = await client.chat(stream=True, thinking_budget=4500)
    assert len(model.tokenizer.encode(result.thinking + "\n")) == result.reasoning_tokens == 4500


@pytest.mark.parametrize("seed", range(12))
async def test_the_tap_gives_the_body_however_it_is_framed_and_cut(seed):
    rng = random.Random(seed)
    pieces = [b"data: x\n\n", b"a\r\nb", b"1\r\nz\r\n", b"0\r\n\r\n", b"y" * 70_000]
    payloads = rng.choices(pieces, [20, 1, 1, 1, 0.3], k=120)
    writes = []
    for payload in payloads:
        chunk = b"%x\r\n%b\r\n" % (len(payload), payload)
        cut = rng.randrange(len(chunk)) if rng.random() < 0.2 else 0
        writes += [chunk[:cut], chunk[cut:]]

    async def engine(reader, writer):
        for _ in range(2):  # the connection must be fit for the next request
            await reader.readuntil(b"\r\n\r\n")
            for data in [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", *writes, b"0\r\n\r\n"]:
                writer.write(data)
                for _ in range(rng.choice([0, 3, 3])):
                    await asyncio.sleep(0)
        writer.close()

    async with await asyncio.start_server(engine, "127.0.0.1", 0) as server, aiohttp.ClientSession() as session:
        for _ in range(2):
            got = []
            response = await session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
            with EngineStream(response, lambda data, got=got: got.append(data) or rng.random() < 0.05) as tap:
                while await tap.run(10):  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
            assert b"".join(got) == b"".join(payloads)


@given(st.integers(400, 900), st.integers(-1000, 1000), st.integers(-1000, 1000))
def test_ids_that_are_parsed_lazily(length, start, stop):
    ids = [n * 37 for n in range(length)]
    event, lazy = without_prompt(json.dumps({"prompt_token_ids": ids, "a": 1}, separators=(",", ":")).encode())
    assert json.loads(event) == {"prompt_token_ids": [], "a": 1}
    assert (len(lazy), lazy[-1], lazy[start:stop], list(lazy)) == (length, ids[-1], ids[start:stop], ids)
