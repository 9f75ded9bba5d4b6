"""Stands before a choice, and keeps from it the steps that a cut might discard.

Near a limit, a copy of the choice's reader scouts ahead. If the thinking ends in time, the held steps go on
and nothing was lost. If not, the gate closes. So the choice itself is never rolled back.
"""

import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from middleware.output.choice import Choice
from middleware.split.readers import Reader
from middleware.steps import Channel, Step

_MARGIN = 4  # tokens, so that a cut can back up to the start of a character
_LARGE_BUDGET = 200  # from this size on, a cut backs up to the end of a line or sentence
_MAX_BACKING_UP = 512  # tokens, which bounds how many the gate holds for it
_SENTENCE_END = re.compile(r"\n|[.!?]\s|[\u3002\uff01\uff1f]")


class Cause(StrEnum):
    """Why a choice needs another leg."""

    BUDGET = "budget"
    SCHEMA = "schema"
    NO_ANSWER = "no_answer"
    FAILOVER = "failover"


@dataclass(slots=True)
class GateRules:
    limit: int | None = None  # on thinking tokens
    wrap_up: int = 0  # of those, the number that the closing phrase needs
    newlines: int = 0  # and the number for the template's newlines before the closer, if there is no such phrase
    until_answer: bool = False  # a grammar is waiting for the answer
    must_answer: bool = False
    stop_tokens: Collection[int] = ()  # the caller's, which end the choice whatever state it is in
    # Kept back until the end, so that they can start again if the engine is lost.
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
        return self.latest_cut - self.leeway


class Gate:
    def __init__(self, choice: Choice, rules: GateRules) -> None:
        self.rules = rules
        self.ready: deque[Step] = deque()
        self.held: list[Step] = []
        self.cause: Cause | None = None
        self.waiting_for_ids = False
        self._choice = choice
        self._scout: Reader | None = None
        self._answered = choice.answered
        self._calling = False
        self._held_tokens = 0
        self._spent_before = choice.thinking_tokens

    @property
    def scouting(self) -> bool:
        return self._scout is not None

    def admit(self, step: Step) -> None:
        """The choice must have read all that was `ready`. If this raises `NeedsText`, nothing has changed."""
        if self.cause:
            return
        if self.rules.wait_for_ids and (self.waiting_for_ids or self._may_hold_spelled_tag(step)):
            self.waiting_for_ids = True
            self._hold(step)
            return
        if self._choice.is_echo(step) and not self.held:
            self.ready.append(step)
            return
        if self._scout is None and not self._needs_scout(step):
            self._hold(step)
            self._release(step)
            return
        if (scout := self._scout) is None:
            scout = self._choice.reader.copy()
            for earlier in self.held:
                scout.read(earlier)
        spans = scout.read(step)
        self._scout = scout
        self._answered |= self._choice.answered or bool(step.tool_calls)
        self._answered |= any(s.channel is not Channel.THINKING and (s.tool or s.text.strip()) for s in spans)
        self._calling |= any(span.tool for span in spans)
        self._hold(step)
        self.cause = self._verdict(scout, step)
        if not self.cause and (step.finish or not self._in_doubt(scout)):
            self._release(step)
            if not (self._may_think() or self.held):
                self._scout = None
        elif not self.cause and self.rules.leeway:
            self._release_sentence(scout)

    def stop_waiting(self, ids: Sequence[int] | None) -> None:
        """Lets the held steps go, each with its share of `ids` if the engine gave those."""
        if ids is not None:
            unused = iter(ids)
            for step in self.held:
                step.ids = list(islice(unused, step.tokens))
        self.ready += self.held
        self.held, self._held_tokens, self.waiting_for_ids = [], 0, False

    def _may_hold_spelled_tag(self, step: Step) -> bool:
        table = self._choice.reader.splitter.table
        return step.tokens > 2 and step.ids is None and bool(table.atom_texts.search(step.text))

    def _hold(self, step: Step) -> None:
        self.held.append(step)
        self._held_tokens += step.tokens

    def _release(self, last: Step) -> None:
        """Tokens without text wait for some. They may be part of a character or of a tool call."""
        self._calling |= bool(last.tool_calls)
        if self._calling and self.rules.hold_calls and not last.finish:
            return
        if last.text or last.thinking or last.tool_calls or last.finish or not self.held[0].tokens:
            self.ready += self.held
            self.held.clear()
            self._held_tokens = 0

    def _release_sentence(self, scout: Reader) -> None:
        """If a line or sentence ends in the last step, a cut will not back up further, so earlier steps can go."""
        if len(self.held) < 2 or not scout.thinking or self._calling or (self._answered and self.rules.hold_answer):
            return
        before, last = self.held[-2:]
        earlier = before.thinking + before.text
        in_time = scout.splitter.thinking_tokens + scout.unplaced <= self.rules.latest_cut - _MARGIN
        if in_time and earlier and _SENTENCE_END.search(earlier[-1].strip("\n") + last.thinking + last.text):
            self.ready += self.held[:-1]
            self.held, self._held_tokens = [last], last.tokens

    def _needs_scout(self, step: Step) -> bool:
        rules = self.rules
        if rules.until_answer or rules.hold_answer or (rules.must_answer and step.finish):
            return True
        if rules.hold_calls and (format := self._choice.start.table.format) and format.routed:
            return True
        return (
            rules.limit is not None
            and self._may_think()
            and self._near_limit(self._choice.reader, step.tokens + self._held_tokens)
        )

    def _may_think(self) -> bool:
        format = self._choice.start.table.format
        return format is not None and (format.reopen or format.routed or not self._choice.answered)

    def _near_limit(self, reader: Reader, more: int) -> bool:
        rules = self.rules
        spent = reader.splitter.thinking_tokens + reader.unplaced + more
        return rules.limit is not None and spent > rules.earliest_cut - _MARGIN

    def _in_doubt(self, scout: Reader) -> bool:
        may_be_over = not scout.thinking or scout.splitter.held or scout.unplaced  # a marker may have begun
        if (self.rules.until_answer and may_be_over) or (self.rules.hold_answer and self._answered):
            return True
        return (scout.thinking or not self._answered) and self._near_limit(scout, 0)

    def _verdict(self, scout: Reader, step: Step) -> Cause | None:
        rules = self.rules
        if rules.limit is not None and scout.splitter.thinking_tokens > max(rules.limit, self._spent_before):
            return Cause.BUDGET
        ended = step.end_of_turn and step.stop_token not in rules.stop_tokens
        if rules.until_answer and (self._answered or ended):
            return Cause.SCHEMA
        thought = scout.thinking or scout.splitter.thinking_tokens > 0
        return Cause.NO_ANSWER if rules.must_answer and ended and thought and not self._answered else None
