"""The fast paths give what the general ones give, and the transport's hold on aiohttp is sound."""

import asyncio
import codecs
import json
import random

import aiohttp
import orjson
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from backends.stream.prompt_ids import without_prompt
from backends.stream.splice import Banned, Rules, shape_of
from proxy.config import catalogue
from proxy.transport.engine import EngineStream
from tests.contract.test_failover import broken
from tests.core.support import OPENINGS
from tests.support.harness import CHAT, TOOLS, WEATHER, Client, answering, heartbeats, read_reply, scripted, sent, until
from tests.support.lanes import Repeater, on_both_paths, watch
from tests.support.pools import pair
from tests.support.replicas import RESUMABLE, shared
from tests.support.scripted import Model, Tokenizer, thinker
from tests.support.scripted.harmony import ANALYSIS, FINAL, NEXT, harmony_model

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
    "%b",
]
SPECIAL = Tokenizer(added=["<tool_call>"], special=["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
REQUESTS = [
    {},
    {"include_reasoning": False},
    {"headers": {"X-Reasoning-Field": "inline"}},
    {"stop": ["B word", '"\t']},
    {"thinking_budget": 150},
    {"max_tokens": 90},
    {"return_thinking_report": True},
    {"stop": ["</think>never"]},
]


def prose(rng):
    return "\0".join(rng.choices(WORDS, [30, 30, *[1] * (len(WORDS) - 2)], k=rng.choice([5, 80, 700])))


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))]


def extras_for(dialect):
    """Returns the fields with which a client can ask for ids or logprobs, in the API that the test is about."""
    if Client.api != "chat":
        return [{"logprobs": True}] if Client.api == "responses" else [{}]
    ids = [{"return_token_ids": True}, {"return_token_ids": True, "logprobs": True}] if dialect == "vllm" else []
    return [{"logprobs": True}, {"logprobs": True, "top_logprobs": 2}, *ids]


def resumable(request):
    return {**request, "headers": {**request.get("headers", {}), **RESUMABLE}}


@pytest.mark.every_api
@pytest.mark.parametrize("seed", seeds(1, 23))
async def test_the_lane_agrees_with_the_general_path(dialect, seed, redis):
    rng = random.Random(seed)
    kind = rng.choice(["think", "special", "text", "harmony"])
    tokenizer = {"special": SPECIAL, "text": Tokenizer(added=[])}.get(kind)
    model = harmony_model() if kind == "harmony" else Model(tokenizer=tokenizer)
    opener, closer = (ANALYSIS, NEXT + FINAL) if kind == "harmony" else ("<think>", "</think>")
    options = {"step": rng.choice([1, 1, [1, 3, 2]]), "reasoning_parser": kind == "think" and rng.random() < 0.5}
    settings = {"exact_text": seed % 5 == 4, "remember": seed % 2 == 0, "coarse_steps": False, **shared(redis)}

    async with scripted(dialect, model, settings=settings, **options) as client:
        await client.chat()
        script = f"{opener}\0{' a' * 20}\0{prose(rng)}\0{closer}\0{prose(rng)}"
        model.reply = lambda prompt, _: " done" if prompt.rstrip().endswith(closer) else script
        client.engine.intercept = repeater = Repeater(client)
        for request in rng.sample(REQUESTS, 2):
            repeater.paced = rng.random() < 0.7 or "thinking_budget" in request  # one read would pass a small budget
            with_extras = request | rng.choice(extras_for(dialect))
            # SGLang's steps stay off the lane if they have several logprobs.
            may_stay_shut = dialect == "sglang" and options["step"] != 1
            for each in (request, with_extras, resumable(rng.choice([request, with_extras]))):
                _, carried = await on_both_paths(client, stream=True, **each)
                assert carried or (may_stay_shut and "logprobs" in each), each
            await on_both_paths(client, **rng.choice([request, with_extras]))


@pytest.mark.parametrize("parser", [False, True])
@pytest.mark.parametrize("paced", [False, True])
async def test_divided_characters_stay_in_the_lane(dialect, parser, paced, redis):
    text = "a 🦜鹦鹉\n🎉 b" * 20
    async with scripted(dialect, settings=shared(redis), reasoning_parser=parser) as client:
        await client.chat()
        client.engine.model.reply = thinker(text, text)
        client.engine.intercept = repeater = Repeater(client)
        repeater.paced = paced
        for request in ({}, resumable({}), *extras_for("vllm")[-2:] * (dialect == "vllm" and not parser)):
            reply, carried = await on_both_paths(client, stream=True, **request)
            assert reply.split == (text, text) and carried > [*repeater.streams.values()][-1].count(b"\n\n") - 20


@pytest.mark.parametrize("parser", [False, True])
async def test_no_id_goes_out_twice_if_the_engine_is_lost_inside_a_character(parser):
    def options():
        return {"model": Model(reply=thinker("a b c 🦜 d", "e")), "reasoning_parser": parser}

    async with pair(["vllm", "vllm"], options) as client:
        unbroken = await client.chat(stream=True, return_token_ids=True)
        for at in range(5, 10):
            assert (await broken(client, at, stream=True, return_token_ids=True)).choices == unbroken.choices


def code(rng):
    """Returns the inside of a JSON string, with its escapes divided between tokens in every way."""
    escapes = ["\\n", '\\"', "\\\\", "\\t", "\\/", "\\u00e9", "\\r"]
    pieces = [" a", " word", "):", " <", " 🦜", "%b", *escapes]
    text = "".join(rng.choices(pieces, [40, 40, *[3] * (len(pieces) - 2)], k=300))
    return "".join(character + "\0" * (rng.random() < 0.5 and character in '\\"') for character in " a" * 60 + text)


@pytest.mark.every_api
@pytest.mark.parametrize("parsers", ["none", "tools", "reasoning", "both"])
@pytest.mark.parametrize("seed", seeds(1, 5))
async def test_arguments_take_the_lane_whoever_parses_them(dialect, parsers, seed, redis):
    rng = random.Random(f"{seed} {parsers}")
    arguments = [f'{{"city": "{code(rng)}", "days": [1, "x y"]}}' for _ in range(2)]
    calls = (f'<tool_call>\n{{"name": "get_weather", "arguments": {each}}}\n</tool_call>' for each in arguments)
    options = {"tool_parser": parsers in ("tools", "both"), "reasoning_parser": parsers in ("reasoning", "both")}
    options["settings"] = {"coarse_steps": False, **shared(redis)}
    async with scripted(dialect, step=[1, 1, 2] if seed % 3 == 2 else 1, **options) as client:
        await client.chat(WEATHER, tools=TOOLS)
        client.engine.model.reply = thinker("Hm.", "\n".join(calls))
        client.engine.intercept = repeater = Repeater(client)
        repeater.paced = seed % 2 == 0
        for request in ({}, resumable({})):
            reply, carried = await on_both_paths(client, stream=True, tools=TOOLS, **request)
            assert [json.loads(each) for _, each in reply.calls] == [
                json.loads(each.replace("\0", "")) for each in arguments
            ]
            assert carried > 0.4 * reply.usage["completion_tokens"]
        await on_both_paths(client, stream=True, tools=TOOLS, **rng.choice(extras_for(dialect)))
        await on_both_paths(client, tools=TOOLS)


def vllm_event(delta, token, **more):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": [token], **more}
    return b"data: %b\n\n" % orjson.dumps({"id": "c", "created": 1, "choices": [choice]})


@pytest.mark.every_api
async def test_the_lane_keeps_interleaved_calls_apart():
    def piece(index, **function):
        named = {"id": f"call{index}", "type": "function"} if "name" in function else {}
        return vllm_event({"tool_calls": [{**named, "index": index, "function": function}]}, 50)

    texts = ['{"city": "', *"abcdef", '"}']
    first, second = ([piece(index, arguments=text) for text in texts] for index in (0, 1))
    events = [
        piece(0, name="get_weather"),
        *first[:4],
        piece(1, name="get_weather"),
        *second[:4],
        *first[4:],
        *second[4:],
    ]
    async with scripted("vllm", tool_parser=True) as client:
        await client.chat(WEATHER, tools=TOOLS)
        answering(client.engine, *events, vllm_event({}, 2, finish_reason="tool_calls"), b"data: [DONE]\n\n")
        reply, carried = await on_both_paths(client, stream=True, tools=TOOLS)
    assert carried and reply.calls == [["get_weather", "".join(texts)]] * 2


@pytest.mark.parametrize(
    "odd", [b'[{"token":}]', b'[{"token":"a"}]},"x":{"content":[{"b":2}]', b'[{"token": "a", "logprob": -1E2}]']
)
async def test_the_lane_reads_odd_logprobs_as_the_general_path_does(odd):
    usual = b'[{"token":"a","logprob":-0.5}]'
    event = vllm_event({"content": "a"}, 50, logprobs={"content": orjson.Fragment(usual)})
    async with scripted("vllm") as client:
        await client.chat()
        ending = vllm_event({}, 2, finish_reason="stop") + b"data: [DONE]\n\n"
        answering(client.engine, event * 5 + event.replace(usual, odd) + event * 5 + ending)
        with watch() as seen:
            fast = await client.chat(stream=True, logprobs=True)
        with watch(lane=False):
            assert fast.raw == (await client.chat(stream=True, logprobs=True)).raw
    assert seen.carried >= 4


@pytest.mark.every_api
@pytest.mark.parametrize("hidden", [False, True])
async def test_heartbeats_in_the_middle_of_a_lane(dialect, hidden):
    """The engine pauses in the thinking and in the answer, and each time the lane goes on afterwards."""
    words = " a" * 30
    async with scripted(dialect, settings={"heartbeat": 0.02}) as client:
        await client.chat()
        client.engine.model.reply = f"<think>{words}</think>{words}"
        with watch() as unbroken:
            await client.chat(stream=True, include_reasoning=not hidden)
        client.engine.fail_after = 10, "hang"
        with watch() as seen:
            async with client.post(client.path, client.body(stream=True, include_reasoning=not hidden)) as response:
                for tokens, following in [(10, (45, "hang")), (45, None)]:
                    await until(lambda tokens=tokens: len(client.engine.generations[-1].tokens) == tokens)
                    await asyncio.sleep(0.1)
                    client.engine.fail_after = following
                reply = read_reply(response.status, response.headers, await response.text())
    assert (reply.split, reply.reasoning_tokens) == (("" if hidden else words, words), 30)
    assert heartbeats(reply.events) >= 2 and seen.carried == unbroken.carried > 50


def vllm_events(tokenizer, parts, logprobs):
    """Returns one event for each token. A part is a script, and the field that gets its text, if any does."""
    events = []
    for script, field in parts:
        decoder = codecs.getincrementaldecoder("utf-8")()
        for token in tokenizer.script(script):
            text = decoder.decode(tokenizer.piece(token))
            entries = {"content": [{"token": text, "logprob": -1 / (token + 1)}]} if logprobs else None
            delta = {field: text} if field and (text or field == "content") else {}
            events.append(vllm_event(delta, token, logprobs=entries))
    return b"".join(events) + vllm_event({}, tokenizer.ids["<|im_end|>"], finish_reason="stop")


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
async def test_the_lane_carries_every_format_with_and_without_the_engines_parser(format, redis):
    # DeepSeek's tool openers have a token inside them, and are not tokens themselves.
    whole = [tag for tag in format.tags if not any(part in tag and part != tag for part in format.tokens)]
    model = Model(tokenizer=Tokenizer(added=whole))
    opener, closer = OPENINGS.get(format.name) or format.start[0], format.handover or format.end[0]
    thought = "".join(f" {first}{second}" for first in "abcde" for second in "klmnopqrstuvwxyz") + " 🦜 a < b"
    settings = {"models": [{"match": "*", "format": format.name}], **shared(redis)}

    async with scripted("vllm", model, settings=settings) as client:
        await client.chat()
        for markup, thinking in [(None, "reasoning"), ("content", "content")][: 1 if format.engine_only else 2]:
            parts = [(opener, markup), (thought, thinking), (closer, markup), (thought.upper(), "content")]
            for request in ({}, resumable(extras_for("vllm")[-1])):
                answering(
                    client.engine, vllm_events(model.tokenizer, parts, "logprobs" in request), b"data: [DONE]\n\n"
                )
                client.engine.requests.clear()
                reply, carried = await on_both_paths(client, stream=True, **request)
                assert carried > 50 and sum(each.path == "/detokenize" for each in client.engine.requests) < 120
                assert reply.split == (thought, thought.upper())
                assert reply.reasoning_tokens == len(model.tokenizer.script(thought)) + (format.name == "hunyuan_a13b")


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
    shape = shape_of(event("Hi", 1, created=9), "Hi", Rules(True, banned, newlines_apart=True))
    data = b"data: %b\n\n" % event(text, token, created=10)
    assert shape.findall(data) == [(text.encode(), b"", b"", b"7", b"") if fits else (b"", b"", b"", b"", data)]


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
