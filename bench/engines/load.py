"""Sends one round of requests to an engine or to the proxy, and checks every reply."""

import asyncio
from dataclasses import dataclass

import aiohttp
import orjson

from bench.process import Failed
from middleware.types import Json

AT_ONCE = 24
SENTENCE = "Start at 2 and count: 3, 4, 5. A parrot 🦜 says 五, so the sum is 5.\n"
ANSWER = "The answer is **5**."
_MARKERS = 2  # the opener and the closer


@dataclass(frozen=True)
class Reply:
    """What a client has received, whether as a stream or in one piece."""

    thinking: str
    answer: str
    usage: Json


@dataclass(frozen=True)
class Expected:
    """What the puppet writes for the request."""

    thinking: str
    tokens: int
    thinking_tokens: int

    def check(self, reply: Reply, *, proxied: bool) -> None:
        """Raises `Failed` unless the reply is right. An engine alone need not split or count the thinking."""
        thinking, answer = reply.thinking, reply.answer
        if not (proxied or thinking):
            thinking, _, answer = answer.removeprefix("<think>").partition("</think>")
        if not proxied:
            thinking, answer = thinking.strip("\n"), answer.strip("\n")
        if (thinking, answer) != (self.thinking, ANSWER) or reply.usage.get("completion_tokens") != self.tokens:
            raise Failed(f"gave a wrong reply, which ends in {answer[-80:]!r} and has the usage {reply.usage}")
        if proxied and reply.usage["completion_tokens_details"] != {"reasoning_tokens": self.thinking_tokens}:
            raise Failed(f"should have counted {self.thinking_tokens} tokens of thinking, but gave {reply.usage}")


async def expectation(url: str, body: Json, repeat: int) -> Expected:
    """Returns what a reply must be. The counts come from the token ids of the engine's own reply."""
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        async with session.post("/v1/chat/completions", json={**body, "return_token_ids": True}) as response:
            choice = (await response.json())["choices"][0]
        async with session.post("/tokenize", json={"model": body["model"], "prompt": "<think></think>"}) as response:
            opener, closer = (await response.json())["tokens"][-_MARKERS:]
    ids = choice.get("token_ids") or choice["response_token_ids"]
    return Expected((SENTENCE * repeat).strip("\n"), len(ids), ids.index(closer) - ids.index(opener) - 1)


async def send_round(url: str, body: Json, *, stream: bool) -> list[Reply]:
    """Sends `AT_ONCE` requests at the same time, and returns their replies."""
    body = {**body, "stream": True, "stream_options": {"include_usage": True}} if stream else body

    async def ask(session: aiohttp.ClientSession) -> bytes:
        async with session.post("/v1/chat/completions", json=body) as response:
            data = await response.read()
        if response.status != 200:
            raise Failed(f"answered {response.status}: {data[:200]!r}")
        return data

    async with aiohttp.ClientSession(url) as session:
        bodies = await asyncio.gather(*(ask(session) for _ in range(AT_ONCE)))
    return [_read(data, stream=stream) for data in bodies]


def _read(data: bytes, *, stream: bool) -> Reply:
    events = [line[6:] for line in data.splitlines() if line.startswith(b"data: {")] if stream else [data]
    chunks = [orjson.loads(event) for event in events]
    parts = [choice["delta" if stream else "message"] for chunk in chunks for choice in chunk.get("choices", ())]
    thinking = "".join(part.get("reasoning_content") or part.get("reasoning") or "" for part in parts)
    return Reply(thinking, "".join(part.get("content") or "" for part in parts), chunks[-1].get("usage") or {})
