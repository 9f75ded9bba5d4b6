"""Aliases with their defaults and overrides, and a model's sampling defaults."""

import pytest

from middleware.apis.base import Options
from middleware.apis.chat.decode import decode
from middleware.apis.messages import MESSAGES
from middleware.request.preset import Preset
from proxy.config import sources
from proxy.config.settings import SettingsError
from tests.faults import RAMBLE, Reader, rambler
from tests.support.harness import OFF, SUM_ANSWER, SUM_THOUGHT, chat_body, proxy_before, scripted, sent, until, user
from tests.support.replicas import held_at, replica, shared
from tests.support.scripted import Engine

ALIASES = [
    {"name": "fast", "model": "tiny-think", "defaults": {"thinking_budget": 4, "top_p": 0.5}},
    {"name": "claude-*", "model": "tiny-think", "overrides": {"enable_thinking": False, "temperature": 0.25}},
    {"name": "claude-exact", "model": "tiny-think"},
    {"name": "gone", "model": "not-served"},
]
SETTINGS = {"aliases": ALIASES}
ON = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.mark.every_api
async def test_a_client_may_replace_a_default(dialect, log):
    async with scripted(dialect, settings=SETTINGS) as client:
        reply = await client.both(model="fast")
        assert (reply.reasoning_tokens, reply.content, sent(client.engine)["top_p"]) == (4, SUM_ANSWER, 0.5)
        assert '"model":"fast"' in reply.raw and "tiny-think" not in reply.raw
        assert (log[-1]["model"], log[-1]["alias"]) == ("tiny-think", "fast")
        reply = await client.chat(model="fast", thinking_budget=6, top_p=0.9)
        assert (reply.reasoning_tokens, sent(client.engine)["top_p"]) == (6, 0.9)
        assert (await client.chat(model="fast", enable_thinking=False)).split == ("", SUM_ANSWER)


@pytest.mark.every_api
async def test_a_client_cannot_replace_an_override_in_any_spelling(dialect):
    async with scripted(dialect, settings=SETTINGS) as client:
        for fields in (
            {"thinking_budget": 9},
            {"reasoning_effort": "high"},
            {"chat_template_kwargs": {"enable_thinking": True}},
        ):
            assert (await client.chat(model="claude-opus", **fields)).split == ("", SUM_ANSWER)
            assert sent(client.engine)["temperature"] == 0.25
        assert (await client.chat(model="claude-exact")).split == (SUM_THOUGHT, SUM_ANSWER)


@pytest.mark.parametrize(
    ("defaults", "given", "overrides", "expected"),
    [
        (
            {"thinking_budget": 5},
            {"reasoning": {"max_tokens": 9}},
            {},
            {"budget": 9, "budget_field": "reasoning.max_tokens"},
        ),
        ({"thinking_budget": 5}, {"reasoning_effort": "low"}, {}, {"budget": 5, "effort": "low", "budget_field": None}),
        ({"thinking_budget": 5}, {"thinking_budget": None}, {}, {"budget": 5}),
        ({"thinking_budget": 5}, {"thinking_budget": -1}, {}, {"budget": None, "unlimited": True}),
        ({"enable_thinking": False}, {"reasoning_effort": "high"}, {}, {"on": True}),
        ({"include_reasoning": False}, {"reasoning": {"exclude": False}}, {}, {"hide": False}),
        ({}, {"thinking": {"type": "enabled", "budget_tokens": 99}}, {"thinking_budget": 5}, {"budget": 5}),
        ({}, {"enable_thinking": False}, {"reasoning_effort": "high"}, {"on": True, "effort": "high"}),
    ],
)
def test_controls_are_merged_by_meaning(defaults, given, overrides, expected):
    controls = decode(chat_body(**given), Options(preset=Preset("m", defaults, overrides))).controls
    assert {name: getattr(controls, name) for name in expected} == expected


@pytest.mark.every_api
@pytest.mark.parametrize(
    ("layer", "fields", "given", "thought"),
    [
        ("defaults", OFF, {}, ""),
        ("defaults", OFF, {"enable_thinking": True}, SUM_THOUGHT),
        ("defaults", OFF, {"thinking_budget": 99}, SUM_THOUGHT),
        ("defaults", ON, {"enable_thinking": False}, ""),
        ("defaults", {"thinking_budget": 0}, ON, SUM_THOUGHT),
        ("overrides", ON, {"thinking_budget": 0}, SUM_THOUGHT),
        ("overrides", OFF, {"thinking_budget": 99}, ""),
    ],
)
async def test_a_templates_own_switch_is_merged_by_meaning(layer, fields, given, thought):
    async with scripted(settings={"aliases": [{"name": "a", "model": "tiny-think", layer: fields}]}) as client:
        assert (await client.chat(model="a", **given)).split == (thought, SUM_ANSWER)


@pytest.mark.parametrize(("given", "level"), [({"thinking_budget": 9}, "low"), ({"reasoning_effort": "high"}, None)])
def test_a_default_effort_variable_yields_only_to_an_effort(given, level):
    preset = Preset("m", {"chat_template_kwargs": {"reasoning_effort": "low"}}, {})
    body = decode(chat_body(**given), Options(preset=preset)).body
    assert body.get("chat_template_kwargs", {}).get("reasoning_effort") == level


@pytest.mark.parametrize("fields", [{"answer_reserve": 1000}, {"stop_loops": True}])
async def test_a_default_that_secures_an_answer_costs_neither_the_request_nor_its_thinking(fields):
    aliases = [{"name": layer, "model": "tiny-think", layer: fields} for layer in ("defaults", "overrides")]
    async with scripted(settings={"aliases": aliases}) as client:
        assert (await client.chat(model="defaults", max_tokens=100)).split == (SUM_THOUGHT, SUM_ANSWER)
        assert (await client.chat(model="defaults", prompt_logprobs=1)).status == 200
        assert (await client.chat(model="defaults", prompt_logprobs=1, **fields)).status == 400
        assert (await client.chat(model="overrides", prompt_logprobs=1)).status == 400


def test_other_fields_are_merged_by_meaning_too():
    preset = Preset("m", {"chat_template_kwargs": {"a": 1, "b": 1}, "top_p": 0.5}, {"max_tokens": 7})
    given = chat_body(chat_template_kwargs={"b": 2}, max_completion_tokens=99, top_p=None)
    request = decode(given, Options(preset=preset))
    assert (request.max_tokens, request.body["chat_template_kwargs"], request.body["top_p"]) == (
        7,
        {"a": 1, "b": 2},
        0.5,
    )


def test_an_effort_in_the_messages_apis_own_field_replaces_the_default():
    body = {"model": "a", "messages": [user("Hi")], "output_config": {"effort": "high"}}
    assert MESSAGES.decode(body, Options(preset=Preset("m", {"reasoning_effort": "low"}, {}))).controls.effort == "high"


async def test_an_alias_with_a_bracket_that_is_not_closed_is_no_glob_and_is_listed():
    async with scripted(settings={"aliases": [{"name": "fast[1m", "model": "tiny-think"}]}) as client:
        listed = (await (await client.get("/v1/models")).json())["data"]
        assert [model["id"] for model in listed] == ["tiny-think", "fast[1m"]


async def test_aliases_are_listed_and_relayed():
    async with scripted(settings=SETTINGS) as client:
        listed = (await (await client.get("/v1/models")).json())["data"]
        assert [model["id"] for model in listed] == ["tiny-think", "fast", "claude-exact"]
        assert (await (await client.get("/v1/models/claude-opus")).json())["id"] == "claude-opus"
        assert (await client.chat(model="gone")).status == 404
        for path, model, status in (
            ("/tokenize", "claude-opus", 200),
            ("/v1/completions", "fast", 200),
            ("/v1/completions", "claude-opus", 400),
        ):
            async with client.post(path, {"model": model, "prompt": "Hi", "max_tokens": 1}) as response:
                assert response.status == status
            assert sent(client.engine, path)["model"] == "tiny-think"


@pytest.mark.every_api
async def test_sampling_defaults_follow_the_thinking(dialect):
    rule = {"match": "*", "thinking_sampling": {"top_p": 0.95, "top_k": 20}, "non_thinking_sampling": {"top_p": 0.8}}
    async with scripted(dialect, settings={"models": [rule], **SETTINGS}) as client:
        for fields, expected in (
            ({}, (0.95, 20)),
            ({"enable_thinking": False}, (0.8, None)),
            ({"chat_template_kwargs": {"enable_thinking": False}}, (0.8, None)),
            ({"top_p": 0.1}, (0.1, 20)),
            ({"model": "fast"}, (0.5, 20)),
        ):
            await client.chat(**fields)
            assert (sent(client.engine)["top_p"], sent(client.engine).get("top_k")) == expected


async def test_a_stream_keeps_its_alias_at_a_replica_that_lacks_it(redis, log):
    alias = {"name": "fast", "model": "tiny-think", "defaults": {"thinking_budget": 40}}
    async with Engine("vllm", rambler()) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis, aliases=[alias]) as (url, leaving):
            await Reader([url], chat_body()).result()
            engine.fail_after = 20, "hang"
            reader = Reader([url, heir.url], chat_body(RAMBLE, model="fast", stream_options={"include_usage": True}))
            await held_at(engine, 20, [reader])
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        reply = await reader.result()
        await until(lambda: any(line.get("taken_over") for line in log))
    assert [line.get("alias") for line in log if line.get("taken_over")] == ["fast"]
    assert (reply.error, reply.reasoning_tokens, reply.events[-1]["model"]) == (None, 40, "fast")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"budget": 1}, "did you mean thinking_budget"),
        ({"max_budget": 1}, "set for each model"),
        ({"max_output_tokens": 1}, "did you mean max_tokens"),
        ({"temperature": "hot"}, "`temperature`"),
        ({"thinking_budget": "lots"}, "`thinking_budget` must be"),
        ({"stream": True}, "only by the client"),
    ],
)
def test_a_wrong_field_is_named_at_start_up(fields, message):
    with pytest.raises(SettingsError, match=message):
        sources.load({"aliases": [{"name": "a", "model": "m", "defaults": fields}]}, {})
