"""One request's use of one model on one backend: the questions that it may ask on the side."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

import orjson

from backends.backend import Backend
from backends.client import CHAT, Headers
from backends.probe import standin
from backends.probe.trial import Trials
from backends.profile import Profile
from backends.samples import QUESTION
from backends.tokenizer import Tokenizer
from middleware.errors import ApiError
from middleware.formats.table import TAG, MarkerTable, is_symbol
from middleware.request.model import GRAMMAR_FIELDS, Request, text_of
from middleware.split.splitter import Splitter
from middleware.split.start import continue_with, starting_state
from middleware.split.token_text import TokenText
from middleware.types import Json

T = TypeVar("T")

_PROMPT_FIELDS = (
    "messages", "tools", "tool_choice", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort",
    "add_generation_prompt", "continue_final_message", "add_special_tokens",
)  # fmt: skip


class ModelClient:
    def __init__(self, backend: Backend, profile: Profile, headers: Headers) -> None:
        self.backend = backend
        self.profile = profile
        self.answers = backend.answers[profile.model]
        self.headers = headers
        self.dialect = profile.capabilities.dialect
        self.token_text = TokenText(profile.token_text)
        self.tokenizer = Tokenizer(backend.client, profile.model, headers, self.dialect.batch_detokenize, profile.lead)

    def trials(self) -> Trials:
        profile = self.profile
        return Trials(self.backend.client, profile.model, self.headers, profile.capabilities, profile.context)

    async def resolve(self, call: Callable[[], T]) -> T:
        return await self.tokenizer.resolve(call)

    def start_from(self, ids: Sequence[int], request: Request, table: MarkerTable, *, continued: bool) -> Splitter:
        """May raise `NeedsText`."""
        if not (ids and self.profile.tokenizes):
            return Splitter.new(table, self.profile.state_for(request.body))
        cue, after_tool = self.profile.cue, request.after_tool and not self.profile.cues_after_tool
        options = {"continued": continued, "after_tool": after_tool, "tools": request.has_tools}
        return starting_state(table, ids, cue, self.token_text, **options)

    async def expected_start(self, request: Request, table: MarkerTable) -> Splitter:
        """The starting state, before or without the prompt's own ids."""
        profile = self.profile
        if isinstance(given := request.body.get("input_ids"), list):
            return await self.resolve(lambda: self.start_from(given, request, table, continued=True))
        start = Splitter.new(table, profile.state_for(request.body))
        if profile.format and profile.renders:
            with contextlib.suppress(ApiError):  # the chat route may well take what /tokenize does not
                ids = await standin.prompt_like(request, profile, self.tokenizer, self.answers)
                start = await self.resolve(lambda: self.start_from(ids, request, table, continued=False))
        if request.continued and request.messages[-1].get("role") == "assistant":
            return continue_with(start, text_of(request.messages[-1]))
        return start

    async def prompt_ids(self, body: Json) -> list[int]:
        """Tokenizes the whole conversation, which can freeze other streams: only for a leg that has to."""
        chat = {name: body[name] for name in _PROMPT_FIELDS if body.get(name) is not None}
        if self.dialect.always_cues:
            chat.pop("add_generation_prompt", None)
        return await self.tokenizer.render(chat)

    async def encode_marked(self, text: str, table: MarkerTable) -> list[int]:
        """Atoms become their tokens, and tags that were spelled stay ordinary tokens."""
        ids: list[int] = []
        for symbols, characters in groupby(text, is_symbol):
            if symbols:
                ids += [self.profile.token_ids[table.names[ord(symbol)]] for symbol in characters]
                continue
            run, start = "".join(characters), 0
            cuts = [tag.start() + 2 for tag in TAG.finditer(run) if await self._is_token(tag.group())]
            for end in (*cuts, len(run)):
                ids += await self.tokenizer.encode(run[start:end])
                start = end
        return ids

    async def encode_own(self, text: str, table: MarkerTable) -> list[int]:
        """The same, for the few texts that the proxy itself writes."""
        question = ["own", text.encode(errors="surrogatepass").hex()]
        return await self.answers.remembered(question, lambda: self.encode_marked(text, table))

    async def abort(self, rid: str) -> bool:
        """False if the engine refuses, as SGLang does once it has an admin key."""
        client = self.backend.client
        try:
            headers = self.backend.credential or self.headers
            response = await client.open("/abort_request", orjson.dumps({"rid": rid}), headers)
            await client.read(response, 1 << 20)
        except ApiError:
            return False
        return response.status == 200

    async def check_grammar(self, request: Request) -> None:
        """One token under the grammar, so that a bad one fails before any thinking is paid for."""
        names = (*GRAMMAR_FIELDS, *(("tools", "tool_choice") if request.forces_tool else ()))
        constraint = self.profile.capabilities.own_grammar(
            {name: request.body[name] for name in names if name in request.body}
        )

        async def generate() -> None:
            body = {**constraint, "model": self.profile.model, "messages": [QUESTION], "max_tokens": 1}
            client = self.backend.client
            await client.read(await client.generate(CHAT, orjson.dumps(body), self.headers), 1 << 20)

        await self.answers.remembered(["grammar", constraint], generate)

    async def _is_token(self, tag: str) -> bool:
        return len(await self.answers.remembered(["tag", tag], lambda: self.tokenizer.encode(tag))) == 1
