"""Which backend serves one request, and which takes over when that one fails."""

import asyncio

from backends.backend import Backend
from backends.errors import BackendFailed, ConnectionLost, NotDelivered, Unreachable
from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.request.model import Request, text_of
from proxy.caller import Caller
from proxy.cycles import drop_frames
from proxy.service import Service
from proxy.telemetry.logs import Record, log

_AFFINITY = 4096


def affinity_of(caller: Caller, messages: object) -> bytes:
    """What a conversation's turns have in common. A relayed request's `messages` have not been checked."""
    listed = messages if isinstance(messages, list) else ()
    first = next((message for message in listed if isinstance(message, dict) and message.get("role") == "user"), {})
    return (caller.session or text_of(first)[:_AFFINITY]).encode()


class Routing:
    def __init__(self, service: Service, caller: Caller, request: Request, record: Record) -> None:
        self._service = service
        self._caller = caller
        self._record = record
        self._model = request.model or record.served_model  # after a takeover, our default may be another
        self._affinity = affinity_of(caller, request.messages)
        self._retries = service.settings.retries
        self._failed: list[Backend] = []
        self._backend: Backend | None = None
        self._link: ModelClient | None = None
        self._lock = asyncio.Lock()

    @property
    def has_spare(self) -> bool:
        return any(backend is not self._backend for backend in self._service.pool.backends)

    async def link(self) -> ModelClient:
        pool, failure = self._service.pool, None
        while True:
            try:
                backend = await pool.choose(self._model, self._affinity, self._caller.credential, self._failed)
            except ApiError as error:
                raise (failure or error) from None
            self._use(backend)
            try:
                profile = await backend.profile(self._model, self._caller.credential)
            except BackendFailed as error:
                failure = error
                self._give_up_on(backend, error)
                continue
            self._model = self._model or profile.model
            self._record.format = profile.format_name
            self._link = ModelClient(backend, profile, self._caller.headers_for(backend))
            return self._link

    async def instead_of(self, link: ModelClient, error: ApiError) -> ModelClient:
        """Raises `error` if no other backend may be tried. A request's choices all move together."""
        async with self._lock:
            if self._link is not None and self._link is not link:
                return self._link
            if not isinstance(error, BackendFailed) or link.backend in self._failed:
                raise error
            self._give_up_on(link.backend, error)
            if not isinstance(error, NotDelivered):
                pool = self._service.pool
                if not (self._retries and pool.has_other(self._model, self._failed) and pool.may_retry()):
                    raise error
                self._retries -= 1
            try:
                successor = await self.link()
            except ApiError:
                raise error from None
            self._record.failovers = (self._record.failovers or 0) + 1
            moved = {"backend": link.backend.url, "successor": successor.backend.url}
            log.warning("failover", request_id=self._record.request_id, error=error.code, **moved)
            return successor

    def close(self) -> None:
        if self._backend:
            self._backend.load -= 1
            self._backend = None
            self._service.pool.note_ended()

    def _use(self, backend: Backend) -> None:
        if self._backend:
            self._backend.load -= 1
        backend.load += 1
        self._backend, self._record.backend = backend, backend.url

    def _give_up_on(self, backend: Backend, error: ApiError) -> None:
        drop_frames(error)
        self._failed.append(backend)
        if isinstance(error, Unreachable | ConnectionLost):
            backend.set_health(False)
