"""Runs a resumable stream's exchange apart from any connection, either from its start or from another proxy's work."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from middleware.apis.base import Api
from middleware.errors import ApiError
from middleware.output.journal import Progress
from proxy.archive.keeping import keeping
from proxy.caller import Caller
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.resumable import Resumable
from proxy.resumable.recorder import Recorder
from proxy.resumable.stored import StoredRequest, progress_of, stream_name
from proxy.service import Service, shutting_down
from proxy.telemetry.logs import write_record
from proxy.telemetry.record import RequestRecord
from proxy.transport.client import ClientStream
from state.store import Unavailable


async def start(
    service: Service, caller: Caller, stored: StoredRequest, client: ClientStream, record: RequestRecord
) -> ApiError | None:
    """Serves a new stream, which goes on if its client leaves. Returns an error that the client has not been sent.

    If this is cancelled, the stream writes `record` to the log when it ends.
    """
    recorder = _new_recorder(service, caller, replace(stored, trace=record.span.as_parent()), client)
    task = service.spawn(_own(service, caller, stored, record, recorder, None))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        recorder.detach()
        _leave_running(service, caller, task, record)
        raise


async def start_in_background(service: Service, caller: Caller, stored: StoredRequest, record: RequestRecord) -> None:
    """Starts a stream that has no client, or raises an error if it cannot be stored. It logs `record` when it ends."""
    recorder = _new_recorder(service, caller, replace(stored, trace=record.span.as_parent()), None)
    task = service.spawn(_own(service, caller, stored, record, recorder, None))
    _leave_running(service, caller, task, record)
    task.add_done_callback(lambda _: recorder.tried_store.set())
    await recorder.tried_store.wait()
    if recorder.not_resumable == "too_large":
        raise ApiError(413, "body_too_large", "The request is too large to be stored as a stream.")
    if recorder.not_resumable == "scope_full":
        raise ApiError(
            503, "too_many_streams", "This API key's running streams leave no room for another (`scope_mb`)."
        )
    if not recorder.resumable:
        raise Unavailable


async def take_over(service: Service, caller: Caller, api: Api, name: str) -> None:
    """Claims a stream whose owner is gone, and goes on with it. This does nothing if another replica is quicker."""
    recorder, seal = Recorder(service, caller, api, name, None), await service.seals.for_scope(caller.scope)

    async def claim() -> bool:
        if (inheritance := await service.store.streams.claim(caller.scope, name, recorder.owner)) is None:
            return True
        recorder.inherit(inheritance)
        if (stored := StoredRequest.from_bytes(inheritance.request, seal)) is None:
            await recorder.release()
            return False
        stored, progress = stored.packed(service.budget.new_packer(), storable=False), progress_of(inheritance)
        task = service.spawn(_carry_on(service, caller, stored, recorder, progress))
        service.count_as_request(task, None)
        if caller.name:  # the stream was admitted once, so no limit refuses it now
            slot = service.slots.take_regardless(caller.name, caller.max_streams)
            task.add_done_callback(lambda _: slot.release())
        return True

    # Without the shield, a reader that leaves just now would strand the stream for another lease.
    if not await asyncio.shield(claim()):
        raise ApiError(503, "takeover_refused", "Another release began this stream, and this replica cannot finish it.")


def _new_recorder(service: Service, caller: Caller, stored: StoredRequest, client: ClientStream | None) -> Recorder:
    name = stream_name(stored.api, stored.options.reply_id)
    return Recorder(service, caller, stored.api, name, client, stored.to_bytes)


def _leave_running(
    service: Service, caller: Caller, task: asyncio.Task[ApiError | None], record: RequestRecord
) -> None:
    service.count_as_request(task, caller.slot)
    task.add_done_callback(lambda _: write_record(record, _level(record)))


def _level(record: RequestRecord) -> int:
    """Returns the log level for a stream that has ended with no client. Only a failed background response warns."""
    return logging.WARNING if record.status == 200 and record.error not in (None, "stream_cancelled") else logging.INFO


async def _carry_on(
    service: Service, caller: Caller, stored: StoredRequest, recorder: Recorder, progress: Progress
) -> None:
    record = RequestRecord(stored.request_id, "POST", stored.api.route, 200, model=stored.request.model, stream=True)
    record.session_id, record.served_model, record.taken_over = stored.session, progress.model, True
    record.caller, record.tenant = caller.name, caller.tenant
    record.alias = stored.options.preset.name if stored.options.preset else None
    record.span = service.tracer.begin(record.method, record.route, stored.trace)
    try:
        await _own(service, caller.in_session(stored.session), stored, record, recorder, progress)
    finally:
        write_record(record, logging.INFO)


async def _own(
    service: Service,
    caller: Caller,
    stored: StoredRequest,
    record: RequestRecord,
    recorder: Recorder,
    inherited: Progress | None,
) -> ApiError | None:
    """Generates and records a stream until it ends or this proxy must leave. Returns an error that was not stored."""
    resumable = Resumable(recorder.name, recorder.owner, inherited, stored.background)
    outlet = keeping(recorder, service.store, caller, stored.request)
    exchange = Exchange(service, caller, stored.api, stored.request, outlet, record, resumable)

    async def generate() -> ApiError | None:
        try:
            return await exchange.serve()
        finally:
            recorder.end()

    generating = asyncio.create_task(generate())
    recording = asyncio.create_task(recorder.run(exchange.take_progress, needs_reader=not stored.background))
    leaving = asyncio.create_task(service.leaving.wait())
    try:
        await asyncio.wait([recording, leaving], return_when=asyncio.FIRST_COMPLETED)
        error = recording.result() if recording.done() else shutting_down()
    finally:
        # Releasing a stream whose end is on its way to the store would open it again.
        if releasing := recorder.resumable and not (recording.done() or recorder.ended):
            exchange.leave_to_another_proxy()
        for task in (recording, leaving, generating):
            task.cancel()
    unsent = None
    with contextlib.suppress(asyncio.CancelledError):
        unsent = await generating
    if releasing:
        record.forget_usage()  # the proxy that takes over counts the whole reply
        await recorder.release()
    record.status, record.not_resumable = record.status or 200, recorder.not_resumable
    if error:
        record.error = error.code
    return error or unsent
