"""Decides which controls apply to a request. One that the caller asked for is honoured or refused."""

from dataclasses import dataclass, field
from typing import TypeVar

from backends import resume
from backends.link import Link
from middleware.errors import ApiError, invalid
from middleware.request import ChatRequest
from middleware.splitter import Splitter
from middleware.switches import EFFORT
from middleware.switching import switched
from proxy.settings import ModelRule, Settings

T = TypeVar("T")

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_OWN_IDS = ("return_token_ids", "return_prompt_token_ids")  # which we can give from a stream's final ids


@dataclass(slots=True)
class Plan:
    request: ChatRequest  # with the model's own switch set, and without the stop strings that we match
    budget: int | None = None
    reserve: int = 0
    wrap_up: str = ""
    defer_grammar: bool = False
    start_from_ids: bool = False
    hold_calls: bool = False
    stops: tuple[str, ...] = ()
    skipped: list[str] = field(default_factory=list)  # defaults that cannot apply

    @property
    def governed(self) -> bool:
        """We may have to end a choice early, so each gets an engine request of its own."""
        return self.budget is not None or any((self.reserve, self.defer_grammar, self.start_from_ids, self.stops))


async def make_plan(request: ChatRequest, link: Link, settings: Settings) -> Plan:
    plan = await _with_format(request, link, settings) if link.profile.format else _without_format(request, link)
    plan.hold_calls = settings.hold_tool_calls
    return plan


async def _with_format(request: ChatRequest, link: Link, settings: Settings) -> Plan:
    profile, wishes = link.profile, request.wishes
    assert profile.format is not None
    rule, switch = settings.rule_for(profile.model), profile.switch
    plan = Plan(request.with_body(switched(request.body, wishes, switch)))
    plan.wrap_up = _either(rule.wrap_up, settings.wrap_up)
    reserve = _either(rule.answer_reserve, settings.answer_reserve)
    plan.reserve = _either(wishes.reserve, min(reserve, request.max_tokens // 2) if request.max_tokens else reserve)
    plan.budget, asked_by = _budget(request, rule, link)
    if wishes.reserve:
        asked_by = asked_by or "answer_reserve"
    if plan.budget == 0 and switch and switch.off is not None and switch.given(request.body) is None:
        plan.request = request.with_body(switch.set(request.body, False))
    request = plan.request
    if not (plan.governed or request.constrained or request.body.get("stop")):
        return plan

    start = await link.expected_start(request, profile.grammar)
    may_think = _may_think(start, request, link)
    if not may_think:
        plan.reserve = 0
        if not (start.undecided or profile.format.reopen):
            plan.budget = None
    if request.constrained and may_think and not profile.wire.gates:
        plan.defer_grammar = _either(rule.schema_after_thinking, settings.schema_after_thinking)
        if not plan.defer_grammar:
            plan.budget, plan.reserve = None, 0  # there will be no thinking
    if request.continued and not may_think and resume.gate_would_stay_shut(link, request):
        plan.start_from_ids, asked_by = True, asked_by or "continue_final_message"

    if plan.governed and (obstacle := await _obstacle(request, link)):
        if asked_by and (may_think or plan.start_from_ids):
            raise _refusal(asked_by, obstacle)
        if may_think and rule.max_budget is not None and (request.max_tokens or rule.max_budget + 1) > rule.max_budget:
            raise _refusal("max_tokens", f"it must be at most the cap on thinking, {rule.max_budget}, since {obstacle}")
        wanted = {"budget": plan.budget is not None, "reserve": plan.reserve, "schema": plan.defer_grammar}
        plan = Plan(request, skipped=[name for name, value in wanted.items() if value])
    if may_think:
        _take_stops(plan, link)
    if plan.defer_grammar:
        await link.check_grammar(request)
    return plan


def _without_format(request: ChatRequest, link: Link) -> Plan:
    wishes, profile = request.wishes, link.profile
    by_effort = (wishes.on_field or "").endswith("effort")
    if profile.unsplit or profile.wire.splits:  # it may well think, but we cannot see where
        asked = [wishes.budget is not None and wishes.budget_field, wishes.reserve and "answer_reserve"]
        if name := next(filter(None, [*asked, not by_effort and wishes.on_field]), None):
            raise _refusal(name, "the proxy does not split this model's output")
    elif wishes.on and wishes.on_field and not by_effort and wishes.on_field != wishes.budget_field:
        raise _refusal(wishes.on_field, "this model does not reason")
    return Plan(request.with_body({**request.body, EFFORT: wishes.effort}) if wishes.effort else request)


def _budget(request: ChatRequest, rule: ModelRule, link: Link) -> tuple[int | None, str | None]:
    """The limit on thinking tokens, and the caller's field that demands one."""
    wishes, switch = request.wishes, link.profile.switch
    budget, asked_by = wishes.budget, wishes.budget_field if wishes.budget is not None else None
    if (
        budget is None
        and wishes.on is False
        and not (switch and (switch.off is not None or switch.given(request.body)))
    ):
        budget, asked_by = 0, wishes.on_field
    if budget is None and not wishes.unlimited:
        budget = next((tokens for level, tokens in rule.effort_budgets.items() if level == wishes.effort), rule.budget)
    return min((each for each in (budget, rule.max_budget) if each is not None), default=None), asked_by


def _may_think(start: Splitter, request: ChatRequest, link: Link) -> bool:
    if start.thinking or (request.continued and not link.dialect.appends_continuation):
        return True  # a template decides how a continued message ends, and we see that only with the prompt
    switch = link.profile.switch
    on = switch.given(request.body) if switch else None
    return start.state.name in ("start", "header") and _either(on, not link.profile.off_by_default)


async def _obstacle(request: ChatRequest, link: Link) -> str | None:
    """Why this request cannot have a second leg."""
    profile = link.profile
    if not (profile.tokenizes and profile.renders):
        return "the engine does not tokenize chats"
    if not profile.grammar.replayable or (profile.format and profile.format.engine_only):
        return "this format's markers cannot be found among its tokens"
    if option := _unstreamable(request, link):
        return f"`{option}` needs the reply in one piece"
    if request.has_structural_tag:
        return "a structural tag cannot be resumed"
    if request.has_media and not await resume.continues_by_message(link, request):
        return "this model cannot be continued with its images"
    if request.forces_tool and resume.needs_completions(link, request):
        return "this engine cannot force a tool call after the thinking is cut"
    return None


def _unstreamable(request: ChatRequest, link: Link) -> str | None:
    options = () if request.stream else link.dialect.unstreamable(request.body)
    return next((name for name in options if name not in _OWN_IDS or not link.profile.wire.has_final_ids), None)


def _take_stops(plan: Plan, link: Link) -> None:
    """The engine keeps those with a marker, and those that only its tool parser would see."""
    request, format = plan.request, link.profile.format
    given = request.body.get("stop")
    stops = [given] if isinstance(given, str) else given
    if not given or format is None:
        return
    if not isinstance(stops, list) or not all(isinstance(stop, str) and stop for stop in stops):
        raise invalid("stop", "must be a string, or an array of strings that are not empty")
    if len(stops) > MAX_STOPS or max(map(len, stops)) > MAX_STOP_LENGTH:
        raise invalid("stop", f"may hold {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
    if option := _unstreamable(request, link):
        raise _refusal("stop", f"`{option}` needs the reply in one piece")
    theirs = [stop for stop in stops if any(tag in stop for tag in format.tags) or (request.has_tools and "<" in stop)]
    plan.stops = tuple(stop for stop in stops if stop not in theirs)
    body = {name: value for name, value in request.body.items() if name != "stop"}
    plan.request = request.with_body({**body, "stop": theirs} if theirs else body)


def _refusal(name: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_control", f"`{name}` cannot be honoured: {reason}.", param=name)


def _either(chosen: T | None, default: T) -> T:
    return default if chosen is None else chosen
