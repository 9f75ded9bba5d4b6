"""One choice of a reply, over however many legs: reads steps, keeps the output, and gives deltas."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from middleware.formats.table import MarkerTable, StateName
from middleware.output.parts import PRIVATE, Presenter
from middleware.output.stops import StopMatcher
from middleware.request.model import View
from middleware.split.readers import StreamTraits, reader_for
from middleware.split.recount import recount
from middleware.split.seams import Seams
from middleware.split.splitter import Splitter
from middleware.steps import Channel, Delta, Evidence, Span, Step


class Choice:
    """A method that raises `NeedsText` has changed nothing, and can be called again."""

    def __init__(
        self,
        index: int,
        start: Splitter,
        traits: StreamTraits,
        view: View,
        stops: StopMatcher | None = None,
        min_tokens: int = 0,
        engine_stops: Sequence[str] = (),
    ) -> None:
        """`stops` matches the stop strings that are left to the proxy. The engine was given `engine_stops`."""
        self.index = index
        self.start = start
        self.traits = traits
        self.stops = stops
        self.reader = reader_for(start, traits, stops=engine_stops)
        self.presenter = Presenter(index, view)
        self.ids = array("I")
        self.tokens = 0
        self.thought = bytearray()  # untrimmed
        self.finish: str | None = None
        self.end_of_turn = False
        self.answered = False
        self.called = False  # the engine has reported a tool call
        self.cuts = 0  # times that the proxy has closed the thinking
        self.view = view
        self._seams = None if view.exact_text or start.reading.legacy else Seams()
        self._engine_stops = engine_stops
        self._min_tokens = min_tokens

    @property
    def thinking_tokens(self) -> int:
        return self.reader.splitter.thinking_tokens

    @property
    def phase(self) -> str:
        if self.reader.thinking or (
            not self.answered and self.reader.splitter.state.name in (StateName.START, StateName.HEADER)
        ):
            return "thinking"
        return "tool_call" if self.called or self.presenter.calls else "answer"

    def is_echo(self, step: Step) -> bool:
        """Text that no tokens made: the client asked the engine to `echo` its message."""
        return bool(step.text) and self.traits.has_ids and not (step.tokens or self.tokens or step.finish)

    def read(self, step: Step) -> list[Delta]:
        if self.is_echo(step):
            return [Delta(self.index, text=step.text)]
        if step.thinking and self.traits.evidence is not Evidence.ENGINE:
            spans = self._switch_to_engine(step)
        else:
            spans = self.reader.read(step)
        if step.cut:
            self.cuts += 1
            self.reader.splitter.expect_second_closer()
        self.tokens += step.tokens
        self.ids.extend(step.ids or ())
        return self._present(spans, step)

    def attach(self, traits: StreamTraits, table: MarkerTable, state: StateName | None = None) -> list[Delta]:
        """Goes on with another stream, in `state` if one is given."""
        splitter, spans = self.reader.detach(self.start.on(table), self.ids)
        said = self.reader.said_in(table).encode(errors="surrogatepass")
        splitter = splitter.on(table)
        if state:
            splitter.state, splitter.header = splitter.states[state], ""
        self.reader, self.traits = reader_for(splitter, traits, said, self._engine_stops), traits
        return self._present(spans, Step())

    def learn_ids(self, ids: Sequence[int]) -> None:
        """All of the output's, where the stream did not give them."""
        self.ids = array("I", ids)
        self.tokens = len(ids)

    def end_at_stop(self, step: Step, discard: int) -> list[Delta]:
        """The last `discard` tokens, of which nothing was shown, came after the stop string and count nowhere."""
        del self.ids[max(len(self.ids) - discard, 0) :]
        self.tokens -= discard
        for _ in range(min(discard, len(self.presenter.unplaced))):
            self.presenter.unplaced.pop()
        self.stops = None
        return self._present([], step)

    def recount(self, table: MarkerTable) -> list[Span]:
        """Settles the count from `ids`."""
        spans = recount(self.start.on(table), self.ids, self.end_of_turn, self.traits.token_text)
        self.reader.splitter.thinking_tokens = sum(s.tokens for s in spans if s.channel is Channel.THINKING)
        self.reader.splitter.exact = True
        return spans

    def visible_ids(self, table: MarkerTable) -> list[int]:
        if not self.view.hide_thinking:
            return list(self.ids)
        ids = iter(self.ids)
        labelled = ((span.channel, next(ids)) for span in self.recount(table) for _ in range(span.tokens))
        return [token for channel, token in labelled if channel not in PRIVATE]

    def _present(self, spans: list[Span], step: Step) -> list[Delta]:
        for span in spans:
            if span.channel is Channel.THINKING:
                self.thought += span.text.encode()
            elif span.tool or span.text.strip():
                self.answered = True
            if self._seams and span.text:
                self._seams.mend(span)
        if self.stops:
            final = bool(step.finish or step.tool_calls)
            spans = self.stops.filter(spans, armed=self.tokens > self._min_tokens, final=final)
            if self.stops.hit:
                step = replace(step, finish=None, tool_calls=None, choice_fields={})
        deltas = self.presenter.present(spans, step, Channel.THINKING if self.reader.thinking else Channel.ANSWER)
        if step.tool_calls:
            self.answered = self.called = True
        if step.finish:
            self.finish, self.end_of_turn = deltas[-1].finish, step.end_of_turn
        return deltas

    def _switch_to_engine(self, step: Step) -> list[Span]:
        """The engine's parser is on after all: it was restarted, or the probe's reply had no thinking."""
        traits = replace(self.traits, evidence=Evidence.ENGINE)
        reader = reader_for(self.start, traits)
        reader.read(Step(ids=self.ids, tokens=self.tokens) if self.ids else Step())
        spans = [Span(Channel.MARKUP, tokens=len(self.presenter.unplaced)), *reader.read(step)]
        self.reader, self.traits = reader, traits
        return spans
