"""Routes, keys, and what may reach an engine."""

import asyncio
import re

import pytest
from yarl import URL

from proxy.routes import RELAYED
from tests.support.harness import CHAT, SUM, SUM_ANSWER, bearer, chat_body, scripted, sent

GUARDED = [
    "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority", "custom_logit_processor",
    "bootstrap_host", "lora_path", "rid", "input_ids", "session_params",
]  # fmt: skip
DEEP = b'{"messages": [{}], "a": ' + b"[" * 128 + b"]" * 128 + b"}"
POSTS = [CHAT, *(path for routes in RELAYED.values() for method, path in routes if method == "POST")]


async def test_relayed_routes_come_through_as_they_are(dialect):
    async with scripted(dialect) as client:
        engine = client.engine.url
        for body in ({"prompt": "<think>a"}, {"prompt": SUM, "stream": True, "max_tokens": 3}):
            path = "/v1/completions" if "stream" in body else "/tokenize"
            texts = [await (await client.session.post(url + path, json=body)).text() for url in (client.url, engine)]
            ours, theirs = (re.sub(r'"id":"[^"]+"|"created":\d+', "", text) for text in texts)
            assert ours == theirs
        assert (await (await client.get("/v1/models")).json())["data"][0]["id"] == "tiny-think"


async def test_a_relayed_stream_that_breaks_says_so():
    async with scripted(fail_after=(2, "cut"), delay=0.01) as client:
        text = await (await client.post("/v1/completions", {"prompt": SUM, "stream": True})).text()
        assert '"code":"engine_lost"' in text.strip().splitlines()[-1]


async def test_a_route_can_be_turned_off():
    async with scripted(settings={"disable_route": ["/tokenize", "models"]}) as client:
        assert (await client.post("/tokenize", {"prompt": "a"})).status == 404
        assert (await client.get("/v1/models")).status == 404
        assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.parametrize(
    "path",
    [
        "/flush_cache", "/server_info", "/invocations", "/generate", "/v1/load_lora_adapter", "//flush_cache",
        "/v1/models/../../flush_cache", "/v1/completions/%2e%2e/%2e%2e/flush_cache", "/v1/completions%2f..%2fx",
        "/v1/completions;/x", "/v1/completions//", "/V1/completions", "/v1/responses/x/cancel",
    ],
)  # fmt: skip
async def test_no_other_path_reaches_the_engine(path):
    async with scripted(settings={"relay_api": "responses", "disable_route": "models"}) as client:
        for method in ("GET", "POST"):
            reader, writer = await asyncio.open_connection("127.0.0.1", client.url.rpartition(":")[2])
            writer.write(f"{method} {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{{}}".encode())
            assert b" 404 " in await reader.readline()
            writer.close()
        assert client.engine.requests == []


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "/v1/models/../../flush_cache"), ("POST", "/v1/responses/..%2f..%2fflush_cache/cancel")],
)
async def test_an_id_in_a_path_does_not_reach_the_engine(method, path):
    async with scripted() as client:
        response = await client.session.request(method, URL(client.url + path, encoded=True))
        assert response.status == 404
        assert not any("flush_cache" in request.path for request in client.engine.requests)


async def test_guarded_fields_are_refused_on_every_route():
    async with scripted() as client:
        for path in POSTS:
            for name in GUARDED:
                response = await client.post(path, chat_body(**{name: 1}))
                assert (response.status, (await response.json())["error"]["param"]) == (400, name)
        assert client.engine.requests == []


@pytest.mark.every_api(quick=False)
async def test_a_guarded_field_can_be_allowed():
    async with scripted(settings={"allow_field": "priority"}) as client:
        assert (await client.chat(priority=3)).status == 200
        assert sent(client.engine)["priority"] == 3


@pytest.mark.parametrize("data", [b"", b"{not json", b"[]", b'{"a": "\xff"}', b'{"messages": ' + b"[" * 2000, DEEP])
async def test_a_body_that_cannot_be_vetted_is_refused(data):
    async with scripted() as client:
        for path in (CHAT, "/v1/completions"):
            assert (await client.session.post(client.url + path, data=data)).status == 400
        assert client.engine.requests == []


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
async def test_headers_come_from_an_allow_list(path):
    refused = ["X-Vllm-Priority", "X-data-parallel-rank", "X-Session-Id", "x-override-rid", "x-sglext-ids", "Cookie"]
    passed = ["Authorization", "X-Request-Id", "X-Team"]
    async with scripted(settings={"forward_header": "x-team"}) as client:
        await client.post(path, chat_body(), dict.fromkeys(refused + passed, "1"))
        headers = [request for request in client.engine.requests if request.path == path][-1].headers
        assert [name for name in refused + passed if name in headers] == passed


@pytest.mark.every_api(quick=False)
async def test_one_callers_wrong_key_fails_that_caller_alone(dialect):
    async with scripted(dialect, api_key="right", delay=0.002) as client:
        keys = ["wrong", "right", "worse", "right", "wrong"]
        for _ in range(2):
            replies = await asyncio.gather(*(client.chat(headers=bearer(key)) for key in keys))
            assert [reply.status for reply in replies] == [401, 200, 401, 200, 401]
        assert (await client.get("/ready")).status == 200


@pytest.mark.every_api(quick=False)
async def test_the_backends_key_does_not_open_a_locked_engine(dialect):
    async with scripted(dialect, api_key="engine", settings={"backend_key": "engine"}) as client:
        assert (await client.chat()).status == 401
        assert (await client.chat(headers=bearer("wrong"))).status == 401
        assert (await client.get("/v1/models")).status == 401
        assert (await client.chat(headers=bearer("engine"))).content == SUM_ANSWER


@pytest.mark.every_api
async def test_the_proxy_checks_callers_and_uses_the_backends_key(dialect, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# team\r\nfiled\r\n\r\n")
    settings = {"backend_key": "engine", "api_key": ["one", "two"], "api_key_file": str(tmp_path / "keys")}
    async with scripted(dialect, api_key="engine", settings=settings) as client:
        for headers in ({}, bearer("engine"), bearer("# team"), bearer("é"), {"Authorization": "one"}):
            assert (await client.chat(headers=headers)).status == 401
            assert (await client.get("/v1/models", headers)).status == 401
        assert client.engine.requests == []
        for headers in (bearer("one"), bearer("two"), bearer("filed"), {"x-api-key": "one"}):
            assert (await client.chat(headers=headers)).content == SUM_ANSWER
        assert {request.headers["Authorization"] for request in client.engine.requests} == {"Bearer engine"}
        assert not any("x-api-key" in request.headers for request in client.engine.requests)
        assert [(await client.get(path)).status for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.every_api(quick=False)
async def test_a_wrong_backend_key_is_the_operators_problem():
    async with scripted(api_key="engine", settings={"backend_key": "stale"}) as client:
        assert (await client.chat(headers=bearer("engine"))).error["code"] == "backend_key_refused"
        assert (await client.get("/ready")).status == 503
