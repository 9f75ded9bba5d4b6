"""Lays a client's request between the defaults and the overrides of the alias that it names."""

from dataclasses import dataclass, replace
from typing import Self

from middleware.request.controls import Controls, Wishes, controls_from, wishes_of
from middleware.request.switches import SWITCH_VARIABLES
from middleware.types import Json

THINKING = frozenset({"on", "effort", "budget"})  # each of these controls can turn the thinking on or off
_LIMITS = ("max_tokens", "max_completion_tokens")
_MERGED_OBJECTS = ("chat_template_kwargs", "logit_bias")


@dataclass(frozen=True, slots=True)
class Preset:
    """Holds the model that an alias stands for, and its Chat fields."""

    model: str
    defaults: Json
    overrides: Json
    answered: frozenset[str] = frozenset()  # the client has set these controls in a way that only its API knows

    def with_answered(self, controls: frozenset[str]) -> Self:
        return replace(self, answered=self.answered | controls)

    def fields_for(self, given: Json) -> Json:
        """Returns the fields of the request that the model gets. Its controls come from `controls_for` instead."""
        given = {name: value for name, value in given.items() if value is not None or name not in self.defaults}
        variables = given.get("chat_template_kwargs")
        if isinstance(variables, dict) and not THINKING.isdisjoint(wishes_of(self.overrides)):
            # The template's own switch would win over the override.
            given["chat_template_kwargs"] = {k: v for k, v in variables.items() if k not in SWITCH_VARIABLES}
        return {**_fields_over(self.overrides, _fields_over(given, self.defaults)), "model": self.model}

    def controls_for(self, given: Json) -> Controls:
        """Returns the request's controls. They are compared by meaning, since each has many spellings."""
        defaults = {name: wish for name, wish in wishes_of(self.defaults).items() if name not in self.answered}
        demanded = _wishes_over(wishes_of(self.overrides), wishes_of(given))
        controls = controls_from(_wishes_over(demanded, defaults))
        # A control is refused where it cannot apply only if a field asked for it. A default is skipped there.
        fields = {field for wish in demanded.values() for field in wish}
        return replace(
            controls,
            on_field=controls.on_field if controls.on_field in fields else None,
            budget_field=controls.budget_field if controls.budget_field in fields else None,
        )


def _fields_over(upper: Json, lower: Json) -> Json:
    if any(upper.get(name) is not None for name in _LIMITS):
        lower = {name: value for name, value in lower.items() if name not in _LIMITS}
    both = (name for name in _MERGED_OBJECTS if isinstance(upper.get(name), dict) and isinstance(lower.get(name), dict))
    return {**lower, **upper, **{name: {**lower[name], **upper[name]} for name in both}}


def _wishes_over(upper: Wishes, lower: Wishes) -> Wishes:
    """Returns the `upper` wishes, with those of the `lower` that neither repeat nor contradict them."""
    on = controls_from(upper).on
    if on is not None and controls_from(lower).on is (not on):
        lower = {name: wish for name, wish in lower.items() if name not in THINKING}
    return {**lower, **upper}
