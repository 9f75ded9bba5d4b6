"""The split and the count on real vLLM and SGLang."""

import asyncio
import json

import openai
import pytest

from tests.engines.truth import ask, truth
from tests.harness import (
    CHINESE,
    JSON_SUM,
    OFF,
    OPENED,
    SCHEMA,
    SPELLED,
    SUM,
    TOOLS,
    WEATHER,
    assistant,
    chat_body,
    user,
)

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
CASES = {
    "generated-opener": (SUM, {}),
    "opener-in-the-prompt": (SUM, {**OPENED, "opened": True}),
    "thinking-off": (SUM, OFF),
    "split-characters": (CHINESE, {}),
    "spelled-closer": (SPELLED, {}),
    "length-cut": (SUM, {"max_tokens": 8}),
    "continued": (
        SUM,
        {"messages": [user(SUM), assistant("<think>\nStart at 2 and count:")], "opened": True, **CONTINUE},
    ),
}


async def check(client, question, fields):
    expected = await truth(client, question, **{"max_tokens": 80, **fields})
    reply = await client.both(question, **{"max_tokens": 80, **{k: v for k, v in fields.items() if k != "opened"}})
    assert reply.split == (expected.thinking, expected.content)
    assert (reply.reasoning_tokens, reply.estimated) == (expected.reasoning_tokens, False)
    assert reply.usage["completion_tokens"] == len(expected.ids)
    return reply


@pytest.mark.parametrize("case", CASES)
async def test_split_and_count(client, case):
    reply = await check(client, *CASES[case])
    assert bool(reply.thinking) == (case != "thinking-off")
    assert ("</think>" in reply.thinking) == (case == "spelled-closer")


async def test_the_openai_client(client):
    expected = await truth(client, SUM)
    async with openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="none") as sdk:
        whole = await sdk.chat.completions.create(**chat_body())
        async with sdk.chat.completions.stream(**chat_body(), stream_options={"include_usage": True}) as stream:
            joined = await stream.get_final_completion()
    for reply in (whole, joined):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == (expected.thinking, expected.content)
        assert reply.usage.completion_tokens_details.reasoning_tokens == expected.reasoning_tokens > 0


async def test_two_choices(client):
    expected = await truth(client, SUM)
    reply = await client.both(n=2, temperature=1, top_k=1)
    assert [(said.thinking, said.content) for said in reply.choices.values()] == [
        (expected.thinking, expected.content)
    ] * 2
    assert reply.reasoning_tokens == 2 * expected.reasoning_tokens


async def test_tool_call(client):
    expected = await truth(client, WEATHER, tools=TOOLS)
    reply = await client.both(WEATHER, tools=TOOLS)
    assert (reply.split, reply.reasoning_tokens) == ((expected.thinking, ""), expected.reasoning_tokens)
    assert (reply.calls, reply.finish) == ([["get_weather", '{"city": "Paris"}']], "tool_calls")


async def test_hidden_thinking(client):
    expected = await truth(client, SUM)
    reply = await client.both(include_reasoning=False, logprobs=True)
    assert (reply.split, reply.reasoning_tokens) == (("", expected.content), expected.reasoning_tokens)
    assert "".join(reply.logprobs).removesuffix("<|im_end|>").strip() == expected.content


async def test_a_stop_string_that_holds_text_back(client):
    await check(client, SUM, {"stop": ["</think>\n\nNever said"]})


async def test_a_schema_gives_content(client):
    reply = await client.both(JSON_SUM, response_format=SCHEMA, max_tokens=80, **OPENED)
    assert list(json.loads(reply.content)) == ["answer"]


async def test_a_broken_character_does_not_echo_the_prompt(client):
    messages = [{"role": "system", "content": "SECRET"}, user(CHINESE), assistant("<think>\nA parrot \ufffd")]
    reply = await client.both(messages=messages, max_tokens=10, **CONTINUE)
    assert "SECRET" not in reply.raw and reply.usage["completion_tokens"] > 0


async def test_a_whole_reply_with_ids(client):
    expected = await truth(client, SPELLED)
    reply = await client.chat(SPELLED, return_token_ids=True)
    assert reply.ids == expected.ids
    if not (client.engine.parser and client.engine.name == "vllm"):  # whose own parser we cannot bypass
        assert reply.split == (expected.thinking, expected.content)


async def test_the_engines_idle_close_is_no_error(client):
    first = await client.chat(max_tokens=4)
    await asyncio.sleep(5.2)
    assert (await client.chat(max_tokens=4)).choices == first.choices


async def test_relayed_routes(client):
    body = {"model": "tiny-think", "prompt": "<think>"}
    assert await (await client.post("/tokenize", body)).json() == await ask(client, "/tokenize", body)
    assert [(await client.get(path)).status for path in ("/ready", "/v1/models", "/server_info")] == [200, 200, 404]
