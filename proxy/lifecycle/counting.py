"""Counts the tokens of the prompt that a request would give its model, without generating anything."""

from backends.model import ModelClient
from backends.requests import fitting
from backends.requests.first import chat_request
from middleware.errors import ApiError
from middleware.request.model import Request
from middleware.request.switching import switched
from proxy.caller import Caller
from proxy.lifecycle.memory import Memory
from proxy.lifecycle.routing import Routing
from proxy.service import Service
from proxy.telemetry.record import RequestRecord


async def count_prompt(service: Service, caller: Caller, request: Request, record: RequestRecord) -> int | None:
    """Returns the count, with any remembered thinking, or None if the engine does not tokenize chats."""
    routing = Routing(service, caller, request, record, request.model)
    try:
        model = await routing.choose()
        while model.profile.renders:
            try:
                return await _count_on(model, request, Memory(service, caller, request, record, None))
            except ApiError as error:
                model = await routing.instead_of(model, error)
        return None
    finally:
        routing.close()


async def _count_on(model: ModelClient, request: Request, memory: Memory) -> int:
    profile = model.profile
    request = await fitting.with_keep_variable(fitting.with_thinking_gathered(request, model), model)
    request = await fitting.with_messages_fitted(await memory.restore(request, model) or request, model)
    request = request.with_body(switched(request.body, request.controls, profile.switch, profile.efforts))
    return len(await model.prompt_ids(chat_request(request, profile, model.token_text)))
