"""One choice of a reply: reads its steps, and gives the deltas that the client may see."""

import secrets
from array import array
from collections import deque
from collections.abc import Sequence

from middleware.events import Channel, Delta, Evidence, Json, Span, Step
from middleware.readers import EngineReader, Stream, reader_for
from middleware.replay import recount
from middleware.request import View
from middleware.splitter import Splitter

_PRIVATE = (Channel.THINKING, Channel.MARKUP)


class Choice:
    def __init__(self, index: int, start: Splitter, stream: Stream, view: View) -> None:
        self.index = index
        self.stream = stream
        self.start = start
        self.reader = reader_for(start, stream)
        self.ids = array("I")
        self.tokens = 0
        self.thought = bytearray()  # untrimmed
        self.finish: str | None = None
        self.end_of_turn = False
        self.answered = False
        self._view = view
        self._calls = 0
        self._just_hid = False
        self._unplaced: deque[tuple[int | None, Json | None]] = deque()  # ids and logprobs awaiting a span

    @property
    def thinking_tokens(self) -> int:
        return self.reader.splitter.thinking_tokens

    @property
    def evidence(self) -> Evidence:
        return Evidence.ENGINE if isinstance(self.reader, EngineReader) else self.stream.evidence

    def read(self, step: Step) -> list[Delta]:
        """Either reads the whole step, or raises `Unspelled` and has read none of it."""
        if step.text and self.stream.has_ids and not (step.tokens or self.tokens or step.finish):
            return [Delta(self.index, text=step.text)]  # no tokens made it: the client asked for an `echo`
        if step.thinking and not isinstance(self.reader, EngineReader):
            spans = self._switch_to_engine(step)
        else:
            spans = self.reader.read(step)
        if step.tokens and self._view.hide_thinking:
            self._just_hid = any(span.tokens and span.channel in _PRIVATE for span in spans)
        self.tokens += step.tokens
        self.ids.extend(step.ids or ())
        if step.logprobs or (self._view.ids and step.ids) or self._unplaced:
            spans += self._queue(step)
        if step.finish:
            self.end_of_turn = step.end_of_turn
            spans.append(Span(self._channel(), tokens=len(self._unplaced)))
        return self._group(spans, step)

    def learn_ids(self, ids: Sequence[int]) -> None:
        """From an engine that gives them only at the end."""
        self.ids = array("I", ids)
        self.tokens = len(ids)

    def recount(self) -> list[Span]:
        """Settles the count from `ids`. May raise `Unspelled`."""
        spans = recount(self.start, self.ids, self.end_of_turn, self.stream.spellings)
        self.reader.splitter.thinking_tokens = sum(s.tokens for s in spans if s.channel is Channel.THINKING)
        self.reader.splitter.exact = True
        return spans

    def visible_ids(self) -> Sequence[int]:
        if not self._view.hide_thinking:
            return self.ids
        ids = iter(self.ids)
        labelled = ((span.channel, next(ids)) for span in self.recount() for _ in range(span.tokens))
        return [token for channel, token in labelled if channel not in _PRIVATE]

    def _channel(self) -> Channel:
        return Channel.THINKING if self.reader.thinking else Channel.ANSWER

    def _switch_to_engine(self, step: Step) -> list[Span]:
        """The engine's parser is on after all: it was restarted, or the probe's reply had no thinking."""
        start = self.start.copy()
        reader = EngineReader(start, self.stream)
        reader.read(Step(ids=self.ids, tokens=self.tokens) if self.ids else Step())
        spans = [Span(Channel.MARKUP, tokens=len(self._unplaced)), *reader.read(step)]
        self.reader = reader
        return spans

    def _queue(self, step: Step) -> list[Span]:
        """An engine may lose the logprobs of tokens without text, or send them after their tokens."""
        logprobs = step.logprobs or []
        size = max(step.tokens, len(logprobs))
        ids: Sequence[int | None] = step.ids if self._view.ids and step.ids else ()
        padded_ids = [*ids, *[None] * (size - len(ids))]
        self._unplaced += zip(padded_ids, [*[None] * (size - len(logprobs)), *logprobs], strict=True)
        return [Span(Channel.MARKUP if self._just_hid else self._channel(), tokens=size - step.tokens)]

    def _group(self, spans: list[Span], step: Step) -> list[Delta]:
        view, unplaced = self._view, self._unplaced
        deltas = [delta := Delta(self.index)]
        for span in spans:
            thinking = span.channel is Channel.THINKING
            tokens = [unplaced.popleft() for _ in range(min(span.tokens, len(unplaced)))] if unplaced else ()
            if thinking:
                self.thought += span.text.encode()
            if view.hide_thinking and span.channel in _PRIVATE:
                continue
            if span.channel is Channel.TOOL and (span.tool or span.text) and not span.padding:
                if delta.thinking:
                    deltas.append(delta := Delta(self.index))
                self._add_to_call(span, delta)
            elif span.text and span.channel is not Channel.MARKUP and (view.exact_text or not span.padding):
                if (delta.text and delta.thinking != thinking) or delta.tool_calls:
                    deltas.append(delta := Delta(self.index))
                delta.thinking = thinking
                delta.text += span.text
                self.answered |= not thinking
            for token, logprob in tokens:
                if token is not None:
                    delta.ids.append(token)
                if logprob is not None:
                    delta.logprobs.append(logprob)
        if step.tool_calls:
            if delta.thinking:
                deltas.append(delta := Delta(self.index))
            delta.tool_calls += step.tool_calls
            self.answered = True
        if step.finish:
            delta.finish = self.finish = "tool_calls" if self._calls and step.finish == "stop" else step.finish
        delta.choice_fields, delta.delta_fields = step.choice_fields, step.delta_fields
        return deltas

    def _add_to_call(self, span: Span, delta: Delta) -> None:
        self.answered = True
        if span.tool:
            self._calls += 1
            function = {"name": span.tool, "arguments": ""}
            call_id = f"call_{secrets.token_hex(12)}"
            delta.tool_calls.append({"index": self._calls - 1, "id": call_id, "type": "function", "function": function})
        elif delta.tool_calls:
            delta.tool_calls[-1]["function"]["arguments"] += span.text
        else:
            delta.tool_calls.append({"index": self._calls - 1, "function": {"arguments": span.text}})
