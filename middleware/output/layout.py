"""Keeps the channel of each of a choice's tokens, and which of them the proxy wrote, for a client that wants a report.

A trainer masks its loss by these positions, so a position that may be wrong must be marked as an estimate.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from middleware.events import Event, Tokens
from middleware.output.parts import PRIVATE
from middleware.steps import Channel, Span, Step


class Positions(NamedTuple):
    """Holds places among the tokens that the client sees."""

    answer_start: int | None
    inserted: list[int]
    exact: bool


class Layout:
    """Follows one choice's stream. What the stream shows is an estimate until `correct` has been called."""

    def __init__(self) -> None:
        self._channels: list[Channel] = []
        self._inserted: list[int] = []
        self._corrected = False
        self._lacks_insertions = False
        self._sent_ids = self._sent_logprobs = self._read_logprobs = 0
        self._complete_to = 0  # each of this many first tokens has come with its logprob

    def note_step(self, step: Step, at: int) -> None:
        """Takes a step whose first token has the position `at`."""
        self._read_logprobs += len(step.logprobs or ())
        if self._read_logprobs == at + step.tokens:
            self._complete_to = self._read_logprobs
        if step.inserted or step.cut:
            self._inserted += range(at, at + step.tokens)
            self._lacks_insertions |= not step.inserted  # the journals of earlier releases mark only the closer

    def note_spans(self, spans: Sequence[Span]) -> None:
        self._channels += (span.channel for span in spans for _ in range(span.tokens))

    def note_sent(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Tokens):
                self._sent_ids += len(event.ids)
                self._sent_logprobs += len(event.logprobs)

    def correct(self, spans: Sequence[Span]) -> None:
        """Replaces the channels of all the tokens with those that their ids show."""
        self._channels, self._corrected = [], True
        self.note_spans(spans)

    def positions(self, tokens: int, *, hide_thinking: bool) -> Positions:
        """Returns the places in a finished choice of so many tokens. Its answer is what follows the last thinking.

        They are exact only if they also fit the ids and logprobs that the client has. SGLang's stream loses the
        logprobs of tokens that have no text, which does no harm after the last of the places.
        """
        channels = self._channels[:tokens]
        thought_to = max((at + 1 for at, channel in enumerate(channels) if channel is Channel.THINKING), default=0)
        start = next((at for at in range(thought_to, len(channels)) if channels[at] not in PRIVATE), None)
        hidden = [at for at, channel in enumerate(channels) if channel in PRIVATE] if hide_thinking else []

        def place(at: int) -> int:
            return at - bisect_left(hidden, at)

        inserted = [place(at) for at in self._inserted if at < tokens and place(at + 1) > place(at)]
        shown, last = place(tokens), max([start or 0, *(at + 1 for at in self._inserted)])
        loses_only_later = self._sent_logprobs < shown and last <= self._complete_to
        lines_up = self._sent_ids in (0, shown) and (self._sent_logprobs in (0, shown) or loses_only_later)
        exact = self._corrected and lines_up and not self._lacks_insertions
        return Positions(None if start is None else place(start), inserted, exact)
