"""Seeded random faults under resumable streams: python -m tests.faults [--count 200] [--seed N]

Each round has its own Redis, two proxy processes and two scripted engines. Its streams are brought to random points
of their replies and let go, and a moment later the fault strikes. Only streams that it met are counted.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import signal
import statistics
import sys
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from examples.resume import StreamError, stream_chat
from tests.support.apis import APIS
from tests.support.following import follow
from tests.support.harness import Client, bearer, chat_body, proxy_process, read_reply, until
from tests.support.redis_servers import redis_server
from tests.support.scripted import Engine, Model, tiny_reply

KEY = bearer("key")
RAMBLE = "Ramble"
THOUGHT = " ".join(f"{n} ??" for n in range(40))  # each generation has its own letters for the question marks
LETTERS = "bcdfghjklm"
STOP = " and then"
TAKEOVER_LIMIT = 10
VARIANTS = {
    "plain": ({}, {}),
    "two choices": ({"n": 2}, {}),
    "budget": ({"thinking_token_budget": 90}, {}),
    "stop": ({"stop": [STOP]}, {}),
    "inline": ({}, {"X-Reasoning-Field": "inline"}),
}
STREAMS = 4  # in a round
FAULTS = [
    ("client cut",),
    ("engine killed", "engine error"),
    ("proxy killed", "proxy paused"),
    ("redis stalled", "redis killed"),
]


def answer_to(thought):
    return f"It sums to {zlib.crc32(thought.strip().encode())}, and that is all, and then some more words to end on."


def rambler(seed=0):
    """A model that samples. Its answer has a checksum of its thought, so any contradiction of the client shows."""
    letters = random.Random(seed)

    def reply(prompt, body):
        if RAMBLE not in prompt:
            return tiny_reply(prompt, body)
        said = prompt.rpartition("<|im_start|>assistant\n")[2]
        rest = "" if "</think>" in said else f"<think>\n{THOUGHT}\n</think>"[len(said) :]
        rest = re.sub(r"\?", lambda _: letters.choice(LETTERS), rest)
        thought, _, answered = (said + rest).removeprefix("<think>").partition("</think>")
        return rest + f"\n\n{answer_to(thought)}"[len(answered) :]

    return Model(reply=reply)


class Reader:
    """One stream in the API that the test is about. The example client reads it, if that is Chat."""

    def __init__(self, replicas, body, headers=(), **options):
        self.chunks, self.times, self.error, self.response = [], [], None, None
        body = {"stream_options": {"include_usage": True}, **body}
        self._frames = []
        read = self._read_chat if Client.api == "chat" else self._read_named_events
        self.task = asyncio.create_task(read(replicas, body, {**KEY, **dict(headers)}, **options))

    async def _read_named_events(self, replicas, body, headers):
        async with aiohttp.ClientSession() as session:
            async for lines in follow(session, replicas, APIS[Client.api], body, headers):
                self._frames.append("\n".join(lines))
                self.chunks += [json.loads(line.removeprefix("data: ")) for line in lines[1:]]

    async def _read_chat(self, replicas, body, headers, **options):
        async def note(_session, _context, ended):
            self.response = ended.response

        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(note)
        async with aiohttp.ClientSession(trace_configs=[trace]) as session:
            try:
                async for chunk in stream_chat(session, replicas, body, headers, **options):
                    self.chunks.append(chunk)
                    self.times.append(time.monotonic())
            except StreamError as error:
                self.error = error.code
        chunks = self.chunks + [{"error": {"code": self.error}}] * bool(self.error)
        self._frames = [f"data: {data}" for data in [*map(json.dumps, chunks), "[DONE]"]]

    def cut(self):
        if (connection := self.response.connection) and connection.transport:
            connection.transport.abort()

    async def result(self):
        """Checked against the contract as one stream."""
        await asyncio.wait_for(self.task, 90)
        raw = "".join(f"{frame}\n\n" for frame in self._frames)
        return read_reply(200, {"Content-Type": "text/event-stream"}, raw)


def ramble(replicas, variant="plain", name="", headers=(), **options):
    fields, own = VARIANTS[variant]
    return Reader(replicas, chat_body(f"{RAMBLE} {name}.", **fields), {**own, **dict(headers)}, **options)


def check(result, variant="plain"):
    """Nothing is repeated or contradicted, and unless it ended in an error, nothing is missing."""
    for said in result.choices.values():
        thought, answer = said.thinking, said.content
        if variant == "inline":
            thought, _, answer = answer.removeprefix("<think>\n").partition("\n</think>\n\n")
        shape, expected = re.sub(f"[{LETTERS}]", "?", thought), answer_to(thought)
        expected = expected.partition(STOP)[0] if variant == "stop" else expected
        assert THOUGHT.startswith(shape) and expected.startswith(answer), (variant, thought, answer)
        if not result.error:
            assert (answer, said.finish) == (expected, "stop"), (variant, thought, answer)
            assert shape == THOUGHT or variant == "budget", (variant, thought)
    if not result.error:
        assert len(result.choices) == VARIANTS[variant][0].get("n", 1)
        assert result.reasoning_tokens == 90 if variant == "budget" else result.reasoning_tokens > 90


class SteeredEngine(Engine):
    """Holds or fails single streams, which it knows by their names."""

    def __post_init__(self):
        super().__post_init__()
        self.marks, self.held, self.failing = {}, set(), set()

    def serving(self):
        return {_name(generation) for generation in self.generations if not generation.done}

    def _failure(self, generation):
        name = _name(generation)
        if name in self.failing:
            return 0, "error"
        if name in self.marks and not generation.finish:
            said = generation.prompt.rpartition("assistant\n")[2] + self.model.tokenizer.decode(generation.tokens)
            if len(said) >= self.marks[name]:
                self.held.add(name)
                return 0, "hang"
        return None, None


def _name(generation):
    found = re.search(rf"{RAMBLE} (\w+)", generation.prompt)
    return found and found[1]


@dataclass
class Outcome:
    variant: str
    faults: list = field(default_factory=list)
    error: str = None
    takeover: float = None  # seconds from the fault to the first event from the new owner


class Round:
    def __init__(self, chance, redis, engines, proxies):
        self.chance, self.redis, self.engines, self.proxies = chance, redis, engines, proxies
        self.readers, self.outcomes, self.repairs = {}, {}, []

    async def play(self, size, faults):
        chance, replicas = self.chance, [proxy.url for proxy in self.proxies]
        for name in map(str, range(size)):
            variant = chance.choice(list(VARIANTS))
            # A budget shortens the reply. The others may get as far as their answers.
            mark = chance.randint(12, 80 if variant == "budget" else len(THOUGHT) + 35)
            for engine in self.engines:
                engine.marks[name] = mark
            self.readers[name] = ramble(replicas, variant, name, silence=2, patience=20)
            self.outcomes[name] = Outcome(variant)
        await until(lambda: len(set().union(*(engine.held for engine in self.engines))) == size, 30)
        await until(lambda: all(reader.chunks for reader in self.readers.values()), 30)
        for engine in self.engines:
            engine.marks.clear()
        await asyncio.sleep(chance.uniform(0, 0.08))
        struck = time.monotonic()
        for fault in faults:
            live = {name for name, reader in self.readers.items() if not reader.task.done()}
            for name in live & await self._strike(fault, live):
                self.outcomes[name].faults.append(fault)
            await asyncio.sleep(chance.uniform(0, 0.4))
        for name, reader in self.readers.items():
            outcome, result = self.outcomes[name], await reader.result()
            check(result, outcome.variant)
            outcome.error = reader.error
            if outcome.faults in (["proxy killed"], ["proxy paused"]) and not reader.error:
                before, after = max(itertools.pairwise(reader.times), key=lambda pair: pair[1] - pair[0])
                outcome.takeover = after - struck if after - max(before, struck) > 1 else None
        await asyncio.gather(*self.repairs)
        assert not [line for proxy in self.proxies for line in proxy.lines if line["event"] == "internal_error"]
        return [outcome for outcome in self.outcomes.values() if outcome.faults]

    async def _strike(self, fault, live):
        """Returns the streams that it meets."""
        engine = max(self.engines, key=lambda engine: len(engine.serving()))
        met = engine.serving() if fault.startswith("engine") else live
        match fault:
            case "client cut":
                for name in live:
                    self.readers[name].cut()
            case "engine killed":
                await engine.stop()
            case "engine error":
                engine.failing = met
            case "proxy killed":
                self.proxies[0].process.kill()
            case "proxy paused":
                self._pause(self.proxies[0].process, self.chance.uniform(6, 8))
            case "redis stalled":
                self._pause(self.redis.process, self.chance.uniform(0.5, 2.5))
            case "redis killed":
                self.redis.kill()
                self._later(self.chance.uniform(0, 1), self.redis.start)
        return met

    def _pause(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        self._later(seconds, lambda: process.send_signal(signal.SIGCONT))

    def _later(self, seconds, repair):
        async def wait():
            await asyncio.sleep(seconds)
            repair()

        self.repairs.append(asyncio.create_task(wait()))


async def play_round(chance, size, faults):
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(redis_server())
        engines = [SteeredEngine(chance.choice(["vllm", "sglang"]), rambler(chance.random()), delay=0.01) for _ in "ab"]
        flags = ["--redis", redis.url, "--redis-timeout", "1", "--heartbeat", "1"]
        for engine in engines:
            flags += "--backend", (await stack.enter_async_context(engine)).url
        proxies = await asyncio.gather(*(stack.enter_async_context(proxy_process(*flags)) for _ in "ab"))
        return await Round(chance, redis, engines, proxies).play(size, faults)


async def run(count, seed):
    """Strikes `count` times. The parts take turns to fail, and every fifth round has a second fault."""
    chance, outcomes, left = random.Random(seed), [], count
    kinds = [itertools.cycle(chance.sample(part, len(part))) for part in FAULTS]
    for number in itertools.count():
        if not left:
            break
        faults = [next(kinds[part := number % len(FAULTS)])]
        if number % 5 == 4 and left > 1:
            faults.append(chance.choice(chance.choice(FAULTS[:part] + FAULTS[part + 1 :])))
        left -= len(faults)
        outcomes += await play_round(random.Random(chance.random()), STREAMS, faults)
    return outcomes


def wrongly_broken(outcomes):
    return [outcome for outcome in outcomes if outcome.error and len(outcome.faults) == 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    outcomes = asyncio.run(run(arguments.count, arguments.seed))
    counts = Counter((" + ".join(outcome.faults), outcome.error or "whole") for outcome in outcomes)
    for (faults, ending), count in sorted(counts.items()):
        print(f"{faults:32}{ending:24}{count:4}")
    times = [outcome.takeover for outcome in outcomes if outcome.takeover]
    if times:
        print(f"{len(times)} takeovers: median {statistics.median(times):.1f} s, worst {max(times):.1f} s")
    if broken := wrongly_broken(outcomes):
        sys.exit(f"One fault broke these: {broken}")
    if max(times, default=0) > TAKEOVER_LIMIT:
        sys.exit(f"A takeover took more than {TAKEOVER_LIMIT} s")


if __name__ == "__main__":
    main()
