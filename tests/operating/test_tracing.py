"""OpenTelemetry spans, as a receiver on loopback gets them from the real SDK."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv.attributes import error_attributes, http_attributes, server_attributes, url_attributes

from proxy.telemetry.tracing import attributes
from tests.faults.rambling import check, ramble, rambler
from tests.support.harness import (
    CHAT,
    FOREVER,
    SUM,
    SUM_ANSWER,
    bearer,
    chat_body,
    proxy_before,
    proxy_process,
    scripted,
    until,
)
from tests.support.otlp import receiving
from tests.support.replicas import RESUMABLE, held_at, replica, shared
from tests.support.scripted import Engine

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4701", "00f067aa0ba90201"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def last_leg(engine):
    return [request for request in engine.requests if request.path == "/v1/chat/completions"][-1]


@pytest.fixture
async def receiver(monkeypatch):
    """A receiver to which every proxy that starts from now on sends its spans, at the latest when it stops."""
    async with receiving() as running:
        monkeypatch.setenv(ENDPOINT, running.url)
        yield running


def events(log, name):
    return [line for line in log if line["event"] == name]


def parents_seen_by(engine):
    """The span that each of a caller's requests to the engine named as its parent."""
    sent = (request for request in engine.requests if request.path.endswith("completions"))
    return [each.headers["traceparent"].split("-")[2] for each in sent if TRACE in each.headers.get("traceparent", "")]


async def test_a_request_and_its_legs_join_the_callers_trace(receiver, dialect, log):
    headers = {**TRACED, "tracestate": "team=a", "baggage": "user=b", "X-Session-Id": "s"}
    async with scripted(dialect) as client:
        await client.chat(thinking_budget=3)  # the proxy's trials of the engine run in this one
        reply = await client.chat(stream=True, thinking_budget=3, max_tokens=90, headers=headers)
        await client.get("/health")
    _, request = receiver.requests
    first, second = legs = receiver.legs_of(request)
    assert (request.name, request.trace, request.parent) == (f"POST {CHAT}", TRACE, PARENT)
    assert parents_seen_by(client.engine) == [first.id, second.id]
    last = [each for each in client.engine.requests if each.path.endswith("completions")][-1]
    assert last.headers["tracestate"] == "team=a" and "baggage" not in last.headers
    assert request.start <= first.start <= first.end <= second.start <= second.end <= request.end
    assert not any(span.failed for span in (request, *legs))
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny-think",
        "gen_ai.response.model": "tiny-think",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 90,
        "gen_ai.conversation.id": "s",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": reply.usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": reply.usage["completion_tokens"],
        "gen_ai.usage.reasoning.output_tokens": 3,
        "http.response.status_code": 200,
        "thinkproxy.request_id": reply.headers["X-Request-Id"],
        "thinkproxy.leg_causes": "budget",
    }
    assert request.attributes.items() >= expected.items()
    assert (first.name, first.attributes["thinkproxy.cut"]) == ("chat tiny-think", "budget")
    assert second.attributes["gen_ai.response.finish_reasons"] == ["stop"] and "thinkproxy.cut" not in second.attributes
    assert second.attributes["gen_ai.usage.output_tokens"] == len(client.engine.generations[-1].tokens)
    assert client.engine.url == "http://{}:{}".format(*map(first.attributes.get, ("server.address", "server.port")))
    assert [line.get("trace_id") for line in events(log, "request")] == [receiver.requests[0].trace, TRACE, None]
    assert request.resource["service.name"] == "thinkproxy"


def test_standard_names_are_those_of_the_conventions_and_are_in_the_manual():
    modules = gen_ai_attributes, error_attributes, http_attributes, server_attributes, url_attributes
    standard = {value for module in modules for name, value in vars(module).items() if name.isupper()}
    used = set(re.findall(r'"((?!thinkproxy)[a-z_]+\.[a-z_.]+)"', Path(attributes.__file__).read_text()))
    assert len(used) > 20 and used <= standard
    manual = (Path(__file__).parents[2] / "docs/tracing.md").read_text()
    assert [name for name in used if f"`{name}`" not in manual] == []


async def test_no_text_or_key_reaches_a_span_even_from_an_error(receiver):
    async with scripted(settings={"callers": [{"name": "search", "key": "SECRET"}]}) as client:
        key = bearer("SECRET")
        assert (await client.chat(SUM + " SECRET", stop="SECRET", user="SECRET", headers=key)).error is None

        async def echo(request, _):
            return web.json_response({"message": "SECRET"}, status=400) if request.path == CHAT else None

        client.engine.intercept = echo
        assert "SECRET" in (await client.chat(headers=key)).error["message"]
        assert (await client.get("/SECRET?key=SECRET")).status == 404
        assert (await client.chat(headers=bearer("SECRET-2"))).status == 401
    assert [span.attributes["http.response.status_code"] for span in receiver.requests] == [200, 400, 404, 401]
    assert not any(span.failed for span in receiver.requests), "a client's fault is not the server's"
    (leg,) = receiver.legs_of(receiver.requests[1])
    assert leg.failed and leg.attributes["error.type"] == "engine_error"
    assert receiver.requests[0].attributes["thinkproxy.caller"] == "search"
    assert not re.search(b"SECRET|Start at|answer is|What is", receiver.raw)


async def test_odd_values_cost_neither_the_request_nor_its_span(receiver):
    async with scripted() as client:
        headers = {"traceparent": "00-nonsense", "tracestate": "a=b"}
        assert (await client.chat(seed=2**64 - 1, headers=headers)).status == 200
        assert "tracestate" not in last_leg(client.engine).headers
        await client.chat(model="m" * 5000)
    odd, long = receiver.requests
    assert odd.parent == "" and "gen_ai.request.seed" not in odd.attributes and receiver.legs_of(odd)
    assert len(long.attributes["gen_ai.request.model"]) == 256
    assert attributes.of_fields({"model": "a\udcff"}) == {"gen_ai.request.model": "a?"}


async def test_a_lost_backend_fails_its_leg_and_not_the_request(receiver):
    async with Engine("vllm") as one, Engine("vllm") as other, proxy_before(one, other) as client:
        await client.chat(headers={"X-Session-Id": "s"})
        (one if one.generations else other).fail_after = 5, "cut"
        assert (await client.chat(stream=True, headers={"X-Session-Id": "s"})).error is None
    request = receiver.requests[-1]
    lost, second = receiver.legs_of(request)
    assert (request.failed, lost.failed, second.failed) == (False, True, False)
    assert lost.attributes["server.port"] != second.attributes["server.port"]


async def test_a_stream_that_ends_in_an_error_fails_and_one_whose_client_leaves_does_not(receiver, log):
    async with scripted() as client:
        await client.chat()
        client.engine.fail_after = 5, "hang"
        response = await client.post(CHAT, chat_body(FOREVER, stream=True))
        await response.content.readany()
        response.close()
        await until(lambda: len(events(log, "request")) == 2)
        client.engine.fail_after = 5, "cut"
        broken = await client.chat(stream=True)
    _, left, failed = receiver.requests
    (leg,) = receiver.legs_of(left)
    assert not (left.failed or leg.failed) and leg.attributes["thinkproxy.cancelled"]
    assert failed.failed and failed.attributes["error.type"] == broken.error["code"]


async def test_a_relayed_request_has_a_leg_for_each_backend_that_it_tries(receiver):
    refused = []

    async def refuse_once(request, _):
        if request.path == "/v1/completions" and not refused:
            refused.append(request)
            return web.json_response({}, status=503)
        return None

    async with Engine("vllm") as one, Engine("vllm") as other, proxy_before(one, other) as client:
        one.intercept = other.intercept = refuse_once
        response = await client.post("/v1/completions", {"model": "tiny-think", "prompt": SUM, "max_tokens": 2}, TRACED)
        assert response.status == 200
    (request,) = receiver.requests
    legs = receiver.legs_of(request)
    assert [(leg.name, leg.attributes["http.response.status_code"], leg.failed) for leg in legs] == [
        ("text_completion tiny-think", 503, True),
        ("text_completion tiny-think", 200, False),
    ]
    assert {*parents_seen_by(one), *parents_seen_by(other)} == {leg.id for leg in legs}


@pytest.mark.parametrize("background", [False, True])
async def test_a_span_lasts_as_long_as_a_generation_that_has_no_client(receiver, log, background):
    async with scripted() as client:
        await client.chat()
        client.engine.fail_after = 5, "hang"
        if background:
            response = await client.post("/v1/responses", {"input": SUM, "background": True}, TRACED)
        else:
            response = await client.post(CHAT, chat_body(stream=True), {**RESUMABLE, **TRACED})
        response.close()
        await until(lambda: parents_seen_by(client.engine))
        await asyncio.sleep(0.05)
        client.engine.fail_after = None
        await until(lambda: len(events(log, "request")) == 2)
    request = receiver.requests[-1]
    (leg,) = receiver.legs_of(request)
    assert request.trace == TRACE and leg.end <= request.end and not request.failed
    assert request.attributes["gen_ai.response.finish_reasons"] == ["stop"]


@pytest.mark.slow
async def test_a_takeover_goes_on_in_the_same_trace(receiver, redis):
    async with Engine("vllm", rambler()) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            engine.fail_after = 35, "hang"
            reader = ramble([url, heir.url], "plain")
            await held_at(engine, 35, [reader])
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        check(await reader.result())
    first, second = (span for span in receiver.requests if span.name == f"POST {CHAT}")
    assert (second.trace, second.parent) == (first.trace, first.id)
    assert second.attributes["thinkproxy.taken_over"] and len(receiver.legs_of(second)) == 1


async def test_the_sampler_follows_the_caller_and_the_variables(receiver, monkeypatch):
    async with scripted() as client:
        await client.chat(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        _, trace, parent, flags = last_leg(client.engine).headers["traceparent"].split("-")
        assert (trace, int(flags, 16) & 1) == (TRACE, 0) and parent != PARENT
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    async with scripted() as client:
        await client.chat()
        await client.chat(headers=TRACED)
    assert [span.trace for span in receiver.spans] == [TRACE, TRACE]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_the_protocol_headers_and_resource_come_from_the_variables(receiver, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv(ENDPOINT, receiver.grpc_url if protocol == "grpc" else receiver.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=test")
    async with scripted() as client:
        await client.chat()
    (request,) = receiver.requests
    assert receiver.headers[0]["x-team"] == "search"
    assert (request.resource["service.name"], request.resource["deployment.environment.name"]) == ("edge", "test")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "carrier_pigeon", "OTEL_TRACES_EXPORTER names carrier_pigeon"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "must be http/protobuf or grpc"),
        (ENDPOINT, "127.0.0.1:1", "must begin with http://"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "could not start"),
    ],
)
async def test_tracing_that_is_off_or_wrong_changes_no_request(receiver, monkeypatch, log, name, value, complaint):
    monkeypatch.setenv(name, value)
    async with scripted() as client:
        assert (await client.chat(headers=TRACED)).split[1] == SUM_ANSWER
    assert client.engine.requests[-1].headers["traceparent"] == TRACED["traceparent"]
    assert not receiver.spans and "trace_id" not in events(log, "request")[0]
    assert [complaint in line["reason"] for line in events(log, "tracing_disabled")] == [True] * bool(complaint)


async def test_a_collector_that_refuses_is_logged_once_and_so_is_its_return(receiver, monkeypatch, log):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    receiver.status = 401
    async with scripted() as client:
        for _ in range(5):
            await client.chat()
        await until(lambda: events(log, "tracing_failed"))
        receiver.status = 200
        await client.chat()
    (failed,), (recovered,) = events(log, "tracing_failed"), events(log, "tracing_recovered")
    assert failed["status"] == 401 and recovered["lost"] + len(receiver.spans) == 12


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("hangs", [False, True])
async def test_a_dead_collector_costs_no_request_and_holds_up_no_shutdown(protocol, hangs):
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if hangs:
            collector.listen()
        env = os.environ | {
            ENDPOINT: f"http://127.0.0.1:{collector.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        async with Engine("vllm") as engine, proxy_process("--backend", engine.url, env=env) as client:
            for number in range(40):
                reply = await client.chat(headers={**TRACED, "tracestate": f"SECRET {number}", "baggage": "SECRET"})
                assert reply.split[1] == SUM_ANSWER
            client.process.terminate()
            assert await asyncio.wait_for(client.process.wait(), 25) == 0  # the SDK alone would wait for 30 s
    assert len(events(client.lines, "request")) == 40 and len(events(client.lines, "tracing_not_flushed")) == 1
    assert 0 < len(events(client.lines, "library_message")) <= 5 and "SECRET" not in json.dumps(client.lines)


@pytest.mark.slow
async def test_every_worker_sends_its_spans_before_it_ends(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--workers", "2") as client:
        await until(lambda: len(events(client.lines, "listening")) == 2, 60)
        await asyncio.gather(*(client.chat() for _ in range(40)))
        assert not receiver.spans
        client.process.terminate()
        assert await client.process.wait() == 0
    logged = [line["trace_id"] for line in events(client.lines, "request")]
    assert len(set(logged)) == 40 and sorted(span.trace for span in receiver.spans) == sorted(logged * 2)
    workers = {line["pid"] for line in events(client.lines, "listening")}
    assert {span.resource["process.pid"] for span in receiver.spans} <= workers


@pytest.mark.slow
@pytest.mark.parametrize("propagators", ["none", "smoke_signals"])
async def test_the_propagators_come_from_the_variables(receiver, monkeypatch, propagators):
    monkeypatch.setenv("OTEL_PROPAGATORS", propagators)
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        await client.chat(headers=TRACED)
        client.process.terminate()
        await client.process.wait()
    assert engine.requests[-1].headers["traceparent"] == TRACED["traceparent"]
    if propagators == "none":
        assert [span.parent for span in receiver.requests] == [""]
    else:
        assert "OTEL_PROPAGATORS" in events(client.lines, "tracing_disabled")[0]["reason"]


@pytest.mark.slow
async def test_a_missing_extra_is_named_at_start_up(receiver, monkeypatch, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        (line,) = events(client.lines, "tracing_disabled")
        assert line["level"] == "warning" and "pip install 'thinkproxy[otel]'" in line["reason"]
        assert (await client.chat()).split[1] == SUM_ANSWER


@pytest.mark.slow
def test_the_proxy_imports_none_of_the_extra_when_tracing_is_off():
    program = """
import asyncio, sys
import redis.asyncio  # it imports the metrics SDK by itself, if that is installed
before = set(sys.modules)
import proxy.cli.commands
from tests.support.harness import scripted

async def ask():
    async with scripted() as client:
        assert (await client.chat()).status == 200

asyncio.run(ask())
assert not [name for name in set(sys.modules) - before if name.startswith(("opentelemetry", "grpc", "google.protobuf"))]
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
