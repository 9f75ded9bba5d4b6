"""Serves the list of models, and each model in it, in a shape that suits both OpenAI's and Anthropic's clients."""

import asyncio
from collections.abc import Coroutine
from datetime import UTC, datetime

from aiohttp import web

from backends.errors import NoSuchModel
from middleware.types import Json
from proxy.http import auth
from proxy.http.replies import json_response
from proxy.service import SERVICE
from proxy.telemetry.logs import RECORD

_PATIENCE = 3  # seconds


async def list_models(http: web.Request) -> web.Response:
    models = {name: model for name, model in (await _models(http)).items() if _is_allowed(http, name)}
    ends = {"first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
    return json_response({"object": "list", "data": list(models.values()), "has_more": False, **ends})


async def get_model(http: web.Request) -> web.Response:
    name, models = http.match_info["id"], await _models(http)
    if not _is_allowed(http, name if name in models else name.removesuffix("/")):
        raise NoSuchModel(name)
    if (alias := http.app[SERVICE].settings.alias_for(name)) and alias.model in models:
        return json_response(_renamed(models[alias.model], name))
    if (model := models.get(name) or models.get(name.removesuffix("/"))) is None:
        raise NoSuchModel(name)
    return json_response(model)


def _is_allowed(http: web.Request, name: str) -> bool:
    settings = http.app[SERVICE].settings
    caller, alias = auth.caller_of(http, settings), settings.alias_for(name)
    return caller.may_use(alias.model, name) if alias else caller.may_use(name, None)


async def _models(http: web.Request) -> dict[str, Json]:
    """Returns the models of all the backends that answer, each once, and then their aliases, by their ids."""
    service = http.app[SERVICE]
    caller, backends = auth.caller_of(http, service.settings), service.pool.backends
    service.pool.require_backend()
    if len(backends) == 1:
        http[RECORD].backend = backends[0].url
    backends = [backend for backend in backends if backend.healthy] or backends
    replies = await _replies([backend.model_cards(caller.headers_for(backend)) for backend in backends])
    lists = [reply for reply in replies if isinstance(reply, list)]
    if not lists:
        failures = (reply for reply in replies if isinstance(reply, BaseException))
        raise min(failures, key=lambda failure: getattr(failure, "status", 500))
    models: dict[str, Json] = {}
    for model in (model for listed in lists for model in listed):
        models.setdefault(str(model.get("id")), _with_anthropic_fields(model))
    listed = (alias for alias in service.settings.aliases if alias.model in models and not alias.is_glob)
    return models | {alias.name: _renamed(models[alias.model], alias.name) for alias in listed}


def _renamed(model: Json, name: str) -> Json:
    return {**model, "id": name, "display_name": name}


async def _replies(questions: list[Coroutine[None, None, list[Json]]]) -> list[list[Json] | BaseException]:
    """Returns each backend's list or error. A slow backend is waited for only while no other has given a list."""
    tasks = list(map(asyncio.create_task, questions))
    try:
        done, slow = await asyncio.wait(tasks, timeout=_PATIENCE)
        while slow and all(task.exception() for task in done):
            done, slow = await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        return [task.exception() or task.result() for task in tasks if task.done()]
    finally:
        for task in tasks:
            task.cancel()


def _with_anthropic_fields(model: Json) -> Json:
    created = model.get("created")
    moment = datetime.fromtimestamp(created if isinstance(created, int) and 0 <= created < 2**33 else 0, UTC)
    return {
        "type": "model",
        "display_name": model.get("id"),
        "created_at": moment.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": model.get("max_model_len"),
        **model,
    }
