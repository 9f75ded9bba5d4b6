"""The installed command, its log, and the `openai` client."""

import asyncio
import json
import re
import shlex
import signal
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

from proxy.telemetry import logs
from proxy.telemetry.record import RequestRecord
from tests.support.harness import (
    COMMAND,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    bearer,
    chat_body,
    checked,
    connected,
    proxy_process,
    scripted,
)
from tests.support.scripted import Engine


async def test_one_log_line_a_request_with_no_secrets(dialect):
    async with Engine(dialect) as engine, proxy_process("--backend", engine.url + "/v1/") as client:
        reply = await client.chat(SUM + " SECRET", headers={"X-Request-Id": "r-1", **bearer("SECRET")})
        assert reply.headers["X-Request-Id"] == "r-1"
        assert len((await client.chat(stream=True, headers={"X-Request-Id": "a b"})).headers["X-Request-Id"]) == 32

        async def echo(*_):
            return web.json_response({"message": 'SECRET\n\n  File "/srv/engine.py", line 1'}, status=400)

        engine.intercept = echo
        assert (await client.chat()).error["message"] == "SECRET"
        reader, writer = await asyncio.open_connection("127.0.0.1", client.url.rpartition(":")[2])
        writer.write(b"GET /SECRET HTTP/1.1\r\nAuthorization SECRET\r\n\r\n")
        await reader.read()
        writer.close()
        client.process.send_signal(signal.SIGTERM)
        assert await client.process.wait() == 0

    first, _, failed, malformed = [line for line in client.lines if line["event"] == "request"]
    expected = {
        "request_id": "r-1",
        "model": "tiny-think",
        "backend": engine.url,
        "format": "think",
        "evidence": "ids",
        "status": 200,
        "finish_reason": "stop",
        "prompt_tokens": reply.usage["prompt_tokens"],
        "completion_tokens": reply.usage["completion_tokens"],
        "reasoning_tokens": reply.reasoning_tokens,
    }
    assert first.items() >= expected.items()
    assert 0 < first["first_token_ms"] <= first["first_answer_ms"] <= first["duration_ms"]
    assert (failed["status"], failed["error"]) == (400, "engine_error")
    assert (malformed["status"], malformed["error"]) == (400, "invalid_http")
    assert not re.search("SECRET|Start at", json.dumps(client.lines))


async def test_a_port_in_use_is_named():
    async with Engine("vllm") as engine:
        flags = ["serve", "--backend", engine.url, "--port", str(engine.port)]
        process = await asyncio.create_subprocess_exec(COMMAND, *flags, stderr=asyncio.subprocess.PIPE)
        assert f"port {engine.port}".encode() in (await process.communicate())[1] and process.returncode == 2


async def test_the_demo_shows_each_feature_and_its_proxy_and_engine_can_be_used(tmp_path):
    process = await asyncio.create_subprocess_exec(COMMAND, "demo", stdout=asyncio.subprocess.PIPE, cwd=tmp_path)
    try:
        shown = (await asyncio.wait_for(process.stdout.readuntil(b"}'\n"), 30)).decode()
        for row in (
            r'reasoning_content +"It is </think> in text."\s+content +"It is </think>."',
            r'thinking_budget: 10 .*\s+content +"The answer is 5."\s+reasoning_tokens +10\n',
            r'tool_calls +\[\{"name": "get_weather", "arguments": .*Paris',
            rf'/v1/responses +reasoning item +"{SUM_THOUGHT}"',
            rf'/v1/messages +thinking block +"{SUM_THOUGHT}"',
        ):
            assert re.search(row, shown), row
        _, url, *_, body = shlex.split(shown.splitlines()[-1])
        async with connected(url) as client:
            message = (await (await client.post("", json.loads(body))).json())["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == (SUM_THOUGHT, SUM_ANSWER)
        report = await checked(SimpleNamespace(url=re.search(r"the mock engine at (\S+)\. ", shown)[1]))
        assert report["ok"] and report["backends"][0]["models"][0]["limits"] == []
    finally:
        process.terminate()
        await process.wait()


async def test_the_openai_client(dialect):
    async with (
        scripted(dialect, tool_parser=True, settings={"heartbeat": 0.01}, delay=0.002) as proxy,
        openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="k", max_retries=0) as client,
    ):
        whole = await client.chat.completions.create(**chat_body())
        async with client.chat.completions.stream(**chat_body(), stream_options={"include_usage": True}) as stream:
            joined = await stream.get_final_completion()
        for reply in (whole, joined):
            message = reply.choices[0].message
            assert (message.role, message.reasoning_content, message.content) == ("assistant", SUM_THOUGHT, SUM_ANSWER)
            assert reply.usage.completion_tokens_details.reasoning_tokens == 25

        async with client.chat.completions.stream(**chat_body(WEATHER, tools=TOOLS)) as stream:
            (call,) = (await stream.get_final_completion()).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})

        proxy.engine.fail_after = (4, "cut")
        with pytest.raises(openai.APIError, match="broke off"):
            async for _ in await client.chat.completions.create(**chat_body(), stream=True):
                pass


def test_the_console_format_prints_a_stack_without_the_message(capfd):
    logs.configure("info", "console")
    try:
        raise ValueError("SECRET")
    except ValueError as error:
        assert logs.as_api_error(error, RequestRecord("r", "GET", None)).status == 500
    logs.flush()
    printed = capfd.readouterr().err
    assert "test_command.py" in printed and "ValueError" in printed and "SECRET" not in printed
