"""Holds one choice of a reply, across all its legs."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

from middleware.calls.parser import CallParser, CallRules
from middleware.events import Event, FinishReason, ThinkingEnd, Usage
from middleware.formats.table import MarkerTable, StateName
from middleware.output.gate import Cause, Gate, GateRules
from middleware.output.journal import Journal
from middleware.output.layout import Layout
from middleware.output.parts import PRIVATE, Parts
from middleware.output.stops import Hit, StopMatcher, StopRules
from middleware.request.model import View
from middleware.split.readers import StreamTraits, reader_for
from middleware.split.recount import recount
from middleware.split.seams import Seams
from middleware.split.splitter import Splitter
from middleware.steps import Channel, Evidence, Span, Step

# These are the ends of thinking that was still under way when its choice finished.
_ENDS_BY_FINISH = {FinishReason.LENGTH: ThinkingEnd.LENGTH, FinishReason.REPETITION: ThinkingEnd.LOOP}


class Phase(StrEnum):
    """Says what a choice is writing, in the order in which a model usually gets there. Sessions show these values."""

    THINKING = "thinking"
    ANSWER = "answer"
    TOOL_CALL = "tool_call"


class Choice:
    """Takes steps and gives events.

    An engine's step passes through the gate, the reader with its splitter, any call parser, the stop matcher,
    and the parts. The events wait here until `take_events`. Any method may raise `NeedsText`. It can then be called
    again with the same arguments, and no step is lost or read twice.
    """

    def __init__(
        self,
        index: int,
        start: Splitter,
        traits: StreamTraits,
        view: View,
        rules: GateRules | None = None,
        stops: StopRules | None = None,
        journal: Journal | None = None,
        calls: CallRules | None = None,
    ) -> None:
        self.index = index
        self.start = start  # the state in which the prompt left the model
        self.traits = traits  # these describe the stream of the current leg
        self.view = view
        self.journal = journal
        self._stop_rules = stops = stops or StopRules()
        self.thought = bytearray()  # all the thinking, with its padding
        self.gate = Gate(rules or GateRules(), self.thought)
        self.reader = reader_for(start, traits, stops=stops.engines)
        self._call_rules = calls
        self.calls: CallParser | None = None  # there is one while the leg's table has a tool syntax
        self._follow_syntax()
        self.stops = StopMatcher(stops.ours, keep=view.keep_stop) if stops.ours else None
        self.parts = Parts(index, view)

        self.ids = array("I")  # there are fewer than `tokens` while a stream gives none
        self.tokens = 0
        self.finish: FinishReason | None = None
        self.answered = False
        self.gave_answer = False  # the stop strings have left some of that answer for the client
        self.stopped = False  # a stop string of the caller's has ended the choice
        self.called = False  # the engine has reported a tool call
        self.estimated = False  # the thinking tokens could not be counted exactly
        self.cuts = 0  # how often the proxy has closed the thinking
        self.causes: list[Cause] = []  # why each leg after the first was needed
        self.layout = Layout() if view.report else None

        self._closed_by: ThinkingEnd | None = None  # why the proxy last closed the thinking
        self._cut_short: ThinkingEnd | None = None  # why the choice finished inside its thinking
        self._end_of_turn = False
        self._leg_ids: list[int] | None = None  # the ids of a leg whose stream gave them only at its end
        self._seams = None if view.exact_text or start.reading.legacy else Seams()
        self._events: list[Event] = []
        if journal:
            journal.begin(start, traits)

    @property
    def thinking_tokens(self) -> int:
        return self.reader.splitter.thinking_tokens

    @property
    def thinking_end(self) -> ThinkingEnd | None:
        """Why the last thinking ended, or None if there was none or it goes on. A reserve counts as a budget here."""
        if self._cut_short or (self.reader.thinking and not self.finish):
            return self._cut_short
        if self.cuts and not self._closed_by:  # the journals of earlier releases do not say
            return ThinkingEnd.BUDGET if Cause.BUDGET in self.causes else ThinkingEnd.END_OF_TURN
        return self._closed_by or (ThinkingEnd.MODEL if self.thinking_tokens or self.thought else None)

    @property
    def table(self) -> MarkerTable:
        """The marker table with which the current leg is read."""
        return self.reader.splitter.table

    @property
    def phase(self) -> Phase:
        if self.reader.thinking or (not self.answered and self.reader.splitter.may_begin_thinking):
            return Phase.THINKING
        return Phase.TOOL_CALL if self.called or self.parts.own_calls else Phase.ANSWER

    @property
    def stop_hit(self) -> Hit | None:
        """The stop string that the answer has met, until `end_at_stop` has dealt with it."""
        return self.stops.hit if self.stops else None

    @property
    def interrupted(self) -> bool:
        """Whether the choice wants no more of this leg, because its gate has closed or it has met a stop string."""
        return self.gate.cause is not None or (self.stops is not None and self.stops.hit is not None)

    @property
    def past_thinking(self) -> bool:
        cut_for_grammar = Cause.SCHEMA in self.causes and not self.gate.rules.until_answer
        return not self.reader.thinking and (cut_for_grammar or not self.reader.splitter.may_begin_thinking)

    @property
    def knows_all_ids(self) -> bool:
        return len(self.ids) == self.tokens

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    # The methods of this group take what a leg sends.

    def admit(self, step: Step) -> None:
        """Gives an engine's step to the gate. `read_ready` must be called before the next one."""
        if self._is_echo(step) and not (self.gate.held or self.gate.cause):
            self.read(step)
        else:
            self.gate.admit(step, self.reader, answered=self.answered, calls=self.calls)

    def read_ready(self) -> None:
        """Reads the steps that the gate has let through."""
        ready = self.gate.ready
        while ready and not self.stop_hit:
            self.read(ready[0])
            ready.popleft()

    def read(self, step: Step) -> None:
        """Reads one step, with no regard to the gate."""
        if self._is_echo(step):
            events = self.parts.echo(step.text, self._running_usage())
        else:
            engine_has_split = step.thinking and self.traits.evidence is not Evidence.ENGINE
            spans = self._switch_to_engine(step) if engine_has_split else self.reader.read(step)
            if step.cut:
                self.cuts += 1
                self.reader.splitter.expect_second_closer()
            if self.layout:
                self.layout.note_step(step, self.tokens)
            self.tokens += step.tokens
            self.ids.extend(step.ids or ())
            events = self._events_for(self._with_calls(spans, step.finish), step)
            if self.finish and self.reader.thinking:
                self._cut_short = _ENDS_BY_FINISH.get(self.finish, ThinkingEnd.END_OF_TURN)
        self._events += events
        if self.journal and not step.chunks:  # the fast lane has written its own steps down already
            self.journal.read(step, events)

    def receive_leg_ids(self, ids: list[int]) -> None:
        """Takes the ids that an engine sends after the last step of a leg."""
        gate = self.gate
        if gate.waiting_for_ids and len(ids) == self.tokens + sum(step.tokens for step in gate.held):
            self._switch_stream(replace(self.traits, evidence=Evidence.IDS, has_ids=True), self.start.table, None)
            self.learn_ids(ids[: self.tokens])
            gate.stop_waiting(ids[self.tokens :])
        elif not self.traits.has_ids:
            self._leg_ids = ids
        self.stop_waiting()

    def stop_waiting(self) -> None:
        """Reads the steps that waited for the leg's ids, whether or not those came."""
        if self.gate.waiting_for_ids:
            self.gate.stop_waiting(None)
        self.read_ready()

    # The methods of this group act between two legs, or after the last.

    def keep_leg_ids(self) -> None:
        """Adds the ids that came at the end of a leg to the choice's own, as far as a stop string allows."""
        if self._leg_ids is not None:
            ids, self._leg_ids = [*self.ids, *self._leg_ids], None
            self.learn_ids(ids[: self.tokens] if self.stop_hit else ids)

    def ids_with_held(self) -> list[int] | None:
        """Returns the ids of what the choice has read and the gate holds, or None if the engine has not given them.

        An end-of-turn token is left out. The choice learns its own share of the ids.
        """
        held = self.gate.held
        ended = bool(held) and held[-1].end_of_turn
        if self.traits.has_ids:
            ids = [*self.ids, *(token for step in held for token in step.ids or ())]
        elif self._leg_ids is not None:
            ids, self._leg_ids = [*self.ids, *self._leg_ids], None
            if not ended:
                del ids[self.tokens + sum(step.tokens for step in held) :]
        else:
            return None
        ids = ids[:-1] if ended else ids
        self.learn_ids(ids[: self.tokens])
        return ids

    def said_with_held(self, table: MarkerTable) -> str:
        """Returns what the choice has read and the gate holds, as marked text with any markers that a parser took."""
        reader = self.reader.copy()
        for step in self.gate.held:
            reader.read(step)
        return reader.said_in(table)

    def learn_ids(self, ids: Sequence[int]) -> None:
        """Replaces the ids of all the output so far, and the count of tokens with them."""
        self.ids = array("I", ids)
        self.tokens = len(ids)
        if self.journal:
            self.journal.learn_ids(ids)

    def attach(self, traits: StreamTraits, table: MarkerTable, state: StateName | None = None) -> None:
        """Prepares for another leg's stream, with an empty gate. The splitter moves to `state` if one is given."""
        self._switch_stream(traits, table, state)
        self._empty_gate(self.gate.rules)

    def drop_leg(self, cause: Cause) -> None:
        """Drops all of the current leg that the choice has not read."""
        self.note_cause(cause)
        self._leg_ids = None
        self._empty_gate(replace(self.gate.rules, wait_for_ids=False))

    def note_cause(self, cause: Cause) -> None:
        self.causes.append(cause)
        if self.journal:
            self.journal.note_cause(cause)

    def note_closing(self, end: ThinkingEnd) -> None:
        """Notes why the proxy is about to close the thinking."""
        self._closed_by = end
        if self.journal:
            self.journal.note_closing(end)

    def expect_repeats(self, tokens: int) -> None:
        """Notes that the next leg will write some tokens again, whose ids and logprobs must not be sent twice."""
        if tokens:
            self.parts.expect_repeats(tokens)
            if self.journal:
                self.journal.note_repeats(tokens)

    def end_at_stop(self, ending: Step, discard: int) -> None:
        """Ends the choice at its stop string. The last `discard` tokens came after that string, and count nowhere."""
        if self.journal:
            self.journal.end_at_stop(ending, discard)
        del self.ids[max(len(self.ids) - discard, 0) :]
        self.tokens -= discard
        self.parts.discard(discard)
        spans, self.stops, self.calls = self.stops.left_out if self.stops else [], None, None
        channels = [span.channel for span in spans for _ in range(span.tokens)]
        self.reader.splitter.thinking_tokens -= channels[::-1][:discard].count(Channel.THINKING)
        self._events += self._events_for(spans, ending)

    def recount(self, table: MarkerTable) -> list[Span]:
        """Counts the thinking tokens exactly, from the ids. Returns the spans that give each token its channel."""
        spans = recount(self.start.on(table), self.ids, self._end_of_turn, self.traits.token_text)
        thinking = sum(span.tokens for span in spans if span.channel is Channel.THINKING)
        self.reader.splitter.correct_count(thinking, exact=True)
        return spans

    def settle_layout(self, table: MarkerTable) -> None:
        """Finds the channel of each token from the ids, and leaves the count as it is."""
        if self.layout:
            self.layout.correct(recount(self.start.on(table), self.ids, self._end_of_turn, self.traits.token_text))

    def mark_estimated(self, thinking_tokens: int | None = None) -> None:
        """Notes that the count of thinking tokens is not exact, and replaces it if there is a better estimate."""
        self.estimated = True
        if thinking_tokens is not None:
            self.reader.splitter.correct_count(thinking_tokens, exact=False)

    def visible_ids(self, table: MarkerTable) -> list[int]:
        """Returns the ids that the client may see."""
        if not self.view.hide_thinking:
            return list(self.ids)
        ids = iter(self.ids)
        labelled = ((span.channel, next(ids)) for span in self.recount(table) for _ in range(span.tokens))
        return [token for channel, token in labelled if channel not in PRIVATE]

    def _is_echo(self, step: Step) -> bool:
        """Whether a step is text that no tokens made, because the client asked the engine to `echo` its message."""
        return not (step.tokens or self.tokens or step.finish) and bool(step.text) and self.traits.has_ids

    def _empty_gate(self, rules: GateRules) -> None:
        self.gate = Gate(rules, self.thought, answered=self.answered, spent=self.thinking_tokens)

    def _switch_stream(self, traits: StreamTraits, table: MarkerTable, state: StateName | None) -> None:
        splitter, spans = self.reader.detach(self.start.on(table), self.ids)
        said = self.reader.said_in(table).encode(errors="surrogatepass")
        if table.syntax == self.table.syntax:
            spans = self._with_calls(spans, None)
        else:  # the parser gives up what it holds, and its work ends
            spans, self.calls = self._with_calls(spans, FinishReason.STOP), None
        splitter = splitter.on(table)
        if state:
            splitter.move_to(state)
        self.reader, self.traits = reader_for(splitter, traits, said, self._stop_rules.engines), traits
        self._follow_syntax()
        events = self._events_for(spans, Step())
        if self.tokens:  # otherwise the reply would begin before an engine has accepted the request
            self._events += events
        if self.journal:
            self.journal.attach(traits, table, state, events)

    def _switch_to_engine(self, step: Step) -> list[Span]:
        """Reads a step with the reader for an engine's own parser, which has turned out to be on after all.

        That happens if the engine was restarted, or if the probe's reply had no thinking.
        """
        traits = replace(self.traits, evidence=Evidence.ENGINE)
        reader = reader_for(self.start, traits)
        reader.read(Step(ids=self.ids, tokens=self.tokens) if self.ids else Step())
        spans = [Span(Channel.MARKUP, tokens=len(self.parts.unplaced)), *reader.read(step)]
        self.reader, self.traits = reader, traits
        self._follow_syntax()
        return spans

    def _follow_syntax(self) -> None:
        """Prepares the call parser for the current stream, and makes one if this is the first stream that needs it."""
        by_text = self.traits.evidence in (Evidence.ENGINE, Evidence.TEXT)
        if self.calls:
            self.calls.move_to(self.table, by_text=by_text)
        elif self.table.syntax and self._call_rules:
            self.calls = CallParser(self._call_rules, self.table, by_text=by_text)

    def _with_calls(self, spans: list[Span], finish: FinishReason | None) -> list[Span]:
        """Notes whether the answer has begun, and returns the reader's spans with the calls in them parsed."""
        self.answered = self.answered or any(span.begins_answer for span in spans)
        if self.layout:
            self.layout.note_spans(spans)
        return self.calls.read(spans, finish) if self.calls else spans

    def _events_for(self, spans: list[Span], step: Step) -> list[Event]:
        for span in spans:
            if self._seams and span.text and span.channel is not Channel.THINKING:
                self._seams.mend(span)
        if self.stops:
            armed, final = self.tokens > self._stop_rules.min_tokens, bool(step.finish or step.tool_calls)
            spans = self.stops.filter(spans, armed=armed, final=final)
            if self.stops.hit:
                step = replace(step, finish=None, tool_calls=None, choice_fields={})
        for span in spans:  # any thinking that came after a stop string has been dropped by this point
            if span.channel is Channel.THINKING and span.text:
                self.thought += span.text.encode()
                if self._seams:
                    self._seams.mend(span)
        current = Channel.THINKING if self.reader.thinking else Channel.ANSWER
        events = self.parts.events_for(spans, step, current, self._running_usage())
        if self.layout:
            self.layout.note_sent(events)
        if step.tool_calls:
            self.answered = self.called = True
        if self.answered and not self.gave_answer:
            self.gave_answer = self.called or not self._stop_rules.ours or any(span.begins_answer for span in spans)
        if step.finish:
            self.stopped = step.stop_string is not None
            self.finish, self._end_of_turn = self.parts.reason_for(step.finish), step.end_of_turn
        return events

    def _running_usage(self) -> Usage | None:
        """Returns the choice's own counts if the client wants them with each step. The output adds the prompt's."""
        return Usage(0, self.tokens, self.thinking_tokens) if self.view.running_usage else None
