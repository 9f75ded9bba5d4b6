"""Lets one request ask one model's engine the questions that it has on the side."""

import contextlib
from collections.abc import Callable
from itertools import groupby
from typing import TypeVar

from backends.backend import Backend
from backends.client import CHAT, Headers
from backends.engine_request import EngineRequest
from backends.probe import standin
from backends.probe.trial import Trials
from backends.profile import Profile
from backends.samples import QUESTION
from backends.tokenizer import Tokenizer
from middleware.errors import ApiError
from middleware.formats.table import TAG, MarkerTable, is_symbol
from middleware.packed import to_pieces
from middleware.request.model import GRAMMAR_FIELDS, Request, text_of
from middleware.split.splitter import Splitter
from middleware.split.start import continue_with
from middleware.split.token_text import TokenText

T = TypeVar("T")

_PROMPT_FIELDS = (
    "messages", "tools", "tool_choice", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort",
    "add_generation_prompt", "continue_final_message", "add_special_tokens",
)  # fmt: skip


class ModelClient:
    """Binds a backend, the profile of one of its models, and the headers of one request."""

    def __init__(self, backend: Backend, profile: Profile, headers: Headers) -> None:
        self.backend = backend
        self.profile = profile
        self.answers = backend.answers[profile.model]
        self.headers = headers
        self.dialect = profile.capabilities.dialect
        self.token_text = TokenText(profile.learned.token_text)
        self.tokenizer = Tokenizer(backend.client, profile.model, headers, self.dialect.batch_detokenize, profile.lead)

    def trials(self) -> Trials:
        profile = self.profile
        return Trials(self.backend.client, profile.model, self.headers, profile.capabilities, profile.context)

    async def resolve(self, attempt: Callable[[], T]) -> T:
        """Runs a function of the core, and runs it again with the text that it needs until it needs no more."""
        return await self.tokenizer.resolve(attempt)

    async def expected_start(self, request: Request, table: MarkerTable) -> Splitter:
        """Returns the state in which the prompt will leave the model, without waiting for the prompt's own ids."""
        profile = self.profile
        if isinstance(given := request.body.get("input_ids"), list):
            return await self.resolve(
                lambda: profile.start_from(given, request, table, self.token_text, continued=True)
            )
        start = Splitter.new(table, profile.state_for(request.body))
        if profile.format and profile.renders:
            with contextlib.suppress(ApiError):  # the chat route may well take what /tokenize does not
                ids = await standin.prompt_like(request, profile, self.tokenizer, self.answers)
                start = await self.resolve(
                    lambda: profile.start_from(ids, request, table, self.token_text, continued=False)
                )
        if request.continued and request.messages[-1].get("role") == "assistant":
            return continue_with(start, text_of(request.messages[-1]))
        return start

    async def prompt_ids(self, request: EngineRequest) -> list[int]:
        """Tokenizes a whole conversation. That can freeze an engine's other streams, so it is a last resort."""
        chat = {name: request.body[name] for name in _PROMPT_FIELDS if request.body.get(name) is not None}
        if self.dialect.always_cues:
            chat.pop("add_generation_prompt", None)
        return await self.tokenizer.render(chat)

    async def encode_marked(self, text: str, table: MarkerTable) -> list[int]:
        """Returns the ids of marked text. Atoms become their tokens, and spelled tags stay ordinary tokens."""
        ids: list[int] = []
        for symbols, characters in groupby(text, is_symbol):
            if symbols:
                ids += [table.by_text[table.names[ord(symbol)]].id for symbol in characters]
                continue
            run, start = "".join(characters), 0
            cuts = [tag.start() + 2 for tag in TAG.finditer(run) if await self._is_token(tag.group())]
            for end in (*cuts, len(run)):
                ids += await self.tokenizer.encode(run[start:end])
                start = end
        return ids

    async def encode_own(self, text: str, table: MarkerTable) -> list[int]:
        """Returns the ids of one of the few texts that the proxy itself writes, and remembers them."""
        question = ["own", text.encode(errors="surrogatepass").hex()]
        return await self.answers.remembered(question, lambda: self.encode_marked(text, table))

    async def abort(self, request: EngineRequest) -> bool:
        """Asks the engine to end a running request, and returns whether it will. SGLang with an admin key refuses."""
        if (abort := self.dialect.abort_for(request.body)) is None:
            return False
        client, (path, fields) = self.backend.client, abort
        try:
            headers = self.backend.credential or self.headers
            response = await client.open(path, to_pieces(fields), headers)
            await client.read(response, 1 << 20)
        except ApiError:
            return False
        return response.status == 200

    async def check_grammar(self, request: Request) -> None:
        """Generates one token under a request's grammar, so that a bad one fails before any thinking is paid for."""
        names = (*GRAMMAR_FIELDS, *(("tools", "tool_choice") if request.forces_tool else ()))
        constraint = self.profile.capabilities.own_grammar(
            {name: request.body[name] for name in names if name in request.body}
        )

        async def generate() -> None:
            body = {**constraint, "model": self.profile.model, "messages": [QUESTION], "max_tokens": 1}
            client = self.backend.client
            await client.read(await client.generate(CHAT, to_pieces(body), self.headers), 1 << 20)

        await self.answers.remembered(["grammar", constraint], generate)

    async def _is_token(self, tag: str) -> bool:
        return len(await self.answers.remembered(["tag", tag], lambda: self.tokenizer.encode(tag))) == 1
