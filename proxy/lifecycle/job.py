"""What all the choices and legs of one generation share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from backends.profile import Profile
from middleware.formats.table import TAG
from middleware.output.choice import Choice
from middleware.output.gate import GateRules
from middleware.output.journal import Journal, JournaledChoice
from middleware.output.stops import StopMatcher, engine_stops
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Delta, Evidence
from middleware.types import Json
from proxy.lifecycle.handover import Track
from proxy.lifecycle.lane import Lane
from proxy.lifecycle.plan import Plan
from proxy.lifecycle.reply import Reply
from proxy.lifecycle.routing import Routing


@dataclass(slots=True)
class Job:
    plan: Plan
    reply: Reply
    routing: Routing
    show: Callable[[Choice, list[Delta]], None]
    journal: Journal | None

    tracks: dict[int, Track] = field(default_factory=dict)
    lanes: set[Lane] = field(default_factory=set)
    legs: int = 0
    evidence: str | None = None  # this and the next two are the first leg's
    usage: Json = field(default_factory=dict)
    prompt_tokens: int = 0
    prompts: dict[str, Sequence[int]] = field(default_factory=dict)  # the prompt's ids, by vocabulary
    has_final_ids: bool = False  # the engine gives the output's ids at the end of a stream
    uncounted: int = 0  # tokens in the engines' usage that their streams did not show
    markers: int = 0  # tokens that opening and closing the thinking take
    wrap_up: int = 0  # tokens of the operator's closing phrase
    newlines: int = 0  # tokens that the template writes before its closer

    @property
    def has_tokens(self) -> bool:
        return any(track.choice.tokens for track in self.tracks.values())

    def begin(self, index: int, start: Splitter, traits: StreamTraits) -> Track:
        plan, body = self.plan, self.plan.request.body
        keep = bool(body.get("include_stop_str_in_output") or body.get("no_stop_trim"))
        view = replace(plan.request.view, ids=plan.request.view.ids and traits.has_ids)
        stops = StopMatcher(plan.stops, keep=keep) if plan.stops else None
        if not (plan.request.has_tools or start.reading.legacy):
            start = start.with_reading(start.reading._replace(tools=False))
        options = index, start, traits, view, stops, body.get("min_tokens") or 0, engine_stops(body)
        choice = Choice(*options) if self.journal is None else JournaledChoice(self.journal, *options)
        # Nobody sees a whole reply before its end, so its calls and grammars can always start again.
        unseen = not plan.request.stream and self.routing.has_spare
        rules = GateRules(
            limit=plan.budget,
            wrap_up=self.wrap_up,
            newlines=self.newlines,
            until_answer=plan.defer_grammar,
            must_answer=bool(plan.reserve),
            stop_tokens=body.get("stop_token_ids") or (),
            hold_calls=plan.hold_calls or unseen,
            hold_answer=unseen and plan.request.constrained,
            wait_for_ids=self.has_final_ids and self._joins_tags(traits) and not (plan.request.stream or plan.may_cut),
        )
        self.tracks[index] = Track(choice, rules, self.show)
        return self.tracks[index]

    def _joins_tags(self, traits: StreamTraits) -> bool:
        """Returns whether a stop string can make the engine send a spelled tag in one step."""
        stops = engine_stops(self.plan.request.body)
        return traits.evidence is Evidence.COUNTS and any(TAG.search(stop) for stop in stops)

    def room(self, profile: Profile, spent: int) -> int | None:
        """Returns how many more tokens a choice may have, or None if that is not known."""
        total = profile.output_limit(self.prompt_tokens, self.plan.request.max_tokens)
        return None if total is None else total - spent

    def apply_reserve(self, profile: Profile) -> None:
        if self.plan.reserve and (room := self.room(profile, self.plan.reserve + self.markers)) is not None:
            self.plan.budget = max(room if self.plan.budget is None else min(room, self.plan.budget), 0)
            for track in self.tracks.values():
                track.gate.rules.limit = self.plan.budget
