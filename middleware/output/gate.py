"""Keeps from a choice the steps that a cut might discard, so that a choice is never rolled back.

Near a limit, the gate holds steps back while a copy of the choice's reader, the scout, reads ahead. If the thinking
ends in time, the held steps go on and nothing is lost. If it does not, the gate closes, and a cut then chooses which
of the held tokens the choice gets. Thinking that loops is given a limit just ahead of it, and ends in the same way.

If the model may call a tool in place of a constrained answer, the gate also holds the text that follows the thinking.
A call shows that this text was a preamble, and lets it go. If it turns out to be an answer, the gate closes, so that
another leg can write the answer under its grammar.
"""

import re
import sys
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice

from middleware.calls.parser import CallParser
from middleware.events import FinishReason
from middleware.output.loops import LoopWatch
from middleware.split.readers import Reader
from middleware.steps import Channel, Span, Step

_MARGIN = 4  # tokens, so that a cut can back up to the start of a character
_LARGE_BUDGET = 200  # from this size on, a cut backs up to the end of a line or sentence
_MAX_BACKING_UP = 512  # tokens, which bounds how many the gate holds for it
_AFTER_LOOP = 64  # tokens that thinking may still have once it loops, so that its cut can fall at the end of a sentence
MAX_PREAMBLE = 1000  # characters; text that grows longer with no call is taken for an answer
_SENTENCE_END = re.compile(r"\n|[.!?]\s|[\u3002\uff01\uff1f]")


class Cause(StrEnum):
    """Says why a choice needs another leg. Logs and journals hold these values, so they must not change."""

    BUDGET = "budget"
    SCHEMA = "schema"
    NO_ANSWER = "no_answer"
    FAILOVER = "failover"
    LOOP = "loop"


@dataclass(frozen=True, slots=True)
class GateRules:
    """Says when a gate holds steps back, and when it closes."""

    limit: int | None = None  # the most thinking tokens that the choice may have
    wrap_up: int = 0  # how many of those the operator's closing phrase needs
    newlines: int = 0  # how many the template's newlines before the closer need, if there is no such phrase
    until_answer: bool = False  # a grammar is waiting for the answer
    awaits_call: bool = False  # the leg runs without the answer's grammar, so only a call may follow the thinking
    must_answer: bool = False  # the choice may not end inside its thinking
    stop_loops: bool = False  # thinking that repeats itself is closed
    looped: bool = False  # a loop has set the limit
    stops: Collection[str] = ()  # the strings at which the proxy ends an answer
    stop_tokens: Collection[int] = ()  # these are the caller's, and end the choice whatever state it is in
    # These two hold a call or an answer until its end, so that it can start again if the engine is lost.
    hold_calls: bool = False
    hold_answer: bool = False
    # Nobody waits for the steps, and the engine gives their ids at the end. Those can then show which tags are real.
    wait_for_ids: bool = False

    @property
    def leeway(self) -> int:
        """The number of tokens by which a cut may back up to the end of a line or sentence."""
        limit = self.limit or 0
        return min(limit // 10, _MAX_BACKING_UP) if limit >= _LARGE_BUDGET else 0

    @property
    def latest_cut(self) -> int:
        """The most thinking tokens that leave room for whatever the proxy adds to the thinking."""
        return (self.limit or 0) - max(self.wrap_up, self.newlines)

    @property
    def earliest_cut(self) -> int:
        """The fewest thinking tokens that a cut at the limit may keep."""
        return self.latest_cut - self.leeway


class Gate:
    """Serves one choice for one leg. It takes steps, and puts those that the choice may read in `ready`."""

    def __init__(self, rules: GateRules, thought: bytearray, *, answered: bool = False, spent: int = 0) -> None:
        """`thought` is the choice's thinking, which the gate only reads.

        `answered` and `spent`, which counts thinking tokens, describe what earlier legs gave the choice.
        """
        self.rules = rules
        self.ready: deque[Step] = deque()
        self.held: list[Step] = []
        self.cause: Cause | None = None  # why the gate has closed
        self.waiting_for_ids = False
        self._scout: Reader | None = None
        self._scout_calls: CallParser | None = None  # the scout's copy of the choice's call parser
        self._answered = answered  # this includes the steps that only the scout has read
        self._calling = False
        self._undecided = rules.awaits_call and not answered  # it has yet to see whether the model will call a tool
        self._preamble = ""  # the text that it has held in that time
        self._held_tokens = 0
        self._spent_before = spent
        self._loops = LoopWatch(thought) if rules.stop_loops else None

    @property
    def at_rest(self) -> bool:
        """Whether the gate is open and empty, and does not need to see each step."""
        return not (self.held or self.ready or self.cause or self._scout)

    def room(self, reader: Reader) -> int:
        """Returns how many more tokens the choice can read before a cut could want to discard one of them."""
        if self._loops and reader.thinking and self._loops.suspects_loop:
            return 0
        if self.rules.limit is None or not reader.thinking:
            return sys.maxsize
        return self.rules.earliest_cut - reader.splitter.thinking_tokens

    def set_limit(self, limit: int) -> None:
        """Sets the limit, unless a loop has set a lower one."""
        if not (self.rules.looped and (self.rules.limit or 0) < limit):
            self.rules = replace(self.rules, limit=limit, looped=False)

    def close_at_answer(self, wanted: bool) -> None:
        """Says whether a grammar is waiting, so that the gate must close when the answer begins."""
        self.rules = replace(self.rules, until_answer=wanted)

    def note_thinking_closed(self) -> None:
        """Drops the rules that were waiting for the end of the thinking."""
        self.rules = replace(self.rules, until_answer=False, must_answer=False)

    def give_up_on_call(self) -> None:
        """Notes that the model has chosen to answer, so the next leg has the grammar."""
        self.rules, self._undecided = replace(self.rules, awaits_call=False), False

    def admit(self, step: Step, reader: Reader, *, answered: bool, calls: CallParser | None = None) -> None:
        """Takes a step. The other arguments are those of the choice, which must have read all that was `ready`.

        If this raises `NeedsText`, it can be called again with the same step.
        """
        if self.cause:
            return
        # The client has the steps that the fast lane carried, so a cut may not fall among them.
        if self._loops and not step.chunks and reader.thinking and self._loops.sees_loop:
            self._limit_loop(reader)
        if self.rules.wait_for_ids and (self.waiting_for_ids or _may_hold_spelled_tag(step, reader)):
            self.waiting_for_ids = True
            self._hold(step)
            return
        if self._scout is None and not self._needs_scout(step, reader, answered):
            self._hold(step)
            self._release(step)
            return
        if (scout := self._scout) is None:
            scout, self._scout_calls = reader.copy(), calls and calls.copy()
            for earlier in self.held:
                self._with_calls(scout.read(earlier), earlier)
        spans = scout.read(step)
        self._scout = scout
        self._answered |= answered or bool(step.tool_calls) or any(span.begins_answer for span in spans)
        spans = self._with_calls(spans, step)
        self._calling |= any(span.tool for span in spans)
        if self._undecided:
            self._look_for_call(step, spans)
        self._hold(step)
        self.cause = self._cause_to_close(scout, step)
        if not self.cause and (step.finish or not self._in_doubt(scout)):
            self._release(step)
            if not (_may_think(reader, answered) or self.held):
                self._scout = None
        elif not self.cause and self.rules.leeway:
            self._release_sentence(scout)

    def stop_waiting(self, ids: Sequence[int] | None) -> None:
        """Lets the steps that waited for their ids go, each with its share of `ids` if the engine gave those."""
        if ids is not None:
            unused = iter(ids)
            for step in self.held:
                step.ids = list(islice(unused, step.tokens))
        self.ready += self.held
        self.held, self._held_tokens, self.waiting_for_ids = [], 0, False

    def _limit_loop(self, reader: Reader) -> None:
        """Lowers the limit to a little more than the thinking has now, unless it is that low already."""
        rules, spent = self.rules, reader.splitter.thinking_tokens + reader.unplaced + self._held_tokens
        limit = spent + _AFTER_LOOP + max(rules.wrap_up, rules.newlines)
        if not rules.looped and (rules.limit is None or limit < rules.limit):
            self.rules = replace(rules, limit=limit, looped=True)

    def _engine_stopped_loop(self, step: Step) -> bool:
        """Whether the engine has ended the choice for repeating itself, and the rules want an answer even so."""
        return step.finish is FinishReason.REPETITION and (self.rules.stop_loops or self.rules.must_answer)

    def _with_calls(self, spans: list[Span], step: Step) -> list[Span]:
        return self._scout_calls.read(spans, step.finish) if self._scout_calls else spans

    def _look_for_call(self, step: Step, spans: list[Span]) -> None:
        """Adds a step's text to the preamble, and notes a call unless a stop string would end the choice before it."""
        self._preamble += "".join(span.text for span in spans if span.channel is Channel.ANSWER and not span.padding)
        if (self._calling or step.tool_calls) and not self._meets_stop():
            self._undecided = False

    def _meets_stop(self) -> bool:
        return any(stop in self._preamble for stop in self.rules.stops)

    def _is_answer(self, step: Step) -> bool:
        """Whether the text that has come with no call must be taken for the answer."""
        text = self._preamble.lstrip()
        return text.startswith("{") or len(text) > MAX_PREAMBLE or bool(text and step.finish) or self._meets_stop()

    def _hold(self, step: Step) -> None:
        self.held.append(step)
        self._held_tokens += step.tokens

    def _release(self, last: Step) -> None:
        """Lets the held steps go, unless the last has no text. Its tokens may be part of a character or of a call."""
        self._calling |= bool(last.tool_calls)
        if self._calling and self.rules.hold_calls and not last.finish:
            return
        if last.text or last.thinking or last.tool_calls or last.finish or not self.held[0].tokens:
            self.ready += self.held
            self.held.clear()
            self._held_tokens = 0

    def _release_sentence(self, scout: Reader) -> None:
        """Lets all but the last step go if a line or sentence ends in it, since a cut will not back up further."""
        if len(self.held) < 2 or not scout.thinking or self._calling or self._holds_answer():
            return
        before, last = self.held[-2:]
        earlier = before.thinking + before.text
        in_time = scout.splitter.thinking_tokens + scout.unplaced <= self.rules.latest_cut - _MARGIN
        # Any other end in the earlier step may have tokens after it there, which a cut would have to discard.
        stop = earlier[-1] if earlier.endswith((".", "!", "?")) else ""
        if in_time and earlier and _SENTENCE_END.search(stop + last.thinking + last.text):
            self.ready += self.held[:-1]
            self.held, self._held_tokens = [last], last.tokens

    def _holds_answer(self) -> bool:
        return self._answered and (self.rules.hold_answer or self._undecided)

    def _needs_scout(self, step: Step, reader: Reader, answered: bool) -> bool:
        rules = self.rules
        if rules.until_answer or self._undecided or rules.hold_answer or (rules.must_answer and step.finish):
            return True
        if step.finish and self._engine_stopped_loop(step):
            return True
        table = reader.splitter.table
        if rules.hold_calls and (table.syntax or (table.format and table.format.routed)):
            return True
        return (
            rules.limit is not None
            and _may_think(reader, answered)
            and self._near_limit(reader, step.tokens + self._held_tokens)
        )

    def _near_limit(self, reader: Reader, more: int) -> bool:
        spent = reader.splitter.thinking_tokens + reader.unplaced + more
        return self.rules.limit is not None and spent > self.rules.earliest_cut - _MARGIN

    def _in_doubt(self, scout: Reader) -> bool:
        """Whether a later step could still make the gate close on the steps that it holds."""
        may_be_over = not scout.thinking or scout.splitter.held or scout.unplaced  # a marker may have begun
        if ((self.rules.until_answer or self._undecided) and may_be_over) or self._holds_answer():
            return True
        if self.rules.hold_calls and self._scout_calls and self._scout_calls.busy:
            return True
        return (scout.thinking or not self._answered) and self._near_limit(scout, 0)

    def _cause_to_close(self, scout: Reader, step: Step) -> Cause | None:
        rules = self.rules
        if rules.limit is not None and scout.splitter.thinking_tokens > max(rules.limit, self._spent_before):
            return Cause.LOOP if rules.looped else Cause.BUDGET
        if scout.thinking and self._engine_stopped_loop(step):
            return Cause.LOOP
        ended = step.end_of_turn and step.stop_token not in rules.stop_tokens
        if rules.until_answer and (self._answered or ended):
            return Cause.SCHEMA
        thought = scout.thinking or scout.splitter.thinking_tokens > 0
        if rules.must_answer and ended and thought and not self._answered:
            return Cause.NO_ANSWER
        return Cause.SCHEMA if self._undecided and (ended or self._is_answer(step)) else None


def _may_think(reader: Reader, answered: bool) -> bool:
    format = reader.splitter.table.format
    return format is not None and (format.reopen or format.routed or not answered)


def _may_hold_spelled_tag(step: Step, reader: Reader) -> bool:
    return step.tokens > 2 and step.ids is None and bool(reader.splitter.table.atom_texts.search(step.text))
