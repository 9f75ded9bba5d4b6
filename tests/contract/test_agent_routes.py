"""What coding agents need around a reply: counts, models, keys, sessions, errors, and the engine's own routes."""

import json

import pytest
import pytest_asyncio
from aiohttp import web

from proxy.cli import workers
from proxy.config import sources
from proxy.config.settings import SettingsError
from tests.faults import KEY
from tests.support.harness import (
    CHAT,
    SUM,
    SUM_ANSWER,
    TOOLS,
    WEATHER,
    assistant,
    bearer,
    proxy_before,
    scripted,
    sent,
    until,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Engine, Model

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODEL, CONTEXT = "acme/tiny-think", 300
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
NEEDS_ENGINE = {
    RESPONSES: ("tools", {"input": SUM, "tools": [{"type": "mcp", "server_label": "browser"}]}),
    MESSAGES: ("mcp_servers", {"messages": [user(SUM)], "mcp_servers": [{"type": "url", "name": "browser"}]}),
}
ENGINES_OWN = {"from": "the engine"}

both_apis = pytest.mark.parametrize("api", ["responses", "messages"])


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["vllm", "sglang"])
async def shared_client(request):
    """A proxy with no keys of its own, before an engine that has one."""
    async with scripted(request.param, name=MODEL, api_key="key", context=CONTEXT, tool_parser=True, step=8) as client:
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.api, shared_client.engine.intercept = "messages", None
    return shared_client


async def ask(client, question=SUM, headers=KEY, **fields):
    return await client.chat(question, headers=headers, **{"model": MODEL, **fields})


async def outcome(request):
    async with request as http:
        return http.status, await http.json()


async def own_routes(request, _):
    """Stands for an engine's own routes for the two APIs."""
    return web.json_response(ENGINES_OWN) if request.path in (RESPONSES, MESSAGES, COUNT) else None


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "system": "x-anthropic-billing-header: a\nBe brief."},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"messages": [user(SUM), assistant("The answer")]},
        {"messages": [user(SUM), {"role": "system", "content": "Late."}]},
        {"messages": [user(SUM), assistant(SUM_ANSWER), user("Why?")]},  # the proxy remembers this turn's thinking
    ],
)
async def test_counting_generates_nothing_and_agrees_with_the_usage(client, fields):
    await ask(client)
    generations = len(client.engine.generations)
    counted = await outcome(client.post(f"{COUNT}?beta=true", client.body(model=MODEL, **fields), KEY))
    assert len(client.engine.generations) == generations
    assert counted == (200, {"input_tokens": (await ask(client, **fields)).usage["prompt_tokens"]})


async def test_a_prompt_that_does_not_fit_can_still_be_counted(client):
    status, counted = await outcome(client.post(COUNT, client.body(" word" * 400, model=MODEL), KEY))
    assert status == 200 and counted["input_tokens"] > 400


async def test_the_models_suit_both_sdks_and_an_id_may_have_a_slash(client):
    _, listed = await outcome(client.get("/v1/models?limit=1000", KEY))
    [model] = listed.pop("data")
    assert listed == {"object": "list", "has_more": False, "first_id": MODEL, "last_id": MODEL}
    assert model.items() >= {"id": MODEL, "object": "model", "type": "model", "display_name": MODEL}.items()
    assert model["max_input_tokens"] == CONTEXT and model["created_at"].endswith("Z")
    for name in (MODEL, MODEL.replace("/", "%2F")):
        status, found = await outcome(client.get(f"/v1/models/{name}", KEY))
        assert (status, found["id"], found.keys()) == (200, MODEL, model.keys())
    status, missing = await outcome(client.get("/v1/models/acme/other", KEY))
    assert (status, missing["error"]["code"]) == (404, "model_not_found")


async def test_x_api_key_alone_opens_a_keyed_engine(client):
    alone = {"X-Api-Key": "key"}
    assert (await ask(client, headers=alone)).content == SUM_ANSWER
    assert (await outcome(client.post(COUNT, client.body(model=MODEL), alone)))[0] == 200
    assert (await outcome(client.get("/v1/models", {**alone, "anthropic-version": "2023-06-01"})))[0] == 200
    for wrong in ({"X-Api-Key": "wrong"}, {}):
        result = await ask(client, headers=wrong)
        assert (result.status, result.error["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("api", "headers", "fields", "session"),
    [
        ("responses", {"session-id": "codex", "thread-id": "t"}, {"prompt_cache_key": "k"}, "codex"),
        ("responses", {}, {"prompt_cache_key": "cached"}, "cached"),
        ("responses", {"X-Session-Id": "own", "session-id": "codex"}, {}, "own"),
        ("responses", {"session-id": "x" * 300}, {"prompt_cache_key": "\n"}, None),
        ("messages", {"X-Claude-Code-Session-Id": "claude"}, {}, "claude"),
        ("messages", {}, {"metadata": {"user_id": json.dumps({"session_id": "older"})}}, "older"),
    ],
)
async def test_an_agents_own_id_names_the_session(client, log, api, headers, fields, session):
    client.api = api
    result = await ask(client, headers={**KEY, **headers}, **fields)
    assert (result.content, log[-1].get("session_id")) == (SUM_ANSWER, session)
    if session:
        _, shown = await outcome(client.get(f"/v1/sessions/{session}", KEY))
        assert (shown["usage"]["requests"], shown["usage"]["reasoning_tokens"]) == (1, result.reasoning_tokens)


async def test_an_agents_conversation_stays_on_one_backend(log):
    async with Engine("vllm") as one, Engine("vllm") as other, proxy_before(one, other) as client:
        for client.api, header in (("responses", "session-id"), ("messages", "X-Claude-Code-Session-Id")):
            for number in range(8):  # by their first messages, these would hardly all go to the same one
                await client.chat(f"Question {number}", max_tokens=1, headers={header: client.api})
            assert len({line["backend"] for line in log if line.get("session_id") == client.api}) == 1


async def test_late_instructions_keep_both_the_prefix_and_the_thinking_with_a_strict_template():
    # Like Qwen's, it refuses late instructions, and keeps thinking only after the last user message.
    check = "{%- if m.role == 'developer' or m.role == 'system' and not loop.first %}{{ raise_exception('No') }}"
    recent = "m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    strict = TINY_TEMPLATE.replace("m in messages %}", f"m in messages %}}{check}{{%- endif %}}")
    model = Model(strict.replace("m.reasoning_content %}", recent))
    async with scripted(model=model, tool_parser=True, step=8, settings={"remember": False}) as client:
        for client.api, name, role in (("messages", "messages", "system"), ("responses", "input", "developer")):
            late = {"role": role, "content": "Hurry."}
            body = client.body(messages=[{"role": "system", "content": "Be brief."}, user(WEATHER), late], tools=TOOLS)
            called = await client.send(body)
            first, [call_id] = client.engine.generations[-1].prompt, called.call_ids
            if client.api == "messages":
                result = user([{"type": "tool_result", "tool_use_id": call_id, "content": "Sun"}])
                body[name] += [assistant(called.final["content"]), result, late]
            else:
                result = {"type": "function_call_output", "call_id": call_id, "output": "Sun"}
                body[name] += [*called.final["output"], result, late]
            assert (await client.send(body)).content == "It is sunny in Paris."
            second = client.engine.generations[-1].prompt
            assert second.startswith(f"{first}<think>\n{called.thinking}\n</think>") and second.count("Hurry.") == 2


@both_apis
@pytest.mark.parametrize("stream", [True, False])
async def test_a_full_context_is_a_status_in_the_words_that_make_an_agent_compact(client, api, stream):
    client.api = api
    result = await ask(client, " word" * 400, stream=stream, max_tokens=32_000)
    assert (result.status, result.error["code"]) == (400, "context_length_exceeded")
    words, _, sizes = result.error["message"].partition(": ")
    tokens, _, _, limit, _ = sizes.split()
    assert int(tokens) > int(limit) and (api == "responses" or words == "prompt is too long")


@both_apis
@pytest.mark.parametrize("limit", [32_000, CONTEXT - 1])
async def test_an_output_limit_that_does_not_fit_is_lowered(client, api, limit):
    client.api = api
    assert (await ask(client, stream=True, max_tokens=limit)).content == SUM_ANSWER


@pytest.mark.parametrize(
    ("status", "for_responses", "kind"),
    [(400, 400, "invalid_request_error"), (429, 503, "rate_limit_error"), (500, 500, "api_error")],
)
async def test_an_engines_refusal_gets_each_apis_shape_and_a_status_that_its_agent_reads_rightly(
    client, status, for_responses, kind
):
    async def refuse(request, _):
        error = {"error": {"message": "No.", "code": status}}
        return web.json_response(error, status=status) if request.path == CHAT else None

    await ask(client)
    client.engine.intercept = refuse
    messages = await ask(client, stream=True)
    client.api = "responses"
    responses = await ask(client, stream=True)
    assert (messages.status, messages.error["type"], messages.error["message"]) == (status, kind, "No.")
    assert (responses.status, responses.error["message"]) == (for_responses, "No.")


async def test_the_proxys_own_refusals_have_the_shape_of_the_api_that_was_asked(client):
    for method, path, body, status, kind in (
        ("POST", MESSAGES, b"{", 400, "invalid_request_error"),
        ("POST", COUNT, b'{"messages": 5}', 400, "invalid_request_error"),
        ("POST", MESSAGES, json.dumps(client.body(model="other", priority=9)), 400, "invalid_request_error"),
        ("GET", MESSAGES, None, 405, "invalid_request_error"),
        ("POST", f"{MESSAGES}/batches", b"{}", 404, "not_found_error"),
    ):
        got, reply = await outcome(client.session.request(method, client.url + path, data=body, headers=KEY))
        assert (got, reply.get("type"), reply["error"]["type"]) == (status, "error", kind)


async def test_a_websocket_gets_the_status_after_which_codex_falls_back_at_once(client):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    status, reply = await outcome(client.get(RESPONSES, {**KEY, **upgrade}))
    assert (status, reply["error"]["code"]) == (426, "websocket_not_supported")


async def test_a_request_that_only_the_engine_can_serve_is_relayed_unless_the_operator_says_no(client):
    client.engine.intercept = own_routes
    async with proxy_before(client.engine, relay_fallback=False) as strict:
        for path, (field, body) in NEEDS_ENGINE.items():
            assert await outcome(client.post(path, body, KEY)) == (200, ENGINES_OWN)
            assert (client.engine.requests[-1].path, client.engine.requests[-1].body) == (path, body)
            status, reply = await outcome(strict.post(path, body, KEY))
            assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "needs_engine", field)


async def test_counting_is_relayed_to_an_engine_that_cannot_tokenize():
    async def without_tokenize(request, body):
        return web.Response(status=404) if request.path.endswith("tokenize") else await own_routes(request, body)

    async with Engine("vllm", intercept=without_tokenize) as engine, proxy_before(engine) as client:
        assert await outcome(client.post(COUNT, {"messages": [user(SUM)]})) == (200, ENGINES_OWN)


@pytest.mark.parametrize(("relayed", "off"), [("responses", "messages"), ("messages", "responses")])
async def test_an_api_can_be_relayed_as_a_whole_or_turned_off(relayed, off):
    paths = {"responses": [RESPONSES], "messages": [MESSAGES, COUNT]}
    async with scripted(settings={"relay_api": relayed, "disable_route": off}, intercept=own_routes) as client:
        for path in paths[relayed]:
            assert await outcome(client.post(path, {"unchecked": 1})) == (200, ENGINES_OWN)
        for path in paths[off]:
            assert (await outcome(client.post(path, {})))[0] == 404
        assert (await outcome(client.get(f"{RESPONSES}/resp_tp{'0' * 32}")))[1]["error"]["code"] == "not_found"


@pytest.mark.parametrize(
    ("given", "routes"),
    [
        ({}, ["/v1/completions", RESPONSES, MESSAGES]),
        ({"relay_fallback": False, "relay_api": "messages", "disable_route": "completions"}, [MESSAGES]),
        ({"relay_fallback": False, "disable_route": "completions"}, []),
        ({"disable_route": ["completions", "responses"]}, [MESSAGES]),
        ({"models": [{"match": "*", "budget": 9}]}, []),
    ],
)
async def test_start_up_warns_of_the_routes_that_escape_a_cap(monkeypatch, log, given, routes):
    monkeypatch.setattr(workers.logs, "configure", lambda *_: None)
    monkeypatch.setattr(workers, "_work", lambda _settings, _load, listener: listener.close())
    capped = {"backend": "http://127.0.0.1:1", "port": 0, "models": [{"match": "*", "max_budget": 9}]}
    workers.run(settings := sources.load(capped | given, {}), lambda: settings)
    assert [line["routes"] for line in log if line["event"] == "cap_escapable"] == [routes] * bool(routes)


async def test_a_seal_key_is_never_shown():
    given = {"backend": "http://127.0.0.1:1"}
    assert "hush" not in repr(sources.load({**given, "seal_key": "hush" * 8}, {}))
    with pytest.raises(SettingsError, match=r"seal.key") as refused:
        sources.load({**given, "seal_key": "hush"}, {})
    assert "hush" not in str(refused.value)


@both_apis
async def test_the_log_has_no_prompt_thinking_or_key(client, log, api):
    client.api, hush = api, "hush"
    result = await ask(client, f"{WEATHER} {hush}", stream=True, tools=TOOLS, store=False, metadata={"user_id": hush})
    await ask(client, hush * 2000 + " word" * 400)
    await ask(client, messages=[{"role": hush, "content": hush}])
    await ask(client, headers=bearer(hush))
    await outcome(client.get(f"{RESPONSES}/{hush}?after={hush}", KEY))
    await until(lambda: sum(line["event"] == "request" for line in log) == 5)
    assert not any(words in repr(log) for words in (hush, "weather", "Paris", result.sealed[0]))


@both_apis
@pytest.mark.parametrize(
    "refusal", ["tiny is not a multimodal model", "Model only supports text input; received 'image_url'."]
)
async def test_a_model_that_reads_only_text_gets_a_note_for_an_image_in_a_result(client, api, refusal):
    async def refuse_images(request, body):
        if request.path == CHAT and "image_url" in json.dumps(body):
            return web.json_response({"error": {"message": refusal, "code": 400}}, status=400)
        return None

    client.api, client.engine.intercept = api, refuse_images
    parts = [
        {"type": "text", "text": "A map."},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
    ]
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    turn = [assistant("", tool_calls=[call]), {"role": "tool", "tool_call_id": "a", "content": parts}]
    assert (await ask(client, messages=[user(WEATHER), *turn], tools=TOOLS)).status == 200
    note = "A map.\n[A file was left out here, because this model cannot read its format.]"
    assert sent(client.engine)["messages"][-1]["content"] == note

    refused = await ask(client, messages=[user(parts), *turn], tools=TOOLS)
    assert (refused.status, refused.error["message"]) == (400, refusal)


@both_apis
async def test_hidden_thinking_that_begins_with_a_space_opens_its_block(api):
    async with scripted() as own:
        await own.chat()
        own.api, own.engine.model.reply = api, "<think>\n\0 \0One two three</think>\n\nFive."
        assert (await own.both(include_reasoning=False)).split == ("", "Five.")


async def test_a_wrong_key_stores_nothing_and_counts_nothing(client):
    await ask(client)
    asked = {RESPONSES: {"input": SUM, "background": True}, COUNT: {"messages": [user(SUM)]}}
    for path, body in asked.items():
        assert (await outcome(client.post(path, {"model": MODEL, **body}, bearer("wrong"))))[0] == 401


async def test_an_engines_error_does_not_quote_the_thinking_in_the_request(client):
    async def quote(request, body):
        message = f"1 validation error: {{'loc': ('body',), 'msg': 'Bad schema', 'input': {body}}}"
        return web.json_response({"message": message}, status=400) if request.path == CHAT else None

    await ask(client)
    client.engine.intercept = quote
    refused = await ask(client, messages=[user(SUM), assistant("Five.", reasoning_content="Secret."), user(SUM)])
    assert refused.error["message"] == "1 validation error: {'loc': ('body',), 'msg': 'Bad schema'"


@pytest.mark.parametrize(("dropped_in", "last_role"), [("nothing", "tool"), ("tool", "user")])
async def test_an_image_in_a_result_moves_only_if_the_template_would_lose_it(dropped_in, last_role):
    shown = f"{{{{- m.content.replace('\\n<image>', '') if m.role == '{dropped_in}' else m.content }}}}"
    template = f"{{%- for m in messages %}}{{{{- m.role + ': ' }}}}{shown}{{%- endfor %}}"
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [user(SUM), assistant("", tool_calls=[call]), {"role": "tool", "tool_call_id": "a", "content": [image]}]
    async with scripted("vllm", Model(template, reply="Five.")) as client:
        assert (await client.chat(messages=messages)).content == "Five."
        last = sent(client.engine)["messages"][-1]
        assert (last["role"], last["content"]) == (last_role, [image])
