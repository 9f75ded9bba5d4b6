"""Matches stop strings against the answer alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from middleware.steps import Channel, Span


@dataclass(frozen=True, slots=True)
class StopRules:
    """Holds the stop strings of a request, some of which the proxy matches and some the engine."""

    ours: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    min_tokens: int = 0  # no string stops a choice until it has more tokens than this


class Hit(NamedTuple):
    stop: str
    tokens: int  # how many tokens at the end of that step were left out of its spans


class StopMatcher:
    """Passes spans on in their order, holds back text that may begin a stop string, and drops all after a match."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        """With `keep`, the stop string itself stays in the text."""
        self.hit: Hit | None = None
        self.held = ""
        self.left_out: list[Span] = []  # the tokens that `hit` counts, each with its channel
        self.firsts = {stop[0] for stop in stops}
        self._stops = stops
        self._keep = keep
        self._longest = max(map(len, stops))

    def filter(self, spans: list[Span], *, armed: bool, final: bool) -> list[Span]:
        """Returns what may be shown of one step. Nothing matches unless `armed`, and nothing is held if `final`."""
        out: list[Span] = []
        stop, thinks_later = None, False
        for span in spans:
            thinks_later |= stop is not None and span.channel is Channel.THINKING and bool(span.text)
            if stop is None and span.channel is Channel.ANSWER and not span.padding:
                shown, stop = self._match(span.text, armed=armed)
                out.append(Span(Channel.ANSWER, shown, span.tokens))
            elif stop is None:
                if self.held and (span.text or span.tool):  # other text comes between, so no match can follow
                    out.append(self._release())
                out.append(span)
            elif span.tokens:
                out.append(Span(span.channel, tokens=span.tokens))
        if stop is None:
            return [*out, self._release()] if final and self.held else out
        # Only the ids can tell which of the answer's tokens came before the stop string, so all of them wait.
        # Those before the end of the thinking need not, and the thinking may hold the same string.
        thoughts = [at for at, span in enumerate(out) if span.channel is Channel.THINKING and span.tokens]
        for span in out[thoughts[-1] + 1 :] if thoughts and not thinks_later else out:
            if span.tokens and (self.left_out or span.channel is Channel.ANSWER):
                self.left_out.append(Span(span.channel, tokens=span.tokens))
                span.tokens = 0
        self.hit = Hit(stop, sum(span.tokens for span in self.left_out))
        return out

    def _match(self, fresh: str, *, armed: bool) -> tuple[str, str | None]:
        """Takes more of the answer. Returns the text that can be shown, and the stop string that ends it, if any."""
        text = self.held + fresh
        starts = ((text.find(stop, max(len(self.held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        # The first to end wins, as it would at one token a step.
        if armed and fresh and (found := [(at + len(stop), at, stop) for at, stop in starts if at >= 0]):
            end, at, stop = min(found)
            self.held = ""
            return text[: end if self._keep else at], stop
        ready = self._possible_start(text)
        self.held = text[ready:]
        return text[:ready], None

    def _release(self) -> Span:
        text, self.held = self.held, ""
        return Span(Channel.ANSWER, text)

    def _possible_start(self, text: str) -> int:
        """Returns where the end of `text` begins to look like a stop string, or else its length."""
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self.firsts and any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
