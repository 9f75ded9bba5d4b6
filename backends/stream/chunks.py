"""Reads either engine's chat chunks, and whole replies, as steps."""

import re
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from backends import errors
from backends.stream.prompt_ids import without_prompt
from middleware.formats.table import any_of
from middleware.steps import Step, logprob_entry
from middleware.types import Json

_LONG = 2048
_PROMPT_FLAGS = ("return_token_ids", "return_prompt_token_ids", "return_input_ids_in_sglext")
_THINKING = ("reasoning_content", "reasoning")
# Fields that spell out the whole output, and so would give hidden thinking away.
_REVEALING = ("meta_info", "internal_content")


@dataclass(slots=True)
class Chunk:
    """What one event said."""

    envelope: Json
    steps: deque[Step] = field(default_factory=deque)
    usage: Json | None = None  # of one choice if there are steps, else of all
    prompt_ids: Sequence[int] | None = None
    output_ids: list[list[int]] | None = None  # SGLang's, after the last step

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_ids) if self.prompt_ids else (self.usage or {}).get("prompt_tokens") or 0


class Strings:
    def __init__(self, strings: Collection[str]) -> None:
        self.pattern = re.compile(any_of(strings))
        self.all = frozenset(strings)


@dataclass(slots=True)
class ChunkReader:
    """`asked` is the client's own request: what it did not ask for is taken out."""

    asked: Json
    hide_thinking: bool = False
    has_counts: bool = False
    unwanted: Strings | None = None  # special tokens that only we asked to see
    has_ids: bool = False
    top_logprobs: int = 0
    _counts: dict[int, int] = field(default_factory=dict)

    def read(self, data: bytes) -> Chunk:
        try:
            wanted = len(data) < _LONG or any(self.asked.get(flag) for flag in _PROMPT_FLAGS)
            data, prompt = (data, None) if wanted else without_prompt(data)
            chunk = orjson.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise errors.from_event(chunk)
            update = self._update(chunk)
            update.prompt_ids = prompt or _ids(update.prompt_ids or [])
            return update
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError):
            raise errors.Malformed("something that is not a chat completion") from None

    def advance(self, index: int, count: int) -> int:
        """Takes a choice's running count, and returns by how much it rose."""
        seen = self._counts.get(index, 0)
        self._counts[index] = max(count, seen)
        return self._counts[index] - seen

    def _update(self, chunk: Json) -> Chunk:
        choices = chunk.pop("choices", None) or ()
        update = Chunk(chunk, usage=chunk.pop("usage", None))
        if update.usage:
            for name in ("prompt_tokens", "completion_tokens"):
                _ids([update.usage.get(name) or 0])
                _check(update.usage.get(f"{name}_details") or {}, dict)
        if "prompt_token_ids" in chunk:
            update.prompt_ids = self._take(chunk, "prompt_token_ids", "return_token_ids")
        if extension := chunk.pop("sglext", None):
            update.prompt_ids = self._take(extension, "input_ids", "return_input_ids_in_sglext")
            update.output_ids = [_ids(ids) for ids in extension.pop("output_ids", None) or ()]
            if extension:
                chunk["sglext"] = extension
        for choice in choices:
            if "prompt_token_ids" in choice:
                asked = ("return_token_ids", "return_prompt_token_ids")
                update.prompt_ids = self._take(choice, "prompt_token_ids", *asked)
            step = self._step(choice, update.usage)
            update.steps += _by_token(step) if step.logprobs and step.ids is None else (step,)
        return update

    def _take(self, fields: Json, name: str, *flags: str) -> Any:
        return fields.get(name) if any(self.asked.get(flag) for flag in flags) else fields.pop(name, None)

    def _step(self, choice: Json, usage: Json | None) -> Step:
        whole = "message" in choice
        delta = choice.pop("message" if whole else "delta", None) or {}
        delta.pop("role", None)
        if completions := "text" in choice:  # a leg on the completions route
            delta["content"] = choice.pop("text")
        thinking = [delta.pop(name, None) for name in _THINKING]
        ids = choice.pop("token_ids", None) or choice.pop("response_token_ids", None)
        step = Step(
            index=_check(choice.pop("index", 0), int),
            text=_check(delta.pop("content", None) or "", str),
            thinking=_check(thinking[0] or thinking[1] or "", str),
            ids=ids and _ids(ids),
            tool_calls=[_call(call) for call in delta.pop("tool_calls", None) or ()] or None,
            logprobs=_logprobs(choice.pop("logprobs", None) or {}),
            finish=_check(choice.pop("finish_reason", None) or "", str) or None,
            choice_fields=choice,
            delta_fields=delta,
        )
        if ids:
            step.tokens = len(ids)
        elif self.has_counts and not whole:
            step.tokens = self.advance(step.index, (usage and usage.get("completion_tokens")) or 0)
        elif not self.has_ids and (step.logprobs or step.text or step.thinking):
            step.tokens = len(step.logprobs or ()) or 1  # a guess, which marks the count as an estimate
        for entry in (step.logprobs or ()) if completions else ():
            del entry["top_logprobs"][self.top_logprobs :]  # that route adds the chosen token to them
        if self.unwanted:
            step.text = self.unwanted.pattern.sub("", step.text)
        if step.finish == "server_interrupted":  # SGLang's word for it with Kimi K3
            step.finish = "abort"
        if step.finish:
            stop = choice.get("stop_reason", choice.get("matched_stop"))
            step.end_of_turn = step.finish in ("stop", "tool_calls") and not isinstance(stop, str)
            step.stop_token = stop if isinstance(stop, int) else None
        if self.hide_thinking:
            for name in _REVEALING:
                choice.pop(name, None)
        return step


def _logprobs(given: Json) -> list[Json] | None:
    if "tokens" not in given:
        return given.get("content")
    # The completions route has a shape of its own.
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        {**logprob_entry(token, value), "top_logprobs": [logprob_entry(*pair) for pair in (top or {}).items()]}
        for token, value, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    ]


def _by_token(step: Step) -> list[Step]:
    """Logprobs spell out each token, which makes a step of several as good as several steps."""
    entries = step.logprobs or []
    texts = [entry.get("token") or "" for entry in entries]
    if len(entries) < 2 or len(entries) != step.tokens or step.thinking or "".join(texts) != step.text:
        return [step]
    steps = [Step(step.index, text, 1, logprobs=[entry]) for text, entry in zip(texts, entries, strict=True)]
    return [*steps[:-1], replace(step, text=texts[-1], tokens=1, logprobs=entries[-1:])]


def _call(call: Json) -> Json:
    function = call.get("function") or {}
    for part in (call.get("id"), function.get("name"), function.get("arguments")):
        _check(part if part is not None else "", str)
    _check(call.get("index", 0), int)
    return call


def _ids(ids: Any) -> list[int]:
    array("I", _check(ids, list))
    return list(ids)


def _check(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(kind)
    return value
