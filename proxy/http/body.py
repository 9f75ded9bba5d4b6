"""Reads a client's request body within the limits, and checks it."""

import asyncio
import codecs
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from backends.dialects.guarded import is_guarded
from middleware.errors import ApiError
from middleware.packed import count_commas, count_containers, parsed_size
from middleware.request.coercion import coerced
from middleware.types import Json
from proxy.budget import PER_STREAM, Hold
from proxy.config.settings import Settings
from proxy.http.loose_json import as_json
from proxy.service import SERVICE, Service

MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # a value can be two bytes of JSON, and take thirty times as much once it is parsed
UPLOADS = 4  # how many bodies of the largest size may be arriving at once
_LARGE = 1 << 20
_MAX_LOOSE = 8 << 20  # rewriting a larger body as valid JSON would hold up other streams for too long
_FEW_BYTES = 16 << 10  # so little is counted only once it has all arrived
_COPIES = 3  # while a body is decoded it is held as it came, in the parser's buffer, and packed
_ORJSON_DEPTH = 254  # the deepest nesting that orjson encodes


class Received(NamedTuple):
    """Holds a request's body twice: as bytes that can be relayed, and parsed."""

    raw: bytes
    body: Json
    size: int  # an estimate of the bytes that `body` takes
    hold: Hold  # this counts the request against the memory budget


@contextlib.asynccontextmanager
async def json_body(http: web.Request) -> AsyncIterator[Received]:
    """Gives the request's body to a `with` block, which should be short and keep no large parsed value afterwards.

    A parsed body takes several times its size, so only one large body is in such a block at a time.
    """
    service = http.app[SERVICE]
    with Hold(service.budget) as hold:
        raw = (await _receive(http, service, hold)).removeprefix(codecs.BOM_UTF8)
        async with service.budget.parsing if len(raw) > _LARGE else contextlib.nullcontext():
            containers = count_containers(raw)
            if (values := containers + count_commas(raw)) > MAX_VALUES:
                message = f"The request body has more than {MAX_VALUES:,} commas and brackets."
                raise ApiError(413, "body_too_complex", message)
            size = parsed_size(raw, values)
            hold.resize(PER_STREAM + _COPIES * len(raw) + size)
            yield Received(*await _checked(raw, containers, service.settings), size, hold)


async def _checked(raw: bytes, containers: int, settings: Settings) -> tuple[bytes, Json]:
    """Parses a body. One that cannot be checked for guarded fields is refused, so none reaches an engine unchecked."""
    await _give_way(raw)
    try:
        raw, body = _parsed(raw)
    except orjson.JSONDecodeError as error:
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON: {error}.") from None
    await _give_way(raw)
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The request body must be a JSON object.")
    if containers > MAX_DEPTH and _too_deep(body):
        raise ApiError(400, "body_too_deep", f"The request body is nested more than {MAX_DEPTH} levels deep.")
    await _give_way(raw)
    guarded = [name for name in body if is_guarded(name) and name not in settings.allow_field]
    for name in guarded:
        # A field that asks for nothing is still removed: SGLang can rank a priority of 0 above a request that has none.
        if not _asks_for_nothing(name, body.pop(name)):
            message = f"`{name}` is refused here. The proxy's operator can allow it with `--allow-field`."
            raise ApiError(400, "field_not_allowed", message, param=name)
    return orjson.dumps(body) if guarded else raw, body


def _parsed(raw: bytes) -> tuple[bytes, Any]:
    """Returns a body as valid JSON, and parsed."""
    try:
        return raw, orjson.loads(raw)
    except orjson.JSONDecodeError:
        if len(raw) > _MAX_LOOSE:
            raise
    raw = as_json(raw)
    return raw, orjson.loads(raw)


def _asks_for_nothing(name: str, value: object) -> bool:
    """Whether a guarded field holds only its default, as it does from clients that send every field they know."""
    return value in (None, "", [], {}) or (name == "priority" and coerced(value, int) == 0)


async def _give_way(raw: bytes) -> None:
    """Lets other streams run if the body is large, since each pass over such a body takes milliseconds."""
    if len(raw) > _LARGE:
        # This needs a real timer. After `sleep(0)` the loop may run this task again before it polls the sockets.
        await asyncio.sleep(0.001)


async def _receive(http: web.Request, service: Service, hold: Hold) -> bytes:
    """Returns the body's bytes, within the limits on its size, its time, all that is arriving, and memory."""
    settings, parts, size = service.settings, [], 0
    limit = settings.max_body_mb << 20
    if (http.content_length or 0) > limit:
        raise _too_large(settings)
    if (announced := http.content_length or 0) > _LARGE:
        # A body that cannot fit is refused before it arrives. But only bytes that have arrived take room from others.
        service.budget.check(PER_STREAM + _COPIES * announced)
    try:
        async with asyncio.timeout(None if http.content.is_eof() else settings.upload_timeout):
            while part := await http.content.readany():
                parts.append(part)
                size += len(part)
                service.arriving += len(part)
                if size > limit:
                    raise _too_large(settings)
                # Small requests still get through while large ones fill the allowance.
                if service.arriving > UPLOADS * limit and size > limit >> 8:
                    message = (
                        f"Too many large requests are arriving at once ({UPLOADS} times `max_body_mb`). Try again."
                    )
                    raise ApiError(503, "too_many_uploads", message)
                if size > _FEW_BYTES:
                    hold.resize(PER_STREAM + size)
    except TimeoutError:
        message = f"The request body took more than {settings.upload_timeout:g} s to arrive (`upload_timeout`)."
        raise ApiError(408, "upload_timeout", message) from None
    except web.RequestPayloadError:
        raise ApiError(400, "invalid_body", "The request body does not match its encoding.") from None
    finally:
        service.arriving -= size
    return b"".join(parts)


def _too_large(settings: Settings) -> ApiError:
    return ApiError(413, "body_too_large", f"The request body is over {settings.max_body_mb} MiB (`max_body_mb`).")


def _too_deep(body: Json) -> bool:
    """Whether the body is nested more than `MAX_DEPTH` levels deep.

    orjson's encoder has a depth limit of its own, and meets it far faster than a walk in Python would. So the body is
    wrapped in enough lists to make that limit equal to ours.
    """
    wrapped: object = body
    for _ in range(_ORJSON_DEPTH - MAX_DEPTH):
        wrapped = [wrapped]
    try:
        orjson.dumps(wrapped)
    except orjson.JSONEncodeError:
        return True
    return False
