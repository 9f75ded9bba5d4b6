"""Caches an engine's answers to the side questions that many requests share, such as how a template renders."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import orjson

from middleware.packed import to_json

T = TypeVar("T")

_MAX_ANSWERS = 1024


class Answers:
    """Holds the answers for one model on one backend, until that model is probed again."""

    def __init__(self) -> None:
        self._answers: dict[bytes, Any] = {}  # an entry is an asyncio.Event while its answer is awaited

    async def remembered(self, question: object, ask: Callable[[], Awaitable[T]]) -> T:
        """Returns the cached answer to `question`, or gets it from `ask` and caches it.

        `question` is any JSON value that identifies the answer. A request waits if another is already asking the same.
        """
        key = hashlib.blake2b(to_json(question, orjson.OPT_SORT_KEYS), digest_size=16).digest()
        if isinstance(first := self._answers.get(key), asyncio.Event):
            await first.wait()
        # Only an answer is shared. If the first to ask got none, the others each ask, with their own API keys.
        if key not in self._answers or isinstance(self._answers[key], asyncio.Event):
            self._answers.setdefault(key, asking := asyncio.Event())
            try:
                found = await ask()
            finally:
                asking.set()
                if self._answers.get(key) is asking:
                    del self._answers[key]
            while len(self._answers) >= _MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
            self._answers[key] = found
        answer: T = self._answers[key]
        return answer
