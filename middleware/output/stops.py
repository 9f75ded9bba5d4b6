"""Stop strings, matched against the answer alone."""

from collections.abc import Sequence
from typing import NamedTuple

from middleware.steps import Channel, Span
from middleware.types import Json


def engine_stops(body: Json) -> list[str]:
    """Returns the stop strings in a request for the engine, which itself refuses any that are malformed."""
    given = body.get("stop")
    return [stop for stop in (given if isinstance(given, list) else [given]) if stop and isinstance(stop, str)]


class Hit(NamedTuple):
    stop: str
    tokens: int  # answer tokens of that step, whose spans were left out


class StopMatcher:
    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self.hit: Hit | None = None
        self.held = ""
        self._stops = stops
        self._keep = keep
        self._longest = max(map(len, stops))
        self.firsts = {stop[0] for stop in stops}

    def filter(self, spans: list[Span], *, armed: bool, final: bool) -> list[Span]:
        """Holds back text that may begin a stop string. At a match, the rest is dropped."""
        answer = [span for span in spans if span.channel is Channel.ANSWER and not span.padding]
        out = [span for span in spans if span.channel is not Channel.ANSWER or span.padding]
        fresh, tokens = "".join(span.text for span in answer), sum(span.tokens for span in answer)
        text = self.held + fresh
        starts = ((text.find(stop, max(len(self.held) - len(stop) + 1, 0)), stop) for stop in self._stops)
        # The first to end wins, as it would at one token a step.
        if armed and (found := [(at + len(stop), at, stop) for at, stop in starts if at >= 0]):
            end, at, stop = min(found)
            self.hit, self.held = Hit(stop, tokens), ""
            return [*out, Span(Channel.ANSWER, text[: end if self._keep else at])]
        ready = len(text) if final else self._partial(text)
        self.held = text[ready:]
        calls = [span for span in out if span.channel is Channel.TOOL]
        return [*(s for s in out if s.channel is not Channel.TOOL), Span(Channel.ANSWER, text[:ready], tokens), *calls]

    def _partial(self, text: str) -> int:
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self.firsts and any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
