"""Groups one choice's spans into the deltas that its client may see."""

import secrets
from collections import deque
from collections.abc import Sequence

from middleware.request.model import View
from middleware.steps import Channel, Delta, Span, Step
from middleware.types import Json

PRIVATE = (Channel.THINKING, Channel.MARKUP)


class Presenter:
    def __init__(self, index: int, view: View) -> None:
        self.calls = 0  # that we made ourselves, from headers
        self.unplaced: deque[tuple[int | None, Json | None]] = deque()  # ids and logprobs that await a span
        self._index = index
        self._view = view
        self._just_hid = False

    def present(self, spans: list[Span], step: Step, current: Channel) -> list[Delta]:
        """`current` is the channel of any tokens that no span accounts for."""
        view, unplaced = self._view, self.unplaced
        if step.tokens and view.hide_thinking:
            self._just_hid = any(span.tokens and span.channel in PRIVATE for span in spans)
        if step.logprobs or (view.ids and step.ids) or unplaced:
            spans = [*spans, Span(Channel.MARKUP if self._just_hid else current, tokens=self._queue(step))]
        if step.finish:
            spans = [*spans, Span(current, tokens=len(unplaced))]

        deltas = [delta := Delta(self._index)]
        for span in spans:
            thinking = span.channel is Channel.THINKING
            tokens = [unplaced.popleft() for _ in range(min(span.tokens, len(unplaced)))] if unplaced else ()
            if view.hide_thinking and span.channel in PRIVATE:
                continue
            if span.channel is Channel.TOOL and (span.tool or span.text) and not span.padding:
                if delta.thinking:
                    deltas.append(delta := Delta(self._index))
                self._add_to_call(span, delta)
            elif span.text and span.channel is not Channel.MARKUP and (view.exact_text or not span.padding):
                if (delta.text and delta.thinking != thinking) or delta.tool_calls:
                    deltas.append(delta := Delta(self._index))
                delta.thinking = thinking
                delta.text += span.text
            for token, logprob in tokens:
                if token is not None:
                    delta.ids.append(token)
                if logprob is not None:
                    delta.logprobs.append(logprob)
        if step.tool_calls:
            if delta.thinking:
                deltas.append(delta := Delta(self._index))
            delta.tool_calls += step.tool_calls
        delta.finish = "tool_calls" if self.calls and step.finish == "stop" else step.finish
        delta.choice_fields, delta.delta_fields = step.choice_fields, step.delta_fields
        return deltas

    def _queue(self, step: Step) -> int:
        """An engine may lose the logprobs of tokens without text, or send them late. Returns how many are late."""
        logprobs = step.logprobs or []
        size = max(step.tokens, len(logprobs))
        ids: Sequence[int | None] = step.ids if self._view.ids and step.ids else ()
        padded_ids = [*ids, *[None] * (size - len(ids))]
        self.unplaced += zip(padded_ids, [*[None] * (size - len(logprobs)), *logprobs], strict=True)
        return size - step.tokens

    def _add_to_call(self, span: Span, delta: Delta) -> None:
        if span.tool:
            self.calls += 1
            call = {"index": self.calls - 1, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            delta.tool_calls.append({**call, "function": {"name": span.tool, "arguments": ""}})
        elif delta.tool_calls:
            delta.tool_calls[-1]["function"]["arguments"] += span.text
        else:
            delta.tool_calls.append({"index": self.calls - 1, "function": {"arguments": span.text}})
