"""Works out who is calling, whether they may, and which of their headers an engine sees."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import replace

import orjson
from aiohttp import web

from backends.backend import Backend
from middleware.apis.messages import MESSAGES
from middleware.errors import ApiError, invalid
from proxy.caller import Caller
from proxy.config.callers import NamedCaller, holder_of
from proxy.config.settings import Settings
from proxy.http.replies import API
from proxy.service import Service
from proxy.telemetry.logs import RECORD
from state.slots import Slot

SLOT = web.RequestKey("slot", Slot)
_NAMED = web.RequestKey("named_caller", NamedCaller)
_CHECKED = web.RequestKey("key_checked", bool)
_CREDENTIALS = ("Authorization", "X-Api-Key")
_FORWARDED = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")
_MAX_NAME = 256
_SECOND_CHECK_SECONDS = 1  # how long the engines get to refuse a key that the proxy has accepted


def check_caller(request: web.Request, settings: Settings) -> NamedCaller | None:
    """Returns the request's entry in `callers`, if any. Raises a 401 error if the proxy has keys and it has none.

    The result is kept with the request, so that a reload cannot change who it is from.
    """
    key, record = _key_of(request), request[RECORD]
    named = holder_of(settings.callers, key) if settings.callers else None
    if settings.has_keys and not named:
        _require(key, settings.api_key)
    request[_CHECKED] = settings.has_keys
    if named:
        request[_NAMED], record.caller = named, named.name
    record.tenant = _name(request, settings.tenant_header) if settings.tenant_header else None
    return named


def check_scraper(request: web.Request, settings: Settings) -> None:
    """Raises a 401 error if `/metrics` has keys and the request has none of them."""
    if settings.metrics_key:
        _require(_key_of(request), settings.metrics_key)


def _require(given: str, keys: Sequence[str]) -> None:
    if not sum(hmac.compare_digest(given.encode(errors="surrogateescape"), key.encode()) for key in keys):
        raise ApiError(401, "invalid_api_key", "The API key is missing or wrong.", kind="authentication_error")


def caller_of(request: web.Request, settings: Settings) -> Caller:
    """Returns the caller of a request. The request must have passed `check_caller`."""
    credential = _ascii_headers(request, _CREDENTIALS)
    forwarded = _ascii_headers(request, (*_FORWARDED, *settings.forward_header))
    forwarded["X-Request-Id"] = request[RECORD].request_id
    key = _key_of(request) or credential.get("Authorization", "").removeprefix("Bearer")
    # Anthropic's clients send their key only in `X-Api-Key`, and the engines' chat route wants a bearer token.
    if key and "Authorization" not in credential and (request[API] is MESSAGES or "anthropic-version" in forwarded):
        credential["Authorization"] = f"Bearer {key}"
    tenant = _name(request, settings.tenant_header) if settings.tenant_header else None
    named = request.get(_NAMED)
    owner = ["thinkproxy caller", named.name] if named else ["thinkproxy scope", key]  # a name outlasts its keys
    scope = hashlib.sha256(orjson.dumps([*owner, tenant])).hexdigest()[:32]
    caller = Caller(
        scope, not key, request[_CHECKED], _name(request, "X-Session-Id"), credential, forwarded, tenant=tenant
    )
    if named is None:
        return caller
    return replace(
        caller,
        name=named.name,
        max_streams=named.max_streams,
        max_budget=named.max_budget,
        models=named.models,
        slot=request.get(SLOT),
    )


def in_conversation(caller: Caller, ids: Sequence[object]) -> Caller:
    """Returns the caller in the session that the first usable id names, unless the caller has named one itself."""
    usable = (each for each in ids if isinstance(each, str) and each and _is_name(each))
    return caller if caller.session or not ids else caller.in_session(next(usable, None))


async def confirm_key(request: web.Request, service: Service) -> None:
    """Raises an error unless the caller's key would get a generation, which it must to read stored state.

    The proxy's own check is enough if it has a key for a backend, or if no backend answers. Otherwise a backend must
    accept the caller's key.
    """
    caller, backends = caller_of(request, service.settings), service.pool.backends
    if not caller.checked:
        if error := await engines_refusal(backends, caller):
            raise error
    elif not any(backend.credential for backend in backends):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECOND_CHECK_SECONDS):
                error = await engines_refusal([backend for backend in backends if backend.healthy], caller)
            if error and error.status in (401, 403):
                raise error


async def engines_refusal(backends: Sequence[Backend], caller: Caller) -> ApiError | None:
    """Returns None if any of the backends would serve the caller, and otherwise the error to give the caller."""
    failure = ApiError(503, "not_ready", "No backend answers.")
    # All backends are asked at once, since waiting for one that hangs would hold up a stream's takeover.
    asked = [asyncio.create_task(_refusal(backend, caller)) for backend in backends]
    try:
        for reply in asyncio.as_completed(asked):
            if (error := await reply) is None:
                return None
            failure = error if error.status in (401, 403) else failure
    finally:
        for task in asked:
            task.cancel()
    return failure


async def _refusal(backend: Backend, caller: Caller) -> ApiError | None:
    """Returns the error that a backend gives to a request of the caller's, or None if it accepts the key."""
    try:
        await backend.client.ask("/v1/models", None, caller.headers_for(backend))
    except ApiError as error:
        return error
    return None


def _key_of(request: web.Request) -> str:
    """Returns the request's key, or an empty string. A bearer token wins over `X-Api-Key`, as on the engines."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else request.headers.get("X-Api-Key", "")


def _ascii_headers(request: web.Request, names: tuple[str, ...]) -> dict[str, str]:
    """Returns those of the named headers that the request has, and refuses any that is not printable ASCII."""
    headers = {name: request.headers[name] for name in names if name in request.headers}
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise invalid(name, "must be printable ASCII")
    return headers


def _name(request: web.Request, header: str) -> str | None:
    """Returns the session's or tenant's name in a header, or None if it is missing or empty."""
    value = request.headers.get(header, "")
    if not _is_name(value):
        raise invalid(header, f"must be at most {_MAX_NAME} printable characters of UTF-8")
    return value or None


def _is_name(text: str) -> bool:
    return len(text) <= _MAX_NAME and text.isprintable()
