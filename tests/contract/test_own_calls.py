"""The proxy parses tool calls for an engine that has no tool parser."""

import json
import random
import re

import pytest

from proxy.config import sources
from proxy.config.catalogue import Catalogue
from proxy.config.settings import SettingsError
from tests.contract.test_failover import broken, said
from tests.contract.test_lane import extras_for, prose, resumable
from tests.faults import Reader
from tests.support.harness import (
    SCHEMA,
    TOOLS,
    WEATHER,
    assistant,
    chat_body,
    checked,
    proxy_before,
    scripted,
    sent,
    until,
    user,
)
from tests.support.lanes import Repeater, on_both_paths
from tests.support.pools import pool
from tests.support.replicas import held_at, replica, shared
from tests.support.scripted import Engine, Model, Tokenizer, thinker
from tests.support.scripted.tiny import TINY_TEMPLATE

PARIS = ["get_weather", '{"city": "Paris"}']
LONG = 'one <b> "two"\n\n\\three 🦜 ' + "and so on " * 8 + "\n"
XML_TEMPLATE = TINY_TEMPLATE.replace(
    TINY_TEMPLATE[TINY_TEMPLATE.index("{{- '<tool_call>") : TINY_TEMPLATE.index("</tool_call>' }}")],
    r"""{{- '<tool_call>\n<function=' + c.function.name + '>\n' }}
{%- for key, value in c.function.arguments.items() %}
{{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
{%- endfor %}
{{- '</function>\n""",
)


def xml_call(city):
    return f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n</function>\n</tool_call>"


def json_call(city):
    call = {"name": "get_weather", "arguments": {"city": city}}
    return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"


def calling(shape, *cities, before="", **options):
    """Returns a model that thinks, and then calls the weather tool for each city."""
    calls = map(xml_call if shape == "xml" else json_call, cities)
    reply = thinker("I need the tool.", before + "\n".join(calls))
    return Model(XML_TEMPLATE if shape == "xml" else TINY_TEMPLATE, reply=reply, **options)


def cities(reply):
    return [json.loads(arguments)["city"] for _, arguments in reply.choices[0].calls]


@pytest.mark.every_api
@pytest.mark.parametrize(
    ("shape", "options"), [("json", {}), ("xml", {"step": 3}), ("xml", {"reasoning_parser": True})]
)
async def test_calls_and_the_text_before_them_come_through(dialect, shape, options):
    async with scripted(dialect, calling(shape, "007", LONG, before="Let me look.\n\n"), **options) as client:
        reply = await client.both(WEATHER, tools=TOOLS)
    choice = reply.choices[0]
    assert (choice.thinking, choice.content, choice.finish) == ("I need the tool.", "Let me look.", "tool_calls")
    assert cities(reply) == ["007", LONG]
    assert sent(client.engine)["tool_choice"] == {"vllm": "none", "sglang": "auto"}[dialect]


async def test_an_engine_with_a_tool_parser_stays_in_charge(dialect):
    async with scripted(dialect, tool_parser=True) as client:
        assert (await client.chat(WEATHER, tools=TOOLS, parallel_tool_calls=False)).choices[0].calls == [PARIS]
        assert {"tool_choice", "response_format"}.isdisjoint(sent(client.engine))


async def test_a_model_that_does_not_reason_can_call_a_tool(dialect):
    template = re.sub(r"</?think>", "", TINY_TEMPLATE)
    tokenizer = Tokenizer(added=[], special=["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"])
    model = Model(template, tokenizer, reply=json_call("Paris"))
    async with scripted(dialect, model) as client:
        assert said(await client.both(WEATHER, tools=TOOLS)) == [("", "", [PARIS], "tool_calls")]


async def test_a_spelled_call_is_text(dialect):
    spelled = json_call("Paris").replace("tool_call", "tool\0_call")
    async with scripted(dialect, Model(reply=thinker("Hm.", spelled))) as client:
        assert said(await client.both(WEATHER, tools=TOOLS)) == [("Hm.", spelled.replace("\0", ""), [], "stop")]


async def test_thinking_markers_inside_an_argument_stay_there(dialect):
    settings = {"models": [{"match": "*", "format": "think_reopen"}]}
    async with scripted(dialect, calling("xml", "a\n<think>\nb</think>", before="So:"), settings=settings) as client:
        reply = await client.both(WEATHER, tools=TOOLS)
    assert (cities(reply), reply.choices[0].thinking) == (["a\n<think>\nb</think>"], "I need the tool.")
    assert reply.reasoning_tokens < 10


async def test_a_stop_string_ends_the_text_and_not_the_arguments(dialect):
    async with scripted(dialect, calling("xml", "a HALT b", before="Go on.")) as client:
        assert cities(await client.both(WEATHER, tools=TOOLS, stop=["HALT"])) == ["a HALT b"]
        assert said(await client.both(WEATHER, tools=TOOLS, stop=[" on"])) == [("I need the tool.", "Go", [], "stop")]


async def test_a_budget_and_a_schema_leave_the_call_to_the_model(dialect):
    async with scripted(dialect) as client:
        for fields in ({"thinking_budget": 2}, {"response_format": SCHEMA}):
            assert (await client.both(WEATHER, tools=TOOLS, **fields)).choices[0].calls == [PARIS]


async def test_a_call_that_is_cut_short_does_not_lock_the_conversation_out(dialect):
    async with scripted(dialect, calling("json", LONG)) as client:
        cut = (await client.both(WEATHER, tools=TOOLS, max_tokens=45)).choices[0]
        ((name, arguments),) = cut.calls
        assert cut.finish == "length" and json.dumps({"city": LONG}, ensure_ascii=False).startswith(arguments)
        call = {"id": "a", "type": "function", "function": {"name": name, "arguments": arguments}}
        history = [
            user(WEATHER),
            assistant(None, tool_calls=[call]),
            {"role": "tool", "tool_call_id": "a", "content": "?"},
        ]
        assert (await client.chat(messages=history, tools=TOOLS)).status == 200


async def test_a_named_tool_must_exist(dialect):
    async with scripted(dialect) as client:
        reply = await client.chat(WEATHER, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}})
    assert (reply.status, reply.error["param"]) == (400, "tool_choice")


@pytest.mark.parametrize(
    ("syntax", "expected"),
    [("kimi_k2", ["functions.f:0", "functions.g:1"]), ("mistral", ["abcdefghi", "[0-9a-f]{9}"])],
)
async def test_earlier_ids_get_the_form_that_the_template_needs(syntax, expected):
    ids = ["abcdefghi", "toolu_01"]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
        for id, name in zip(ids, "fg", strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": "Done"} for id in reversed(ids)]
    async with scripted(settings={"models": [{"match": "*", "tool_syntax": syntax}]}) as client:
        await client.chat(messages=[user("Hi"), assistant(None, tool_calls=calls), *results], tools=TOOLS)
    _, turn, *results = sent(client.engine)["messages"]
    given = [call["id"] for call in turn["tool_calls"]]
    assert all(map(re.fullmatch, expected, given))
    assert [result["tool_call_id"] for result in results] == given[::-1]


@pytest.mark.parametrize("settings", [{"parse_tool_calls": False}, {"models": [{"match": "*", "tool_syntax": "none"}]}])
async def test_with_parsing_off_the_engine_behaves_as_it_does_alone(dialect, settings):
    async with scripted(dialect, settings=settings) as client:
        reply = await client.chat(WEATHER, tools=TOOLS)
    assert reply.status == 400 if dialect == "vllm" else reply.choices[0].content.startswith("<tool_call>")


async def test_an_unknown_syntax_is_inferred_or_can_be_defined(dialect):
    def odd(text):
        return text.replace("<function=", "<use:").replace("</function>", "</use>").replace("parameter", "with")

    model = Model(odd(XML_TEMPLATE), reply=thinker("Hm.", odd(xml_call("Paris"))))
    own = {"start": "<tool_call>", "call": "<use:$name>$arguments</use>", "end": "</tool_call>"}
    own["argument"] = "<with=$key>\n$value\n</with>"
    async with Engine(dialect, model) as engine:
        for name, settings in (("inferred", {}), ("own", {"tool_syntaxes": {"own": own}})):
            (report,) = (await checked(engine, **settings))["backends"][0]["models"]
            assert (report["tool_syntax"], report["tool_syntax_from"]) == (name, "the template")
            assert report["tool_sample"]["tool_calls"] == [dict(zip(("name", "arguments"), PARIS, strict=True))]


async def test_check_says_so_if_no_syntax_is_found(dialect):
    async with Engine(dialect, Model(TINY_TEMPLATE.replace("m.tool_calls or []", "[]"))) as engine:
        (report,) = (await checked(engine))["backends"][0]["models"]
    assert report["tool_syntax"] is None and "the template" in report["tool_syntax_from"]
    assert any("tool_syntax" in limit["fix"] for limit in report["limits"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": [{"match": "*", "tool_syntax": "hermez"}]}, "did you mean hermes"),
        ({"tool_syntaxes": {"own": {}}}, "tool_syntaxes.own.call"),
        ({"tool_syntaxes": {"own": {"call": "<c>$name</c>"}}}, r"tool_syntaxes.own.*\$arguments"),
    ],
)
def test_a_wrong_syntax_in_the_config_is_named(settings, message):
    with pytest.raises(SettingsError, match=message):
        Catalogue(sources.load(settings, {}))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("shape", "dialects", "options"),
    [
        ("xml", ("vllm", "sglang"), {}),
        ("json", ("sglang", "vllm"), {"step": 3}),
        ("xml", ("vllm", "vllm"), {"reasoning_parser": True}),
    ],
)
async def test_an_engine_lost_inside_a_call_goes_unnoticed(shape, dialects, options, stride):
    engines = [Engine(each, calling(shape, LONG, "Rome", before="So:\n"), **options) for each in dialects]
    async with pool(*engines) as client:
        unbroken = await client.chat(WEATHER, stream=True, tools=TOOLS)
        assert cities(unbroken) == [LONG, "Rome"]
        for at in range(1, unbroken.usage["completion_tokens"], stride):
            assert said(await broken(client, at, WEATHER, stream=at % 3 > 0, tools=TOOLS)) == said(unbroken), at


async def test_another_proxy_takes_a_stream_over_inside_a_call(dialect, redis):
    async with Engine(dialect, calling("xml", LONG * 2)) as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving):
            await Reader([url], chat_body()).result()
            engine.fail_after = 90, "hang"
            reader = Reader([url, heir.url], chat_body(WEATHER, tools=TOOLS))
            await held_at(engine, 90, [reader])
            assert any(chunk["choices"][0]["delta"].get("tool_calls") for chunk in reader.chunks)
            leaving.set()
            await until(lambda: engine.generations[-1].done)
        engine.fail_after = None
        reply = await reader.result()
    assert (cities(reply), reply.choices[0].finish) == ([LONG * 2], "tool_calls")


@pytest.mark.every_api
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
async def test_long_arguments_take_the_lane_and_give_the_same_bytes(dialect, seed, redis):
    rng = random.Random(seed)
    city = (" a" * 200 + prose(rng)).replace("\0", "")
    options = {"step": rng.choice([1, [1, 3, 2]]), "reasoning_parser": seed % 4 > 1}
    options["settings"] = {"coarse_steps": False, **shared(redis)}
    async with scripted(dialect, calling(("xml", "json")[seed % 2], city), **options) as client:
        await client.chat()
        client.engine.intercept = Repeater(client)
        for request in ({}, resumable({})):
            reply, carried = await on_both_paths(client, stream=True, tools=TOOLS, **request)
            assert carried > 50 and cities(reply) == [city]
        await on_both_paths(client, tools=TOOLS)
        await on_both_paths(client, stream=True, tools=TOOLS, **rng.choice(extras_for(dialect)))


@pytest.mark.every_api
async def test_a_number_of_any_size_reaches_the_client_as_it_was_written():
    number = "123456789012345678901234567890"
    async with scripted("vllm", Model(reply=thinker("Hm.", json_call(int(number))))) as client:
        assert number in (await client.chat(WEATHER, tools=TOOLS)).raw
