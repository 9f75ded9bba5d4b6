"""Gives a client the ids that it asked for in SGLang's ways, which come only at the end of a reply."""

from backends.dialects.base import Dialect
from backends.model import ModelClient
from middleware.events import EngineFields, Event, StepEnd, Tokens
from middleware.output.output import Output
from middleware.types import Json


async def final_id_events(output: Output, first: Dialect, model: ModelClient) -> list[Event]:
    """Returns the events for those ids, if the client asked for any.

    They take the shape of the `first` backend's dialect, with which the reply began. `model` is on the backend that
    finished the reply, which is the one that can still be asked.
    """
    request = output.plan.request
    ids_field = first.final_ids_field if request.view.ids else None
    in_extension = request.body.get("return_output_ids_in_sglext")
    if not (ids_field or in_extension or request.body.get("return_prompt_token_ids")):
        return []
    choices = [choice for _, choice in sorted(output.choices.items())]
    visible = await model.resolve(lambda: [choice.visible_ids(model.profile.table) for choice in choices])
    events: list[Event] = [EngineFields({"sglext": {"output_ids": visible}})] if in_extension else []
    prompt = output.prompts.get(model.profile.fingerprint) if output.plan.may_cut and not request.stream else None
    for choice, ids in zip(choices, visible, strict=True):
        fields: Json = {ids_field: ids} if ids_field else {}
        if prompt:
            fields["prompt_token_ids"] = list(prompt)
        if ids_field and not choice.view.ids:  # its chunks have had none
            events.append(Tokens(choice.index, ids, []))
        events.append(StepEnd(choice.index, fields))
    return events
