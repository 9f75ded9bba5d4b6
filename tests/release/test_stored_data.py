"""What one version stores in Redis, the other can use: after an upgrade, and while both versions serve."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field

import pytest
import pytest_asyncio

from tests.faults import KEY, RAMBLE, THOUGHT, VARIANTS, Reader, SteeredEngine, check, rambler
from tests.release.chat_cases import harmony_caller
from tests.release.versions import side_by_side
from tests.support.harness import (
    CHINESE,
    DIALECTS,
    JSON_SUM,
    SCHEMA,
    SUM,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    assistant,
    bearer,
    chat_body,
    until,
    user,
)
from tests.support.redis_servers import redis_server
from tests.support.scripted import Engine
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

PLAN, PARIS = "I need the weather tool.", [["get_weather", '{"city": "Paris"}']]
ALICE = bearer("alice")

# Streams from the sampling model of tests/faults.py: its variant, the number of characters after which the engine
# waits, and the field that the client must have seen by then.
RAMBLES = {
    "plain": ("plain", 50, "reasoning_content"),
    "in_the_answer": ("plain", len(THOUGHT) + 40, "content"),
    "after_a_cut": ("budget", 195, "content"),
    "before_a_cut": ("budget", 50, "reasoning_content"),
    "two_choices": ("two choices", 50, "reasoning_content"),
    "inline": ("inline", 50, "content"),
    "stop": ("stop", 50, "reasoning_content"),
}
# Streams from an engine with its parsers on, which waits in the thinking: the request, and what the client must get.
PARSED = {
    "characters": (chat_body(CHINESE), ("A parrot 🦜 says 你好, 鹦鹉🦜", "🦜 你好，世界! 🎉", [])),
    "schema": (chat_body(JSON_SUM, response_format=SCHEMA), (SUM_THOUGHT, '{"answer": 5}', [])),
    "tools": (chat_body(WEATHER, tools=TOOLS), (PLAN, "", PARIS)),
}


@dataclass
class Change:
    """A change of version: one proxy has stored these things and ended, and `heir` runs on the same Redis."""

    heir: object
    engines: dict
    upgrade: bool  # whether the heir is today's code
    replies: dict = field(default_factory=dict)  # that were complete
    session: dict = None  # as the first proxy showed it
    readers: dict = field(default_factory=dict)  # of streams that were half finished

    async def store_replies(self, first):
        for caller, key in (("alice", ALICE), ("nobody", {})):
            for name, question, fields in (("answer", SUM, {}), ("call", WEATHER, {"tools": TOOLS})):
                self.replies[caller, name] = await first.chat(question, model="parsed-vllm", headers=key, **fields)
        headers = {**ALICE, "X-Session-Id": "finished", "X-Resumable": "true"}
        self.replies["stream"] = await first.chat("What is 1 + 1?", model="parsed-vllm", stream=True, headers=headers)
        self.session = await session(first, "finished", ALICE)

    async def begin_streams(self, first):
        """Starts streams on the first proxy, and returns when each client has read as far as its engine will go."""
        for name in self.engines:  # a probe must not meet a waiting engine
            for client in (first, self.heir):
                assert (await client.chat(model=name, max_tokens=1)).status == 200
        awaited = {}

        def begin(name, model, body, headers, seen):
            self.readers[name] = Reader([first.url, self.heir.url], {**body, "model": model}, headers)
            awaited[name] = seen

        for dialect in DIALECTS:
            for name, (variant, characters, seen) in RAMBLES.items():
                self.engines[f"rambler-{dialect}"].marks[name] = characters
                fields, headers = VARIANTS[variant]
                body, headers = chat_body(f"{RAMBLE} {name}.", **fields), {**headers, "X-Session-Id": dialect}
                begin((name, dialect), f"rambler-{dialect}", body, headers, seen)
            self.engines[f"parsed-{dialect}"].fail_after = 6, "hang"
            for name, (body, _) in PARSED.items():
                begin((name, dialect), f"parsed-{dialect}", body, {}, "reasoning_content")
        harmony = self.engines["harmony"]
        harmony.fail_after = len(harmony.model.tokenizer.encode(f"{ANALYSIS}Look it up.{NEXT}{CALL}")) - 3, "hang"
        begin("harmony", "harmony", chat_body(WEATHER, tools=TOOLS), {}, "tool_calls")
        await until(lambda: all(has_seen(self.readers[name], seen) for name, seen in awaited.items()), 30)
        assert not any(reader.task.done() for reader in self.readers.values())

    async def end(self, first, redis):
        """Ends the first proxy and lets the engines go on. The release is killed, and today's code is shut down."""
        first.process.kill() if self.upgrade else first.process.terminate()
        await first.process.wait()
        await until(lambda: all(each.done for engine in self.engines.values() for each in engine.generations))
        for engine in self.engines.values():
            engine.fail_after = None
            getattr(engine, "marks", {}).clear()
        for key in redis.client.keys("*}:stream:*") if self.upgrade else ():
            redis.client.hset(key, "lease", 0)  # a killed proxy's lease would last five seconds more

    async def prompt_for(self, model, messages, headers):
        """Sends a conversation to the heir, and returns the prompt that the engine made of it."""
        reply = await self.heir.chat(model=model, messages=messages, tools=TOOLS, max_tokens=1, headers=headers)
        assert reply.status == 200
        return self.engines[model].generations[-1].prompt


def has_seen(reader, name):
    return any(choice["delta"].get(name) for chunk in reader.chunks for choice in chunk["choices"])


async def session(client, name, key):
    async with client.get(f"/v1/sessions/{name}", key) as response:
        return await response.json()


def without_thinking(reply):
    """Returns the conversation that a client sends next if it drops the reply's thinking."""
    if not reply.calls:
        return [user(SUM), assistant(reply.content), user("Why?")]
    (name, arguments), call_id = reply.calls[0], reply.call_ids[0]
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [user(WEATHER), assistant(None, tool_calls=[call]), {"role": "tool", "content": "Sun"}]


@contextlib.asynccontextmanager
async def changed(release, upgrade):
    engines = [Engine("sglang", harmony_caller(), "harmony")]
    for dialect in DIALECTS:
        engines.append(SteeredEngine(dialect, rambler(), f"rambler-{dialect}"))
        engines.append(Engine(dialect, name=f"parsed-{dialect}", reasoning_parser=True, tool_parser=True))
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(redis_server())
        flags = ["--redis", redis.url, "--redis-timeout", "10", "--shutdown-grace", "0", "--health-interval", "3600"]
        flags += [f"--backend={(await stack.enter_async_context(engine)).url}" for engine in engines]
        old, new = await side_by_side(stack, release, *flags)
        first, heir = (old, new) if upgrade else (new, old)
        change = Change(heir, {engine.name: engine for engine in engines}, upgrade)
        stack.callback(lambda: [reader.task.cancel() for reader in change.readers.values()])
        await change.store_replies(first)
        await change.begin_streams(first)
        await change.end(first, redis)
        await asyncio.wait([reader.task for reader in change.readers.values()], timeout=30)
        yield change


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["upgrade", "rollback"])
async def change(release, request):
    async with changed(release, request.param == "upgrade") as made:
        yield made


@pytest.mark.parametrize("name", RAMBLES)
async def test_a_stream_is_taken_over(change, name, dialect):
    result = await change.readers[name, dialect].result()
    assert result.error is None
    check(result, RAMBLES[name][0])


@pytest.mark.parametrize("name", PARSED)
async def test_a_stream_that_the_engine_parses_is_taken_over(change, name, dialect):
    result = await change.readers[name, dialect].result()
    assert (*result.split, result.calls) == PARSED[name][1]


async def test_a_stream_is_taken_over_inside_a_call(change):
    result = await change.readers["harmony"].result()
    assert (result.split, result.calls, result.finish) == (("Look it up.", ""), PARIS, "tool_calls")
    assert "Look it up." in await change.prompt_for("harmony", without_thinking(result), KEY)


async def test_a_session_counts_each_stream_that_was_taken_over_once(change, dialect):
    await until(lambda: sum("taken_over" in line for line in change.heir.lines) == len(change.readers))
    results = [await change.readers[name, dialect].result() for name in RAMBLES]
    shown = await session(change.heir, dialect, KEY)
    assert shown["streams"] == [] and shown["usage"] == {
        "requests": len(results),
        "prompt_tokens": sum(result.usage["prompt_tokens"] for result in results),
        "completion_tokens": sum(result.usage["completion_tokens"] for result in results),
        "reasoning_tokens": sum(result.reasoning_tokens for result in results),
    }


@pytest.mark.parametrize("caller", ["alice", "nobody"])
async def test_thinking_is_restored(change, caller):
    # The release does not know the name under which today's code stores a call: see docs/sessions.md.
    thoughts = {"answer": SUM_THOUGHT, "call": PLAN} if change.upgrade else {"answer": SUM_THOUGHT}
    for name, thought in thoughts.items():
        messages = without_thinking(change.replies[caller, name])
        assert thought in await change.prompt_for("parsed-vllm", messages, ALICE if caller == "alice" else {})
        assert thought not in await change.prompt_for("parsed-vllm", messages, bearer("bob"))


async def test_a_finished_session_is_read_and_erased(change):
    heir, stream = change.heir, change.replies["stream"]
    path = f"/v1/streams/{stream.headers['X-Stream-Id']}"
    later = [user("What is 1 + 1?"), assistant(stream.content), user("Why?")]
    assert change.session["usage"]["requests"] == 1
    assert await session(heir, "finished", ALICE) == change.session
    async with heir.get(path, {**ALICE, "Last-Event-ID": "3"}) as response:
        assert await response.text() == "".join(re.findall(".*?\n\n", stream.raw, re.S)[3:])
    assert stream.thinking in await change.prompt_for("parsed-vllm", later, ALICE)

    async with heir.session.delete(f"{heir.url}/v1/sessions/finished", headers=ALICE) as response:
        assert response.status == 200
    assert (await session(heir, "finished", ALICE))["error"]["code"] == "session_not_found"
    async with heir.get(path, ALICE) as response:
        assert response.status == 404
    assert stream.thinking not in await change.prompt_for("parsed-vllm", later, ALICE)
