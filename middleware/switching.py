"""Puts a caller's wishes into the terms of one model's own switch."""

from middleware.controls import Wishes
from middleware.events import Json
from middleware.switches import EFFORT, Switch


def switched(body: Json, wishes: Wishes, switch: Switch | None) -> Json:
    """The request in the terms of the model's own switch. The caller's own `chat_template_kwargs` win."""
    effort = wishes.effort if wishes.on else None
    if switch and switch.given(body) is not None:
        # The engines would set other template variables from an effort, and those could win.
        return {**body, EFFORT: effort} if effort and switch.given(body) and switch.name != EFFORT else body
    if switch and switch.name == EFFORT and wishes.on:
        if effort is None and switch.off is None:
            return body
        level = switch.nearest(effort) if effort else switch.on
        return {**switch.put(body, level), EFFORT: level}
    if switch and wishes.on is not None and (wishes.on or switch.off is not None):
        body = switch.set(body, wishes.on)
    return {**body, EFFORT: effort} if effort else body
