"""Requests that are unusual or wrong as HTTP or as JSON."""

import asyncio
import gzip
import json
import math

import orjson
import pytest
from aiohttp import compression_utils
from hypothesis import given
from hypothesis import strategies as st

from proxy.http.loose_json import as_json
from tests.support.harness import CHAT, SUM, SUM_ANSWER, answering, chat_body, read_reply, scripted, sent
from tests.support.lanes import watch

BODY = json.dumps(chat_body()).encode()


def request(*headers, body=BODY, path=CHAT, version="1.1"):
    lines = f"POST {path} HTTP/{version}", "Host: x", *headers, f"Content-Length: {len(body)}", "", ""
    return "\r\n".join(lines).encode() + body


async def exchange(client, *pieces):
    """Sends bytes, and returns all that comes back until the proxy closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.url.rpartition(":")[2])
    for piece in pieces:
        writer.write(piece)
        await writer.drain()
        await asyncio.sleep(0.005)
    try:
        return await asyncio.wait_for(reader.read(), 10)
    finally:
        writer.close()


def parsed(reply, api="chat"):
    head, _, body = reply.decode().partition("\r\n\r\n")
    first, *lines = head.split("\r\n")
    return read_reply(int(first.split()[1]), dict(line.split(": ", 1) for line in lines), body, api)


async def test_repeated_headers_are_read_as_the_first():
    async with scripted() as client:
        for name in ("Content-Type", "User-Agent", "ETag"):
            data = request(f"{name}: application/json", "Accept: */*", f"{name.lower()}: other", "Accept: */*")
            cut = data.index(b"Content-Length")
            for pieces in ([data], [data[:9], data[9 : cut + 3], data[cut + 3 : -9], data[-9:]]):
                assert parsed(await exchange(client, *pieces)).content == SUM_ANSWER
        twice = "User-Agent: a", "User-Agent: b"
        zipped = request(*twice, "Content-Encoding: gzip", body=gzip.compress(BODY + b" " * (1 << 20)))
        assert parsed(await exchange(client, zipped)).content == SUM_ANSWER

        reader, writer = await asyncio.open_connection("127.0.0.1", client.url.rpartition(":")[2])
        writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        await reader.readuntil(b"}")
        writer.write(request(*twice))
        assert parsed(await reader.read()).content == SUM_ANSWER
        writer.close()


CHUNKED = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
WRONG = {
    "no HTTP": ([b"\x16\x03\x01\x02\x00\x01\xff\r\n\r\n"], 400, "invalid_http"),
    "no colon": ([request("broken")], 400, "invalid_http"),
    "no host": ([b"GET /health HTTP/1.1\r\n\r\n"], 400, "invalid_http"),
    "two hosts": ([request("Host: y")], 400, "invalid_http"),
    "two lengths": ([request("User-Agent: a", "User-Agent: b", "Content-Length: 1")], 400, "invalid_http"),
    "length and chunks": ([request("ETag: a", "ETag: b", "Transfer-Encoding: chunked")], 400, "invalid_http"),
    "version": ([request(version="7.x")], 400, "invalid_http"),
    "many headers": ([request(*(f"X-{n}: a" for n in range(300)))], 400, "invalid_http"),
    "long path": ([request(path="/" + "a" * 70_000)], 400, "headers_too_large"),
    "endless head": ([b"GET / HTTP/1.1\r\n", *[b"A: " + b"a" * 30_000 + b"\r\n"] * 3], 400, "headers_too_large"),
    "chunk with the head": ([CHUNKED + b"zz\r\n"], 400, "invalid_http"),
    "later chunk": ([CHUNKED + b"1\r\n{\r\n", b"zz\r\n"], 400, "invalid_body"),
    "not gzip": ([request("Content-Encoding: gzip", "Connection: close")], 400, "invalid_body"),
    "expect": ([request("Expect: more", "Connection: close")], 417, "invalid_http"),
    "asterisk": ([b"OPTIONS * HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"], 404, "not_found"),
}


@pytest.mark.parametrize("case", WRONG)
async def test_wrong_http_gets_an_error_in_json_and_a_log_line(case, log):
    pieces, status, code = WRONG[case]
    async with scripted() as client:
        reply = parsed(await exchange(client, *pieces))
    assert (reply.status, reply.error["code"]) == (status, code)
    assert (log[0]["request_id"], log[0]["error"]) == (reply.headers["X-Request-Id"], code)


@pytest.mark.skipif(compression_utils.HAS_BROTLI or compression_utils.HAS_ZSTD, reason="the encodings are supported")
@pytest.mark.parametrize(("api", "path", "encoding"), [("chat", CHAT, "zstd"), ("messages", "/v1/messages", "br")])
async def test_an_unsupported_encoding_is_named_though_the_body_is_still_arriving(api, path, encoding):
    async with scripted() as client:
        reply = await exchange(client, request(f"Content-Encoding: {encoding}", path=path, body=bytes(16 << 20)))
    assert parsed(reply, api).status == 415 and "Content-Encoding" in parsed(reply, api).error["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_stream_in_http_1_0_ends_by_closing_a_connection_that_was_to_be_kept(path):
    body = json.dumps(chat_body(stream=True, prompt=SUM)).encode()
    async with scripted() as client:
        reply = await exchange(client, request("Connection: keep-alive", body=body, path=path, version="1.0"))
    assert reply.endswith(b"data: [DONE]\n\n") and b"keep-alive" not in reply


async def test_what_only_pythons_json_reads():
    async with scripted() as client:
        reply = await client.chat(user="a\ud83e", unknown=math.nan, logit_bias={"9": -math.inf})
        assert reply.content == SUM_ANSWER
        assert sent(client.engine).items() >= {"user": "a\ufffd", "logit_bias": {"9": "-Infinity"}}.items()
        assert (await client.chat(max_tokens=math.nan)).error["param"] == "max_tokens"
        assert (await client.chat(user="\ud83e", priority=-5)).error["code"] == "field_not_allowed"


TEXT = st.lists(st.sampled_from(["\ud83e", "\udd9c", "\\", "ud83e", '"', "NaN", "-Infinity", "é", "-"])).map("".join)
VALUES = st.recursive(TEXT | st.floats(), lambda inner: st.lists(inner, max_size=4), max_leaves=8)


@given(VALUES)
def test_loose_json_changes_nothing_else(value):
    def expected(value):
        if isinstance(value, list):
            return list(map(expected, value))
        if isinstance(value, str):
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value if math.isfinite(value) else json.dumps(value)

    assert orjson.loads(as_json(json.dumps(value).encode())) == expected(value)


@pytest.mark.parametrize("wrong", [b"\xff", b"\xe4\xbd", b"\xed\xa0\x80"])
async def test_the_lane_forwards_no_invalid_utf_8(wrong):
    chunk = b'data: {"id":"c","created":1,"choices":[{"index":0,"delta":{"content":"%b"},"token_ids":[50]}]}\n\n'
    async with scripted() as client:
        await client.chat()
        answering(client.engine, *[chunk % "é".encode()] * 20, chunk % wrong, chunk % b"a")
        with watch() as seen:
            reply = await client.chat(stream=True)
    assert seen.carried
    assert (reply.content, reply.error["code"]) == ("é" * 20, "engine_malformed")
