"""An engine is lost, and another finishes the reply."""

import asyncio
import itertools
import json

import pytest
from aiohttp import web

from tests.support.harness import (
    CHINESE,
    DIALECTS,
    JSON_SUM,
    SCHEMA,
    SPECIAL,
    SPELLED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    until,
)
from tests.support.pools import pair, pool
from tests.support.scripted import Engine, Model, Tokenizer, thinker
from tests.support.scripted.harmony import harmony_model

PAIRS = list(itertools.product(DIALECTS, repeat=2))
VARIANTS = {
    "plain": dict,
    "batched": lambda: {"step": 3},
    "parser": lambda: {"reasoning_parser": True},
    "parser-batched": lambda: {"reasoning_parser": True, "step": 3},
    "special": lambda: {"model": Model(tokenizer=Tokenizer(**SPECIAL))},
}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, {"type": "text", "text": SUM}]
CALL = ["get_weather", '{"city": "Paris"}']


@pytest.fixture(params=PAIRS, ids="-".join)
def dialects(request):
    return request.param


async def broken(client, at, question=SUM, how="error", **fields):
    """The reply when the first engine fails after `at` tokens."""
    client.engine.fail_after, before = (at, how), len(client.engine.generations)
    reply = await client.chat(question, **fields)
    client.engine.fail_after = None
    assert not at or len(client.engine.generations) > before
    return reply


def counts(reply):
    return reply.usage["prompt_tokens"], reply.usage["completion_tokens"], reply.reasoning_tokens


def said(reply):
    assert reply.error is None, reply.error
    return [(each.thinking, each.content, each.calls, each.finish) for _, each in sorted(reply.choices.items())]


async def sweep(client, question=SUM, stride=1, modes=(True, False), start=0, how="error", **fields):
    """Fails after each number of tokens, streamed and whole in turn. Yields each reply beside the unbroken one."""
    unbroken = await client.chat(question, stream=True, **fields)
    length = unbroken.usage["completion_tokens"] // len(unbroken.choices)
    for at, stream in zip(range(start, length, stride), itertools.cycle(modes)):
        reply = await broken(client, at, question, how, stream=stream, **fields)
        assert said(reply) == said(unbroken), (at, stream)
        if not reply.estimated:
            assert counts(reply) == counts(unbroken), (at, stream)
        yield at, reply, unbroken


@pytest.mark.every_api
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["error", "cut", "stopped", 429, 503])
async def test_before_the_first_token(dialect, how, stream, log):
    async def refuse(*_):
        return web.json_response({"message": "No."}, status=how)

    async with pair([dialect] * 2) as client:
        if how == "stopped":
            await client.engine.stop()
        client.engine.intercept = refuse if isinstance(how, int) else None
        reply = await broken(client, 0, how=how, stream=stream)
        assert (reply.split, reply.estimated) == ((SUM_THOUGHT, SUM_ANSWER), False)
        assert [(line["backend"], line["failovers"]) for line in log if "failovers" in line] == [(client.spare.url, 1)]


@pytest.mark.every_api(quick=False)
async def test_a_bad_request_is_not_sent_on(dialect):
    async def refuse(*_):
        return web.json_response({"message": "No."}, status=400)

    async with pair([dialect] * 2) as client:
        client.engine.intercept, before = refuse, len(client.spare.requests)
        assert ((await client.chat()).status, len(client.spare.requests)) == (400, before)


@pytest.mark.every_api
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
async def test_at_every_token(dialects, variant):
    """Each pair meets every position. In the other variants, the four pairs share the positions out."""
    from_ids = dialects[0] == "vllm"
    stride, start = (1, 0) if variant == "plain" else (4, PAIRS.index(dialects))
    async with pair(dialects, VARIANTS[variant]) as client:
        for question in (CHINESE, SPELLED):
            for engine in (client.engine, client.spare):
                if question == SPELLED and engine.dialect == "sglang":  # counts cannot unmask a tag inside one step
                    engine.step = min(engine.step, 2)
            async for at, reply, _ in sweep(client, question, stride, start=start):
                if from_ids or at > 3:
                    assert reply.estimated != from_ids, at
        assert client.spare.generations


@pytest.mark.every_api(quick=False)
async def test_a_connection_that_breaks(dialects):
    async with pair(dialects) as client:
        estimates = {reply.estimated async for _, reply, _ in sweep(client, CHINESE, 13, start=5, how="cut")}
        assert estimates == {dialects[0] == "sglang"}


@pytest.mark.parametrize("variant", ["plain", "parser-batched"])
async def test_ids_and_logprobs_come_once(dialect, variant):
    async with pair(["vllm", dialect], VARIANTS[variant]) as client:
        async for at, reply, unbroken in sweep(client, CHINESE, 3, start=3, logprobs=True, return_token_ids=True):
            assert (reply.ids, len(reply.logprobs)) == (unbroken.ids, len(unbroken.logprobs)), at
            assert dialect != "vllm" or reply.logprobs == unbroken.logprobs


@pytest.mark.every_api(quick=False)
async def test_logprobs_from_text():
    async with pair(["sglang"] * 2) as client:
        async for at, reply, unbroken in sweep(client, SUM, 3, logprobs=True):
            assert reply.logprobs == unbroken.logprobs, at


@pytest.mark.every_api(quick=False)
async def test_an_engine_that_hangs(dialects):
    async with pair(dialects, engine_timeout=0.5) as client:
        client.engine.fail_after = 8, "hang"
        replies = await asyncio.gather(client.chat(), client.chat(stream=True))
        assert [reply.split for reply in replies] == [(SUM_THOUGHT, SUM_ANSWER)] * 2
        await until(lambda: all(generation.aborted for generation in client.engine.generations[-2:]))


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("parser", [False, True])
async def test_ids_do_not_move_to_another_vocabulary(dialect, parser, api):
    other = Tokenizer(added={"<think>": 13, "</think>": 14, "<tool_call>": 3, "</tool_call>": 4})
    first, second = Engine("vllm", reasoning_parser=parser), Engine(dialect, Model(tokenizer=other))
    async with pool(first, second) as client:
        async for at, reply, _ in sweep(client, SPELLED, 3):
            assert reply.estimated == (at > 0)
        assert not any({3, 4} & set(generation.prompt_ids) for generation in second.generations)
        if api == "chat":  # no other returns ids
            assert (await broken(client, 8, return_token_ids=True)).error["code"] == "cannot_continue"


async def test_final_ids_are_read_with_the_vocabulary_of_the_backend_that_finished():
    other = Tokenizer(added={"<think>": 13, "</think>": 14, "<tool_call>": 3, "</tool_call>": 4})
    async with pool(Engine("sglang"), Engine("sglang", Model(tokenizer=other))) as client:
        reply = await broken(client, 8, stream=True, include_reasoning=False, return_output_ids_in_sglext=True)
        tokens = client.spare.generations[-1].tokens
    extensions = [event["sglext"] for event in reply.events if "sglext" in event]
    assert extensions == [{"output_ids": [tokens[tokens.index(14) + 1 :]]}]


CONTROLS = {
    "n": {"n": 2},
    "budget": {"thinking_budget": 9},
    "n-budget": {"n": 2, "thinking_budget": 9},
    "stop": {"stop": [" is 5", "sum"]},
    "length": {"max_tokens": 12},
    "hidden": {"include_reasoning": False},
    "off": {"enable_thinking": False},
    "opened": {"chat_template_kwargs": {"open_think": True}},
}


@pytest.mark.every_api(quick=False)
async def test_with_controls(dialects, subtests, api):
    async with pair(dialects) as client:
        for name, fields in CONTROLS.items():
            if "n" in fields and api != "chat":
                continue
            with subtests.test(name):
                assert [at async for at, *_ in sweep(client, SUM, 7, start=3, **fields)]


async def test_one_choice_has_finished(dialects):
    def reply(prompt, body):
        short = next(choices) == 0 or "<think>\na\n" in prompt
        return thinker(*(("a", "b") if short else (SUM_THOUGHT, SUM_ANSWER)))(prompt, body)

    choices = itertools.repeat(1)
    async with pair(dialects, lambda: {"model": Model(reply=reply)}) as client:
        await broken(client, 0)
        choices, before = itertools.count(), len(client.spare.generations)
        result = await broken(client, 15, stream=True, n=2)
        assert said(result) == [("a", "b", [], "stop"), (SUM_THOUGHT, SUM_ANSWER, [], "stop")]
        # SGLang tells of no choice's end before the last one's.
        assert len(client.spare.generations) - before == (1 if dialects[0] == "vllm" else 2)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("parser", [False, True])
async def test_harmony(dialects, parser):
    models = (Engine(d, harmony_model(), reasoning_parser=parser and d == "vllm" and "harmony") for d in dialects)
    async with pool(*models) as client:
        assert [at async for at, *_ in sweep(client, SUM, 3)]


@pytest.mark.every_api(quick=False)
async def test_a_model_that_does_not_reason(dialects):
    def model():
        template = "{% for m in messages %}{{ m.content }}{% endfor %}:"
        return Model(template, Tokenizer(added=()), reply=lambda prompt, _: text[len(prompt.rpartition(":")[2]) :])

    text = "One 🦜 and two."
    async with pair(dialects, lambda: {"model": model()}) as client:
        assert {reply.split async for _, reply, _ in sweep(client)} == {("", text)}


@pytest.mark.every_api(quick=False)
async def test_a_backend_that_cannot_go_on_is_passed_over():
    async with pool(Engine("sglang"), Engine("vllm"), Engine("vllm"), last := Engine("sglang")) as client:
        moved = 0
        for name in range(1000):  # sessions differ in the backend that they prefer next
            client.session.headers["X-Session-Id"], before = str(name), len(client.engine.generations)
            client.engine.fail_after = 8, "error"
            assert (await client.chat(IMAGE, stream=True)).split == (SUM_THOUGHT, SUM_ANSWER)
            moved += any("<image>" in each.prompt for each in client.engine.generations[before:])
            if moved == 6:
                break
        assert any("<image>" in each.prompt for each in last.generations)


@pytest.mark.every_api(quick=False)
async def test_images(dialects):
    async with pair(dialects) as client:
        assert (await broken(client, 0, IMAGE)).split == (SUM_THOUGHT, SUM_ANSWER)
        for at in (8, 30):
            reply = await broken(client, at, IMAGE, stream=True)
            if dialects[1] == "sglang":
                assert reply.split == (SUM_THOUGHT, SUM_ANSWER) and "<image>" in client.spare.generations[-1].prompt
            else:
                assert reply.error["code"] == "cannot_continue" and "images" in reply.error["message"]


@pytest.mark.every_api
@pytest.mark.parametrize("variant", ["plain", "parser-batched"])
@pytest.mark.parametrize("held", [False, True])
async def test_a_tool_call_that_nobody_has_seen_starts_again(dialects, variant, held):
    async with pair(dialects, VARIANTS[variant], hold_tool_calls=held) as client:
        async for _, reply, _ in sweep(client, WEATHER, 5, modes=[held], tools=TOOLS):
            assert (reply.calls, reply.finish) == ([CALL], "tool_calls")


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("variant", ["plain", "parser-batched"])
async def test_a_constrained_answer_that_nobody_has_seen_starts_again(dialects, variant):
    async with pair(dialects, VARIANTS[variant]) as client:
        async for _, reply, _ in sweep(client, JSON_SUM, 5, modes=[False], response_format=SCHEMA):
            assert json.loads(reply.content) == {"answer": 5}


@pytest.mark.every_api
async def test_a_tool_call_that_was_seen_ends_in_an_error(dialects):
    async with pair(dialects) as client:
        length = (await client.chat(WEATHER, tools=TOOLS)).usage["completion_tokens"]
        reply = await broken(client, length - 4, WEATHER, stream=True, tools=TOOLS)
        assert (reply.status, reply.error["code"], len(reply.calls)) == (200, "cannot_continue", 1)


@pytest.mark.every_api(quick=False)
async def test_a_constrained_answer_that_was_seen_ends_in_an_error(dialects):
    async with pair(dialects, VARIANTS["parser"]) as client:
        fields = {"stream": True, "response_format": SCHEMA}
        length = (await client.chat(JSON_SUM, **fields)).usage["completion_tokens"]
        assert json.loads((await broken(client, 8, JSON_SUM, **fields)).content) == {"answer": 5}
        reply = await broken(client, length - 3, JSON_SUM, **fields)
        assert reply.error["code"] == "cannot_continue" and reply.content.startswith("{")


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("at", [0, 4])
@pytest.mark.parametrize("retries", [0, 1, 2])
async def test_a_request_that_crashes_engines_gets_only_its_retries(dialect, retries, at):
    engines = [Engine(dialect) for _ in range(4)]
    async with pool(*engines, **({} if retries == 1 else {"retries": retries})) as client:

        async def crash(request, body):
            hit = "Chinese" in json.dumps(body)
            for engine in engines:
                engine.fail_after = (at, "error") if hit else None

        for engine in engines:
            engine.intercept = crash
        assert (await client.chat(CHINESE, stream=True)).error
        assert sum(any("Chinese" in each.prompt for each in engine.generations) for engine in engines) == 1 + retries


@pytest.mark.every_api(quick=False)
async def test_the_pool_has_a_budget_of_retries():
    async with pair(["vllm"] * 2, retry_budget=0) as client:
        assert [(await broken(client, 5)).status for _ in range(12)] == [200] * 10 + [500] * 2
        await client.engine.stop()  # a request that reaches no engine costs nothing
        assert (await client.chat()).content == SUM_ANSWER


@pytest.mark.every_api(quick=False)
async def test_a_model_with_one_backend_does_not_spend_the_budget():
    async with pool(Engine("vllm"), Engine("vllm"), lone := Engine("vllm", name="other"), retry_budget=0) as client:
        await client.chat(model="other")
        lone.fail_after = 5, "error"
        assert [(await client.chat(model="other")).status for _ in range(10)] == [500] * 10
        assert (await broken(client, 5)).split == (SUM_THOUGHT, SUM_ANSWER)


@pytest.mark.every_api(quick=False)
async def test_a_call_is_not_held_for_a_backend_of_another_model(log):
    """The tokens of a held call count only once it is complete, so the log of a broken reply shows any holding."""
    async with pool(Engine("vllm", tool_parser=True), Engine("vllm", name="other")) as client:
        at = (await client.chat(WEATHER, tools=TOOLS)).usage["completion_tokens"] - 4
        assert (await broken(client, at, WEATHER, tools=TOOLS)).status == 500
    assert [line["completion_tokens"] for line in log if line.get("status") == 500] == [at]


@pytest.mark.every_api(quick=False)
async def test_every_stream_of_a_lost_engine_moves(dialect):
    async with pair([dialect] * 2, retry_budget=0.75) as client:
        for engine in (client.engine, client.spare):
            engine.generations.clear()
        client.engine.fail_after = 8, "hang"
        replies = asyncio.gather(*(client.chat(stream=True) for _ in range(40)))
        await until(lambda: len(client.engine.generations + client.spare.generations) >= 40)
        await client.engine.stop()
        assert {reply.split for reply in await replies} == {(SUM_THOUGHT, SUM_ANSWER)}
