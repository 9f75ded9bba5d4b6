"""Uses a model's tokenizer and chat template through the engine's /tokenize and /detokenize."""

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

_AT_ONCE = 8  # parallel requests to a /detokenize that takes only one run


@dataclass(frozen=True, slots=True)
class Tokenizer:
    """Converts between text and token ids for one model, by asking its engine."""

    client: EngineClient
    model: str
    headers: Headers
    batches: bool  # /detokenize takes several runs at once
    # These are the ids and text of a word that is decoded before each run and then cut off again.
    # Without it, SentencePiece would drop a space at the very start of the run.
    lead: tuple[tuple[int, ...], str] = ((), "")
    replies: dict[bytes, Json] | None = None  # if given, the same question goes to the engine only once

    async def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, with no special tokens added."""
        return await self._tokenize({"prompt": text, "add_special_tokens": False})

    async def render(self, chat: Json) -> list[int]:
        """Returns the ids of the prompt that the chat template makes of a chat request."""
        return await self._tokenize(chat)

    async def decode(self, ids: Sequence[int]) -> str:
        return (await self.decode_each([ids]))[0]

    async def decode_each(self, runs: Sequence[Sequence[int]], *, skip_special: bool = False) -> list[str]:
        """Returns the text of each run of ids."""
        lead, lead_text = self.lead
        prefixed = [[*lead, *run] for run in runs]
        texts: Any
        if self.batches and len(prefixed) > 1:
            texts = await self._detokenize(prefixed, skip_special)
        else:
            texts = []
            for at in range(0, len(prefixed), _AT_ONCE):
                texts += await asyncio.gather(
                    *(self._detokenize(run, skip_special) for run in prefixed[at : at + _AT_ONCE])
                )
        if not isinstance(texts, list) or len(texts) != len(runs) or not all(isinstance(t, str) for t in texts):
            raise errors.Malformed("a reply to /detokenize without the text")
        return [text.removeprefix(lead_text) for text in texts]

    async def fetch_text(self, need: NeedsText) -> None:
        """Decodes the runs that `need` asks for, and records their text where its raiser will look."""
        for run, text in zip(need.runs, await self.decode_each(need.runs), strict=True):
            need.token_text.record(run, text)

    async def resolve(self, attempt: Callable[[], T]) -> T:
        """Returns the result of `attempt`, running it again each time that it raises `NeedsText`.

        The code that splits output cannot wait for the engine, so it raises. The text is fetched here between attempts.
        """
        while True:
            try:
                return attempt()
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
