"""Turns one choice's spans into the events that its client may see."""

from collections import deque
from collections.abc import Sequence

from middleware.calls.history import new_call_id
from middleware.events import (
    ChoiceEnd,
    Event,
    FinishReason,
    Part,
    PartDelta,
    PartEnd,
    PartKind,
    PartStart,
    StepEnd,
    Tokens,
    Usage,
)
from middleware.request.model import View
from middleware.steps import CallFragment, Channel, Span, Step
from middleware.types import Json

PRIVATE = (Channel.THINKING, Channel.MARKUP)  # what a client that hides the thinking must not see


class Parts:
    """Groups spans into numbered parts, and gives each id and logprob to the client along with its span."""

    def __init__(self, choice: int, view: View) -> None:
        self.open: Part | None = None  # the part that more of the same channel would go to
        self.own_calls = 0  # how many calls the proxy has found, as opposed to the engine's tool parser
        self.unplaced: deque[tuple[int | None, Json | None]] = deque()  # ids and logprobs that wait for their span
        self._choice = choice
        self._view = view
        self._count = 0
        self._broken_calls = 0
        self._engine_calls: dict[int, Part] = {}
        self._last_spans: list[Span] = []  # those of the last step that had tokens
        self._repeated_ids = self._repeated_logprobs = 0

    def events_for(self, spans: list[Span], step: Step, current: Channel, usage: Usage | None = None) -> list[Event]:
        """Returns the events of one step. `current` is the channel of any tokens that no span accounts for."""
        view, unplaced = self._view, self.unplaced
        if step.tokens:
            self._last_spans = spans
        if step.logprobs or (view.ids and step.ids) or unplaced:
            was_private = any(span.tokens and span.channel in PRIVATE for span in self._last_spans)
            spans = [*spans, Span(Channel.MARKUP if was_private else current, tokens=self._queue(step))]
        if step.finish:
            spans = [*spans, Span(current, tokens=len(unplaced))]

        events: list[Event] = []
        for span in spans:
            tokens = [unplaced.popleft() for _ in range(min(span.tokens, len(unplaced)))] if unplaced else None
            if view.hide_thinking and span.channel in PRIVATE:
                continue
            self._broken_calls += span.broken
            shown = view.exact_text or not span.padding
            if shown and span.channel is Channel.TOOL and (span.tool or span.text):
                self._add_to_own_call(span, events)
            elif shown and span.text and span.channel is not Channel.MARKUP:
                self._add_text(
                    PartKind.THINKING if span.channel is Channel.THINKING else PartKind.TEXT, span.text, events
                )
            if tokens:
                events.append(self._tokens(tokens, private=span.channel in PRIVATE))
        for fragment in step.tool_calls or ():
            self._add_to_engine_call(fragment, events)
        if step.finish:
            self._end_all(events)
            events.append(ChoiceEnd(self._choice, self.reason_for(step.finish), step.stop_string, step.choice_fields))
        events.append(StepEnd(self._choice, {} if step.finish else step.choice_fields, step.delta_fields, usage))
        return events

    def echo(self, text: str, usage: Usage | None = None) -> list[Event]:
        """Returns the events for text that the engine copied from the prompt, and which is not split."""
        events: list[Event] = []
        self._add_text(PartKind.TEXT, text, events)
        return [*events, StepEnd(self._choice, usage=usage)]

    def reason_for(self, finish: FinishReason) -> FinishReason:
        """Corrects an engine's finish reason, since the engine knows nothing of the calls that the proxy found."""
        has_call = self.own_calls > self._broken_calls
        return FinishReason.TOOL_CALLS if has_call and finish is FinishReason.STOP else finish

    def engine_call(self, index: int | None) -> Part | None:
        """Returns the call that the engine's tool parser has given that index, if it has begun."""
        return None if index is None else self._engine_calls.get(index)

    def shows_at_once(self, step: Step) -> bool:
        """Whether the ids and logprobs of more steps like this one would go out with those very steps."""
        repeats = (self._repeated_ids and self._view.ids) or (self._repeated_logprobs and step.logprobs)
        return not (self.unplaced or repeats)

    def expect_repeats(self, tokens: int) -> None:
        """Notes that the next leg will repeat some tokens whose ids and logprobs the client already has."""
        self._repeated_ids += tokens
        self._repeated_logprobs += tokens

    def discard(self, tokens: int) -> None:
        """Forgets the ids and logprobs of the last few tokens, if they have not been sent."""
        for _ in range(min(tokens, len(self.unplaced))):
            self.unplaced.pop()

    def _add_text(self, kind: PartKind, text: str, events: list[Event]) -> None:
        if self.open is None or self.open.kind is not kind:
            self.open = self._start(Part(self._choice, self._count, kind), events)
        events.append(PartDelta(self.open, text))

    def _add_to_own_call(self, span: Span, events: list[Event]) -> None:
        if span.tool or self.open is None or self.open.kind is not PartKind.TOOL_CALL:
            call_id = span.call_id or new_call_id()
            call = Part(self._choice, self._count, PartKind.TOOL_CALL, self.own_calls, call_id, span.tool or "")
            self.open = self._start(call, events)
            self.own_calls += 1
        if span.text:
            events.append(PartDelta(self.open, span.text))

    def _add_to_engine_call(self, fragment: CallFragment, events: list[Event]) -> None:
        index = len(self._engine_calls) if fragment.index is None else fragment.index
        if call := self._engine_calls.get(index):
            call.call_id, call.tool = call.call_id or fragment.id, call.tool + fragment.name
        else:
            call = Part(self._choice, self._count, PartKind.TOOL_CALL, index, fragment.id, fragment.name, True)
            self._engine_calls[index] = self._start(call, events)
        events.append(PartDelta(call, fragment.arguments, fragment.fields))

    def _start(self, part: Part, events: list[Event]) -> Part:
        if self.open:
            events.append(PartEnd(self.open))
            self.open = None
        self._count += 1
        events.append(PartStart(part))
        return part

    def _end_all(self, events: list[Event]) -> None:
        events += (PartEnd(part) for part in (*self._engine_calls.values(), self.open) if part)
        self.open, self._engine_calls = None, {}

    def _queue(self, step: Step) -> int:
        """Makes a step's ids and logprobs wait for their spans, and returns how many of the logprobs are late.

        An engine may lose the logprobs of tokens that have no text, or send them with a later step.
        """
        logprobs = step.logprobs or []
        size = max(step.tokens, len(logprobs))
        ids: Sequence[int | None] = step.ids if self._view.ids and step.ids else ()
        padded_ids = [*ids, *[None] * (size - len(ids))]
        self.unplaced += zip(padded_ids, [*[None] * (size - len(logprobs)), *logprobs], strict=True)
        return size - step.tokens

    def _tokens(self, tokens: list[tuple[int | None, Json | None]], *, private: bool) -> Tokens:
        ids = [token for token, _ in tokens if token is not None]
        logprobs = [entry for _, entry in tokens if entry is not None]
        event = Tokens(self._choice, ids[self._repeated_ids :], logprobs[self._repeated_logprobs :], private)
        self._repeated_ids = max(self._repeated_ids - len(ids), 0)
        self._repeated_logprobs = max(self._repeated_logprobs - len(logprobs), 0)
        return event
