"""How tools reach the prompt of a vLLM that has no tool parser."""

from aiohttp import web

from tests.support.harness import CHAT, TOOLS, WEATHER, checked, proxy_before, scripted, sent
from tests.support.scripted import Engine, Model
from tests.support.scripted.tiny import TINY_TEMPLATE

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
PARIS = ["get_weather", '{"city": "Paris"}']


async def test_tools_become_a_variable_only_if_none_would_leave_them_out():
    prompts = []
    for excludes in (False, True):
        async with scripted("vllm", excludes_tools=excludes) as client:
            await client.chat()
            client.engine.model.reply = CALL
            reply = await client.both(WEATHER, tools=TOOLS, chat_template_kwargs={"other": 1})
            variables = sent(client.engine)["chat_template_kwargs"]
            assert (reply.calls, "tools" in variables, variables["other"]) == ([PARIS], excludes, 1)
            prompts.append(client.engine.generations[-1].prompt)
    assert prompts[0] == prompts[1] and "get_weather" in prompts[0]


async def test_the_engine_refuses_tools_as_it_does_alone_if_no_offer_gives_their_prompt():
    async def refuse_variables(request, body):
        refused = request.path == CHAT and "tools" in (body.get("chat_template_kwargs") or {})
        return web.json_response({"error": {"message": "No."}}, status=400) if refused else None

    async with Engine("vllm", excludes_tools=True) as engine, proxy_before(engine) as client:
        engine.intercept = refuse_variables
        reply = await client.chat(WEATHER, tools=TOOLS)
        assert reply.status == 400 and "--tool-call-parser" in reply.error["message"]
        (model,) = (await checked(engine))["backends"][0]["models"]
    assert model["tool_syntax"] is None and "changes their prompt" in model["tool_syntax_from"]


async def test_calls_are_parsed_though_the_template_leaves_the_tools_out():
    async with scripted("vllm", Model("{%- set tools = none %}" + TINY_TEMPLATE)) as client:
        (model,) = (await checked(client.engine))["backends"][0]["models"]
        assert any("leaves a request's tools out" in limit["what"] for limit in model["limits"])
        await client.chat()
        client.engine.model.reply = CALL
        assert (await client.both(WEATHER, tools=TOOLS)).calls == [PARIS]
