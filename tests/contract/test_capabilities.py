"""Engines that lack something which the proxy relies on, in ways that the real ones here cannot be made to."""

from dataclasses import replace

import pytest
from aiohttp import web

from backends.probe.efforts import real_levels
from backends.probe.template import Prompt
from middleware.apis.chat.sse import DONE, frame
from middleware.request.switches import EFFORTS
from tests.support.harness import (
    CHAT,
    SCHEMA,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    answering,
    checked,
    proxy_before,
    scripted,
    sent,
    until,
)
from tests.support.scripted import Engine, Model, thinker
from tests.support.scripted.parsers import Hermes

PLAIN = (SUM_THOUGHT, SUM_ANSWER)


def refusing(condition, message="Refused.", status=400):
    async def intercept(request, body):
        if condition(request.path, body or {}):
            return web.json_response({"error": {"message": message}}, status=status)
        return None

    return intercept


def listing(*cards):
    async def intercept(request, _):
        return web.json_response({"data": list(cards)}) if request.path == "/v1/models" else None

    return intercept


@pytest.mark.parametrize(
    ("prompts", "real"),
    [
        ("minimal low medium high xhigh max", "minimal low medium high xhigh max"),
        ("a a a a a max", "minimal low medium high xhigh max"),
        ("max max max high max max", "high max"),
        ("a brief a a a a", "low medium high xhigh max"),
        ("a brief a careful a a", "low medium high"),
    ],
)
def test_levels_for_which_a_template_only_falls_back_are_left_out(prompts, real):
    rendered = {level: Prompt([], text) for level, text in zip(EFFORTS[1:], prompts.split(), strict=True)}
    assert real_levels(rendered) == real.split()


@pytest.mark.every_api
async def test_more_effort_never_means_a_smaller_budget():
    settings = {"models": [{"match": "*", "budget": 1, "effort_budgets": {"low": 3, "high": 9}}]}
    async with scripted(settings=settings) as client:
        counts = [(await client.chat(reasoning_effort=effort)).reasoning_tokens for effort in EFFORTS]
        assert (counts, (await client.chat()).reasoning_tokens) == ([0, 3, 3, 9, 9, 9, 9], 1)


async def test_a_missing_capability_is_logged_once_however_often_the_model_is_probed(log):
    async with scripted(ids_on_chat=False) as client:
        for _ in range(2):
            await client.engine.stop()
            await client.chat()
            await client.engine.start()
            assert (await client.chat()).split == PLAIN
    events = [line["event"] for line in log]
    assert (events.count("model_probed"), events.count("model_limited")) == (2, 1)


@pytest.mark.parametrize("status", [200, 302, 401, 403])
async def test_a_gateway_that_answers_every_other_route_with_a_page_does_not_stop_chat(dialect, status, log):
    async def page(request, _):
        if request.path.startswith("/v1/"):
            return None
        return web.Response(status=status, text="<html></html>", content_type="text/html", headers={"Location": "/in"})

    async with scripted(dialect, intercept=page) as client:
        assert (await client.both()).split == PLAIN
        assert (await client.get("/ready")).status == 200
        assert sum(line["event"] == "model_probed" for line in log) == 1
        assert "wants a key" not in str(await checked(client.engine))


async def test_a_gateway_that_closes_the_connection_is_not_taken_for_a_restart(log):
    async def hang_up(request, _):
        if "tokenize" in request.path:
            request.transport.abort()

    async with scripted(intercept=hang_up) as client:
        assert [(await client.chat()).split for _ in range(2)] == [PLAIN] * 2
    assert sum(line["event"] == "model_probed" for line in log) == 1


async def test_an_engine_with_no_way_to_continue_refuses_a_budget_at_once():
    hidden = refusing(lambda path, _: path == "/v1/completions", status=403)
    async with scripted(ids_on_chat=False, intercept=hidden) as client:
        assert (await client.chat(thinking_token_budget=3)).error["code"] == "unsupported_control"
        assert (await client.both(response_format=SCHEMA)).finish == "stop"


@pytest.mark.parametrize(("field", "status"), [("kv_transfer_params", 403), ("logit_bias", 501), ("min_tokens", 502)])
async def test_a_gateway_that_refuses_one_field_does_not_stop_chat(field, status):
    async with scripted(intercept=refusing(lambda _, body: field in body, status=status)) as client:
        assert (await client.both()).split == PLAIN
        assert (await client.both(thinking_budget=3)).content == SUM_ANSWER


async def test_a_capability_that_a_passing_fault_hid_is_found_again(log, monkeypatch):
    monkeypatch.setattr("backends.backend._FIRST_RETRY_SECONDS", 0)
    busy = refusing(lambda path, _: path == "/v1/completions", status=429)
    async with scripted(ids_on_chat=False, intercept=busy) as client:
        assert (await client.chat(thinking_budget=3)).status == 400
        client.engine.intercept = None
        await client.chat()
        await until(lambda: sum(line["event"] == "model_probed" for line in log) == 2)
        assert (await client.chat(thinking_budget=3)).reasoning_tokens == 3


async def test_thinking_is_not_shown_because_the_probe_was_refused(log):
    async with scripted(intercept=refusing(lambda _, body: body.get("max_tokens") == 12)) as client:
        assert (await client.chat()).status == 200
        assert (await client.chat(include_reasoning=False)).error["code"] == "unsupported_control"
    assert any(line["event"] == "model_limited" for line in log)


async def test_a_cut_needs_no_logit_bias():
    """vLLM refuses one while it decodes speculatively."""
    settings = {"models": [{"match": "*", "format": "think_reopen"}]}
    async with scripted(intercept=refusing(lambda _, body: "logit_bias" in body), settings=settings) as client:
        reply = await client.both(thinking_budget=3)
        assert (reply.reasoning_tokens, reply.content) == (3, SUM_ANSWER)


async def test_an_engine_that_will_not_keep_special_tokens_still_gives_ids(log):
    async with scripted(
        intercept=refusing(lambda _, body: body.get("skip_special_tokens") is False and "messages" in body)
    ) as client:
        assert ((await client.both()).split, log[-1]["evidence"]) == (PLAIN, "ids")


async def test_a_cap_holds_when_only_the_chat_route_has_thinking_on_by_default():
    async def default_on(request, body):
        model.defaults = {"enable_thinking": request.path != "/tokenize"}

    model = Model()
    async with scripted(
        "vllm", model, intercept=default_on, settings={"models": [{"match": "*", "max_budget": 3}]}
    ) as client:
        reply = await client.both()
        assert (reply.reasoning_tokens, reply.content) == (3, SUM_ANSWER)


async def test_sglangs_tokenizer_is_not_sent_a_field_that_only_chat_takes():
    strict = refusing(lambda path, body: path == "/tokenize" and "add_generation_prompt" in body)
    async with scripted("sglang", Model(defaults={"open_think": True}), intercept=strict) as client:
        assert (await client.both(add_generation_prompt=True)).split == PLAIN
    assert not any("add_generation_prompt" in each.body for each in client.engine.requests if each.path == "/tokenize")


async def test_a_vllm_that_is_older_than_structured_outputs_gets_its_own_fields():
    async def ignore_the_field(request, body):
        (body or {}).pop("structured_outputs", None)

    async with scripted(ids_on_chat=False, intercept=ignore_the_field) as client:
        reply = await client.chat(regex="[0-9]")
        assert (reply.thinking, sent(client.engine, "/v1/completions")["guided_regex"]) == (SUM_THOUGHT, "[0-9]")


async def test_a_constraint_in_vllms_old_fields_binds_after_the_thinking(dialect):
    async with scripted(dialect) as client:
        assert (await client.both(guided_choice=["4", "5"])).split == (SUM_THOUGHT, "5")


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("max_tokens", [59, 60, 10**6])
async def test_max_tokens_is_lowered_to_what_fits(dialect, max_tokens):
    async with scripted(dialect, context=60) as client:
        assert (await client.both(max_tokens=max_tokens)).split == PLAIN
        assert (await client.chat("word " * 60, max_tokens=max_tokens)).status == 400


@pytest.mark.every_api(quick=False)
async def test_an_interrupted_generation_is_a_failure():
    """That is SGLang's word for an abort, with Kimi K3."""
    async with scripted("sglang") as client:
        await client.chat()
        answering(client.engine, {"choices": [{"index": 0, "delta": {}, "finish_reason": "server_interrupted"}]})
        assert (await client.chat(stream=True)).error["code"] == "engine_aborted"


async def test_a_budget_with_tools_on_a_stream_that_has_no_running_usage():
    async with scripted("sglang", counts=False, tool_parser=True) as client:
        reply = await client.both("What is the weather?", tools=TOOLS, thinking_budget=3)
        assert (reply.reasoning_tokens, reply.finish) == (3, "tool_calls")


@pytest.mark.every_api(quick=False)
async def test_a_whole_reply_does_not_suffer_from_a_streaming_tool_parser(monkeypatch):
    stream_call = Hermes._call

    def garbled(parser, text):
        for call in stream_call(parser, text):
            yield replace(call, arguments=call.arguments.replace("}", "")) if sent(client.engine)["stream"] else call

    monkeypatch.setattr(Hermes, "_call", garbled)
    async with scripted(tool_parser=True) as client:
        for generations in (2, 1):  # the second request is asked for in one piece at once
            await client.chat(tools=TOOLS, stream=True)
            client.engine.generations.clear()
            assert (await client.chat(WEATHER, tools=TOOLS)).calls == [["get_weather", '{"city": "Paris"}']]
            assert len(client.engine.generations) == generations


async def test_an_adapter_has_the_context_of_its_parent():
    base = {"id": "base", "owned_by": "vllm", "max_model_len": 60}
    cards = listing({"id": "tiny-think", "owned_by": "vllm", "parent": "base"}, base)
    async with scripted(context=60, intercept=cards) as client:
        reply = await client.both("Think forever.", answer_reserve=10)
        assert (reply.content, reply.finish) == ("I have thought enough.", "stop")


@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("listed_later", [True, False])
async def test_a_name_that_the_engine_takes_without_listing_it(others, listed_later):
    cards = [{"id": "base", "owned_by": "vllm"}]

    async def lenient(request, body):
        if (body or {}).get("model") == "adapter" and listed_later and len(cards) == 1:
            cards.append({"id": "adapter", "owned_by": "vllm"})
        if (body or {}).get("model") in ("base", "adapter"):
            body["model"] = "tiny-think"
        return await listing(*cards)(request, body)

    async with (
        Engine("vllm", intercept=lenient) as engine,
        Engine("vllm", name="base") as other,
        proxy_before(engine, *[other] * others) as client,
    ):
        assert (await client.chat(model="nothing")).error["code"] == "model_not_found"
        assert (await client.both(model="adapter")).split == PLAIN


@pytest.mark.parametrize("status", [400, 404])
async def test_an_embedding_model_is_no_problem_and_no_default(status):
    no_chat = refusing(lambda path, _: path == CHAT, "Not for chat.", status)
    async with (
        Engine("vllm", name="embedder", intercept=no_chat) as embedder,
        Engine("sglang") as engine,
        proxy_before(embedder, engine) as client,
    ):
        assert (await client.chat(model="any name")).split == PLAIN
        assert (await client.chat(model=None)).split == PLAIN
        refused = await client.chat(model="embedder")
        assert (refused.status, refused.error["message"]) == (status, "Not for chat.")
        assert (await checked(embedder))["ok"]


async def test_check_tries_a_budget_and_a_tool_call(dialect):
    async with Engine(dialect, tool_parser=True) as engine:
        (model,) = (await checked(engine))["backends"][0]["models"]
    assert (model["budget_sample"]["reasoning_tokens"], model["budget_sample"]["content"]) == (8, SUM_ANSWER)
    assert (model["tool_sample"]["tool_calls"][0]["name"], model["problems"]) == ("get_weather", [])


async def test_check_notices_requests_with_tools_that_get_no_answer():
    def reply(prompt, body):
        return "<think>\0Hm" if body.get("tools") else thinker("Hm", "Yes")(prompt, body)

    async with Engine("vllm", Model(reply=reply), tool_parser=True) as engine:
        report = await checked(engine)
    assert not report["ok"] and "with tools ended with no answer" in str(report)


@pytest.mark.parametrize(
    ("steps", "is_late"),
    [
        ([("", "<think>"), (" a<think>", " a")], True),
        ([("<think> a", "<think> a"), (" b<think>", " b")], True),
        ([("<think> a b<think>", "<think> a b")], True),
        ([("<think> a", "<think> a"), (" b", " b")], False),
    ],
)
async def test_late_markers_are_found_however_a_busy_engine_joins_its_steps(steps, is_late):
    """Each step is a text and the script of its ids. vLLM sends Gemma 4's markers like this with only a tool parser."""
    engine = Engine("vllm")
    choices = [
        {"index": 0, "delta": {"content": text}, "token_ids": engine.model.tokenizer.script(script)}
        for text, script in steps
    ]
    choices[-1]["finish_reason"] = "length"

    async def trial(request, body):
        if request.path != CHAT or body.get("max_tokens") != 12 or "skip_special_tokens" in body:
            return None
        events = b"".join(frame({"choices": [choice]}) for choice in choices)
        return web.Response(body=events + DONE, content_type="text/event-stream")

    engine.intercept = trial
    async with engine, proxy_before(engine) as client:
        await client.chat(stream=True)
        assert sent(engine).get("skip_special_tokens", True) is not is_late
