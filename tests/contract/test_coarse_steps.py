"""A reply that is not streamed costs the engine few chunks, and is the same as it would be from single tokens."""

import asyncio
import contextlib
import random

import pytest
from aiohttp import web

from proxy.config import catalogue
from proxy.lifecycle import whole
from tests.core.support import OPENINGS
from tests.support.harness import (
    CHAT,
    FOREVER,
    SCHEMA,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    proxy_before,
    scripted,
    sent,
    until,
)
from tests.support.pools import pair
from tests.support.scripted import Engine, Model, Tokenizer, thinker

WORDS = [" a", " word", ".", "\n", "\n\n", " é", "🦜", "五", " <", '"']
REQUESTS = [{}, {"include_reasoning": False}, {"max_tokens": 60}, {"thinking_budget": 64}, {"stop": [" word."]}]
CHAT_REQUESTS = [{"n": 2}, {"logprobs": True, "include_reasoning": False}, {"return_token_ids": True}]
SESSION = {"X-Session-Id": "s"}


def prose(rng, tags=()):
    """Returns a script of ordinary tokens, in which some of the tags may be spelled."""
    words = [*WORDS, *(f"{tag[:2]}\0{tag[2:]}" for tag in tags)]
    weights = [20, 20, *[1] * (len(words) - 2)]
    return "\0".join([" a", *rng.choices(words, weights, k=rng.choice([3, 40, 200])), " z"])


def seen(reply):
    assert reply.error is None
    return reply.choices, reply.usage["completion_tokens"], reply.reasoning_tokens, reply.estimated


@contextlib.asynccontextmanager
async def both_ways(engine, **settings):
    """Gives a function that asks through a proxy with coarse steps and one without, whose replies must agree."""
    settings["remember"] = False
    async with (
        engine,
        proxy_before(engine, coarse_steps=False, **settings) as fine,
        proxy_before(engine, **settings) as coarse,
    ):

        async def ask(*question, **fields):
            expected, actual = [await client.chat(*question, **fields) for client in (fine, coarse)]
            assert seen(actual) == seen(expected), (fields, engine.model.reply)
            return actual

        await ask()
        yield ask


@pytest.mark.slow
@pytest.mark.every_api
@pytest.mark.parametrize("format", catalogue.built_in(), ids=lambda format: format.name)
async def test_every_format_is_read_alike(dialect, format, api):
    rng = random.Random(f"{dialect}{format.name}{api}")
    # DeepSeek's tool openers have a token inside them, and are not tokens themselves.
    tags = [tag for tag in format.tags if not any(part in tag and part != tag for part in format.tokens)]
    model = Model(tokenizer=Tokenizer(added=tags))
    opener, closer = OPENINGS.get(format.name) or format.start[0], format.handover or format.end[0]
    async with both_ways(Engine(dialect, model), models=[{"match": "*", "format": format.name}]) as ask:
        for fields in [*REQUESTS, *(CHAT_REQUESTS if api == "chat" else ())]:
            if format.engine_only and "thinking_budget" in fields:
                continue  # it is refused
            answer = prose(rng, tags[:2])
            script = f"{opener}\0{prose(rng, tags[:2])}\0{closer}\0{answer}"
            model.reply = lambda prompt, _, script=script, answer=answer: answer if " a" in prompt else script
            await ask(**fields)


@pytest.mark.every_api
@pytest.mark.parametrize("tool_parser", [False, True])
async def test_the_engines_parsers_change_nothing(dialect, tool_parser, api):
    rng, engine = random.Random(api), Engine(dialect, reasoning_parser=True, tool_parser=tool_parser)
    async with both_ways(engine) as ask:
        assert (await ask(WEATHER, tools=TOOLS)).calls == [["get_weather", '{"city": "Paris"}']]
        await ask(response_format=SCHEMA)
        for fields in [*REQUESTS, *([{"tools": TOOLS}, {}] * 2), *(CHAT_REQUESTS if api == "chat" else ())]:
            tags = ["<think>", "</think>"]
            again = rng.choice(["", f"<think>{prose(rng)}</think>"]) if fields == {} else ""
            answer = prose(rng, tags)
            script = f"<think>\n{prose(rng, tags)}\n</think>{again}\n\n{answer}"
            engine.model.reply = lambda prompt, _, script=script, answer=answer: answer if " a" in prompt else script
            await ask(**fields)


async def test_a_spelled_closer_is_not_taken_for_one_that_is_a_stop_token(dialect):
    async with scripted(dialect) as client:
        await client.chat()
        model = client.engine.model
        model.reply = "<think>\na b </\0think> c d</think>\n\nYes."
        reply = await client.chat(stop_token_ids=[model.tokenizer.ids["</think>"]])
        assert reply.split == ("a b </think> c d", "")


@pytest.mark.parametrize("parser", [False, True])
@pytest.mark.parametrize(
    ("answer", "fields"),
    [
        ("a b\n\nc d e f", {"stop": ["\n\n"]}),
        ("Q a\nQ b c d", {"stop": ["\nQ"]}),
        ("a X b c d e f X g h i j k l m n X o", {"stop": [" X"], "min_tokens": 12}),
    ],
)
async def test_a_stop_string_ends_a_reply_at_the_same_token(answer, fields, parser):
    engine = Engine("vllm", reasoning_parser=parser)
    async with both_ways(engine) as ask:
        for words in range(1, 9):
            engine.model.reply = f"<think>{' a' * words}</think>\n\n{answer}"
            await ask(**fields)


async def test_a_whole_reply_with_many_markers_needs_one_question_at_most():
    cities = [f"a city with the number {number}" for number in range(40)]
    calls = [
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in cities
    ]
    async with scripted("sglang") as client:
        await client.chat(WEATHER, tools=TOOLS)
        client.engine.model.reply = "<think>\na\n</think>\n\n" + "\n".join(calls) + "\nI wrote </\0tool_call> there."
        client.engine.requests.clear()
        reply = await client.chat(WEATHER, tools=TOOLS)
        assert reply.calls == [["get_weather", f'{{"city": "{city}"}}'] for city in cities]
        assert [request.path for request in client.engine.requests] == [CHAT, "/detokenize"]


@pytest.mark.every_api
@pytest.mark.parametrize("status", [404, 500])
async def test_a_reply_is_not_lost_if_the_engine_will_not_decode_a_long_step(dialect, status):
    async def refuse(request, _):
        return web.json_response({}, status=status) if request.path == "/detokenize" else None

    async with scripted(dialect) as client:
        await client.chat()
        engine = client.engine
        engine.model.reply, engine.intercept = f"<think>\na </\0think>{' b' * 20}\n</think>\n\nYes.", refuse
        reply = await client.chat()
        assert (reply.error, reply.split) == (None, (f"a </think>{' b' * 20}", "Yes."))
        assert sent(engine)["stream"] and "stream_interval" not in sent(engine)


async def test_such_a_reply_starts_again_on_the_backend_that_it_has_moved_to(log):
    async def refuse(request, _):
        has_moved = bool(client.spare.generations)  # the move itself needs ids decoded
        return web.json_response({}, status=500) if request.path == "/detokenize" and has_moved else None

    thought = f"{' a' * 52} </\0think> b"
    async with pair(["vllm", "vllm"]) as client:
        client.engine.fail_after = 5, "cut"
        await client.chat()  # the second engine is probed
        for engine in (client.engine, client.spare):
            engine.model.reply = thinker(thought, "Yes.")
            engine.generations.clear()
        client.engine.fail_after, client.spare.intercept = (35, "cut"), refuse
        assert (await client.chat()).split == (thought.replace("\0", ""), "Yes.")
    assert len(client.engine.generations) == 1 and "stream_interval" not in sent(client.spare)
    assert (log[-1]["backend"], log[-1]["failovers"]) == (client.spare.url, 1)


@pytest.mark.parametrize("parser", [False, True])
async def test_an_ordinary_request_asks_the_engine_nothing_else(dialect, parser):
    async with scripted(dialect, reasoning_parser=parser, settings={"remember": False}) as client:
        await client.chat()
        client.engine.model.reply = f"<think>\n{prose(random.Random(5))} 🦜\n</think>\n\nYes."
        client.engine.requests.clear()
        assert (await client.chat()).content == "Yes."
        (request,) = client.engine.requests
        assert request.body["stream"] is False if dialect == "sglang" else request.body["stream_interval"] == 128


@pytest.mark.parametrize(
    ("fields", "settings", "step"),
    [
        ({"stream": True}, {}, None),
        ({}, {"coarse_steps": False}, None),
        ({"headers": SESSION}, {}, 32),
        ({"stop_loops": True}, {}, 32),
        ({"thinking_budget": 160}, {}, 10),
        ({"thinking_budget": 10}, {}, None),
        ({"answer_reserve": 100, "max_tokens": 420}, {}, 20),
        ({"stop": ["5"]}, {}, 8),
        ({"response_format": SCHEMA}, {}, 8),
        ({}, {"engine_timeout": 50}, 5),
    ],
)
async def test_a_promise_in_use_gets_the_steps_that_it_needs(dialect, fields, settings, step):
    async with scripted(dialect, settings=settings) as client:
        assert (await client.chat(**fields)).error is None
        body = client.engine.generations[-1].body
        assert (body["stream"], body.get("stream_interval")) == (True, step if dialect == "vllm" else None)


async def test_a_client_may_choose_its_own_steps():
    async with scripted("vllm") as client:
        await client.chat(stream_interval=3)
        assert sent(client.engine)["stream_interval"] == 3


@pytest.mark.parametrize("tool_parser", [False, True])
async def test_only_an_engines_own_tool_parser_gets_single_tokens(dialect, tool_parser):
    async with scripted(dialect, tool_parser=tool_parser) as client:
        assert (await client.chat(WEATHER, tools=TOOLS)).finish == "tool_calls"
        body = client.engine.generations[-1].body
        assert (body["stream"] and "stream_interval" not in body) == tool_parser


async def test_an_engine_that_fails_the_trial_is_asked_for_each_token(dialect):
    async def refuse_whole(request, body):
        return web.json_response({}, status=400) if request.path == CHAT and not body.get("stream") else None

    async with scripted(dialect, intervals=False, intercept=refuse_whole) as client:
        assert (await client.chat()).split == (SUM_THOUGHT, SUM_ANSWER)
        assert "stream_interval" not in sent(client.engine)


async def test_the_tokens_of_a_whole_reply_are_counted_when_its_client_leaves(log):
    async with scripted("sglang") as client:
        await client.chat()
        engine, before = client.engine, len(client.engine.generations)
        engine.fail_after = 20, "hang"
        asking = asyncio.create_task(client.chat(FOREVER))
        await until(lambda: any(len(each.tokens) == 20 for each in engine.generations[before:]))
        asking.cancel()
        await until(lambda: log[-1].get("status") == 499)
        assert sent(engine, "/abort_request") == {"rid": sent(engine)["rid"]}
        assert (log[-1]["completion_tokens"], log[-1]["reasoning_tokens"]) == (20, 19)


async def test_a_whole_reply_outlasts_the_timeout_while_its_engine_works(dialect):
    in_one_piece = {"prompt_logprobs": 0} if dialect == "vllm" else {"return_token_ids": True}
    async with scripted(dialect, settings={"engine_timeout": 0.2}) as client:
        await client.chat()
        engine = client.engine
        engine.fail_after = 5, "hang"
        engine.requests.clear()
        asking = asyncio.create_task(client.chat(**in_one_piece))
        await until(lambda: len(engine.requests) > 2)
        engine.fail_after = None
        assert (await asking).split == (SUM_THOUGHT, SUM_ANSWER)
        engine.fail_after = 0, "hang"
        assert (await client.chat(**in_one_piece)).error["code"] == "engine_timeout"


@pytest.mark.parametrize("status", [504, 502])
async def test_a_gateway_that_gives_up_on_silence_gets_streams(status, log, monkeypatch):
    async def gateway(request, body):
        return web.Response(status=status) if request.path == CHAT and not body.get("stream") else None

    async with scripted("sglang") as client:
        await client.chat()
        client.engine.intercept = gateway
        if status == 502:
            assert (await client.chat()).status == 502  # it came too soon to be a time-out
            monkeypatch.setattr(whole, "_SHORTEST_IDLE_LIMIT", 0)
        reply = await client.chat(n=2)
        assert [choice.content for choice in reply.choices.values()] == [SUM_ANSWER] * 2
        client.engine.requests.clear()
        assert (await client.chat()).reasoning_tokens == 25
        assert all(request.body["stream"] for request in client.engine.requests if request.path == CHAT)
        assert sum(line["event"] == "silence_cut" for line in log) == 1


@pytest.mark.slow
async def test_an_engine_that_is_full_of_whole_replies_does_not_look_hung(log):
    queue = asyncio.Event()

    async def full(request, body):
        if request.path == CHAT and body.get("max_tokens") == 1:
            await queue.wait()

    async with (
        Engine("sglang") as first,
        Engine("sglang") as second,
        proxy_before(first, second, hang_timeout=0.4) as client,
    ):
        await client.chat()
        busy, idle = sorted((first, second), key=lambda engine: not engine.generations)
        busy.intercept, busy.fail_after = full, (5, "hang")
        asking = asyncio.create_task(client.chat())
        await until(lambda: sum(request.path == "/health_generate" for request in busy.requests) > 2)
        assert not idle.generations

        busy.fail_after = 0, "hang"  # from now on it really hangs
        assert (await asking).split == (SUM_THOUGHT, SUM_ANSWER)
        assert idle.generations and log[-1]["failovers"] == 1
        queue.set()
