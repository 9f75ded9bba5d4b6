"""Runs a resumable stream's generation apart from any connection: from its start, or from another proxy's work."""

import asyncio
import contextlib
import logging
import secrets

import orjson
from aiohttp import web

from middleware.apis.chat.encode import DONE, frame
from middleware.errors import ApiError
from middleware.request.model import Request, parse
from middleware.types import Json
from proxy.caller import Caller
from proxy.http.responses import json_response
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.reply import StreamedReply
from proxy.resumable.recorder import Recorder
from proxy.service import Service, shutting_down
from proxy.telemetry.logs import Record
from proxy.transport.client import ClientStream
from state.store import FORMAT
from state.streams import Inheritance


async def start(
    http: web.Request, service: Service, caller: Caller, body: Json, request: Request, record: Record
) -> web.StreamResponse:
    client, view = ClientStream(http), request.view
    recorder = Recorder(service, caller, secrets.token_hex(16), client)
    options = {"field": view.field, "exact_text": view.exact_text, "always_usage": view.usage}
    stored = {"v": FORMAT, "body": body, "options": options, "session": caller.session, "request_id": record.request_id}
    recorder.describe(stored)
    task = service.spawn(_own(service, caller, request, record, recorder, None))
    try:
        error = await asyncio.shield(task)
    except asyncio.CancelledError:
        recorder.detach()
        record.deferred = True  # the generation goes on, and logs the request when it ends
        task.add_done_callback(lambda _: record.write(logging.INFO))
        raise
    if error and not client.writes:
        return json_response(error.body(), error.status)
    if error:
        client.send(frame(error.body()) + DONE)
    await client.drain()
    return client.response


async def take_over(service: Service, caller: Caller, name: str) -> None:
    """Does nothing if another replica is quicker."""
    recorder = Recorder(service, caller, name, None)

    async def claim() -> None:
        if inheritance := await service.store.streams.claim(caller.scope, name, recorder.owner):
            recorder.inherit(inheritance)
            service.spawn(_carry_on(service, caller, recorder, inheritance))

    await asyncio.shield(claim())  # or a reader that leaves just now would strand the stream for another lease


async def _carry_on(service: Service, caller: Caller, recorder: Recorder, inheritance: Inheritance) -> None:
    stored = orjson.loads(inheritance.request)
    request = parse(stored["body"], **stored["options"])
    record = Record(stored["request_id"], "POST", "/v1/chat/completions", 200, model=request.model, stream=True)
    record.session_id, record.taken_over = stored["session"], True
    checkpoint = orjson.loads(inheritance.checkpoint)
    record.served_model = checkpoint.get("model")
    entries = [entry for journal in inheritance.journals for entry in orjson.loads(journal)]
    try:
        await _own(service, caller.in_session(stored["session"]), request, record, recorder, (checkpoint, entries))
    finally:
        record.write(logging.INFO)


async def _own(
    service: Service,
    caller: Caller,
    request: Request,
    record: Record,
    recorder: Recorder,
    earlier: tuple[Json, list[Json]] | None,
) -> ApiError | None:
    """Returns an error that the stored events do not hold."""
    reply = StreamedReply(request, record.request_id, recorder, journal=recorder.journal, replaying=bool(earlier))
    exchange = Exchange(service, caller, request, reply, record, earlier)
    exchange.memory.id, exchange.memory.owner = recorder.name, recorder.owner
    recorder.checkpoint = lambda: {**exchange.checkpoint(), "model": record.served_model}
    recorder.collect = reply.flush

    async def generate() -> ApiError | None:
        try:
            return await exchange.serve()
        finally:
            recorder.end()

    generating, recording = asyncio.create_task(generate()), asyncio.create_task(recorder.run())
    leaving = asyncio.create_task(service.leaving.wait())
    try:
        await asyncio.wait([recording, leaving], return_when=asyncio.FIRST_COMPLETED)
        error = recording.result() if recording.done() else shutting_down()
    finally:
        # Handing over a stream whose end is on its way to the store would open it again.
        exchange.memory.handed_over = recorder.resumable and not (recording.done() or recorder.ended)
        for task in (recording, leaving, generating):
            task.cancel()
    unsent = None
    with contextlib.suppress(asyncio.CancelledError):
        unsent = await generating
    if exchange.memory.handed_over:
        await recorder.hand_over()
    recorder.let_go()
    record.status, record.error = record.status or 200, error.code if error else record.error
    return error or unsent
