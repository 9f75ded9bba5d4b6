"""The plan says which controls apply to a request, given the operator's policy and what the model and engine can do."""

from copy import deepcopy
from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from middleware.errors import ApiError
from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable, StateName
from middleware.request.abilities import ToolGrammar
from middleware.request.plan import Plan, Policy, make_plan
from middleware.request.switches import ANY_EFFORT, Efforts, Switch
from middleware.split.splitter import Splitter
from middleware.steps import Evidence
from tests.core.support import FORMATS, TOKENIZER, request_for, table_for
from tests.support.harness import TOOLS

JSON = {"response_format": {"type": "json_object"}}


@dataclass
class Model:
    """Stands in for `Abilities`. By default, it is a model with a switch on an engine that can do everything."""

    format: Format | None = field(default_factory=lambda: FORMATS["think"])
    switch: Switch | None = field(default_factory=lambda: Switch("enable_thinking", True, False))
    efforts: Efforts = ANY_EFFORT
    off_by_default: bool = False
    refuses_chat: bool = False
    may_think_unseen: bool = False
    parses_thinking: bool = False
    joins: bool = False
    has_final_ids: bool = False
    appends_continuation: bool = False

    # These are the answers of the methods.
    start: StateName = StateName.START
    grammar: ToolGrammar = ToolGrammar.ALLOWS_THINKING
    waits: bool = False
    loses: bool = False
    drops_grammar: bool = False
    one_piece: str | None = None
    no_cut: str | None = None
    no_later_leg: str | None = None

    def output_limit(self, request):
        return request.max_tokens

    def loses_calls(self, request):
        return False

    def describes_turn(self, request):
        return False

    def loses_thinking(self, request):
        return self.loses

    def would_drop_grammar(self, request):
        return self.drops_grammar

    def option_in_one_piece(self, request):
        return self.one_piece

    def why_no_later_leg(self, request):
        return self.no_later_leg

    async def why_no_leg_with_media(self, request, *, start_from_ids):
        return None

    def why_no_cut(self, request):
        return self.no_cut

    async def expected_start(self, request):
        return Splitter.new(MarkerTable(self.format, {}), self.start)

    async def tool_grammar(self, request):
        return self.grammar

    async def schema_waits(self):
        return self.waits


async def plan_for(fields, model=None, **policy):
    return await make_plan(request_for(**fields), model or Model(), Policy(**policy))


async def refusal(fields, model=None, **policy):
    """Returns the field that the 400 names."""
    with pytest.raises(ApiError) as caught:
        await plan_for(fields, model, **policy)
    assert (caught.value.status, caught.value.code) == (400, "unsupported_control")
    return caught.value.param


async def test_a_request_without_controls_goes_to_the_engine_as_it_is():
    model = Model()
    model.expected_start = model.why_no_cut = model.schema_waits = None  # each could cost a question to the engine
    plan = await plan_for({"temperature": 0.5}, model)
    assert plan == Plan(request_for(temperature=0.5))
    assert not plan.may_cut


async def test_a_plan_is_frozen_and_leaves_its_request_unchanged():
    request = request_for(thinking_budget=9, stop=["END"], chat_template_kwargs={"a": 1}, **JSON)
    body = deepcopy(request.body)
    plan = await make_plan(request, Model(), Policy())
    plan.until_answer(plan.request, table_for(FORMATS["think"], TOKENIZER))
    assert request.body == body
    with pytest.raises(FrozenInstanceError):
        plan.budget = 1
    with pytest.raises(FrozenInstanceError):
        plan.request.n = 2


@pytest.mark.parametrize(
    ("fields", "policy", "budget"),
    [
        ({"thinking_budget": 9}, {}, 9),
        ({}, {"budget": 50}, 50),
        ({"thinking_budget": 90}, {"budget": 50}, 90),
        ({"thinking_budget": -1}, {"budget": 50}, None),
        ({}, {"max_budget": 70}, 70),
        ({"thinking_budget": 9}, {"max_budget": 70}, 9),
        ({"thinking_budget": 90}, {"max_budget": 70}, 70),
        ({"thinking_budget": -1}, {"max_budget": 70}, 70),
        ({"reasoning_effort": "low"}, {"budget": 50}, 50),
        ({"reasoning_effort": "minimal"}, {"budget": 50, "effort_budgets": {"low": 10, "high": 80}}, 10),
        ({"reasoning_effort": "medium"}, {"effort_budgets": {"low": 10, "high": 80}}, 80),
        ({"reasoning_effort": "high"}, {"max_budget": 70, "effort_budgets": {"high": 80}}, 70),
        ({"reasoning_effort": "high", "thinking_budget": 9}, {"effort_budgets": {"high": 80}}, 9),
    ],
    ids=str,
)
async def test_the_callers_budget_comes_before_the_operators_default_but_not_its_cap(fields, policy, budget):
    plan = await plan_for(fields, **policy)
    assert (plan.budget, plan.may_cut) == (budget, budget is not None)


@pytest.mark.parametrize(("fields", "policy"), [({"enable_thinking": False}, {}), ({}, {"budget": 0})], ids=str)
async def test_thinking_is_turned_off_by_the_switch_or_else_by_a_budget_of_zero(fields, policy):
    switched = await plan_for(fields, Model(start=StateName.CLOSED), **policy)
    assert switched.request.body["chat_template_kwargs"] == {"enable_thinking": False}
    cut = await plan_for(fields, Model(switch=None), **policy)
    assert (cut.budget, cut.request.body.get("chat_template_kwargs")) == (0, None)


@pytest.mark.parametrize(
    ("format", "start", "budget"),
    [("think", StateName.CLOSED, 9), ("think", StateName.ANSWER, None), ("think_reopen", StateName.ANSWER, 9)],
)
async def test_past_the_thinking_a_budget_stays_only_for_a_second_thought(format, start, budget):
    plan = await plan_for({"thinking_budget": 9, "answer_reserve": 5}, Model(FORMATS[format], start=start))
    assert (plan.budget, plan.reserve) == (budget, 0)


@pytest.mark.parametrize(
    ("fields", "reserve"),
    [
        ({}, 100),
        ({"max_tokens": 500}, 100),
        ({"max_tokens": 60}, 30),
        ({"max_tokens": 60, "answer_reserve": 50}, 50),
        ({"answer_reserve": 0}, 0),
    ],
    ids=str,
)
async def test_the_operators_reserve_takes_at_most_half_of_the_limit(fields, reserve):
    assert (await plan_for(fields, answer_reserve=100)).reserve == reserve


@pytest.mark.parametrize("obstacle", ["no_cut", "no_later_leg"])
@pytest.mark.parametrize(
    "fields", [{"thinking_budget": 9}, {"answer_reserve": 5}, {"stop_loops": True}, {"enable_thinking": False}], ids=str
)
async def test_a_callers_limit_that_cannot_be_honoured_is_refused_by_name(fields, obstacle):
    assert [await refusal(fields, Model(switch=None, **{obstacle: "it is too old"}))] == list(fields)


async def test_a_refusal_gives_its_reason():
    with pytest.raises(ApiError) as caught:
        await plan_for({"reasoning": {"max_tokens": 9}}, Model(no_cut="it is too old"))
    assert caught.value.message == "`reasoning.max_tokens` cannot be honoured: it is too old."


async def test_an_operators_default_that_cannot_be_honoured_is_skipped():
    plan = await plan_for(JSON, Model(no_cut="it is too old"), budget=50, answer_reserve=5, stop_loops=True)
    assert plan == Plan(request_for(**JSON), skipped=("budget", "reserve", "schema", "stop_loops"))


async def test_the_cap_ends_the_choice_if_no_leg_can_follow_a_cut():
    plan = await plan_for({}, Model(no_later_leg="it is too old"), budget=50, max_budget=70)
    assert plan == Plan(request_for(), budget=70, ends_at_cut=True, skipped=("budget",))


async def test_the_cap_binds_max_tokens_if_the_thinking_cannot_be_cut():
    model = Model(no_cut="it is too old")
    assert await plan_for({"max_tokens": 70}, model, max_budget=70) == Plan(request_for(max_tokens=70))
    assert await refusal({"max_tokens": 71}, model, max_budget=70) == "max_tokens"
    assert await refusal({}, model, max_budget=70) == "max_tokens"


async def test_thinking_that_cannot_be_told_from_the_answer_cannot_be_hidden():
    model = Model(joins=True, loses=True, no_later_leg="it is too old")
    assert await refusal({"include_reasoning": False}, model) == "include_reasoning"


@pytest.mark.parametrize(
    ("fields", "traits"),
    [
        ({"enable_thinking": True}, {}),
        ({"thinking_budget": 9}, {"may_think_unseen": True}),
        ({"answer_reserve": 5}, {"may_think_unseen": True}),
        ({"stop_loops": True}, {"may_think_unseen": True}),
        ({"enable_thinking": False}, {"may_think_unseen": True}),
        ({"include_reasoning": False}, {"refuses_chat": True}),
    ],
    ids=str,
)
async def test_a_model_without_a_format_refuses_what_it_cannot_promise(fields, traits):
    assert [await refusal(fields, Model(format=None, **traits))] == list(fields)


@pytest.mark.parametrize(
    ("fields", "passed_on"),
    [
        ({"thinking_budget": 9}, {}),
        ({"enable_thinking": False}, {}),
        ({"reasoning": "low"}, {"reasoning_effort": "low"}),
    ],
    ids=str,
)
async def test_a_model_that_does_not_reason_meets_any_limit(fields, passed_on):
    plan = await plan_for(fields, Model(format=None), max_budget=70)
    assert (plan.may_cut, plan.request.body) == (False, request_for().body | passed_on)


async def test_a_grammar_is_deferred_unless_the_engine_waits_by_itself_or_the_model_will_not_think():
    assert (await plan_for(JSON)).defer_grammar
    assert not (await plan_for(JSON, Model(waits=True))).may_cut
    assert not (await plan_for(JSON, Model(off_by_default=True))).may_cut


@pytest.mark.parametrize(("parses_thinking", "budget"), [(False, None), (True, 9)])
async def test_a_grammar_that_binds_at_once_leaves_no_thinking_to_limit(parses_thinking, budget):
    model = Model(parses_thinking=parses_thinking)
    plan = await plan_for({"thinking_budget": 9, **JSON}, model, schema_after_thinking=False)
    assert (plan.defer_grammar, plan.budget) == (False, budget)


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({}, {}),
        ({"grammar": ToolGrammar.NONE_KEEPS_TOOLS}, {"tools_bind", "defer_grammar"}),
        ({"grammar": ToolGrammar.NONE_DROPS_TOOLS}, {"tools_bind", "defer_grammar", "start_from_ids"}),
        ({"loses": True}, {"tools_bind", "defer_grammar", "start_from_ids"}),
        ({"loses": True, "format": FORMATS["harmony"], "start": StateName.HEADER}, {"start_from_ids"}),
    ],
)
async def test_an_engines_handling_of_tools_does_not_take_the_thinking_away(traits, expected):
    plan = await plan_for({"tools": TOOLS}, Model(**traits))
    assert plan == Plan(request_for(tools=TOOLS), **dict.fromkeys(expected, True))


async def test_a_continued_answer_starts_from_ids_if_the_engine_would_drop_its_grammar():
    fields = {"continue_final_message": True, **JSON}
    model = Model(start=StateName.ANSWER, appends_continuation=True, drops_grammar=True)
    assert await plan_for(fields, model) == Plan(request_for(**fields), start_from_ids=True, past_thinking=True)
    assert await refusal(fields, replace(model, no_cut="it is too old")) == "continue_final_message"


def test_the_leg_before_a_grammar_stops_at_the_closer_if_that_is_a_token():
    request = request_for(min_tokens=3, stop_token_ids=[7], tools=TOOLS, tool_choice="required", **JSON)
    free = request_for(min_tokens=3, stop_token_ids=[7], tools=TOOLS, tool_choice="auto")
    assert Plan(request).until_answer(request, table_for(FORMATS["think"], TOKENIZER, Evidence.TEXT)) == free
    stopping = request_for(stop_token_ids=[7, TOKENIZER.ids["</think>"]], tools=TOOLS, tool_choice="none")
    assert Plan(request, tools_bind=True).until_answer(request, table_for(FORMATS["think"], TOKENIZER)) == stopping


@pytest.mark.parametrize(
    ("fields", "ours", "engines"),
    [
        ({"stop": "END"}, ("END",), ()),
        ({"stop": ["END", "<b>", "</think>\n"]}, ("END", "<b>"), ("</think>\n",)),
        ({"stop": ["END", "<b>"], "tools": TOOLS}, ("END",), ("<b>",)),
        ({"stop": ["END"], "enable_thinking": False}, (), ("END",)),
    ],
)
async def test_the_proxy_takes_the_stop_strings_that_the_engine_would_match_in_the_thinking(fields, ours, engines):
    plan = await plan_for(fields)
    assert (plan.stops, plan.request.stops, plan.may_cut) == (ours, engines, bool(ours))


@pytest.mark.parametrize(("allowed", "too_much"), [(["a"] * 64, ["a"] * 65), (["a" * 1024], ["a" * 1025])])
async def test_stop_strings_are_limited_in_number_and_length(allowed, too_much):
    assert (await plan_for({"stop": allowed})).stops == tuple(allowed)
    with pytest.raises(ApiError) as caught:
        await plan_for({"stop": too_much})
    assert (caught.value.status, caught.value.code, caught.value.param) == (400, "invalid_value", "stop")


async def test_stop_strings_need_an_engine_that_can_stream_the_reply():
    assert await refusal({"stop": "END"}, Model(one_piece="use_beam_search")) == "stop"


@pytest.mark.parametrize("format", [FORMATS["think"], None], ids=["format", "none"])
async def test_a_plan_notes_what_the_gate_needs_for_a_failover(format):
    request, model = request_for(), Model(format, has_final_ids=True)
    plan = await make_plan(request, model, Policy(hold_tool_calls=True), may_fail_over=True)
    assert plan == Plan(request, may_fail_over=True, hold_calls=True, has_final_ids=True)
