"""A scripted engine that answers the fault run's requests, and can hold, refuse, fail or hang."""

import asyncio
import random
import re

from aiohttp import web

from tests.faults.rambling import LETTERS, RAMBLE
from tests.support.scripted import Engine, Model, tiny_reply
from tests.support.scripted.server import GENERATING

_NAME = re.compile(rf"{RAMBLE} (\w+)")
_TURN = "<|im_start|>assistant\n"


class FaultyEngine(Engine):
    """Knows each request by the name in its prompt. `asks` maps the names to the requests."""

    def __init__(self, dialect, asks, seed, **options):
        super().__init__(dialect, Model(reply=self._reply), intercept=self._receive, **options)
        self._asks, self._letters = asks, random.Random(seed)
        self.awake = asyncio.Event()  # while this is clear, the engine answers nothing, not even a health check
        self.awake.set()
        self.status = None  # the status of every new generation; health checks still pass
        self.failing = set()  # the names whose generations end in an error
        self.troubled = set()  # the names that it has refused, or kept waiting by hanging

    async def recover(self):
        """Ends every fault, and forgets the requests that it has had."""
        self.awake.set()
        self.status, self.failing, self.troubled = None, set(), set()
        self.requests.clear()
        self.generations = [generation for generation in self.generations if not generation.done]
        if not self._runner:
            await self.start()

    def serving(self):
        return {_name(generation.prompt) for generation in self.generations if not generation.done} - {None}

    def served(self):
        return {_name(generation.prompt) for generation in self.generations}

    def _reply(self, prompt, body):
        if not (ask := self._asks.get(_name(prompt))):
            return tiny_reply(prompt, body)
        said = prompt.rpartition(_TURN)[2]
        rest = "" if "</think>" in said else f"<think>\n{ask.thought}\n</think>"[len(said) :]
        rest = re.sub(r"\?", lambda _: self._letters.choice(LETTERS), rest)
        thought, _, ended = (said + rest).removeprefix("<think>").partition("</think>")
        return rest + ask.ending(thought)[len(ended) :]

    async def _receive(self, request, body):
        name = None
        for message in (body or {}).get("messages") or ():
            if isinstance(text := message.get("content"), str) and (found := _name(text)):
                # Tokenizing a huge prompt would hold up every engine and client, since they share one event loop.
                name, message["content"] = found, text[:1000]
        if not self.awake.is_set():
            self.troubled.add(name)
            await self.awake.wait()
        if self.status and request.path in GENERATING:
            self.troubled.add(name)
            error = {"message": "The engine is unwell.", "type": "InternalServerError", "code": self.status}
            return web.json_response({"error": error}, status=self.status)
        return None

    async def _pause(self, live, response):
        await asyncio.sleep(self.delay)
        first = live[0]
        if (ask := self._asks.get(_name(first.prompt))) and ask.mark and not ask.released.is_set():
            said = first.prompt.rpartition(_TURN)[2] + self.model.tokenizer.decode(first.tokens)
            if len(said) >= ask.mark:
                ask.held = True
                await ask.released.wait()
        await self.awake.wait()

    def _failure(self, generation):
        return (0, "error") if self.failing and _name(generation.prompt) in self.failing else (None, None)


def _name(prompt):
    found = _NAME.search(prompt, 0, 1000)
    return found and found[1]
