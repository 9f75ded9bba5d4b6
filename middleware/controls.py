"""Reads the many spellings of "think this much" as one set of wishes."""

from dataclasses import dataclass
from typing import TypeVar

from middleware.errors import ApiError, invalid, typed
from middleware.events import Json
from middleware.switches import EFFORTS

T = TypeVar("T")

CONTROL_FIELDS = frozenset({
    "reasoning_effort", "reasoning", "thinking", "enable_thinking", "thinking_budget", "thinking_token_budget",
    "include_reasoning", "answer_reserve",
})  # fmt: skip
_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
_UNLIMITED = -1


@dataclass(frozen=True, slots=True)
class Wishes:
    on: bool | None = None
    effort: str | None = None
    budget: int | None = None
    unlimited: bool = False  # the caller declines the operator's default budget
    reserve: int | None = None
    hide: bool = False
    on_field: str | None = None  # the fields that said so, for errors to name
    budget_field: str | None = None


def read_wishes(body: Json) -> Wishes:
    reasoning, thinking = typed(body, "reasoning", dict) or {}, typed(body, "thinking", dict) or {}
    efforts = {
        "reasoning_effort": typed(body, "reasoning_effort", str),
        "reasoning.effort": typed(reasoning, "effort", str, "reasoning."),
        "thinking.effort": typed(thinking, "effort", str, "thinking."),
    }
    budgets = {
        "thinking_budget": typed(body, "thinking_budget", int),
        "thinking_token_budget": typed(body, "thinking_token_budget", int),
        "reasoning.max_tokens": typed(reasoning, "max_tokens", int, "reasoning."),
        "thinking.budget_tokens": typed(thinking, "budget_tokens", int, "thinking."),
    }
    kind, reserve = typed(thinking, "type", str, "thinking."), typed(body, "answer_reserve", int)
    for name, effort in efforts.items():
        if effort is not None and effort not in EFFORTS:
            raise invalid(name, f"must be one of {', '.join(EFFORTS)}")
    for name, budget in budgets.items():
        if budget is not None and budget < _UNLIMITED:
            raise invalid(name, "must be a number of tokens, or -1 for no limit")
    if kind is not None and kind not in _TYPES:
        raise invalid("thinking.type", f"must be one of {', '.join(_TYPES)}")
    if reserve is not None and reserve < 0:
        raise invalid("answer_reserve", "must be a number of tokens")

    (effort_field, effort), (budget_field, budget) = _agreed(efforts), _agreed(budgets)
    on_field, on = _agreed({
        "enable_thinking": typed(body, "enable_thinking", bool),
        "reasoning.enabled": typed(reasoning, "enabled", bool, "reasoning."),
        "thinking.type": _TYPES.get(kind or ""),
        effort_field or "effort": None if effort is None else effort != "none",
        budget_field or "budget": True if budget and budget > 0 else None,
    })  # fmt: skip
    if budget == 0:  # a budget caps whatever else was asked for, down to nothing
        on_field, on = budget_field, False
    exclude = typed(reasoning, "exclude", bool, "reasoning.")
    _, shown = _agreed({
        "include_reasoning": typed(body, "include_reasoning", bool),
        "reasoning.exclude": None if exclude is None else not exclude,
    })  # fmt: skip
    unlimited = budget == _UNLIMITED
    return Wishes(on, effort, None if unlimited else budget, unlimited, reserve, shown is False, on_field, budget_field)


def _agreed(said: dict[str, T | None]) -> tuple[str | None, T | None]:
    given = [(name, value) for name, value in said.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise ApiError(400, "contradiction", f"`{name}` contradicts `{given[0][0]}`.", param=name)
    return given[0] if given else (None, None)
