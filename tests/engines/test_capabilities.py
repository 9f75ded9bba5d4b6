"""Real engines that lack something which the proxy relies on, because of a gateway or their own flags."""

import contextlib
import json

import pytest

from tests.engines import rig
from tests.engines.gateway import gateway_before
from tests.engines.puppet.families import FAMILIES
from tests.engines.puppet.folder import template_of
from tests.support.harness import OFF, SCHEMA, TOOLS, checked, proxy_before, until

THOUGHT, ANSWER = "One and two.", "It is three."
CONTEXT, KV_POOL, CAP = 4096, 3000, 60
# Like one of Qwen's templates, this has an on/off switch and takes only three efforts.
EFFORTS = """
{%- set effort = reasoning_effort | default("xhigh") %}
{%- if effort not in ("low", "medium", "xhigh") %}{{ raise_exception("Unexpected effort") }}{% endif %}
{{- "Effort: " + effort + ".\\n" }}
""".strip()


@pytest.fixture(scope="module", params=["vllm", "sglang", "sglang+parser"])
def engine(request):
    """A model whose prompt opens the thinking, so that a wrong starting state shows."""
    name, _, parser = request.param.partition("+")
    files = {"chat_template.jinja": EFFORTS + template_of(FAMILIES["qwen3.5"])}
    flags = ["--max-total-tokens", str(KV_POOL)] if name == "sglang" else []
    options = {"reasoning_parser": bool(parser), "files": files, "flags": flags, "context": CONTEXT}
    with rig.serve_puppet(name, "qwen3.5", **options) as running:
        running.parser = bool(parser)
        yield running


@contextlib.asynccontextmanager
async def through_gateway(engine, settings=None, **options):
    async with gateway_before(engine, **options) as gateway, proxy_before(gateway, **(settings or {})) as client:
        yield client


def warnings(log):
    return [line["what"] for line in log if line["event"] == "model_limited"]


def without_prompt_ids(body):
    """Does what a router for prefill and decode does."""
    return {name: value for name, value in body.items() if name not in ("kv_transfer_params", "input_ids")}


def without_closer(line):
    return line.replace(b"</think>", b"") if b"chat.completion.chunk" in line else line


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 403, 502])
async def test_a_gateway_that_refuses_the_tokenizer(engine, status, stream, log):
    hidden = dict.fromkeys(("/tokenize", "/detokenize", "/model_info", "/server_info"), status)
    tag = engine.script(thought=THOUGHT, answer=ANSWER)
    async with through_gateway(engine, {"models": [{"match": "*", "budget": 2}]}, statuses=hidden) as client:
        assert (await client.chat(tag, stream=stream)).split == (THOUGHT, ANSWER)
        assert log[-1]["skipped"] == "budget"
        for off in (OFF, {"enable_thinking": False}):
            assert (await client.chat(tag, stream=stream, **off)).split == ("", ANSWER)
        assert json.loads((await client.chat(tag, stream=stream, response_format=SCHEMA)).content) == {"answer": 5}
        unseen = engine.script()
        assert (await client.chat(unseen, thinking_budget=2)).error["code"] == "unsupported_control"
        assert engine.transcripts(unseen) == []
    assert sum("no budgets" in what for what in warnings(log)) == 1


async def test_a_router_that_drops_prompt_ids(engine, log):
    tag = engine.script(thought=THOUGHT, repeat=5, answer=ANSWER)
    calling, unseen = engine.script(thought=THOUGHT, repeat=5, call=True), engine.script()
    settings = {"models": [{"match": "*", "budget": 4, "max_budget": 50}]}
    async with through_gateway(engine, settings, change_request=without_prompt_ids) as client:
        reply = await client.both(tag)
        assert (reply.reasoning_tokens, reply.content) == (4, ANSWER)
        assert (await client.chat(unseen, tools=TOOLS, thinking_budget=4)).error["code"] == "unsupported_control"
        assert engine.transcripts(unseen) == []
        assert (await client.both(calling, tools=TOOLS)).finish == "tool_calls"
        assert log[-1]["skipped"] == "budget"
        reply = await client.both(engine.script(repeat=50, call=True), tools=TOOLS)
        assert reply.finish == "length" and 46 < reply.reasoning_tokens <= 50
        (model,) = (await checked(client.engine))["backends"][0]["models"]
    assert any("tool parser have no budgets" in limit["what"] for limit in model["limits"])


async def test_an_engine_whose_text_lacks_the_markers(engine):
    """SGLang does this for DeepSeek V4 and Inkling, whichever of its parsers is on."""
    if engine.name == "vllm":
        pytest.skip("vLLM streams ids, which show the markers")
    tag = engine.script(thought=THOUGHT, answer=ANSWER)
    async with through_gateway(engine, change_reply=without_closer) as client:
        reply, report = await client.both(tag), await checked(client.engine)
        assert (reply.split, report["ok"]) == ((THOUGHT, ANSWER), True)
        cut = await client.both(tag, thinking_budget=3)
        assert (cut.split, cut.reasoning_tokens) == (("One and", ANSWER), 3)
        assert ("--reasoning-parser" in str(report)) != engine.parser


async def test_a_balancer_that_sends_aborts_to_another_replica(engine):
    tag = engine.script(thought="Go on. ", repeat=600, answer=ANSWER)
    async with through_gateway(engine, statuses={"/abort_request": 200}) as client:
        reply = await client.chat(tag, thinking_budget=5)
    assert (reply.reasoning_tokens, reply.content) == (5, ANSWER)
    assert len(engine.transcripts(tag)[0].ids) < 900


async def test_an_effort_becomes_the_nearest_level_of_the_template(engine):
    nearest = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    async with proxy_before(engine) as client:
        for effort, level in nearest.items():
            tag = engine.script(thought=THOUGHT, answer=ANSWER)
            assert (await client.chat(tag, reasoning_effort=effort)).split == (THOUGHT, ANSWER)
            assert f"Effort: {level}." in engine.transcripts(tag)[0].prompt
        assert (await client.chat(tag, reasoning_effort="none")).split == ("", ANSWER)


@pytest.mark.parametrize("max_tokens", [CONTEXT - 5, CONTEXT, 10**6])
async def test_max_tokens_is_lowered_to_what_fits(engine, max_tokens):
    async with proxy_before(engine) as client:
        tag = engine.script(thought=THOUGHT, answer=ANSWER)
        assert (await client.both(tag, max_tokens=max_tokens)).split == (THOUGHT, ANSWER)
        cut = await client.both(tag, max_completion_tokens=max_tokens, thinking_budget=3)
        assert cut.split == ("One and", ANSWER)


async def test_a_leg_on_the_completions_route_asks_for_no_more_than_fits(engine):
    async with through_gateway(engine, change_request=without_prompt_ids) as client:
        tag = engine.script(thought=THOUGHT, answer=ANSWER)
        assert (await client.both(tag, thinking_budget=3)).split == ("One and", ANSWER)
        asked = client.engine.bodies[-1]
    limit = CONTEXT if engine.name == "vllm" else KV_POOL
    assert limit - 3 < len(asked["prompt"]) + asked["max_tokens"] <= limit


async def test_a_tokenizer_that_comes_back_is_used_again(engine, log, monkeypatch):
    monkeypatch.setattr("backends.backend._FIRST_RETRY_SECONDS", 0)
    async with through_gateway(engine, statuses={"/tokenize": 503}) as client:
        assert (await client.chat(thinking_budget=2)).status == 400
        client.engine.statuses.clear()
        await client.chat()
        await until(lambda: sum(line["event"] == "model_probed" for line in log) == 2, 60)
        assert (await client.chat(thinking_budget=2)).reasoning_tokens == 2


async def test_the_reserve_and_the_legs_keep_within_the_engines_own_cap():
    flags = ["--override-generation-config", json.dumps({"max_new_tokens": CAP})]
    with rig.serve_puppet("vllm", "qwen3", flags=flags) as engine:
        async with proxy_before(engine) as client:
            for limit in ({}, {"max_tokens": 500}):
                tag = engine.script(thought="Go on. ", repeat=100, answer=ANSWER)
                reply = await client.both(tag, answer_reserve=20, **limit)
                assert (reply.content, reply.finish) == (ANSWER, "stop")
                endless = engine.script(answer="And more. " * 100)
                assert (await client.both(endless, thinking_budget=5, **limit)).usage["completion_tokens"] == CAP
