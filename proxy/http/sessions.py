"""Handles GET and DELETE on `/v1/sessions/{id}`."""

from aiohttp import web

from middleware.errors import ApiError
from proxy.caller import Caller, session_name
from proxy.http import auth
from proxy.http.replies import json_response
from proxy.service import SERVICE


async def get_session(request: web.Request) -> web.Response:
    """Replies with a session's totals and running requests, after this worker has stored its latest reports."""
    service, name = request.app[SERVICE], request.match_info["id"]
    caller = await _reader(request)
    await service.reporter.flush(caller.scope, live=True)
    session = await service.store.session(caller.scope, session_name(name))
    if session is None:
        raise _not_found()
    return json_response({"id": name, "object": "session", "usage": session.usage, "streams": session.streams})


async def delete_session(request: web.Request) -> web.Response:
    """Erases a session and all that it stored, after this worker has stored its latest reports."""
    service, name = request.app[SERVICE], request.match_info["id"]
    caller = await _reader(request)
    await service.reporter.flush(caller.scope, live=True)
    if not await service.store.erase(caller.scope, session_name(name)):
        raise _not_found()
    return json_response({"id": name, "object": "session", "deleted": True})


async def _reader(request: web.Request) -> Caller:
    """Returns the caller, or raises an error if they may not use the session routes."""
    service = request.app[SERVICE]
    caller = auth.caller_of(request, service.settings)
    if caller.anonymous and not service.settings.anonymous_sessions:
        message = "Reading or deleting a session needs an API key, unless the proxy has `anonymous_sessions`."
        raise ApiError(404, "not_found", message)
    await auth.confirm_key(request, service)
    return caller


def _not_found() -> ApiError:
    return ApiError(404, "session_not_found", "There is no such session for this API key.")
