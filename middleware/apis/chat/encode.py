"""Turns events into Chat Completions chunks, which are either streamed or folded into one reply."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import countOf

import orjson

from middleware.apis.base import GAP, ID_GAP, LOGPROB_GAP, NOTHING_TO_SEND, Encoder, Stencil
from middleware.apis.chat.fold import Fold
from middleware.apis.chat.sse import DONE, frame, stream_error
from middleware.apis.report import report_field
from middleware.events import (
    ChoiceEnd,
    Ended,
    EngineFields,
    Event,
    Failed,
    FinishReason,
    Part,
    PartDelta,
    PartKind,
    PartStart,
    Started,
    StepEnd,
    Tokens,
    Usage,
)
from middleware.request.model import Request, View
from middleware.types import Json

_IDENTITY = frozenset({"id", "object", "created", "model"})
_TOKEN_GAPS = (orjson.dumps([LOGPROB_GAP]), orjson.dumps(ID_GAP))


def encoder_for(request: Request, request_id: str) -> Encoder:
    identity = {
        "id": f"chatcmpl-{request_id}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": request.view.alias or request.model or "",
    }
    return ChatEncoder(request.view, identity, fold=None if request.stream else Fold())


@dataclass(slots=True)
class _Draft:
    """Collects what one chunk will carry. A chunk has thinking or an answer, never both."""

    thinking: bool = False
    text: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish: FinishReason | None = None


class _TokenStencil(Stencil):
    """Fills in logprobs and ids too. A step whose text has to wait still gets a chunk for those."""

    def __init__(self, chunk: bytes, textless: bytes) -> None:
        self._with_text = _pattern(chunk)
        self._textless = _pattern(textless)

    def fill_with_tokens(self, text: bytes, logprobs: bytes, ids: bytes) -> bytes:
        return (self._with_text if text else self._textless) % (text, logprobs, ids)


def _pattern(chunk: bytes) -> bytes:
    """Returns a format that takes a text, logprobs and ids, and leaves out those for which the chunk has no gap."""
    pattern, rest = b"", chunk.replace(b"%", b"%%")
    for gap in (GAP.encode(), *_TOKEN_GAPS):
        before, found, after = rest.partition(gap)
        pattern, rest = (pattern + before + b"%b", after) if found else (pattern + b"%.0b", rest)
    return pattern + rest


class ChatEncoder:
    """Encodes one reply. A step makes one chunk, or more if it holds both thinking and an answer.

    All chunks share one identity. That is the engine's, unless a heartbeat has to go first with `identity`.
    With a `fold`, the chunks go there and come out as one body, so streamed and whole replies cannot disagree.
    """

    def __init__(self, view: View, identity: Json, fold: Fold | None = None) -> None:
        self._view = view
        self._identity = identity
        self._fold = fold
        self._may_think = False
        self._fields: Json = {}  # the engine's top-level fields that no chunk has carried yet
        self._begun: set[int] = set()  # the choices whose role has been sent
        self._in_tag: set[int] = set()  # the choices whose inline thinking has not been closed

    def encode(self, events: Sequence[Event]) -> bytes:
        chunks, last = self._chunks(events), events[-1] if events else None
        if self._fold is None:
            ending = DONE if isinstance(last, Ended) else stream_error(last.error) if isinstance(last, Failed) else b""
            return b"".join(map(frame, chunks)) + ending
        for chunk in chunks:
            self._fold.add(chunk)
        if not isinstance(last, Ended):
            return b""
        shown = self._may_think and not self._view.hide_thinking and self._view.field != "inline"
        return orjson.dumps(self._fold.reply(always=self._view.field if shown else None))

    def absorb(self, events: Sequence[Event]) -> None:
        if self._fold is not None:
            self.encode(events)
        elif self._view.field == "inline" or not self._begun:  # otherwise text changes no state
            self._chunks(events)

    def stencil(self, sample: Sequence[Event]) -> Stencil | None:
        if self._fold is not None:
            return NOTHING_TO_SEND
        chunk = self._preview(sample)
        if chunk.count(GAP.encode()) != 1:
            return None
        if not any(isinstance(event, Tokens) for event in sample):
            head, _, tail = chunk.partition(GAP.encode())
            return Stencil(head, tail)
        textless = self._preview([event for event in sample if not isinstance(event, PartDelta)])
        return _TokenStencil(chunk, textless) if max(map(chunk.count, _TOKEN_GAPS)) == 1 else None

    def heartbeat(self, choice: int) -> bytes:
        return frame(self._chunk([_choice(choice, {})]) if choice in self._begun else self._role_chunk(choice))

    def checkpoint(self) -> Json:
        return {"identity": self._identity, "begun": sorted(self._begun)}

    def restore(self, checkpoint: Json) -> None:
        self._identity, self._begun = checkpoint["identity"], set(checkpoint["begun"])

    def _preview(self, events: Sequence[Event]) -> bytes:
        """Returns what `encode` would, and changes nothing."""
        twin = ChatEncoder(self._view, self._identity)
        twin._begun, twin._in_tag = self._begun.copy(), self._in_tag.copy()
        return twin.encode(events)

    def _chunks(self, events: Sequence[Event]) -> list[Json]:
        chunks: list[Json] = []
        drafts: list[_Draft] = []
        choice_extra: Json = {}
        for event in events:
            # This runs for each event of the general path, where `match` would cost much more.
            if isinstance(event, EngineFields):
                self._adopt(event.extra)
            elif isinstance(event, StepEnd):
                self._write_step(chunks, drafts, event, choice_extra or event.choice_extra)
                drafts, choice_extra = [], {}
            elif isinstance(event, PartDelta):
                _add_delta(drafts, event)
            elif isinstance(event, PartStart):
                if event.part.kind is PartKind.TOOL_CALL and not event.part.parsed_by_engine:
                    _draft_for_call(drafts).tool_calls.append(_new_call(event.part))
            elif isinstance(event, Tokens):
                _last(drafts).ids.extend(event.ids)
                _last(drafts).logprobs.extend(event.logprobs)
            elif isinstance(event, ChoiceEnd):
                _last(drafts).finish, choice_extra = event.reason, event.extra
            elif isinstance(event, Started):
                self._may_think = event.may_think
            elif isinstance(event, Ended):
                self._fields.update(report_field(event.reports))
                chunks += self._last_chunks(event.usage)
        return chunks

    def _last_chunks(self, usage: Usage) -> list[Json]:
        if self._view.usage:
            return [self._chunk([], usage)]
        # Some clients fail on empty `choices`, so a fingerprint alone does not earn a chunk.
        return [self._chunk([])] if _any_set({**self._fields, "system_fingerprint": None}) else []

    def _adopt(self, fields: Json) -> None:
        """Keeps an engine's top-level fields for the next chunk, and takes its identity until a chunk has gone."""
        if self._begun and _IDENTITY.issuperset(fields):
            return
        for name, value in fields.items():
            if name in _IDENTITY:
                is_ours = name == "object" or (name == "model" and self._view.alias)
                if not (self._begun or is_ours) and value is not None:
                    self._identity[name] = value
            elif isinstance(value, dict) and isinstance(self._fields.get(name), dict):
                self._fields[name].update(value)
            elif value is not None or name not in self._fields:
                self._fields[name] = value

    def _write_step(self, chunks: list[Json], drafts: list[_Draft], end: StepEnd, choice_extra: Json) -> None:
        """Appends a chunk for each draft that has anything to say. The last one gets the engine's own fields."""
        index, field = end.choice, self._view.field
        if index not in self._begun:
            chunks.append(self._role_chunk(index))
        if not drafts and (_any_set(end.delta_extra) or _any_set(choice_extra)):
            drafts = [_Draft()]
        for draft in drafts:
            delta, extra = (dict(end.delta_extra), choice_extra) if draft is drafts[-1] else ({}, {})
            if text := self._inline(index, draft) if field == "inline" else draft.text:
                delta[field if draft.thinking and field != "inline" else "content"] = text
            if draft.tool_calls:
                delta["tool_calls"] = draft.tool_calls
            if text or draft.finish or draft.logprobs or draft.ids or _any_set(delta) or _any_set(extra):
                choice = _choice(index, delta, draft.logprobs, draft.finish)
                choice.update(extra)
                if draft.ids:
                    choice["token_ids"] = draft.ids
                chunks.append(self._chunk([choice], end.usage))

    def _inline(self, index: int, draft: _Draft) -> str:
        """Returns the draft's text with any `<think>` tags that belong before or after it."""
        opener, closer = ("<think>", "</think>") if self._view.exact_text else ("<think>\n", "\n</think>\n\n")
        text, inside = draft.text, index in self._in_tag
        if text and draft.thinking != inside:
            text, inside = (opener if draft.thinking else closer) + text, draft.thinking
        # The tag is closed even after a cut, or a client's pattern would take the thinking for the answer.
        if inside and (draft.finish or draft.tool_calls):
            text, inside = text + closer.rstrip("\n"), False
        (self._in_tag.add if inside else self._in_tag.discard)(index)
        return text

    def _role_chunk(self, index: int) -> Json:
        self._begun.add(index)
        return self._chunk([_choice(index, {"role": "assistant", "content": ""})])

    def _chunk(self, choices: list[Json], usage: Usage | None = None) -> Json:
        chunk = {**self._identity, "choices": choices, **self._fields}
        if usage:
            chunk["usage"] = _usage(usage)
        self._fields = {}
        return chunk


def _last(drafts: list[_Draft]) -> _Draft:
    if not drafts:
        drafts.append(_Draft())
    return drafts[-1]


def _draft_for_call(drafts: list[_Draft]) -> _Draft:
    if not drafts or drafts[-1].thinking:
        drafts.append(_Draft())
    return drafts[-1]


def _add_delta(drafts: list[_Draft], delta: PartDelta) -> None:
    part = delta.part
    if part.kind is not PartKind.TOOL_CALL:
        thinking, draft = part.kind is PartKind.THINKING, drafts[-1] if drafts else None
        if draft is None or draft.tool_calls or (draft.text and draft.thinking != thinking):
            drafts.append(_Draft(thinking, delta.text))
        else:
            draft.thinking, draft.text = thinking, draft.text + delta.text
        return
    calls = _draft_for_call(drafts).tool_calls
    if delta.extra is not None:
        calls.append(delta.extra)
    elif calls:
        calls[-1]["function"]["arguments"] += delta.text
    else:
        calls.append({"index": part.call_index, "function": {"arguments": delta.text}})


def _new_call(part: Part) -> Json:
    function = {"name": part.tool, "arguments": ""}
    return {"index": part.call_index, "id": part.call_id, "type": "function", "function": function}


def _choice(index: int, delta: Json, logprobs: list[Json] | None = None, finish: FinishReason | None = None) -> Json:
    entries = {"content": logprobs} if logprobs else None
    return {"index": index, "delta": delta, "logprobs": entries, "finish_reason": finish and finish.value}


def _usage(usage: Usage) -> Json:
    """Lays the proxy's counts over the engine's usage, whose other details are kept."""
    details = {**(usage.extra.get("completion_tokens_details") or {}), "reasoning_tokens": usage.reasoning_tokens}
    if usage.estimated:
        details["reasoning_tokens_estimated"] = True
    fields = {**usage.extra, "prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    fields.update(total_tokens=usage.prompt_tokens + usage.completion_tokens, completion_tokens_details=details)
    if "reasoning_tokens" in fields:
        fields["reasoning_tokens"] = usage.reasoning_tokens
    return fields


def _any_set(fields: Json) -> bool:
    return countOf(fields.values(), None) < len(fields)
