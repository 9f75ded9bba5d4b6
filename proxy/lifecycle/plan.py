"""Decides which controls apply to a request. One that the caller asked for is honoured or refused."""

from dataclasses import dataclass, field
from typing import TypeVar

from backends.model import ModelClient
from backends.probe.limits import within_context
from backends.requests import continuation
from backends.requests.binding import ToolGrammar, schema_waits, tool_grammar_for
from middleware.errors import ApiError, invalid
from middleware.formats.table import StateName
from middleware.request.model import Request
from middleware.request.switches import EFFORT, nearest
from middleware.request.switching import switched
from middleware.split.splitter import Splitter
from proxy.config.settings import ModelRule, Settings

T = TypeVar("T")

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_OWN_IDS = ("return_token_ids", "return_prompt_token_ids")  # which we can give from a stream's final ids
_SWITCH_FIELDS = ("enable_thinking", "reasoning.enabled", "thinking.type")  # an effort alone is only a hint


@dataclass(slots=True)
class Plan:
    request: Request  # with the model's own switch set, and without the stop strings that we match
    budget: int | None = None
    reserve: int = 0
    wrap_up: str = ""
    defer_grammar: bool = False
    tools_bind: bool = False  # the deferred grammar is, or includes, the engine's own for tool calls
    start_from_ids: bool = False  # even the first leg is given its prompt as ids
    past_thinking: bool = False  # the prompt has closed the thinking
    ends_at_cut: bool = False  # no leg can follow a cut, so the operator's cap ends the choice
    hold_calls: bool = False
    stops: tuple[str, ...] = ()
    skipped: list[str] = field(default_factory=list)  # defaults that cannot apply

    @property
    def may_cut(self) -> bool:
        """We may have to end a choice early, so each gets an engine request of its own."""
        return self.budget is not None or any((self.reserve, self.defer_grammar, self.start_from_ids, self.stops))


async def make_plan(request: Request, link: ModelClient, settings: Settings) -> Plan:
    profile = link.profile
    request = within_context(request, profile)
    plan = await _with_format(request, link, settings) if profile.format else _without_format(request, link)
    plan.hold_calls = settings.hold_tool_calls
    return plan


async def _with_format(request: Request, link: ModelClient, settings: Settings) -> Plan:
    profile, controls = link.profile, request.controls
    assert profile.format is not None
    rule, switch = settings.rule_for(profile.model), profile.switch
    plan = Plan(request.with_body(switched(request.body, controls, switch, profile.efforts)))
    plan.wrap_up = _either(rule.wrap_up, settings.wrap_up)
    reserve, limit = _either(rule.answer_reserve, settings.answer_reserve), profile.output_limit(0, request.max_tokens)
    plan.reserve = _either(controls.reserve, min(reserve, limit // 2) if limit else reserve)
    plan.budget, asked_by = _budget(request, rule, link)
    if controls.reserve:
        asked_by = asked_by or "answer_reserve"
    if plan.budget == 0 and switch and switch.off is not None and switch.given(request.body) is None:
        plan.request = request.with_body(switch.set(request.body, False))
    request = plan.request
    tool_grammar = await tool_grammar_for(link, request) if _thinking_is_on(request, link) else None
    tools_bind = tool_grammar in (ToolGrammar.NONE_KEEPS_TOOLS, ToolGrammar.NONE_DROPS_TOOLS)
    needs_raw = profile.chat_loses_thinking(tools=request.has_tools)
    if not (plan.may_cut or request.constrained or tools_bind or needs_raw or request.body.get("stop")):
        return plan

    start = await link.expected_start(request, profile.table)
    may_think = _may_think(start, request, link)
    if not may_think:
        plan.reserve = 0
        if not (start.undecided or profile.format.reopen):
            plan.budget = None
    if may_think and (tools_bind or (request.constrained and not await schema_waits(link))):
        plan.tools_bind = tools_bind
        plan.defer_grammar = _either(rule.schema_after_thinking, settings.schema_after_thinking)
        plan.start_from_ids = plan.defer_grammar and tool_grammar is ToolGrammar.NONE_DROPS_TOOLS
        if not (plan.defer_grammar or profile.capabilities.parses_thinking):
            plan.budget, plan.reserve = None, 0  # there will be no thinking
    if needs_raw and may_think:
        plan.start_from_ids = True
        if request.has_tools and not profile.format.routed:  # the call needs the chat route, for its tool parser
            plan.tools_bind = plan.defer_grammar = True
    if request.continued and not may_think and continuation.would_drop_grammar(link, request):
        plan.start_from_ids = plan.past_thinking = True
        asked_by = asked_by or "continue_final_message"

    if plan.may_cut:
        uncuttable = await _why_no_cut(plan, link)
        if obstacle := uncuttable or (None if request.has_media else continuation.why_no_later_leg(link, request)):
            if (
                profile.capabilities.joins and may_think
            ):  # the one leg that is left does not show where the thinking ends
                uncuttable = obstacle
                asked_by = "include_reasoning" if controls.hide else asked_by
            if asked_by and (may_think or plan.past_thinking):
                raise _refusal(asked_by, obstacle)
            plan = _without_legs(plan, rule.max_budget if may_think else None, uncuttable)
    if may_think:
        _take_stops(plan, link)
    if plan.defer_grammar and request.constrained:
        await link.check_grammar(request)
    return plan


def _without_legs(plan: Plan, cap: int | None, uncuttable: str | None) -> Plan:
    """Returns a plan with one leg, which skips the operator's defaults and keeps only the cap on thinking."""
    request = plan.request
    wanted = {"budget": plan.budget not in (None, cap), "reserve": plan.reserve, "schema": plan.defer_grammar}
    plain = Plan(request, tools_bind=plan.tools_bind, skipped=[name for name, value in wanted.items() if value])
    if cap is not None and (request.max_tokens or cap + 1) > cap:
        if uncuttable:
            raise _refusal("max_tokens", f"it must be at most the cap on thinking, {cap}, since {uncuttable}")
        plain.budget, plain.ends_at_cut = cap, True
    return plain


def _without_format(request: Request, link: ModelClient) -> Plan:
    controls, profile = request.controls, link.profile
    by_effort = controls.effort is not None and controls.on_field not in _SWITCH_FIELDS
    if profile.refuses_chat and controls.hide:
        raise _refusal("include_reasoning", "the engine refused the probe, so the thinking cannot be found")
    if profile.unsplit or profile.capabilities.splits:  # it may well think, but we cannot see where
        asked = [controls.budget is not None and controls.budget_field, controls.reserve and "answer_reserve"]
        if name := next(filter(None, [*asked, not by_effort and controls.on_field]), None):
            raise _refusal(name, "the proxy does not split this model's output")
    elif controls.on and controls.on_field and not by_effort and controls.on_field != controls.budget_field:
        raise _refusal(controls.on_field, "this model does not reason")
    return Plan(request.with_body({**request.body, EFFORT: controls.effort}) if controls.effort else request)


def _budget(request: Request, rule: ModelRule, link: ModelClient) -> tuple[int | None, str | None]:
    """The limit on thinking tokens, and the caller's field that demands one."""
    controls, switch = request.controls, link.profile.switch
    budget, asked_by = controls.budget, controls.budget_field if controls.budget is not None else None
    if (
        budget is None
        and controls.on is False
        and not (switch and (switch.off is not None or switch.given(request.body)))
    ):
        budget, asked_by = 0, controls.on_field
    if budget is None and not controls.unlimited:
        by_level = {str(level): tokens for level, tokens in rule.effort_budgets.items()}
        level = nearest(by_level, controls.effort) if controls.effort and controls.on else None
        budget = by_level[level] if level else rule.budget
    return min((each for each in (budget, rule.max_budget) if each is not None), default=None), asked_by


def _may_think(start: Splitter, request: Request, link: ModelClient) -> bool:
    if start.thinking or (request.continued and not link.dialect.appends_continuation):
        return True  # a template decides how a continued message ends, and we see that only with the prompt
    return start.state.name in (StateName.START, StateName.HEADER) and _thinking_is_on(request, link)


def _thinking_is_on(request: Request, link: ModelClient) -> bool:
    switch = link.profile.switch
    return _either(switch.given(request.body) if switch else None, not link.profile.off_by_default)


async def _why_no_cut(plan: Plan, link: ModelClient) -> str | None:
    """Returns the reason why this request's thinking cannot be cut and closed, if there is one."""
    profile, request = link.profile, plan.request
    if not (profile.tokenizes and profile.renders):
        return "the engine does not tokenize chats"
    if not profile.table.recountable or (profile.format and profile.format.engine_only):
        return "this format's markers cannot be found among its tokens"
    if option := _unstreamable(request, link):
        return f"`{option}` needs the reply in one piece"
    if request.has_structural_tag:
        return "a structural tag cannot be resumed"
    if request.has_media and (plan.start_from_ids or not await continuation.continues_by_message(link, request)):
        return "this model cannot be continued with its images"
    return None


def _unstreamable(request: Request, link: ModelClient) -> str | None:
    options = () if request.stream else link.dialect.unstreamable(request.body)
    return next((name for name in options if name not in _OWN_IDS or not link.profile.capabilities.has_final_ids), None)


def _take_stops(plan: Plan, link: ModelClient) -> None:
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
