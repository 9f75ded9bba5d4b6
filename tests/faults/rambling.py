"""A model that samples, and a client and a check for its streams. The tests of single faults use them."""

import asyncio
import json
import random
import re
import zlib

import aiohttp

from examples.resume import StreamError, stream_chat
from tests.support.apis import APIS
from tests.support.following import follow
from tests.support.harness import Client, bearer, chat_body, read_reply
from tests.support.scripted import Engine, Model, tiny_reply

KEY = bearer("key")
RAMBLE = "Ramble"
THOUGHT = " ".join(f"{n} ??" for n in range(40))  # each generation has its own letters for the question marks
LETTERS = "bcdfghjklm"
STOP = " and then"
VARIANTS = {
    "plain": ({}, {}),
    "two choices": ({"n": 2}, {}),
    "budget": ({"thinking_token_budget": 90}, {}),
    "stop": ({"stop": [STOP]}, {}),
    "inline": ({}, {"X-Reasoning-Field": "inline"}),
}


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
        self.chunks, self.error = [], None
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
        async with aiohttp.ClientSession() as session:
            try:
                async for chunk in stream_chat(session, replicas, body, headers, **options):
                    self.chunks.append(chunk)
            except StreamError as error:
                self.error = error.code
        chunks = self.chunks + [{"error": {"code": self.error}}] * bool(self.error)
        self._frames = [f"data: {data}" for data in [*map(json.dumps, chunks), "[DONE]"]]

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
    """Holds single streams, which it knows by their names."""

    def __post_init__(self):
        super().__post_init__()
        self.marks, self.held = {}, set()

    def serving(self):
        return {_name(generation) for generation in self.generations if not generation.done}

    def _failure(self, generation):
        name = _name(generation)
        if name in self.marks and not generation.finish:
            said = generation.prompt.rpartition("assistant\n")[2] + self.model.tokenizer.decode(generation.tokens)
            if len(said) >= self.marks[name]:
                self.held.add(name)
                return 0, "hang"
        return None, None


def _name(generation):
    found = re.search(rf"{RAMBLE} (\w+)", generation.prompt)
    return found and found[1]
