"""Reads the JSON of either engine's chunks, and of its whole replies, as steps."""

import re
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from backends import errors
from backends.stream.prompt_ids import without_prompt
from middleware.events import FinishReason, Usage
from middleware.formats.table import any_of
from middleware.steps import CallFragment, Step, logprob_entry
from middleware.types import Json

_LONG = 2048
_PROMPT_FLAGS = ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext")
# These fields hold the whole output, and so would give hidden thinking away.
_REVEALING = ("meta_info", "internal_content")


@dataclass(slots=True)
class Chunk:
    """Holds what one of an engine's chunks said."""

    fields: Json  # the top-level fields that the proxy only passes on
    steps: deque[Step] = field(default_factory=deque)
    usage: Usage | None = None  # this is one choice's if there are steps, and otherwise that of all
    prompt_ids: Sequence[int] | None = None
    output_ids: list[list[int]] | None = None  # SGLang sends these for each choice, after the last step

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_ids) if self.prompt_ids else self.usage.prompt_tokens if self.usage else 0


class Strings:
    """Holds some strings, with a pattern that finds any of them."""

    def __init__(self, strings: Collection[str]) -> None:
        self.pattern = re.compile(any_of(strings))
        self.all = frozenset(strings)


@dataclass(slots=True)
class ChunkReader:
    """Reads the chunks of one leg. `asked` is the client's own request: ids that it did not ask for are taken out."""

    asked: Json
    hide_thinking: bool = False
    has_counts: bool = False
    unwanted: Strings | None = None  # special tokens that only we asked to see
    has_ids: bool = False
    top_logprobs: int = 0
    _counts: dict[int, int] = field(default_factory=dict)

    def read(self, data: bytes) -> Chunk:
        """Reads the data of one SSE event. Raises the engine's error if that is what the data holds."""
        try:
            wanted = len(data) < _LONG or any(self.asked.get(flag) for flag in _PROMPT_FLAGS)
            data, prompt = (data, None) if wanted else without_prompt(data)
            fields = orjson.loads(data)
            if fields.get("error") or fields.get("object") == "error":
                raise errors.from_chunk(fields)
            chunk = self._chunk(fields)
            chunk.prompt_ids = prompt or (_ids(chunk.prompt_ids) if chunk.prompt_ids else None)
            return chunk
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError):
            raise errors.Malformed("something that is not a chat completion") from None

    def count(self, index: int) -> int:
        """Returns a choice's running count."""
        return self._counts.get(index, 0)

    def advance(self, index: int, count: int) -> int:
        """Takes a choice's running count, and returns by how much it rose."""
        seen = self._counts.get(index, 0)
        self._counts[index] = max(count, seen)
        return self._counts[index] - seen

    def _chunk(self, fields: Json) -> Chunk:
        choices = fields.pop("choices", None) or ()
        usage = fields.pop("usage", None)
        chunk = Chunk(fields, usage=read_usage(usage) if usage else None)
        if "prompt_token_ids" in fields:
            chunk.prompt_ids = self._take(fields, "prompt_token_ids", "return_token_ids")
        if extension := fields.pop("sglext", None):
            chunk.prompt_ids = self._take(extension, "input_ids", "return_input_ids_in_sglext")
            chunk.output_ids = [_ids(ids) for ids in extension.pop("output_ids", None) or ()]
            if extension:
                fields["sglext"] = extension
        for choice in choices:
            if "prompt_token_ids" in choice:
                asked = ("return_token_ids", "return_prompt_token_ids")
                chunk.prompt_ids = self._take(choice, "prompt_token_ids", *asked)
            if chunk.output_ids and "message" in choice:  # a whole reply is one step, and these are its ids
                choice["token_ids"] = chunk.output_ids[choice.get("index", 0)]
            step = self._step(choice, chunk.usage)
            chunk.steps += _by_token(step) if step.logprobs and step.ids is None else (step,)
        return chunk

    def _take(self, fields: Json, name: str, *flags: str) -> Any:
        """Returns a field, and removes it unless the client set one of the flags that ask for it."""
        return fields.get(name) if any(self.asked.get(flag) for flag in flags) else fields.pop(name, None)

    def _step(self, choice: Json, usage: Usage | None) -> Step:
        whole = "message" in choice
        delta = choice.pop("message" if whole else "delta", None) or {}
        delta.pop("role", None)
        if completions := "text" in choice:  # a leg on the completions route
            delta["content"] = choice.pop("text")
        thinking = delta.pop("reasoning_content", None), delta.pop("reasoning", None)
        calls, logprobs = delta.pop("tool_calls", None), choice.pop("logprobs", None)
        finish = choice.pop("finish_reason", None)
        ids = choice.pop("token_ids", None)
        if whole or not ids:
            ids = choice.pop("response_token_ids", None) or ids
        step = Step(
            index=_check(choice.pop("index", 0), int),
            text=_check(delta.pop("content", None) or "", str),
            thinking=_check(thinking[0] or thinking[1] or "", str),
            ids=ids and _ids(ids),
            tool_calls=[_fragment(call) for call in calls] if calls else None,
            logprobs=_logprobs(logprobs) if logprobs else None,
            finish=_finish(finish) if finish else None,
            choice_fields=choice,
            delta_fields=delta,
        )
        if ids:
            step.tokens = len(ids)
        elif self.has_counts and not whole:
            step.tokens = self.advance(step.index, usage.completion_tokens if usage else 0)
        elif not self.has_ids and (step.logprobs or step.text or step.thinking):
            step.tokens = len(step.logprobs or ()) or 1  # a guess, which marks the count as an estimate
        for entry in (step.logprobs or ()) if completions else ():
            del entry["top_logprobs"][self.top_logprobs :]  # that route adds the chosen token to them
        if self.unwanted:
            step.text = self.unwanted.pattern.sub("", step.text)
        if step.finish:
            stop = choice.get("stop_reason", choice.get("matched_stop"))
            step.end_of_turn = step.finish in (FinishReason.STOP, FinishReason.TOOL_CALLS) and not isinstance(stop, str)
            step.stop_token = stop if isinstance(stop, int) else None
            # With a repetition finish, vLLM puts a word of its own where the caller's stop string would be.
            step.stop_string = stop if isinstance(stop, str) and step.finish is not FinishReason.REPETITION else None
        if self.hide_thinking:
            for name in _REVEALING:
                choice.pop(name, None)
        return step


def read_usage(fields: Json) -> Usage:
    """Reads an engine's usage. Its own count of reasoning tokens is not used, since the proxy counts them."""
    prompt, completion = _ids([fields.get("prompt_tokens") or 0, fields.get("completion_tokens") or 0])
    _check(fields.get("completion_tokens_details") or {}, dict)
    cached = _check(fields.get("prompt_tokens_details") or {}, dict).get("cached_tokens")
    return Usage(prompt, completion, cached_tokens=cached if isinstance(cached, int) else None, extra=fields)


def _finish(reason: object) -> FinishReason:
    if reason == "server_interrupted":  # this is SGLang's word for it with Kimi K3
        return FinishReason.ABORT
    return FinishReason(_check(reason, str))


def _logprobs(given: Json) -> list[Json] | None:
    """Returns a choice's logprobs in the shape that the chat route has."""
    if "tokens" not in given:
        return given.get("content")
    # The completions route has a shape of its own.
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        {**logprob_entry(token, value), "top_logprobs": [logprob_entry(*pair) for pair in (top or {}).items()]}
        for token, value, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    ]


def _by_token(step: Step) -> list[Step]:
    """Divides a step into one for each token, if its logprobs give the text of each."""
    entries = step.logprobs or []
    texts = [entry.get("token") or "" for entry in entries]
    if len(entries) < 2 or len(entries) != step.tokens or step.thinking or "".join(texts) != step.text:
        return [step]
    steps = [Step(step.index, text, 1, logprobs=[entry]) for text, entry in zip(texts, entries, strict=True)]
    return [*steps[:-1], replace(step, text=texts[-1], tokens=1, logprobs=entries[-1:])]


def _fragment(call: Json) -> CallFragment:
    function = call.get("function") or {}
    for part in (call.get("id"), function.get("name"), function.get("arguments")):
        _check(part if part is not None else "", str)
    _check(call.get("index", 0), int)
    return CallFragment.from_fields(call)


def _ids(ids: Any) -> list[int]:
    """Returns a list of ids or counts, and raises unless each fits in 32 bits without a sign."""
    array("I", _check(ids, list))
    return list(ids)


def _check(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value
