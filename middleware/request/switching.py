"""Translates a request's controls into the switch and the effort levels of one model."""

from middleware.request.controls import Controls
from middleware.request.switches import EFFORT, EFFORTS, Efforts, Switch, variables_of
from middleware.types import Json


def switched(body: Json, controls: Controls, switch: Switch | None, efforts: Efforts) -> Json:
    """Returns the request with the model's switch and effort set. The caller's own `chat_template_kwargs` win."""
    effort = controls.effort if controls.on and EFFORT not in variables_of(body) else None
    if switch and (given := switch.given(body)) is not None:
        # The engines turn thinking on for any effort, which would overrule a caller who has turned it off.
        return efforts.set(body, effort) if effort and given else body
    if switch and switch.off is not None and (on := switch.implied if controls.on is None else controls.on) is not None:
        if on and switch.name == EFFORT and efforts.levels:
            effort = effort or switch.on
        else:
            body = switch.set(body, on)
    return efforts.set(body, effort) if effort else body


def effort_of(body: Json, controls: Controls) -> str | None:
    """Returns the level that a switched request gives the model, or else the one that its caller asked for.

    Only a known level is returned, since a template's variable may hold any text.
    """
    asked = "none" if controls.on is False else controls.effort
    return next(
        (level for level in (variables_of(body).get(EFFORT), body.get(EFFORT), asked) if level in EFFORTS), None
    )
