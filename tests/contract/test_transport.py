"""Disconnects, slow readers, quiet streams, and engines that misbehave."""

import asyncio
import itertools
import json
import socket

import pytest
from aiohttp import web

from tests.support.harness import (
    CHAT,
    OPENED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    answering,
    chat_body,
    heartbeats,
    proxy_before,
    read_reply,
    scripted,
    sent,
    until,
)
from tests.support.scripted import Engine, Model


def raw_request(body, version="1.1", path=CHAT):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/{version}\r\nHost: proxy\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def port_of(client):
    return int(client.url.rpartition(":")[2])


def chunk(text, token, finish=None, delta=(), choice=(), **fields):
    said = {"index": 0, "delta": {"content": text, **dict(delta)}, "finish_reason": finish, "token_ids": [token]}
    return {"id": "c", "model": "m", "choices": [{**said, **dict(choice)}], **fields}


@pytest.mark.every_api(unless=lambda path: path != CHAT)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_client_that_leaves_aborts_the_engine(dialect, stream, path, log):
    async with scripted(dialect) as client:
        await client.chat()
        engine = client.engine
        engine.fail_after, before = (3, "hang"), len(engine.generations)
        _, writer = await asyncio.open_connection("127.0.0.1", port_of(client))
        if path == CHAT:
            writer.write(raw_request(client.body(stream=stream), path=client.path))
        else:
            writer.write(raw_request(chat_body(stream=stream, prompt=SUM), path=path))
        await until(lambda: engine.generations[before:] and engine.generations[-1].tokens)
        writer.close()
        await until(lambda: engine.generations[-1].aborted and log[-1].get("status") == 499)
        assert (log[-1]["status"], log[-1]["error"]) == (499, "client_left")


@pytest.mark.every_api(quick=False)
async def test_a_slow_client_slows_the_engine(dialect):
    async with scripted(dialect, context=10**9) as client:
        await client.chat()
        total = 150
        client.engine.model.reply = lambda *_: itertools.chain(
            ["<think>"], itertools.repeat(" " + "x" * 200_000, total)
        )
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        sock.connect(("127.0.0.1", port_of(client)))
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write(raw_request(client.body(stream=True), "1.0", client.path))
        await reader.readuntil(b"\r\n\r\n")
        tokens, seen = client.engine.generations[-1].tokens, -1
        while seen != len(tokens):
            seen = len(tokens)
            await asyncio.sleep(0.3)
        assert seen < total / 2
        reply = read_reply(200, {"Content-Type": "text/event-stream"}, (await reader.read()).decode())
        assert len(reply.thinking) == total * 200_001
        writer.close()


async def test_a_first_chunk_of_200_000_ids():
    async with scripted(context=300_000) as client:
        reply = await client.both("word " * 200_000 + SUM, **OPENED)
        assert reply.split == (SUM_THOUGHT, SUM_ANSWER) and reply.usage["prompt_tokens"] > 200_000


async def test_connections_are_reused(dialect):
    async with scripted(dialect) as client:
        peers = []

        async def note(request, _):
            peers.append(request.transport.get_extra_info("peername"))

        await client.chat()
        client.engine.intercept = note
        for _ in range(20):
            await client.chat(stream=True)
        assert len(set(peers)) < len(peers)


async def test_the_engines_idle_close_is_no_error(dialect):
    async with scripted(dialect, idle_timeout=0.02) as client:
        for pause in (0, 0.018, 0.019, 0.02, 0.021, 0.05):
            await asyncio.sleep(pause)
            assert (await client.chat(stream=True)).content == SUM_ANSWER


@pytest.mark.every_api(quick=False)
async def test_a_connection_closed_as_we_use_it_is_tried_once_more():
    async with scripted() as client:
        await client.chat()

        async def close_once(request, _):
            client.engine.intercept = None
            request.transport.close()
            return web.Response()

        client.engine.intercept = close_once
        assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.every_api
@pytest.mark.parametrize("hidden", [False, True])
async def test_a_quiet_stream_gets_heartbeats(dialect, hidden):
    async with scripted(dialect, Model(reply="<think>a b</think>c"), settings={"heartbeat": 0.03}) as client:
        await client.chat()
        client.engine.delay, client.engine.keepalive = 0.1, 0.02
        reply = await client.chat(stream=True, include_reasoning=not hidden)
        assert reply.split == ("" if hidden else "a b", "c")
        assert heartbeats(reply.events) >= 4


@pytest.mark.every_api
@pytest.mark.parametrize(("how", "code"), [("error", 500), ("cut", "engine_lost"), ("hang", "engine_timeout")])
async def test_a_broken_generation_ends_in_an_error(dialect, how, code, api):
    if code == 500 and api != "chat":  # the others have only strings as codes
        code = "engine_error"
    async with scripted(dialect, settings={"engine_timeout": 0.3}) as client:
        await client.chat()
        client.engine.delay = 0.002

        async def after_the_probe(request, body):
            client.engine.fail_after = (5, how) if body and body.get("user") else None

        client.engine.intercept = after_the_probe
        streamed = await client.chat(stream=True, user="u")
        assert (streamed.status, streamed.error["code"]) == (200, code)
        assert SUM_THOUGHT.startswith(streamed.thinking) and streamed.thinking
        whole = await client.chat(user="u")
        assert whole.status >= 500 and whole.error["code"] == code
        assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.every_api(quick=False)
async def test_an_error_after_the_engines_200_keeps_its_status(dialect):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    async with scripted(dialect) as client:
        reply = await client.chat(stream=True, response_format=bad)
        assert reply.status == 400 and "no-such-type" in reply.error["message"]


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    "parts",
    [
        [chunk("a", 1001)],
        [chunk("a", 1001), b"data: [DONE]\n\n"],
        [chunk("a", 1001, "abort"), b"data: [DONE]\n\n"],
        [chunk("a", 1001), b"data: {not json\n\n"],
        [chunk("a", 1001), [1]],
        [chunk(5, 1001)],
        [chunk("a", 1001, choice={"index": 7})],
        [],
    ],
)
async def test_an_unfinished_or_garbled_stream_is_never_a_success(parts):
    async with scripted() as client:
        await client.chat()
        answering(client.engine, *parts)
        assert (await client.chat(stream=True)).error["code"].startswith("engine_")


async def test_unknown_fields_pass_both_ways():
    async with scripted() as client:
        await client.chat(novel={"a": 1})
        assert sent(client.engine)["novel"] == {"a": 1}
        usage = {"prompt_tokens": 1, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
        answering(
            client.engine,
            b": comment\r\nretry: 5\r\n\r\n",
            chunk("<think>", 3, top="t"),
            chunk("a", 1001, delta={"inner": "i"}),
            chunk("", 2, "stop", choice={"middle": "m"}),
            {"choices": [], "usage": {**usage, "completion_tokens_details": {"audio_tokens": 0}}},
            b"data: [DONE]\n\n",
        )
        for stream in (True, False):
            reply = await client.chat(stream=stream)
            assert all(field in reply.raw for field in ('"top":"t"', '"inner":"i"', '"middle":"m"'))
            details = {"audio_tokens": 0, "reasoning_tokens": 1}
            assert reply.usage == {**usage, "total_tokens": 4, "completion_tokens_details": details}


@pytest.mark.every_api(quick=False)
async def test_ids_that_went_missing_make_the_count_an_estimate():
    async with scripted() as client:
        await client.chat()
        usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 9}}
        answering(client.engine, chunk("<think>", 3), chunk("a b c", 1001), chunk("", 2, "stop"), usage)
        reply = await client.chat()
        assert (reply.reasoning_tokens, reply.estimated) == (3, True)


async def test_the_proxy_may_start_before_its_engine(dialect):
    engine = await Engine(dialect).start()
    await engine.stop()
    async with proxy_before(engine) as client:
        assert [(await client.get(path)).status for path in ("/health", "/ready")] == [200, 503]
        assert (await client.chat()).error["code"] == "engine_unreachable"
        async with engine:
            assert (await client.get("/ready")).status == 200
            assert (await client.chat()).split == (SUM_THOUGHT, SUM_ANSWER)
