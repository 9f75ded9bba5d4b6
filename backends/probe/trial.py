"""Runs short generations ("trials") that show how an engine behaves, which its version number would not."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from backends import errors
from backends.client import EngineClient, Headers
from backends.dialects import DIALECTS, SGLANG, VLLM
from backends.dialects.base import Dialect
from backends.errors import EngineError, unless_refused
from backends.profile import Capabilities
from backends.samples import QUESTION
from backends.stream.chunks import ChunkReader
from backends.stream.sse import SseReader
from middleware.errors import ApiError
from middleware.events import FinishReason
from middleware.packed import to_pieces
from middleware.steps import Step
from middleware.types import Json

T = TypeVar("T")

_TOKENS = 12
_LONG_TOKENS = 1024


@dataclass(slots=True)
class Trial:
    """What the engine sent for one generation."""

    steps: list[Step] = field(default_factory=list)
    final_ids: list[int] = field(default_factory=list)  # the output's ids, if they came in one piece at the end
    prompt_ids: list[int] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    has_counts: bool = False  # chunks in mid-stream carried a running count of tokens

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def thinking(self) -> str:
        return "".join(step.thinking for step in self.steps)

    @property
    def streamed_ids(self) -> list[int]:
        return [token for step in self.steps for token in step.ids or ()]

    @property
    def ids(self) -> list[int]:
        return self.final_ids or self.streamed_ids

    @property
    def prompt_tokens(self) -> int:
        return self.usage.get("prompt_tokens") or 0

    @property
    def ended_by_itself(self) -> bool:
        """Whether the model ended its turn, and was not stopped by a limit."""
        return any(step.end_of_turn for step in self.steps)

    @property
    def lost_ids(self) -> bool:
        """Whether the engine counted more tokens than it streamed ids for."""
        return len(self.streamed_ids) < (self.usage.get("completion_tokens") or 0)


@dataclass(slots=True)
class Trials:
    """Runs trials on one model, asking for ids and raw text as far as `capabilities` allows."""

    client: EngineClient
    model: str
    headers: Headers
    capabilities: Capabilities
    context: int | None = None
    doubtful: bool = False  # an optional request failed in a way that may be temporary

    def long(self, options: Json) -> Json:
        """Returns `options` with enough tokens for most models to finish thinking about the question."""
        return {**options, "max_tokens": min(_LONG_TOKENS, (self.context or 2 * _LONG_TOKENS) // 2)}

    async def chat(self, options: Json) -> Trial:
        """Runs a trial with the sample question. `options` replace fields of the request, and None leaves one out."""
        body: Json = {"messages": [QUESTION], "max_tokens": _TOKENS}
        if self.capabilities.asks_for_ids:
            body.update(self.capabilities.dialect.stream_flags)
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        if self.capabilities.keeps_special:
            body["skip_special_tokens"] = False
        return await self._run("/v1/chat/completions", {**body, **options})

    async def attempt(self, options: Json) -> Trial | None:
        """Runs a trial as `chat` does, but returns None if the engine refuses the request."""
        return await unless_refused(lambda: self.chat(options))

    async def optional(self, options: Json) -> Trial | None:
        """Runs a trial of something that the proxy can do without, and returns None if it fails."""
        return await self.unless_failing(lambda: self.chat(options))

    async def accepts(self, options: Json) -> bool:
        """Whether the chat route accepts these fields, which is tested by generating one token."""
        return await self.optional({**options, "max_tokens": 1}) is not None

    async def unless_failing(self, ask: Callable[[], Awaitable[T]]) -> T | None:
        """Returns the result of `ask`, or None if the request is refused or fails twice.

        A gateway may answer with any status. Two failures that may be temporary set `doubtful`.
        """
        for last_try in (False, True):
            try:
                return await ask()
            except errors.OutOfDescriptors:
                raise
            except ApiError as error:
                if error.status < 500 and error.status not in (408, 429):
                    break
                self.doubtful |= last_try
        return None

    async def complete(self, prompt: list[int]) -> Trial:
        """Generates one token on the completions route."""
        return await self._run("/v1/completions", {"prompt": prompt, "max_tokens": 1})

    async def _run(self, path: str, fields: Json) -> Trial:
        """Sends an engine request, streamed by default, and collects its reply. Raises if it did not finish."""
        body = {"model": self.model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        body = {name: value for name, value in {**body, **fields}.items() if value is not None}
        response = await self.client.generate(path, to_pieces(body), self.headers)
        reply = await self.client.read(response, 16 << 20)
        events = SseReader().feed(reply) if body["stream"] else [reply]

        trial, reader = Trial(), ChunkReader(asked={})
        for chunk in (reader.read(data) for data in events if data != b"[DONE]"):
            trial.steps += chunk.steps
            trial.prompt_ids = trial.prompt_ids or list(chunk.prompt_ids or ())
            if chunk.output_ids:
                trial.final_ids = chunk.output_ids[0]
            if chunk.usage and not chunk.steps:
                trial.usage = chunk.usage.extra
            elif chunk.usage:
                trial.has_counts |= any((step.text or step.thinking) and not step.finish for step in chunk.steps)
        if not any(step.finish not in (None, FinishReason.ABORT) for step in trial.steps):
            raise errors.ConnectionLost()
        return trial


async def try_engine(trials: Trials, dialect: Dialect | None) -> Trial:
    """Runs and returns the first trial, and sets `trials.capabilities` to what it shows.

    An engine that does not name itself is tried in both dialects.
    """
    results = []
    for candidate in (dialect,) if dialect else DIALECTS:
        if result := await _first_accepted(trials, candidate):
            results.append(result)
            if result[1].ids:
                break
    if results:
        capabilities, trial = max(results, key=lambda result: bool(result[1].ids))
    else:
        capabilities = trials.capabilities = Capabilities(dialect or VLLM, asks_for_ids=False, keeps_special=False)
        trial = await trials.chat({})

    splits = parses_thinking = bool(trial.thinking)
    info = await _model_info(trials) if capabilities.dialect is SGLANG else {}
    if capabilities.dialect is SGLANG:
        parses_thinking = splits or bool(info.get("reasoning_parser", trial.usage.get("reasoning_tokens")))
    elif dialect is VLLM and isinstance(trial.usage.get("completion_tokens_details"), dict):
        splits = parses_thinking = True
    trials.capabilities = replace(
        capabilities,
        has_ids=bool(trial.streamed_ids),
        has_counts=trial.has_counts,
        has_final_ids=bool(trial.final_ids),
        details_prompt="prompt_tokens_details" in trial.usage,
        splits=splits,
        parses_thinking=parses_thinking,
        parses_tools=bool(info["tool_call_parser"]) if "tool_call_parser" in info else None,
    )
    return trial


async def _first_accepted(trials: Trials, dialect: Dialect) -> tuple[Capabilities, Trial] | None:
    """Returns a trial in this dialect and the capabilities that it used, or None if the engine refuses it.

    It tries again without special tokens, since old releases of vLLM refuse to keep them for Mistral's models.
    """
    for keeps_special in (True, False):
        trials.capabilities = Capabilities(dialect, keeps_special=keeps_special)
        try:
            return trials.capabilities, await trials.chat({})
        except EngineError as error:
            if error.status not in (400, 422):
                raise
    return None


async def _model_info(trials: Trials) -> Json:
    """Returns what SGLang says of its parsers. Old releases say it only on the second route, which is larger."""
    for path in ("/model_info", "/server_info"):
        info = await trials.unless_failing(functools.partial(trials.client.ask, path, None, trials.headers))
        if info and "reasoning_parser" in info:
            return info
    return {}
