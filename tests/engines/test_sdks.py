"""OpenAI's and Anthropic's SDKs work through the proxy, and each reply and event fits the SDK's own type for it."""

import asyncio
import functools

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.engines.puppet.scripts import Script
from tests.engines.sdks import MODEL, checked_anthropic, checked_openai
from tests.support.harness import CITY, assistant, user

THOUGHT, ANSWER = "A parrot 🦜 says it is 五.", Script.answer
CALL_THOUGHT = "I need the weather tool for Paris."
OPENAI_TOOLS = [{"type": "function", "name": "get_weather", "parameters": CITY}]
ANTHROPIC_TOOLS = [{"name": "get_weather", "input_schema": CITY}]
TOO_LONG = "word " * 9000
both_ways = pytest.mark.parametrize("streamed", [True, False])


class Sum(BaseModel):
    answer: int


@pytest.fixture
async def gpt(puppet_client):
    async with checked_openai(puppet_client.url) as sdk:
        yield sdk


@pytest.fixture
async def claude(puppet_client):
    async with checked_anthropic(puppet_client.url) as sdk:
        yield sdk


@pytest.fixture
def script(puppet):
    """Gives a function that adds a script with a short thought, and returns its tag."""
    return functools.partial(puppet.script, thought=THOUGHT)


@pytest.fixture
def streamed():
    """Most tests use the SDKs' stream helpers. Those marked `both_ways` also ask for a whole reply."""
    return True


@pytest.fixture
def respond(gpt, streamed):
    """Gives a function that makes a response, with the SDK's stream helper or without it."""

    async def respond(input, **fields):
        if not streamed:
            return await gpt.responses.parse(model=MODEL, input=input, **fields)
        async with gpt.responses.stream(model=MODEL, input=input, **fields) as stream:
            events = [event async for event in stream]
        response = events[-1].response
        deltas = [event.delta for event in events if event.type.endswith("text.delta")]
        assert "".join(deltas) == shown_thinking(response) + response.output_text
        return response

    return respond


@pytest.fixture
def send(claude, streamed):
    """Gives a function that makes a message, with the SDK's stream helper or without it."""

    async def send(*messages, **fields):
        fields = {"model": MODEL, "max_tokens": 500, "messages": messages, **fields}
        if not streamed:
            return await claude.messages.parse(**fields)
        async with claude.messages.stream(**fields) as stream:
            return await stream.get_final_message()

    return send


def shown_thinking(response):
    items = [item for item in response.output if item.type == "reasoning"]
    return "".join(part.text for item in items for part in [*item.summary, *(item.content or ())])


def texts(message):
    return [(block.type, getattr(block, block.type)) for block in message.content]


def true_counts(puppet, tag):
    """Gives the tokens of the prompt, of the thinking and of the whole reply, as the model read and wrote them."""
    (seen,) = puppet.transcripts(tag)
    closer, end = ([marker in piece for piece in seen.pieces] for marker in (b"</think>", b"<|im_end|>"))
    written = end.index(True) if any(end) else len(seen.ids)  # on SGLang the model never sees the end of its turn
    return len(seen.prompt_ids), closer.index(True) - 1, written + 1


def assert_thinking_came_back_once(puppet, tag):
    prompt = puppet.transcripts(tag)[-1].prompt
    assert prompt.count(CALL_THOUGHT) == 1 and f"<think>\n{CALL_THOUGHT}\n</think>\n\n<tool_call>" in prompt


@both_ways
async def test_a_response_shows_its_thinking_once_and_counts_exactly(puppet, script, respond):
    response = await respond(tag := script(), instructions="Be brief.")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.status, shown_thinking(response), response.output_text) == ("completed", THOUGHT, ANSWER)
    usage = response.usage
    counts = usage.input_tokens, usage.output_tokens_details.reasoning_tokens, usage.output_tokens
    assert counts == true_counts(puppet, tag)


@both_ways
async def test_a_message_shows_its_thinking_once_and_counts_exactly(puppet, script, claude, send):
    question, fields = user(tag := script()), {"system": "Be brief.", "tools": ANTHROPIC_TOOLS}
    message = await send(question, **fields)
    assert (texts(message), message.stop_reason) == ([("thinking", THOUGHT), ("text", ANSWER)], "end_turn")
    usage = message.usage
    counts = usage.input_tokens, usage.output_tokens_details.thinking_tokens, usage.output_tokens
    assert counts == true_counts(puppet, tag)
    counted = await claude.messages.count_tokens(model=MODEL, messages=[question], **fields)
    assert counted.input_tokens == usage.input_tokens


@pytest.mark.parametrize(("history", "streamed"), [("items", True), ("hidden items", True), ("previous id", False)])
async def test_a_tool_loop_of_responses(puppet, script, respond, history):
    hidden = history == "hidden items"
    fields = {"tools": OPENAI_TOOLS, "store": not hidden, "extra_body": {"include_reasoning": not hidden}}
    question = user(script(thought=CALL_THOUGHT, call=True))
    first = await respond([question], **fields)
    _, call = first.output
    assert (call.name, call.arguments) == ("get_weather", '{"city": "Paris"}')
    assert shown_thinking(first) == ("" if hidden else CALL_THOUGHT)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": (tag := script())}
    if history == "previous id":
        second = await respond([result], previous_response_id=first.id, **fields)
    else:
        second = await respond([question, *first.output, result], **fields)
    assert second.output_text == ANSWER
    assert_thinking_came_back_once(puppet, tag)


@pytest.mark.parametrize(("display", "streamed"), [("summarized", False), ("omitted", True)])
async def test_a_tool_loop_of_messages(puppet, script, send, display):
    fields = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive", "display": display}}
    question = user(script(thought=CALL_THOUGHT, call=True))
    first = await send(question, **fields)
    thinking, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    assert thinking.thinking == ("" if display == "omitted" else CALL_THOUGHT)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": (tag := script())}
    second = await send(question, assistant(first.content), user([result]), **fields)
    assert second.content[-1].text == ANSWER
    assert_thinking_came_back_once(puppet, tag)


@both_ways
async def test_a_parsed_response(script, respond):
    response = await respond(script(), text_format=Sum)
    assert (shown_thinking(response), response.output_parsed) == (THOUGHT, Sum(answer=5))


@both_ways
async def test_a_parsed_message(script, send):
    message = await send(user(script()), output_format=Sum)
    assert (message.content[0].thinking, message.parsed_output) == (THOUGHT, Sum(answer=5))


async def test_a_budget_for_a_response(script, respond):
    response = await respond(script(repeat=20), extra_body={"thinking_budget": 12})
    assert (response.usage.output_tokens_details.reasoning_tokens, response.output_text) == (12, ANSWER)


async def test_a_budget_for_a_message(script, send):
    message = await send(user(script(repeat=20)), thinking={"type": "enabled", "budget_tokens": 12})
    assert (message.usage.output_tokens_details.thinking_tokens, message.content[-1].text) == (12, ANSWER)


async def test_a_response_that_reaches_its_limit(script, respond):
    response = await respond(script(), max_output_tokens=6)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 6


async def test_a_stop_sequence_ends_only_the_answer(script, send):
    message = await send(user(script()), stop_sequences=["never", " is"])
    assert texts(message) == [("thinking", THOUGHT), ("text", "The answer")]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " is")


async def test_a_prefill(script, send):
    message = await send(user(script()), assistant("The answer"))
    assert texts(message) == [("text", " is **5**.")]


async def test_a_stored_response_and_its_input_items(script, gpt):
    first = await gpt.responses.create(model=MODEL, input=script(call=True), tools=OPENAI_TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": script()}
    second = await gpt.responses.create(model=MODEL, input=[result], previous_response_id=first.id)
    assert await gpt.responses.retrieve(second.id) == second
    kinds = [item.type async for item in gpt.responses.input_items.list(second.id, order="asc", limit=3)]
    assert kinds == ["message", "reasoning", "function_call", "function_call_output"]
    await gpt.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        await gpt.responses.retrieve(second.id)


async def test_a_background_response_is_polled_and_streamed(script, gpt):
    response = await gpt.responses.create(model=MODEL, input=script(), background=True)
    async with asyncio.timeout(60):
        while response.status in ("queued", "in_progress"):
            await asyncio.sleep(0.05)
            response = await gpt.responses.retrieve(response.id)
    assert (response.status, shown_thinking(response), response.output_text) == ("completed", THOUGHT, ANSWER)
    async with gpt.responses.stream(response_id=response.id, starting_after=4) as stream:
        numbers = [event.sequence_number async for event in stream]
        assert (numbers[0], (await stream.get_final_response()).output_text) == (5, ANSWER)


async def test_a_background_response_is_cancelled(script, gpt):
    response = await gpt.responses.create(model=MODEL, input=script(repeat=200), background=True)
    assert (await gpt.responses.cancel(response.id)).status == "cancelled"


async def test_a_full_context_for_a_response(respond):
    with pytest.raises(openai.BadRequestError) as raised:
        await respond(TOO_LONG)
    assert raised.value.code == "context_length_exceeded"


async def test_a_full_context_for_a_message(send):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 81\d\d maximum"):
        await send(user(TOO_LONG))


async def test_both_sdks_list_and_retrieve_models(gpt, claude):
    for sdk in gpt, claude:
        assert [model.id async for model in sdk.models.list()] == [MODEL]
        assert (await sdk.models.retrieve(MODEL)).id == MODEL
    with pytest.raises(anthropic.NotFoundError):
        await claude.models.retrieve("another")
