"""Lays a client's request between the defaults and the overrides of the alias that it names."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from middleware.request.controls import Controls, Wishes, controls_from, wishes_of
from middleware.request.switches import EFFORT, KNOWN, SWITCH_VARIABLES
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
    name: str | None = None  # the alias's name or glob, for the log
    answered: frozenset[str] = frozenset()  # the client has set these controls in a way that only its API knows

    def with_answered(self, controls: frozenset[str]) -> Self:
        return replace(self, answered=self.answered | controls)

    def fields_for(self, given: Json) -> Json:
        """Returns the fields of the request that the model gets. Its controls come from `controls_for` instead."""
        given = {name: value for name, value in given.items() if value is not None or name not in self.defaults}
        # A template's own switch wins over any control, so one from a lower layer must be taken out.
        if not THINKING.isdisjoint(wishes_of(self.overrides)):
            given = _without_variables(given, SWITCH_VARIABLES)
        demanded = controls_from(self._demanded(given))
        on = False if demanded.on is None and "on" in self.answered else demanded.on
        outranked = {name for name, is_on in _switches_in(self.defaults).items() if on not in (None, is_on)}
        if demanded.effort or "effort" in self.answered:
            outranked.add(EFFORT)
        defaults = _without_variables(self.defaults, outranked)
        return {**_fields_over(self.overrides, _fields_over(given, defaults)), "model": self.model}

    def controls_for(self, given: Json) -> Controls:
        """Returns the request's controls. They are compared by meaning, since each has many spellings."""
        defaults = {name: wish for name, wish in wishes_of(self.defaults).items() if name not in self.answered}
        if any(_switches_in(given).values()) and THINKING.isdisjoint(wishes_of(self.overrides)):
            defaults = _agreeing(defaults, on=True)
        demanded = self._demanded(given)
        controls = controls_from(_wishes_over(demanded, defaults))
        # A control is refused where it cannot apply only if a field asked for it. A default is skipped there.
        fields = {field for wish in demanded.values() for field in wish}
        return replace(
            controls,
            on_field=controls.on_field if controls.on_field in fields else None,
            budget_field=controls.budget_field if controls.budget_field in fields else None,
            by_default=frozenset(defaults.keys() - demanded.keys()),
        )

    def _demanded(self, given: Json) -> Wishes:
        """Returns the wishes of the overrides, and those of the client that the overrides leave standing."""
        wishes = wishes_of(given)
        for on in _switches_in(self.overrides).values():
            wishes = _agreeing(wishes, on=on)
        return _wishes_over(wishes_of(self.overrides), wishes)


def _switches_in(fields: Json) -> dict[str, bool]:
    """Returns each known switch among the fields' template variables, and whether it turns thinking on."""
    variables = fields.get("chat_template_kwargs")
    return {
        name: all(value != switch.off for switch in KNOWN if switch.name == name)
        for name, value in (variables.items() if isinstance(variables, dict) else ())
        if name in SWITCH_VARIABLES and value is not None
    }


def _without_variables(fields: Json, names: Collection[str]) -> Json:
    if not isinstance(variables := fields.get("chat_template_kwargs"), dict):
        return fields
    return {**fields, "chat_template_kwargs": {name: value for name, value in variables.items() if name not in names}}


def _fields_over(upper: Json, lower: Json) -> Json:
    if any(upper.get(name) is not None for name in _LIMITS):
        lower = {name: value for name, value in lower.items() if name not in _LIMITS}
    both = (name for name in _MERGED_OBJECTS if isinstance(upper.get(name), dict) and isinstance(lower.get(name), dict))
    return {**lower, **upper, **{name: {**lower[name], **upper[name]} for name in both}}


def _wishes_over(upper: Wishes, lower: Wishes) -> Wishes:
    """Returns the `upper` wishes, with those of the `lower` that neither repeat nor contradict them."""
    return {**_agreeing(lower, on=controls_from(upper).on), **upper}


def _agreeing(wishes: Wishes, *, on: bool | None) -> Wishes:
    """Returns the wishes, without those about the thinking if they would switch it the other way."""
    if on is not None and controls_from(wishes).on is (not on):
        return {name: wish for name, wish in wishes.items() if name not in THINKING}
    return wishes
