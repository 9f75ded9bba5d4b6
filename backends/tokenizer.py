"""A model's tokenizer and chat template, used through the engine's own routes."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from backends import errors
from backends.client import EngineClient, Headers
from middleware.split.token_text import NeedsText
from middleware.types import Json

T = TypeVar("T")

_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Tokenizer:
    client: EngineClient
    model: str
    headers: Headers
    batches: bool  # /detokenize takes several runs at once
    # Decoded before each run and cut off again: SentencePiece drops a space at the very start of a text.
    lead: tuple[tuple[int, ...], str] = ((), "")
    replies: dict[bytes, Json] | None = None  # if given, the same question goes to the engine only once

    async def encode(self, text: str) -> list[int]:
        return await self._tokenize({"prompt": text, "add_special_tokens": False})

    async def render(self, chat: Json) -> list[int]:
        return await self._tokenize(chat)

    async def decode(self, ids: Sequence[int]) -> str:
        return (await self.decode_each([ids]))[0]

    async def decode_each(self, runs: Sequence[Sequence[int]], *, skip_special: bool = False) -> list[str]:
        lead, lead_text = self.lead
        led = [[*lead, *run] for run in runs]
        texts: Any
        if self.batches and len(led) > 1:
            texts = await self._detokenize(led, skip_special)
        else:
            texts = []
            for at in range(0, len(led), _AT_ONCE):
                texts += await asyncio.gather(*(self._detokenize(run, skip_special) for run in led[at : at + _AT_ONCE]))
        if not isinstance(texts, list) or len(texts) != len(runs) or not all(isinstance(t, str) for t in texts):
            raise errors.Malformed("a reply to /detokenize without the text")
        return [text.removeprefix(lead_text) for text in texts]

    async def fetch_text(self, need: NeedsText) -> None:
        for run, text in zip(need.runs, await self.decode_each(need.runs), strict=True):
            need.token_text.record(run, text)

    async def resolve(self, call: Callable[[], T]) -> T:
        """Calls into the core, answering its questions until it has none."""
        while True:
            try:
                return call()
            except NeedsText as need:
                await self.fetch_text(need)

    async def _tokenize(self, fields: Json) -> list[int]:
        tokens = (await self._ask("/tokenize", {**fields, "model": self.model})).get("tokens")
        if not isinstance(tokens, list):
            raise errors.Malformed("a reply to /tokenize without the tokens")
        return tokens if self.replies is None else tokens.copy()

    async def _detokenize(self, tokens: Sequence[object], skip_special: bool) -> object:
        body = {"model": self.model, "tokens": tokens, "skip_special_tokens": skip_special}
        reply = await self._ask("/detokenize", body)
        return reply.get("prompt", reply.get("text"))

    async def _ask(self, path: str, body: Json) -> Json:
        if self.replies is None:
            return await self.client.ask(path, body, self.headers)
        if (question := orjson.dumps(body)) not in self.replies:
            self.replies[question] = await self.client.ask(path, body, self.headers)
        return self.replies[question]
