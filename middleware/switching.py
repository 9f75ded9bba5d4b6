"""Puts a caller's wishes into the terms of one model's own switch."""

from middleware.controls import Wishes
from middleware.events import Json
from middleware.switches import EFFORT, Efforts, Switch, variables_of


def switched(body: Json, wishes: Wishes, switch: Switch | None, efforts: Efforts) -> Json:
    """Returns the request with the model's switch and effort set. The caller's own `chat_template_kwargs` win."""
    effort = wishes.effort if wishes.on and EFFORT not in variables_of(body) else None
    if switch and (given := switch.given(body)) is not None:
        # The engines turn thinking on for any effort, which would overrule a caller who has turned it off.
        return efforts.set(body, effort) if effort and given else body
    if switch and switch.off is not None and (on := switch.implied if wishes.on is None else wishes.on) is not None:
        if on and switch.name == EFFORT and efforts.levels:
            effort = effort or switch.on
        else:
            body = switch.set(body, on)
    return efforts.set(body, effort) if effort else body
