"""In the tool loops of real agent frameworks, the model gets its own thinking back, and only once.

Over Chat the frameworks drop the thinking, and the proxy restores it. Over the other APIs they return it themselves.
"""

import contextlib
import itertools

import agents
import openai
import pydantic_ai
import pytest
from aiohttp import web
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from proxy.http.server import listening
from tests.engines.sdks import MODEL, checked_anthropic, checked_openai
from tests.engines.truth import decode
from tests.support.harness import CHAT, WEATHER, assistant, proxy_process, user

QUESTION = f"{WEATHER} script:call"


def get_weather(city: str) -> str:
    """Tells the weather."""
    return "Sunny"


@contextlib.asynccontextmanager
async def two_proxies(engine, redis):
    """A balancer that alternates between two processes, and notes what each request held and what its prompt was."""
    flags = "--backend", engine.url, "--redis", redis.url, "--redis-timeout", "5"
    async with proxy_process(*flags) as one, proxy_process(*flags) as other:
        one.engine, turns, seen = engine, itertools.cycle([one, other]), []

        async def balance(request):
            body = {**await request.json(), "return_token_ids": True, "temperature": 0, "max_tokens": 80}
            response = await next(turns).post(CHAT, body, {"Authorization": request.headers["Authorization"]})
            reply = await response.json()
            ids = reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"]
            seen.append((str(body["messages"]), await decode(one, ids), reply["choices"][0]["message"]))
            if len(seen) > 1:  # the script would go on calling
                reply["choices"][0].update(message=assistant("Done."), finish_reason="stop")
            return web.json_response(reply)

        app = web.Application()
        app.router.add_post(CHAT, balance)
        async with listening(app, "127.0.0.1", 0) as url:
            yield url + "/v1", seen


async def langchain_loop(url):
    model = ChatOpenAI(model="tiny-think", base_url=url, api_key="k", max_retries=0)
    await create_agent(model, [get_weather]).ainvoke({"messages": [user(QUESTION)]})


async def agents_loop(url):
    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=url, api_key="k", max_retries=0) as client:
        model = agents.OpenAIChatCompletionsModel("tiny-think", client)
        await agents.Runner.run(
            agents.Agent("weather", model=model, tools=[agents.function_tool(get_weather)]), QUESTION
        )


@pytest.mark.parametrize("loop", [langchain_loop, agents_loop])
async def test_the_engine_sees_the_thinking_again(puppet, redis, loop):
    async with two_proxies(puppet, redis) as (url, seen):
        await loop(url)
    (_, _, first), (messages, prompt, _) = seen
    assert first["reasoning_content"] not in messages and "Sunny" in prompt
    assert f"<think>\n{first['reasoning_content']}\n</think>\n\n<tool_call>" in prompt


async def run_openai_agents(url, question, tool, stream, **options):
    agents.set_tracing_disabled(True)
    async with checked_openai(url) as client:
        agent = agents.Agent("weather", model=MODEL, tools=[agents.function_tool(tool)], **options)
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        if not stream:
            return (await agents.Runner.run(agent, question, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, question, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def run_pydantic_ai(model, question, tool, stream):
    agent = pydantic_ai.Agent(model, tools=[tool])
    if not stream:
        return (await agent.run(question)).output
    async with agent.run_stream(question) as result:
        return await result.get_output()


async def run_pydantic_ai_on_responses(url, *task):
    async with checked_openai(url) as client:
        return await run_pydantic_ai(OpenAIResponsesModel(MODEL, provider=OpenAIProvider(openai_client=client)), *task)


async def run_pydantic_ai_on_messages(url, *task):
    async with checked_anthropic(url) as client:
        return await run_pydantic_ai(AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client)), *task)


def weather_tool(tag):
    """Gives a tool whose result picks the script of the model's next turn."""

    def get_weather(city: str) -> str:
        """Tells the weather."""
        return f"Sunny in {city}. {tag}"

    return get_weather


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("run", [run_openai_agents, run_pydantic_ai_on_responses, run_pydantic_ai_on_messages])
async def test_a_framework_in_its_default_mode(puppet, puppet_client, run, stream):
    question, tag = puppet.script(thought="Ask the tool.", call=True), puppet.script(thought="So.", answer="Sun.")
    assert await run(puppet_client.url, question, weather_tool(tag), stream) == "Sun."
    (second,) = puppet.transcripts(tag)
    assert "<think>\nAsk the tool.\n</think>\n\n<tool_call>" in second.prompt and "Sunny in Paris." in second.prompt
    assert second.prompt.count("Ask the tool.") == 1


class Forecast(BaseModel):
    sky: str


@pytest.mark.parametrize("stream", [True, False])
async def test_openai_agents_calls_a_tool_although_its_output_has_a_type(puppet, puppet_client, stream):
    question, tag = puppet.script(thought="Hm.", call=True), puppet.script(thought="So.", forced=['{"sky": "clear"}'])
    output = await run_openai_agents(puppet_client.url, question, weather_tool(tag), stream, output_type=Forecast)
    assert output == Forecast(sky="clear") and "Sunny in Paris." in puppet.transcripts(tag)[-1].prompt
