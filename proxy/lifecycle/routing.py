"""Decides which backend serves one request, and which takes its place when that one fails."""

import asyncio

from backends.backend import Backend
from backends.errors import BackendFailed, ConnectionLost, NotDelivered, Unreachable
from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.request.model import Request, text_of
from proxy.caller import Caller
from proxy.cycles import drop_frames
from proxy.service import Service
from proxy.telemetry.logs import log
from proxy.telemetry.record import RequestRecord

_AFFINITY = 4096


def affinity_of(caller: Caller, messages: object) -> bytes:
    """Returns bytes that all the turns of a conversation share. A relayed request's `messages` may be anything."""
    listed = messages if isinstance(messages, list) else ()
    first = next((message for message in listed if isinstance(message, dict) and message.get("role") == "user"), {})
    return (caller.session or text_of(first)[:_AFFINITY]).encode()


class Routing:
    """Holds one request's backend, those that have failed it, and the retries that it has left."""

    def __init__(
        self, service: Service, caller: Caller, request: Request, record: RequestRecord, model: str | None
    ) -> None:
        """`model` names the model, and None leaves the choice to the pool."""
        self._service = service
        self._caller = caller
        self._record = record
        self._name = model
        self._affinity = affinity_of(caller, request.messages)
        self._retries = service.settings.retries
        self._failed: list[Backend] = []
        self._backend: Backend | None = None
        self._current: ModelClient | None = None
        self._lock = asyncio.Lock()

    @property
    def model(self) -> ModelClient:
        """The model on the backend that was chosen last."""
        assert self._current is not None
        return self._current

    @property
    def served_model(self) -> str | None:
        """The model's name as its engine lists it, once a backend has been chosen."""
        return self._current.profile.model if self._current else None

    @property
    def has_spare(self) -> bool:
        """Whether another backend may be able to serve the same model."""
        pool, tried = self._service.pool, [self.model.backend, *self._failed]
        return len(pool.backends) > 1 and pool.has_other(self._name, tried)

    async def choose(self) -> ModelClient:
        """Returns the model on the best backend that has not failed this request."""
        pool, failure = self._service.pool, None
        while True:
            try:
                backend = await pool.choose(self._name, self._affinity, self._caller.credential, self._failed)
            except ApiError as error:
                raise (failure or error) from None
            self._use(backend)
            try:
                profile = await backend.profile(self._name, self._caller.credential)
            except BackendFailed as error:
                failure = error
                self._give_up_on(backend, error)
                continue
            self._name = self._name or profile.model
            self._record.format = profile.format_name
            self._current = ModelClient(backend, profile, self._caller.headers_for(backend))
            return self._current

    async def instead_of(self, failed: ModelClient, error: ApiError) -> ModelClient:
        """Returns the model on another backend, or raises `error` if none may be tried.

        A request's choices all move together, so the first of them to fail chooses for the others.
        """
        async with self._lock:
            if self._current is not None and self._current is not failed:
                return self._current
            if not isinstance(error, BackendFailed) or failed.backend in self._failed:
                raise error
            self._give_up_on(failed.backend, error)
            if not isinstance(error, NotDelivered):
                pool = self._service.pool
                if not (self._retries and pool.has_other(self._name, self._failed) and pool.take_retry()):
                    raise error
                self._retries -= 1
            try:
                successor = await self.choose()
            except ApiError:
                raise error from None
            self._record.note_failover()
            moved = {"backend": failed.backend.url, "successor": successor.backend.url}
            log.warning("failover", request_id=self._record.request_id, error=error.code, **moved)
            return successor

    def close(self) -> None:
        """Takes the request off its backend's load."""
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
