"""The split on real vLLM and SGLang, in cases that do not depend on the family. The matrix has those that do."""

import asyncio

import openai

from tests.engines.puppet.scripts import Script
from tests.engines.truth import ask
from tests.support.harness import SUM, assistant, chat_body, user

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def tokens_before_the_closer(transcript):
    return [b"</think>" in piece for piece in transcript.pieces].index(True)


async def test_the_openai_client(puppet, puppet_client):
    body = chat_body(tag := puppet.script())
    async with openai.AsyncOpenAI(base_url=puppet_client.url + "/v1", api_key="none") as sdk:
        whole = await sdk.chat.completions.create(**body)
        async with sdk.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
            joined = await stream.get_final_completion()
    tokens = tokens_before_the_closer(puppet.transcripts(tag)[0]) - 1  # the opener is not counted
    for reply in (whole, joined):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == (Script.thought, Script.answer)
        assert reply.usage.completion_tokens_details.reasoning_tokens == tokens


async def test_a_message_that_is_continued_in_its_thinking(puppet, puppet_client):
    tag = puppet.script(thought="One, two, three.")
    reply = await puppet_client.both(messages=[user(tag), assistant("<think>\nOne,")], **CONTINUE)
    assert reply.split == (" two, three.", Script.answer)
    assert reply.reasoning_tokens == tokens_before_the_closer(puppet.transcripts(tag)[0])


async def test_a_stop_string_that_holds_text_back(puppet_client):
    assert (await puppet_client.both(stop=["</think>\n\nNever said"])).split == (Script.thought, Script.answer)


async def test_a_broken_character_does_not_echo_the_prompt(puppet_client):
    messages = [{"role": "system", "content": "SECRET"}, user(SUM), assistant("<think>\nA parrot \ufffd")]
    reply = await puppet_client.both(messages=messages, max_tokens=10, **CONTINUE)
    assert "SECRET" not in reply.raw and reply.usage["completion_tokens"] > 0


async def test_the_engines_idle_close_is_no_error(puppet_client):
    first = await puppet_client.chat(max_tokens=4)
    await asyncio.sleep(5.2)
    assert (await puppet_client.chat(max_tokens=4)).choices == first.choices


async def test_relayed_routes(puppet_client):
    client, body = puppet_client, {"model": "tiny-think", "prompt": "<think>"}
    assert await (await client.post("/tokenize", body)).json() == await ask(client, "/tokenize", body)
    assert [(await client.get(path)).status for path in ("/ready", "/v1/models", "/server_info")] == [200, 200, 404]
