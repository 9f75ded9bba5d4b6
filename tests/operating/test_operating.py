"""Limits, shutdown, workers, CORS and metrics."""

import asyncio
import gzip
import json
import os
import re
import resource
import signal
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from tests.support.apis import APIS
from tests.support.harness import (
    SUM,
    SUM_ANSWER,
    Client,
    answering,
    assistant,
    bearer,
    chat_body,
    connected,
    proxy_process,
    read_reply,
    scripted,
    until,
    user,
)
from tests.support.scripted import Engine

ROOT = Path(__file__).parents[2]
KEY = bearer("k")
TRACE = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"


async def samples(client):
    text = await (await client.get("/metrics")).text()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    return sum(s.value for s in found if s.name == f"thinkproxy_{name}" and s.labels.items() >= labels.items())


async def raw(client, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", client.url.rpartition(":")[2])
    writer.write(data)
    return reader, writer


def head(length):
    return f"POST {APIS[Client.api].PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


async def hanging(client, relayed=None, headers=None):
    before = len(client.engine.generations)
    client.engine.fail_after = (4, "hang")
    body = chat_body(stream=True, prompt=SUM) if relayed else client.body(stream=True)
    response = await client.post(relayed or client.path, body, headers)
    await until(lambda: client.engine.generations[before:] and len(client.engine.generations[-1].tokens) == 4)
    return response


@pytest.mark.every_api(quick=False)
@pytest.mark.slow
async def test_limits_hold_under_a_cap_on_memory():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        resource.prlimit(client.process.pid, resource.RLIMIT_DATA, (700 << 20, 700 << 20))

        async def refusal(data, **headers):
            response = await client.session.post(client.url + client.path, data=data, headers=headers)
            return response.status, (await response.json())["error"]["code"]

        reader, writer = await raw(client, head(1 << 40))
        assert b"max_body_mb" in await reader.readuntil(b"}}")
        writer.close()
        bomb = gzip.compress(bytes(1 << 26), 1) * 16
        assert await refusal(bomb, **{"Content-Encoding": "gzip"}) == (413, "body_too_large")
        assert await refusal(b"[" * 1_000_000) == (400, "invalid_json")
        assert await refusal(b'{"a": [' + b"{}," * 200_000 + b"[" * 200 + b"]" * 201 + b"}") == (400, "body_too_deep")

        uploads = [await raw(client, head(60 << 20) + b" " * (59 << 20)) for _ in range(6)]
        replies = [asyncio.ensure_future(reader.readuntil(b"}}")) for reader, _ in uploads]
        done, waiting = await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
        assert b"too_many_uploads" in done.pop().result()
        assert (await client.chat()).content == SUM_ANSWER
        for future in waiting:
            future.cancel()
        for _, writer in uploads:
            writer.transport.abort()


@pytest.mark.every_api(quick=False)
async def test_a_body_of_too_many_values():
    async with scripted() as client:
        assert (await client.chat(padding=[0] * 2_000_001)).error["code"] == "body_too_complex"


@pytest.mark.every_api(quick=False)
async def test_a_long_header_is_refused():
    async with scripted() as client:
        assert (await client.chat(headers={"X-Session-Id": "s" * 257})).error["param"] == "X-Session-Id"
        assert (await client.chat(headers={"Cookie": "x" * 60_000})).content == SUM_ANSWER
        assert (await client.chat(headers={"Cookie": "x" * 70_000})).error["code"] == "headers_too_large"


@pytest.mark.every_api(quick=False)
async def test_slow_uploads_are_ended():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--upload-timeout", "0.1") as client:
        reader, writer = await raw(client, head(100) + b"{")
        assert b" 408 " in await reader.readline()
        writer.close()
        reader, writer = await raw(client, b"POST /v1/chat")
        assert await asyncio.wait_for(reader.read(), 10) == b""
        writer.close()


async def test_closed_connections_are_not_kept_for_the_upload_timeout():
    app, listener = create_app(sources.load({}, {})), server.bind("127.0.0.1", 0)
    async with server.serving(app, listener) as runner:
        async with connected(server.url_of(listener)) as client:
            await client.get("/health")
            sweeper = asyncio.create_task(app[SERVICE].connections.sweep(runner, 3600))
            assert app[SERVICE].connections.spoken
        await until(lambda: not app[SERVICE].connections.spoken)
        sweeper.cancel()


@pytest.mark.every_api(quick=False)
@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
async def test_a_client_that_stops_reading_loses_its_place():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--send-timeout", "0.5") as client:
        await client.chat()
        answering(engine, *[{"choices": [{"delta": {"content": "a" * 10_000}, "token_ids": [50]}]}] * 3000)
        body = json.dumps(client.body(stream=True)).encode()
        _, writer = await raw(client, head(len(body)) + body)
        await until(lambda: any(line.get("error") == "client_left" for line in client.lines))
        writer.transport.abort()


async def test_an_engines_metrics_directory_is_not_ours(tmp_path):
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "missing")}
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, env=env) as client:
        assert total(await samples(client), "store_up") == 1


@pytest.mark.every_api
async def test_open_streams_are_limited():
    async with scripted(settings={"max_streams": 1}) as client:
        await client.chat()
        response = await hanging(client)
        assert (await client.chat()).error["code"] == "too_many_streams"
        assert (await client.get("/health")).status == 200
        client.engine.fail_after = None
        await response.read()
        assert (await client.chat()).status == 200


@pytest.mark.every_api(quick=False)
async def test_a_resumable_stream_counts_once_with_or_without_its_client():
    async with scripted(settings={"max_streams": 3}) as client:
        await client.chat()
        left = await hanging(client, headers={"X-Resumable": "true"})
        left.close()
        responses = [await hanging(client, headers=headers) for headers in ({"X-Resumable": "true"}, None)]
        assert total(await samples(client), "open_requests") == 3
        assert (await client.chat(max_tokens=1)).error["code"] == "too_many_streams"
        client.engine.fail_after = None
        for response in responses:
            assert read_reply(200, response.headers, await response.text()).content == SUM_ANSWER


@pytest.mark.every_api(quick=False)
async def test_an_endless_event_fails_its_request_alone():
    async with scripted() as client:
        await client.chat()
        answering(client.engine, b"data: ", *[b"x" * (1 << 20)] * 70)
        assert "64 MiB" in (await client.chat()).error["message"]
        client.engine.intercept = None
        assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("grace", ["30", "0.1"])
async def test_sigterm(grace):
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--shutdown-grace", grace) as client:
        client.engine = engine
        await client.chat()
        chat, relayed = await hanging(client), await hanging(client, "/v1/completions")
        client.process.send_signal(signal.SIGTERM)
        await until(lambda: client.lines[-1]["event"] == "draining" or grace != "30")
        if grace == "30":
            assert (await client.get("/ready")).status == 503
            refused = await client.chat()
            assert (refused.error["code"], refused.headers["Connection"]) == ("shutting_down", "close")
            engine.fail_after = None
        reply = read_reply(200, chat.headers, await chat.text())
        assert reply.content == SUM_ANSWER if grace == "30" else reply.error["code"] == "shutting_down"
        assert ("shutting_down" in await relayed.text()) == (grace != "30")
        assert await client.process.wait() == 0


@pytest.mark.slow
async def test_workers_share_state_and_metrics_and_are_replaced(redis):
    async with Engine("vllm") as engine:
        flags = "--backend", engine.url, "--workers", "2", "--redis", redis.url, "--redis-timeout", "5"
        async with proxy_process(*flags) as client:

            def started():
                return [line["pid"] for line in client.lines if line["event"] == "listening"]

            await until(lambda: len(started()) == 2, 30)
            for stopped in started():  # so that each worker has to serve
                os.kill(stopped, signal.SIGSTOP)
                async with connected(client.url) as fresh:
                    await fresh.chat(headers={**KEY, "X-Session-Id": "s"})
                os.kill(stopped, signal.SIGCONT)
            await until(lambda: sum(line["event"] == "request" for line in client.lines) == 2)
            os.kill(started()[0], signal.SIGKILL)
            await until(lambda: len(started()) == 3, 30)
            assert total(await samples(client), "tokens_total", kind="reasoning") == 50
            assert (await (await client.get("/v1/sessions/s", KEY)).json())["usage"]["requests"] == 2
            client.process.terminate()
            assert await client.process.wait() == 0


async def test_a_reload_reaches_a_worker_that_is_still_starting(tmp_path):
    (keys := tmp_path / "keys").write_text("old")
    flags = "--workers", "2", "--api-key-file", str(keys)
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, *flags) as client:
        pid = client.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text

        def logged(event):
            return [line for line in client.lines if line["event"] == event]

        await until(lambda: len(logged("listening")) == 2, 30)
        before = set(children().split())
        os.kill(logged("listening")[0]["pid"], signal.SIGKILL)
        await until(lambda: set(children().split()) - before)
        keys.write_text("new")
        client.process.send_signal(signal.SIGHUP)
        await until(lambda: len(logged("reloaded")) == 2, 30)
        for _ in range(8):
            async with connected(client.url) as fresh:
                assert (await fresh.get("/v1/models", bearer("old"))).status == 401


@pytest.mark.every_api(quick=False)
async def test_workers_without_redis_say_what_is_off():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--workers", "2") as client:
        assert "--redis" in client.lines[0]["reason"]
        assert (await client.chat(headers={"X-Session-Id": "s"})).content == SUM_ANSWER
        assert "--redis" in await (await client.get("/v1/sessions/s", KEY)).text()
        assert "--redis" in (await client.chat(stream=True, headers={"X-Resumable": "true"})).raw


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(("origins", "allowed"), [([], None), (["https://a.test/"], "https://a.test"), (["*"], "*")])
async def test_cors_is_opt_in(origins, allowed):
    async with scripted(settings={"cors_origin": origins, "api_key": "k"}) as client:
        origin = {"Origin": "https://a.test"}
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = await client.session.options(client.url + client.path, headers=origin | asks)
        assert preflight.headers.get("Access-Control-Allow-Headers") == (allowed and "authorization")
        for reply in (
            preflight,
            await client.chat(headers=origin),
            await client.chat(stream=True, headers=origin | KEY),
        ):
            assert reply.headers.get("Access-Control-Allow-Origin") == allowed
        other = await client.chat(headers={"Origin": "https://b.test"})
        assert other.headers.get("Access-Control-Allow-Origin") == ("*" if allowed == "*" else None)


@pytest.mark.every_api
async def test_traceparent_is_passed_on_and_logged(log):
    async with scripted() as client:
        await client.chat(headers={"traceparent": TRACE})
        assert client.engine.requests[-1].headers["traceparent"] == log[-1]["traceparent"] == TRACE


@pytest.mark.every_api(quick=False)
async def test_metrics_and_the_files_that_use_them():
    async with Engine("sglang") as engine, proxy_process("--backend", engine.url) as client:
        await client.chat(model='made "up"\n')
        await client.chat(thinking_budget=5, messages=[user(SUM), assistant(SUM_ANSWER), user(SUM)])
        await client.chat(max_tokens=3)
        await client.get("/no/such/path")
        found = await samples(client)
    expected = {"choices_total": 3, "unanswered_total": 1, "budget_cuts_total": 1, "backend_up": 1, "store_up": 1}
    assert {name: total(found, name) for name in expected} == expected
    assert total(found, "tokens_total", kind="reasoning", model="tiny-think") == 25 + 5 + 2
    assert total(found, "restores_total", outcome="restored") == total(found, "requests_total", status="404") == 1
    assert (total(found, "first_token_seconds_count"), total(found, "first_answer_seconds_count")) == (3, 2)
    assert not re.search("made|such", str([sample.labels for sample in found]))

    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
    rules = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
    for query in (*rules, *(target for panel in dashboard["panels"] for target in panel["targets"])):
        names = set(re.findall(r"thinkproxy_\w+", query["expr"]))
        assert names and names <= {sample.name for sample in found}
        labels = {label for sample in found if sample.name in names for label in sample.labels}
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query["expr"])))
        assert {*used, *re.findall(r'(\w+)(?:=~?|![=~])"', query["expr"])} <= {*labels, "instance"}


async def test_sigterm_waits_for_a_reply_that_is_still_being_sent():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        body = bytes(32 << 20)  # more than the sockets hold

        async def intercept(request, _):
            return web.Response(body=body) if request.path == "/v1/completions" else None

        engine.intercept = intercept
        response = await client.post("/v1/completions", {"prompt": SUM})
        client.process.terminate()
        await asyncio.sleep(3)  # a slow reader, whom aiohttp alone would give two seconds
        assert len(await response.read()) == len(body)
        assert await client.process.wait() == 0
