"""Decides which controls apply to a request.

A control that the caller asked for is either honoured or refused before anything is generated. One that comes from
the operator's defaults is skipped where it cannot apply.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from middleware.errors import ApiError, invalid
from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable
from middleware.request.abilities import Abilities, ToolGrammar
from middleware.request.controls import Controls
from middleware.request.model import GRAMMAR_FIELDS, Request
from middleware.request.pace import EACH_TOKEN, Pace, Patience, pace_for
from middleware.request.switches import nearest
from middleware.request.switching import switched
from middleware.split.splitter import Splitter

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
_SWITCH_FIELDS = ("enable_thinking", "reasoning.enabled", "thinking.type")  # an effort alone is only a hint


@dataclass(frozen=True, slots=True)
class Policy:
    """Holds the operator's settings for one model."""

    budget: int | None = None
    max_budget: int | None = None
    effort_budgets: Mapping[str, int] = field(default_factory=dict)
    wrap_up: str = ""
    answer_reserve: int = 0
    schema_after_thinking: bool = True
    hold_tool_calls: bool = False
    stop_loops: bool = False
    sampling: Mapping[bool, Mapping[str, object]] = field(default_factory=dict)  # defaults, by whether the model thinks
    patience: Patience | None = None  # without it, the engine is always asked for each token


@dataclass(frozen=True, slots=True)
class Plan:
    """Says which controls apply to one request on one model."""

    request: Request  # with the model's own switch set, and without the stop strings that the proxy matches
    budget: int | None = None  # the most thinking tokens that a choice may have
    reserve: int = 0  # the tokens that are kept for the answer
    wrap_up: str = ""  # the phrase that ends thinking which a budget has cut
    stop_loops: bool = False  # thinking that repeats itself is closed
    stops: tuple[str, ...] = ()  # the stop strings that the proxy matches
    defer_grammar: bool = False  # the first leg runs without the grammar
    may_call: bool = False  # legs run without the answer's grammar until the model has answered instead of calling
    needs_closer: bool = False  # the engine binds that grammar only after a closer, even if the model did not think
    schema_in_prompt: bool = False  # the engine writes the schema into the prompt, where legs without it must keep it
    tools_bind: bool = False  # the grammar is, or includes, the engine's own for tool calls
    describes_turn: bool = False  # the grammar for calls describes the thinking too, so every leg has it
    start_from_ids: bool = False  # even the first leg is given its prompt as ids
    past_thinking: bool = False  # the prompt has closed the thinking
    ends_at_cut: bool = False  # no leg can follow a cut, so the operator's cap ends the choice
    skipped: tuple[str, ...] = ()  # the operator's defaults that cannot apply
    may_fail_over: bool = False  # another backend serves the model
    hold_calls: bool = False  # the operator wants tool calls sent only when they are complete
    has_final_ids: bool = False  # the engine gives the output's ids at the end of a stream
    pace: Pace = EACH_TOKEN

    @property
    def may_cut(self) -> bool:
        """Whether the proxy may have to end a choice early, so that each choice needs an engine request of its own."""
        return self.expects_leg_from_ids or bool(self.stops)

    @property
    def expects_leg_from_ids(self) -> bool:
        """Whether a leg may need the prompt's ids even if no backend fails."""
        return self.budget is not None or any((self.reserve, self.stop_loops, self.defer_grammar, self.start_from_ids))

    @property
    def binds_answer(self) -> bool:
        """Whether the request has a grammar for what follows the thinking, under which the model could not think."""
        return self.request.constrained and not self.describes_turn

    @property
    def ends_with_thinking(self) -> bool:
        """Whether the first leg must end with the thinking, because even a call would need another leg."""
        return self.defer_grammar and (self.tools_bind or not self.may_call)

    def until_answer(self, request: Request, table: MarkerTable) -> Request:
        """Returns the request for a leg in which the model thinks freely, before the deferred grammar applies."""
        request = request.unconstrained()
        if self.tools_bind:
            request = request.with_fields(tool_choice="none")
        if not (table.format and table.atomic) or table.format.answer_start:
            return request
        # The engine can stop at the closer by itself, so no token is wasted. `min_tokens` would ban that closer.
        closers = [table.by_text[closer].id for closer in table.in_use(table.format.end)]
        return request.without_fields("min_tokens").with_fields(stop_token_ids=[*request.stop_tokens, *closers])


async def make_plan(
    request: Request, model: Abilities, policy: Policy, *, may_fail_over: bool = False, in_session: bool = False
) -> Plan:
    """Returns the plan for a request, or raises a 400 that names a control which cannot be honoured."""
    plan = await _with_call_or_answer(request, model, policy) or await _plan_for(request, model, policy)
    if policy.sampling:
        plan = _with_sampling_defaults(plan, model, policy)
    pace = EACH_TOKEN
    if policy.patience and not request.stream:
        pace = _pace(plan, model, policy.patience, in_session=in_session, in_pool=may_fail_over)
    if not (may_fail_over or policy.hold_tool_calls or model.has_final_ids) and pace is EACH_TOKEN:
        return plan
    hold_calls, has_final_ids = policy.hold_tool_calls, model.has_final_ids
    return replace(plan, may_fail_over=may_fail_over, hold_calls=hold_calls, has_final_ids=has_final_ids, pace=pace)


def _pace(plan: Plan, model: Abilities, patience: Patience, *, in_session: bool, in_pool: bool) -> Pace:
    # In a long step, nothing shows whether a stop string comes after `min_tokens`. Nor can the tokens up to it be
    # counted if it begins or ends with a newline, since newlines may be held back or be padding.
    if any(plan.request.min_tokens or stop != stop.strip("\n") for stop in plan.stops):
        return EACH_TOKEN
    budgets = [] if plan.budget is None else [plan.budget]
    if plan.reserve and (limit := model.output_limit(plan.request)):
        budgets.append(limit - plan.reserve)
    return pace_for(
        patience,
        in_session=in_session,
        in_pool=in_pool,
        budget=min(budgets, default=None),
        may_cut=plan.may_cut,
        cuts_anywhere=bool(plan.stops) or plan.defer_grammar,
    )


def _with_sampling_defaults(plan: Plan, model: Abilities, policy: Policy) -> Plan:
    request = plan.request
    may_think = model.format is not None or model.may_think_unseen
    is_off = plan.budget == 0 or not _thinking_is_on(request, model)
    defaults = policy.sampling.get(may_think and not is_off, {})
    missing = {name: value for name, value in defaults.items() if request.body.get(name) is None}
    return replace(plan, request=request.with_fields(**missing))


async def _plan_for(request: Request, model: Abilities, policy: Policy) -> Plan:
    return await _with_format(request, model, model.format, policy) if model.format else _without_format(request, model)


async def _with_call_or_answer(request: Request, model: Abilities, policy: Policy) -> Plan | None:
    """Returns a plan that lets the model call a tool although its answer has a grammar, if one is needed and can run.

    Up to the answer, that is the plan of the same request without the grammar.
    """
    optional_tools = request.has_tools and request.body.get("tool_choice") in (None, "auto")
    if not (optional_tools and request.constrained and policy.schema_after_thinking) or request.continued:
        return None
    if not (model.shows_calls and await model.can_answer_in_later_leg(request)):
        return None
    free = request.unconstrained()
    in_prompt = bool(request.body.get("response_format")) and await model.prompt_states_schema()
    if in_prompt and (not model.format or request.has_media or model.why_no_later_leg(free)):
        return None  # only a first leg from ids could have the schema in its prompt and not as its grammar
    plan = await _plan_for(free, model, policy)
    if "schema" in plan.skipped or plan.ends_at_cut:
        return None
    grammar = {name: request.body[name] for name in GRAMMAR_FIELDS if name in request.body}
    return replace(
        plan,
        request=plan.request.with_fields(**grammar),
        defer_grammar=True,
        may_call=True,
        needs_closer=model.waits_for_closer and _thinking_is_on(plan.request, model),
        schema_in_prompt=in_prompt,
        start_from_ids=plan.start_from_ids or in_prompt,
    )


async def _with_format(request: Request, model: Abilities, format: Format, policy: Policy) -> Plan:
    plan, asked_by = _limits(request, model, policy)
    request = plan.request
    if request.has_tools:
        plan = replace(plan, describes_turn=model.describes_turn(request), start_from_ids=model.loses_calls(request))
    tool_grammar = await model.tool_grammar(request) if _thinking_is_on(request, model) else ToolGrammar.ALLOWS_THINKING
    has_grammar = plan.binds_answer or tool_grammar is not ToolGrammar.ALLOWS_THINKING
    if not (plan.may_cut or has_grammar or request.stops or model.loses_thinking(request)):
        return plan

    start = await model.expected_start(request)
    may_think = _may_think(start, request, model)
    if may_think:
        plan = await _with_free_thinking(plan, model, format, policy, tool_grammar)
    else:
        may_think_later = start.undecided or format.reopen
        plan = replace(plan, reserve=0) if may_think_later else _without_limits(plan)
        if request.continued and plan.binds_answer and model.would_drop_grammar(request):
            plan = replace(plan, start_from_ids=True, past_thinking=True)
            asked_by = asked_by or "continue_final_message"
    if plan.may_cut:
        plan = await _within_abilities(plan, model, policy, asked_by, may_think=may_think)
    return _with_own_stops(plan, model, format) if may_think else plan


def _without_format(request: Request, model: Abilities) -> Plan:
    """Returns the plan for a model whose output the proxy does not split."""
    controls = request.controls
    by_effort = controls.effort is not None and controls.on_field not in _SWITCH_FIELDS
    if model.refuses_chat and controls.hide:
        raise _refusal("include_reasoning", "the engine refuses a plain chat, so the proxy cannot find the thinking")
    if model.may_think_unseen:
        asked = [controls.budget is not None and controls.budget_field, _demand_for_answer(controls)]
        if name := next(filter(None, [*asked, not by_effort and controls.on_field]), None):
            raise _refusal(name, "the proxy does not split this model's output")
    elif controls.on and controls.on_field and not by_effort and controls.on_field != controls.budget_field:
        raise _refusal(controls.on_field, "this model does not reason")
    return Plan(request.with_fields(reasoning_effort=controls.effort) if controls.effort else request)


def _limits(request: Request, model: Abilities, policy: Policy) -> tuple[Plan, str | None]:
    """Returns a plan with the switch and the limits on thinking, and the caller's field that demands a limit."""
    if request.controls.effort and request.controls.on is None and _thinking_is_on(request, model):
        request = replace(request, controls=replace(request.controls, on=True))  # this effort is no switch
    controls, switch = request.controls, model.switch
    budget, asked_by = _budget(request, model, policy)
    if budget == 0 and switch and switch.off is not None and switch.given(request.body) is None:
        body = switch.set(request.body, False)
    else:
        body = switched(request.body, controls, switch, model.efforts)
    reserve = policy.answer_reserve if controls.reserve is None else controls.reserve
    if (controls.reserve is None or "reserve" in controls.by_default) and (limit := model.output_limit(request)):
        reserve = min(reserve, limit // 2)
    stop_loops = policy.stop_loops if controls.stop_loops is None else controls.stop_loops
    plan = Plan(request.with_body(body), budget, reserve, policy.wrap_up, stop_loops)
    return plan, asked_by or _demand_for_answer(controls)


def _demand_for_answer(controls: Controls) -> str | None:
    """Returns the field that demands a reserve or the closing of loops. An alias's default demands neither."""
    if controls.reserve and "reserve" not in controls.by_default:
        return "answer_reserve"
    return "stop_loops" if controls.stop_loops and "stop_loops" not in controls.by_default else None


def _without_limits(plan: Plan) -> Plan:
    return replace(plan, budget=None, reserve=0, stop_loops=False)


def _budget(request: Request, model: Abilities, policy: Policy) -> tuple[int | None, str | None]:
    """Returns the limit on thinking tokens, and the caller's field that demands one."""
    controls, switch = request.controls, model.switch
    budget, asked_by = controls.budget, controls.budget_field if controls.budget is not None else None
    if budget is None and controls.on is False:
        has_off_switch = switch and (switch.off is not None or switch.given(request.body))
        if not has_off_switch:
            budget, asked_by = 0, controls.on_field
    if budget is None and not controls.unlimited:
        level = nearest(policy.effort_budgets, controls.effort) if controls.effort and controls.on else None
        budget = policy.effort_budgets[level] if level else policy.budget
    return min((each for each in (budget, policy.max_budget) if each is not None), default=None), asked_by


async def _with_free_thinking(
    plan: Plan, model: Abilities, format: Format, policy: Policy, tool_grammar: ToolGrammar
) -> Plan:
    """Returns a plan in which neither a grammar nor the engine's parsers take the thinking away."""
    request, tools_bind = plan.request, tool_grammar is not ToolGrammar.ALLOWS_THINKING
    if tools_bind or (plan.binds_answer and not await model.schema_waits()):
        defer = policy.schema_after_thinking
        from_ids = defer and tool_grammar is ToolGrammar.NONE_DROPS_TOOLS
        plan = replace(plan, tools_bind=tools_bind, defer_grammar=defer, start_from_ids=from_ids)
        if not (defer or model.parses_thinking):
            plan = _without_limits(plan)  # there will be no thinking
    if model.loses_thinking(request):
        plan = replace(plan, start_from_ids=True)
        if request.has_tools and not format.routed:  # the call needs the chat route, for its tool parser
            plan = replace(plan, tools_bind=True, defer_grammar=True)
    return plan


async def _within_abilities(
    plan: Plan, model: Abilities, policy: Policy, asked_by: str | None, *, may_think: bool
) -> Plan:
    """Returns the plan if the engine can run its legs. Otherwise it refuses the control, or falls back to one leg."""
    request = plan.request
    obstacle = uncuttable = model.why_no_cut(request)
    if not obstacle and request.has_media:
        obstacle = await model.why_no_leg_with_media(request, start_from_ids=plan.start_from_ids)
    elif not obstacle:
        obstacle = model.why_no_later_leg(request)
    if not obstacle:
        return plan
    if model.joins and may_think:  # the one leg that is left does not show where the thinking ends
        uncuttable = obstacle
        asked_by = "include_reasoning" if request.controls.hide else asked_by
    if asked_by and (may_think or plan.past_thinking):
        raise _refusal(asked_by, obstacle)
    return _with_one_leg(plan, policy.max_budget if may_think else None, uncuttable)


def _with_one_leg(plan: Plan, cap: int | None, uncuttable: str | None) -> Plan:
    """Returns a plan that skips the operator's defaults, and keeps only the cap on thinking."""
    request = plan.request
    wanted = {"budget": plan.budget not in (None, cap), "reserve": plan.reserve, "schema": plan.defer_grammar}
    wanted["stop_loops"] = plan.stop_loops
    skipped = tuple(name for name, value in wanted.items() if value)
    plain = Plan(request, tools_bind=plan.tools_bind, describes_turn=plan.describes_turn, skipped=skipped)
    if cap is None or (request.max_tokens or cap + 1) <= cap:
        return plain
    if uncuttable:
        raise _refusal("max_tokens", f"it must be at most {cap}, which is the `max_budget`, because {uncuttable}")
    return replace(plain, budget=cap, ends_at_cut=True)


def _with_own_stops(plan: Plan, model: Abilities, format: Format) -> Plan:
    """Takes the stop strings away from the engine, which would match them inside the thinking too.

    The engine keeps those that hold a marker, and those that only its tool parser would see.
    """
    request, stops = plan.request, plan.request.stops
    if not stops:
        return plan
    if len(stops) > MAX_STOPS or max(map(len, stops)) > MAX_STOP_LENGTH:
        raise invalid("stop", f"may hold {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
    if option := model.option_in_one_piece(request):
        raise _refusal("stop", f"`{option}` needs a non-streaming request to the engine, which the proxy cannot stop")
    theirs = [stop for stop in stops if any(tag in stop for tag in format.tags) or (request.has_tools and "<" in stop)]
    request = request.with_fields(stop=theirs) if theirs else request.without_fields("stop")
    return replace(plan, request=request, stops=tuple(stop for stop in stops if stop not in theirs))


def _may_think(start: Splitter, request: Request, model: Abilities) -> bool:
    if start.thinking or (request.continued and not model.appends_continuation):
        return True  # a template decides how a continued message ends, which shows only with the prompt
    return start.may_begin_thinking and _thinking_is_on(request, model)


def _thinking_is_on(request: Request, model: Abilities) -> bool:
    given = model.switch.given(request.body) if model.switch else None
    return not model.off_by_default if given is None else given


def _refusal(name: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_control", f"`{name}` cannot be honoured: {reason}.", param=name)
