"""Holds all that one generation has produced: its choices, and their usage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from middleware.calls.draft import MAX_HELD
from middleware.calls.parser import STREAMED_HOLD, CallRules
from middleware.calls.tools import Tools
from middleware.events import (
    ChoiceEnd,
    Event,
    FinishReason,
    PartDelta,
    PartKind,
    PartStart,
    Started,
    StepEnd,
    ThinkingEnd,
    ThinkingReport,
    Tokens,
    Usage,
)
from middleware.formats.table import TAG, MarkerTable
from middleware.output.choice import Choice
from middleware.output.closing import ClosingSizes
from middleware.output.gate import GateRules
from middleware.output.journal import Journal
from middleware.output.stops import StopRules
from middleware.output.transcript import Transcript
from middleware.request.plan import Plan
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Evidence
from middleware.types import Json

# These are the bytes for a prompt's id, a character, a piece of text and a logprob, with the copies made at the end.
_ID_BYTES, _TEXT_BYTES, _STRING_BYTES, _LOGPROB_BYTES = 7, 4, 64, 160
_TOKEN_BYTES = 4  # of text, on average
LONG_PROMPT = 65_536  # tokens


class Output:
    """Makes the choices that a plan calls for, and hands their events on."""

    def __init__(
        self,
        plan: Plan,
        *,
        journaled: bool = False,
        transcribed: bool = False,
        holds_endings: bool = False,
        keeps_reply: bool = False,
    ) -> None:
        """With `holds_endings`, each choice's end waits for `take_endings`, so that state can be stored before it."""
        self.plan = plan
        self.journaled = journaled
        self.choices: dict[int, Choice] = {}
        self.transcripts: defaultdict[int, Transcript] = defaultdict(Transcript)  # without the thinking
        self.has_answer = False
        self.prompt_tokens = 0
        self.prompts: dict[str, Sequence[int]] = {}  # the prompt's ids, by the fingerprint of their vocabulary
        self.engine_usage = Usage()  # this is the first leg's
        self.uncounted = 0  # how many tokens the engines' usage had that their streams did not show
        self.limit = plan.request.max_tokens  # the most tokens that a choice may have; the context may lower it
        self._keeps_reply = keeps_reply
        self._written = 0  # an estimate of the bytes that are kept of the choices' events
        self._budget = plan.budget  # a reserve may lower it
        self._sizes = ClosingSizes()
        self._transcribed = transcribed
        self._holds_endings = holds_endings
        self._endings: list[Event] = []
        self._journal: list[Json] = []
        self._continued: set[int] = set()  # the choices for which an engine has taken the prompt's ids
        self._call_rules: CallRules | None = None  # all the choices share these
        self._started = False

    @property
    def has_tokens(self) -> bool:
        """Whether any choice has read a token. Until then, the request can simply be sent again."""
        return any(choice.tokens for choice in self.choices.values())

    @property
    def budget(self) -> int | None:
        """The most thinking tokens that a choice may have, after the operator's cap and any reserve."""
        return self._budget

    @property
    def estimated(self) -> bool:
        return any(choice.estimated for choice in self.choices.values())

    @property
    def size(self) -> int:
        """An estimate of the bytes that the output and the prompt's ids take, here and in the reply's encoder.

        Ids that a later leg is expected to need count already, since many requests may come to need them at once.
        """
        request, ids = self.plan.request, sum(map(len, self.prompts.values()))
        if request.packer and self.plan.expects_leg_from_ids and len(self._continued) < request.n:
            ids = max(ids, self.prompt_tokens or request.packer.size // _TOKEN_BYTES)
        return self._written + _ID_BYTES * ids

    def begin(self, index: int, start: Splitter, traits: StreamTraits) -> Choice:
        """Makes a choice, from the state in which its prompt leaves the model."""
        request = self.plan.request
        if not (request.has_tools or start.reading.legacy):
            start = start.with_reading(start.reading._replace(tools=False))
        view = request.view if traits.has_ids or not request.view.ids else replace(request.view, ids=False)
        stops = StopRules(self.plan.stops, request.stops, request.min_tokens)
        journal = Journal(index) if self.journaled else None
        if request.has_tools and self._call_rules is None:
            self._call_rules = self._new_call_rules()
        calls = self._call_rules
        # A call that the proxy parses need not be held to be continued, unless a grammar applies to it.
        continues_calls = bool(start.table.syntax and calls and not calls.constrained)
        rules = self._gate_rules(traits, continues_calls=continues_calls)
        choice = self.choices[index] = Choice(index, start, traits, view, rules, stops, journal, calls)
        return choice

    def forget_choices(self) -> None:
        self.choices.clear()
        self.transcripts.clear()

    def collect(self, choice: Choice) -> list[Event]:
        """Takes the events that a choice has made. The caller must encode them at once.

        The choice's journal entries are taken at the same time, so that the stored journal ends where the stored
        bytes do.
        """
        events = choice.take_events()
        if choice.journal:
            self._journal += choice.journal.take()
        if not events:
            return events
        self.has_answer |= choice.gave_answer
        self._weigh(events)
        if self._transcribed:
            self._transcribe(choice.index, events)
        if choice.view.running_usage:
            events = [self._with_prompt_usage(event) for event in events]
        if choice.finish and self._holds_endings:
            events = self._without_ending(events)
        if not self._started:
            self._started = True
            events.insert(0, Started(self.prompt_tokens, may_think=choice.table.format is not None))
        return events

    def note_carried(self, entry: Json) -> None:
        """Takes the journal's entry for a step, as soon as the fast lane has made that step's bytes."""
        self._journal.append(entry)

    def take_endings(self) -> list[Event]:
        endings, self._endings = self._endings, []
        return endings

    def take_journal(self) -> list[Json]:
        entries, self._journal = self._journal, []
        return entries

    def open_choice(self) -> int | None:
        """Returns a choice whose end the client has not been sent, if there is one."""
        ended = () if self._holds_endings else {index for index, choice in self.choices.items() if choice.finish}
        return next((index for index in range(self.plan.request.n) if index not in ended), None)

    def usage(self) -> Usage:
        usage = Usage(self.prompt_tokens, self.uncounted)
        usage.cached_tokens, usage.extra = self.engine_usage.cached_tokens, self.engine_usage.extra
        for choice in self.choices.values():
            usage.completion_tokens += choice.tokens
            usage.reasoning_tokens += choice.thinking_tokens
            usage.estimated |= choice.estimated
        usage.reasoning_tokens = min(usage.reasoning_tokens, usage.completion_tokens)
        return usage

    def thinking_end(self, choice: Choice) -> ThinkingEnd | None:
        """Returns why a choice's thinking ended. A budget that the reserve has set or lowered counts as the reserve."""
        end = choice.thinking_end
        return ThinkingEnd.RESERVE if end is ThinkingEnd.BUDGET and self._budget != self.plan.budget else end

    def reports(self) -> list[ThinkingReport]:
        """Returns a report on each finished choice, if the client asked for them."""
        reports = []
        for index, choice in sorted(self.choices.items()):
            if choice.layout:
                start, inserted, exact = choice.layout.positions(choice.tokens, hide_thinking=choice.view.hide_thinking)
                end, start = self.thinking_end(choice), start if choice.gave_answer else None
                estimated = choice.estimated or bool(self.uncounted) or not exact
                reports.append(
                    ThinkingReport(index, end, self._budget, choice.thinking_tokens, start, inserted, estimated)
                )
        return reports

    def note_engine_usage(self, usage: Usage) -> None:
        self.engine_usage = usage

    def note_uncounted(self, tokens: int) -> None:
        self.uncounted += tokens

    def note_prompt(self, tokens: int, output_limit: int | None) -> None:
        """Takes the prompt's length, and the most tokens that a choice may have beside it."""
        self.prompt_tokens = tokens
        self.limit = output_limit or self.limit
        self._keep_reserve(output_limit)

    def keep_prompt(self, vocabulary: str, ids: Sequence[int]) -> None:
        self.prompts.setdefault(vocabulary, ids)  # the legs of all the choices share the first

    def can_spare(self, ids: Sequence[int]) -> bool:
        """Whether a prompt's ids are better asked for again than kept, since they take more room than its text."""
        request = self.plan.request
        return len(ids) > LONG_PROMPT and request.can_be_tokenized and not request.view.shows_prompt

    def note_continued(self, choice: int) -> None:
        """Notes that an engine has taken a choice's leg from ids. After the last choice's, long ones are dropped."""
        self._continued.add(choice)
        if all(each.finish or index in self._continued for index, each in self.choices.items()):
            self.prompts = {vocabulary: ids for vocabulary, ids in self.prompts.items() if not self.can_spare(ids)}

    def allow_for_closing(self, sizes: ClosingSizes, output_limit: int | None) -> None:
        """Takes the sizes of what a cut writes. This must come before the first choice begins."""
        self._sizes = sizes
        self._keep_reserve(output_limit)

    def has_garbled_call(self, table: MarkerTable) -> bool:
        """Whether the engine's tool parser has left a call's arguments incomplete, or lost a call that was begun."""
        choices = self.choices.values()
        if any(choice.finish is FinishReason.LENGTH for choice in choices):
            return False
        if any(not (choice.called or table.tool_ids.isdisjoint(choice.ids)) for choice in choices):
            return True
        calls = (call for each in self.transcripts.values() for call in each.parts(PartKind.TOOL_CALL))
        broken = (not self.plan.request.could_be_arguments(call.tool, arguments) for call, arguments in calls)
        return any(choice.called for choice in choices) and any(broken)

    def _new_call_rules(self) -> CallRules:
        request = self.plan.request
        tools, hold = Tools.of(request.body), STREAMED_HOLD if request.stream and not self.plan.hold_calls else MAX_HELD
        constrained = tools.need_grammar or request.has_structural_tag
        return CallRules(tools, request.earlier_calls, request.stream, hold, constrained)

    def _gate_rules(self, traits: StreamTraits, *, continues_calls: bool) -> GateRules:
        plan, request = self.plan, self.plan.request
        # Nobody sees a whole reply before its end, so its calls and constrained answers can always start again.
        can_start_again = plan.may_fail_over and not request.stream
        # A stop string that holds a tag can make the engine send a spelled tag in one step, like a real one.
        joins_tags = traits.evidence is Evidence.COUNTS and any(TAG.search(stop) for stop in request.stops)
        return GateRules(
            limit=self._budget,
            wrap_up=self._sizes.wrap_up,
            newlines=self._sizes.newlines,
            until_answer=plan.ends_with_thinking,
            awaits_call=plan.may_call,
            must_answer=bool(plan.reserve),
            stop_loops=plan.stop_loops,
            stops=plan.stops,
            stop_tokens=request.stop_tokens,
            hold_calls=plan.hold_calls or (can_start_again and not continues_calls),
            hold_answer=can_start_again and request.constrained,
            wait_for_ids=joins_tags and plan.has_final_ids and not (request.stream or plan.may_cut),
        )

    def _keep_reserve(self, output_limit: int | None) -> None:
        """Lowers the budget until the reserve and the markers fit within a choice's limit."""
        if self.plan.reserve and output_limit is not None:
            room = output_limit - self.plan.reserve - self._sizes.markers
            self._budget = max(room if self._budget is None else min(room, self._budget), 0)
            for choice in self.choices.values():
                choice.gate.set_limit(self._budget)

    def _weigh(self, events: list[Event]) -> None:
        keeps_all = self._keeps_reply
        for event in events:
            if type(event) is PartDelta:
                self._written += _TEXT_BYTES * len(event.text) + _STRING_BYTES * keeps_all
            elif keeps_all and type(event) is Tokens:
                entries = sum(1 + len(entry.get("top_logprobs") or ()) for entry in event.logprobs)
                self._written += _LOGPROB_BYTES * entries + _STRING_BYTES * len(event.ids)

    def _transcribe(self, index: int, events: list[Event]) -> None:
        """Adds to the choice's transcript all but the thinking, which the choice keeps itself."""
        for event in events:
            if isinstance(event, (PartDelta, PartStart)) and event.part.kind is not PartKind.THINKING:
                self.transcripts[index].add(event)

    def _with_prompt_usage(self, event: Event) -> Event:
        if isinstance(event, StepEnd) and event.usage:
            event.usage.prompt_tokens, event.usage.extra = self.prompt_tokens, self.engine_usage.extra
        return event

    def _without_ending(self, events: list[Event]) -> list[Event]:
        """Sets each `ChoiceEnd` aside, as a step of its own with the running usage of the step that it was in."""
        for event, following in pairwise(events):
            if isinstance(event, ChoiceEnd) and isinstance(following, StepEnd):
                self._endings += event, StepEnd(event.choice, usage=following.usage)
        return [event for event in events if not isinstance(event, ChoiceEnd)]
