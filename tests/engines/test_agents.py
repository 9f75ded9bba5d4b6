"""Real agent frameworks drop the thinking from their tool loops. Spread over two proxies, the engine still gets it."""

import contextlib
import itertools

import agents
import openai
import pytest
from aiohttp import web
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from proxy.http.server import listening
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
