"""A prompt is held about once, and a worker refuses the requests that do not fit its budget."""

import asyncio
import contextlib
import re
import tracemalloc
from pathlib import Path

import orjson
import pytest
from aiohttp import web

from middleware.output.output import LONG_PROMPT
from proxy import budget
from proxy.budget import MIB
from tests.support.harness import (
    CHAT,
    SUM,
    SUM_ANSWER,
    TOOLS,
    Client,
    assistant,
    bearer,
    proxy_before,
    scripted,
    until,
    user,
)
from tests.support.scripted import Engine

ROOT = Path(budget.__file__).parents[1]
OURS = [tracemalloc.Filter(True, f"{ROOT}/{package}/*") for package in ("backends", "middleware", "proxy", "state")]
LONG = "".join(f"Line {number} of a long file.\n" for number in range(36_000)) + "🎉"
SIZE = len(orjson.dumps(LONG))
RESUMABLE = {"X-Resumable": "true"}


def turns(length):
    pieces = [LONG[at : at + length] + "🎉" for at in range(0, len(LONG), length)]
    return [(assistant if at % 2 else user)(piece) for at, piece in enumerate(pieces[: len(pieces) // 2 * 2])]


def long_tools():
    return [
        {"type": "function", "function": {**TOOLS[0]["function"], "name": f"tool_{at}", "description": turn["content"]}}
        for at, turn in enumerate(turns(4000))
    ]


PROMPTS = {
    "one message": lambda: {"messages": [user(LONG), assistant("Yes."), user(SUM)]},
    "instructions": lambda: {"messages": [{"role": "system", "content": LONG}, user(SUM)]},
    "many turns": lambda: {"messages": [*turns(4000), user(SUM)]},
    "tools": lambda: {"tools": long_tools()},
    "unknown field": lambda: {"attachment": {"text": LONG}},
}
CONTROLS = {
    "none": {},
    "budget": {"thinking_budget": 3},
    "choices": {"n": 8, "stop": ["never"], "seed": 1},
    "resumable": {"thinking_budget": 3, "headers": RESUMABLE},
}


@contextlib.contextmanager
def traced():
    """Gives a function that returns how many bytes the proxy's own code has allocated since, and still holds."""
    tracemalloc.start()
    try:
        yield lambda: sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(OURS).traces)
    finally:
        tracemalloc.stop()


class Queue:
    """Makes long requests wait in some engines. It then cuts their prompts, which the engine is slow to tokenize."""

    def __init__(self, *engines):
        self.waiting, self.open = [], asyncio.Event()
        for engine in engines:
            engine.intercept = self._intercept

    async def _intercept(self, request, body):
        if (request.content_length or 0) > 100_000:
            if request.path != "/tokenize":
                self.waiting.append(await request.read())
                await self.open.wait()
            body.update(messages=[user(SUM)], tools=body.get("tools") and TOOLS)


async def gauge(client, name="held"):
    async with client.get("/metrics") as response:
        return float(re.search(rf"\nthinkproxy_memory_{name}_bytes (\S+)", await response.text())[1])


def hanging(engine):
    return sum(len(each.tokens) == 2 and not each.done for each in engine.generations)


async def check_held_once(engines, client, prompt, controls):
    await client.chat(**{**controls, "stream": True})
    queue, legs = Queue(*engines), controls.get("n", 1)
    with traced() as held:
        reply = asyncio.create_task(client.chat(stream=True, **prompt, **controls))
        await until(lambda: len(queue.waiting) == legs)
        queued = held()
        for engine in engines:
            engine.fail_after = (2, "hang")  # this is before any cut
        queue.open.set()
        await until(lambda: sum(map(hanging, engines)) == legs)
        await asyncio.sleep(0.05)  # the proxy reads those tokens
        streaming = held()
    assert SIZE < queued < 1.3 * SIZE + legs * 20_000
    assert streaming < 1.3 * SIZE + legs * 20_000
    assert all(len(body) > SIZE for body in queue.waiting)
    for engine in engines:
        engine.fail_after = None
    assert (await reply).error is None


@pytest.mark.every_api(unless=lambda controls: controls == "choices")
@pytest.mark.parametrize(
    ("prompt", "controls"),
    [
        pytest.param(
            prompt, controls, marks=() if (prompt, controls) == ("one message", "budget") else pytest.mark.slow
        )
        for prompt in PROMPTS
        for controls in CONTROLS
    ],
)
async def test_a_prompt_is_held_once(dialect, prompt, controls):
    async with Engine(dialect) as one, Engine(dialect) as other, proxy_before(one, other) as client:
        await check_held_once([one, other], client, PROMPTS[prompt](), CONTROLS[controls])


async def test_a_conversation_with_restored_thinking_is_held_once():
    async with scripted(tool_parser=True) as client:
        first = await client.chat("What is the weather in Paris?", tools=TOOLS, headers=bearer("a"))
        message = first.events[0]["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": LONG}
        messages = [user("What is the weather in Paris?"), assistant(None, tool_calls=message["tool_calls"]), result]
        queue = Queue(client.engine)
        with traced() as held:
            reply = asyncio.create_task(client.chat(messages=messages, tools=TOOLS, headers=bearer("a")))
            await until(lambda: queue.waiting)
            assert held() < 1.2 * SIZE
        sent = orjson.loads(queue.waiting[0])["messages"]
        assert (sent[1]["reasoning_content"], sent[2]) == (message["reasoning_content"], result)
        reply.cancel()


async def test_a_relayed_prompt_is_held_once():
    async with scripted() as client:
        queue, body = Queue(client.engine), orjson.dumps({"model": "tiny-think", "prompt": LONG})
        with traced() as held:
            reply = asyncio.ensure_future(client.session.post(f"{client.url}/v1/completions", data=body))
            await until(lambda: queue.waiting)
            assert held() < 1.1 * SIZE
        assert queue.waiting == [body]
        assert SIZE < await gauge(client) < 1.1 * SIZE
        reply.cancel()


async def test_a_response_repeats_its_long_instructions_which_are_held_once(monkeypatch):
    monkeypatch.setattr(Client, "api", "responses")
    async with scripted() as client:
        queue = Queue(client.engine)
        with traced() as held:
            reply = asyncio.create_task(client.send({"model": "tiny-think", "instructions": LONG, "input": SUM}))
            await until(lambda: queue.waiting)
            assert held() < 1.3 * SIZE
        queue.open.set()
        response = (await reply).events[0]
        async with client.get(f"/v1/responses/{response['id']}") as stored:
            assert (await stored.json(), response["instructions"]) == (response, LONG)


@pytest.mark.slow
async def test_the_choices_share_the_prompts_ids(dialect):
    async with scripted(dialect) as client:
        await client.chat(thinking_budget=3)
        later, messages = [], [user(LONG[:60_000]), assistant("Yes."), user(SUM)]

        async def hold_later_legs(_, body):
            if ids := body.get("input_ids") or body.get("kv_transfer_params", {}).get("prompt_token_ids"):
                later.append(ids)
                await asyncio.Event().wait()

        client.engine.intercept = hold_later_legs
        with traced() as held:
            reply = asyncio.create_task(client.chat(messages=messages, thinking_budget=3, n=4))
            await until(lambda: len(later) == 4, 60)
            assert held() < 60_000 + len(orjson.dumps(later[0])) + 4 * 25_000
        prompt = client.engine.generations[-1].prompt_ids
        assert all(ids[: len(prompt)] == prompt for ids in later)
        reply.cancel()


@pytest.mark.slow
async def test_the_ids_of_a_long_prompt_are_held_only_while_a_leg_is_sent(dialect):
    async with scripted(dialect) as client:
        short = await client.chat(thinking_budget=6)
        engine, messages = client.engine, [user("🎉" * 23_000), assistant("Yes."), user(SUM)]
        engine.generations.clear()

        async def hang_each_leg(request, _):
            engine.fail_after = (2, "hang") if request.path == CHAT else None

        engine.intercept = hang_each_leg
        with traced() as held:
            reply = asyncio.create_task(client.chat(messages=messages, thinking_budget=6, stream=True))
            for leg in (1, 2):
                await until(lambda leg=leg: len(engine.generations) == leg and len(engine.generations[-1].tokens) == 2)
                await asyncio.sleep(0.1)
                assert held() < 1.6 * 92_000
                engine.fail_after = None
        first, second = (each.prompt_ids for each in engine.generations)
        assert len(first) > LONG_PROMPT and second[: len(first)] == first
        assert (await reply).choices == short.choices


@pytest.mark.every_api(unless=lambda api: api == "messages")
async def test_a_whole_reply_with_logprobs_is_held_as_its_text():
    def chunk(finish=None):
        entry = {"token": " word", "logprob": -0.123456789, "bytes": list(b" word")}
        logprobs = {"content": [{**entry, "top_logprobs": [entry] * 20}]}
        choice = {"index": 0, "delta": {"content": " word"}, "logprobs": logprobs, "finish_reason": finish}
        return b"data: %b\n\n" % orjson.dumps({"choices": [choice]})

    async def play(request, _):
        if request.path != CHAT:
            return None
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await response.write(chunk() * 300)
        await may_end.wait()
        await response.write(chunk("stop") + b"data: [DONE]\n\n")
        return response

    may_end = asyncio.Event()
    async with scripted(ids=False, counts=False) as client:
        await client.chat()
        client.engine.intercept = play
        with traced() as held:
            reply = asyncio.create_task(client.chat(logprobs=True, top_logprobs=20))
            async with asyncio.timeout(10):
                while await gauge(client) < 1_000_000:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            size = held()
        may_end.set()
        result = await reply
        assert result.content == " word" * 301
        assert size < 1.4 * 301 * len(chunk())


@pytest.mark.every_api
async def test_past_the_budget_long_requests_are_refused_and_short_ones_served():
    async with scripted(settings={"memory_mb": 14}) as client:
        await client.chat()
        queue, replies = Queue(client.engine), []
        while not any(reply.done() for reply in replies):
            replies.append(asyncio.create_task(client.chat(LONG)))
            await until(lambda: len(queue.waiting) == len(replies) or replies[-1].done())
        refused = replies.pop().result()
        assert refused.status in (503, 529)
        assert "memory_mb" in refused.error["message"]
        assert client.api != "chat" or refused.error["code"] == "memory_full"
        assert len(replies) * SIZE < await gauge(client) < await gauge(client, "budget") == 14 * MIB
        assert (await client.chat()).content == SUM_ANSWER

        queue.open.set()
        assert {reply.content for reply in await asyncio.gather(*replies)} == {SUM_ANSWER}
        assert await gauge(client) == 0
        assert (await client.chat(LONG)).content == SUM_ANSWER


async def test_a_request_that_can_never_fit_is_not_told_to_try_again():
    async with scripted(settings={"memory_mb": 4}) as client:
        for refused in (await client.chat(LONG), await client.chat(n=128)):
            assert (refused.status, refused.error["code"]) == (413, "body_too_large")
            assert "memory_mb" in refused.error["message"]
        assert await gauge(client) == 0


async def test_an_arriving_body_counts_until_its_client_leaves():
    async def wait_for(condition):
        async with asyncio.timeout(10):
            while not condition(await gauge(client)):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async with scripted() as client:
        _, writer = await asyncio.open_connection(*client.url.removeprefix("http://").split(":"))
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {8 * MIB}\r\n\r\n".encode() + b" " * MIB)
        await wait_for(lambda held: MIB < held < 2 * MIB)
        writer.close()
        await wait_for(lambda held: held == 0)


async def test_a_resumable_stream_counts_after_its_client_has_left():
    async with scripted() as client:
        await client.chat()
        Queue(client.engine).open.set()
        client.engine.fail_after = (5, "hang")
        async with client.post(client.path, client.body(LONG, stream=True), RESUMABLE) as response:
            await response.content.readany()
            response.close()
        await asyncio.sleep(0.02)
        assert SIZE < await gauge(client) < 1.2 * SIZE
        client.engine.fail_after = None


async def test_a_background_response_counts_while_it_waits_to_be_stored():
    asked, may_answer = asyncio.Event(), asyncio.Event()

    async def delay_the_key_check(request, _):
        if request.path == "/v1/models":
            asked.set()
            await may_answer.wait()

    async with scripted() as client:
        await client.chat()
        client.engine.intercept = delay_the_key_check
        body = {"model": "tiny-think", "input": LONG[:100_000], "background": True}
        reply = asyncio.ensure_future(client.post("/v1/responses", body))
        await until(asked.is_set)
        try:
            assert await gauge(client) > 100_000
        finally:
            reply.cancel()
            may_answer.set()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 1100 * MIB}),
        ("0::/pod/box", {"pod/memory.max": 1100 * MIB, "pod/box/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/box", {"memory/memory.limit_in_bytes": 1100 * MIB}),
    ],
)
def test_the_default_budget_follows_the_containers_limit(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert [round(budget.default_limit(workers, tmp_path) / MIB) for workers in (1, 2, 64)] == [700, 315, 16]
