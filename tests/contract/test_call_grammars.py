"""What a request demands of the calls that the proxy parses: their grammar, and that they wait for their end."""

import json

import pytest
from aiohttp import web

from tests.contract.test_failover import broken, said
from tests.contract.test_own_calls import LONG, calling
from tests.support.harness import TOOLS, WEATHER, scripted, sent
from tests.support.pools import pool
from tests.support.scripted import Engine


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


async def grammar_for(syntax, **fields):
    async with scripted(settings={"models": [{"match": "*", "tool_syntax": syntax}]}) as client:
        assert (await client.chat(WEATHER, **fields)).status == 200
    return sent(client.engine)["response_format"]["format"]


async def test_an_answer_in_json_does_not_trigger_the_grammar_of_a_syntax_with_no_opener():
    grammar = await grammar_for("llama3", tools=TOOLS, parallel_tool_calls=False)
    assert grammar["triggers"] == ['{"name": "get_weather", "parameters": ']


@pytest.mark.parametrize(("syntax", "outer", "inner"), [("gemma4", "aZ", "by"), ("hermes", "Za", "yb")])
async def test_the_grammar_has_the_keys_in_the_order_of_the_template(syntax, outer, inner):
    nested = {"type": "array", "items": {"type": "object", "properties": {"y": {}, "b": {}}}}
    (call,) = (await grammar_for(syntax, tools=[tool("f", Z=nested, a={})]))["tags"]
    properties = call["content"]["json_schema"]["properties"]
    assert ("".join(properties), "".join(properties["Z"]["items"]["properties"])) == (outer, inner)


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_schema_that_the_engine_cannot_compile_leaves_only_that_tool_free(dialect, choice, log):
    async def refuse_lookahead(_, body):
        if "(?!" in json.dumps((body or {}).get("response_format")):
            return web.json_response({"error": {"message": "Lookahead is not supported yet."}}, status=400)
        return None

    tools = [tool("mail", to={"type": "string", "pattern": "^(?!x)"}), tool("get_weather", town={"type": "string"})]
    async with scripted(dialect, calling("xml", "Paris")) as client:
        client.engine.intercept = refuse_lookahead
        assert (await client.chat(WEATHER, tools=tools, tool_choice=choice)).status == 200
    grammar = json.dumps(sent(client.engine)["response_format"])
    assert "mail" in grammar and "town" in grammar
    assert [line.get("skipped") for line in log if line["event"] == "request"] == ["tool_grammar"]


@pytest.mark.parametrize("choice", [{"type": "function"}, {"type": "function", "name": "get_weather"}])
async def test_a_choice_of_a_tool_without_its_name_is_refused(choice):
    async with scripted() as client:
        reply = await client.chat(WEATHER, tools=TOOLS, tool_choice=choice)
    assert (reply.status, reply.error["param"]) == (400, "tool_choice")


@pytest.mark.parametrize("stream", [True, False])
async def test_a_held_call_starts_again_on_an_engine_with_a_tool_parser(dialect, stream):
    engines = [Engine(dialect, calling("json", LONG), tool_parser=parser) for parser in (False, True)]
    async with pool(*engines, hold_tool_calls=True) as client:
        unbroken = await client.chat(WEATHER, stream=True, tools=TOOLS)
        for at in (14, unbroken.usage["completion_tokens"] - 8):
            assert said(await broken(client, at, WEATHER, stream=stream, tools=TOOLS)) == said(unbroken)
