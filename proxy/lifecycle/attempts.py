"""Decides which backend serves one request, relayed or not, and whether another may take its place."""

import contextlib
from collections.abc import Callable

from backends.backend import Backend
from backends.errors import BackendFailed, CannotContinue, EngineFailed, NoSuchModel, NotDelivered, Unreachable
from middleware.errors import ApiError
from middleware.request.model import text_of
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


class Attempts:
    """Holds one request's backend, those that have failed it, and the retries that it has left."""

    def __init__(
        self, service: Service, caller: Caller, affinity: bytes, record: RequestRecord, model: str | None
    ) -> None:
        """`model` names the model, and None leaves the choice to the pool."""
        self.model = model
        self.failed: list[Backend] = []
        self._pool = service.pool
        self._credential = caller.credential
        self._affinity = affinity
        self._record = record
        self._retries = service.settings.retries
        self._backend: Backend | None = None
        self._blamed: list[Backend] = []  # those that failed it by an error of their own
        self._screen = False
        self._answered = False  # an engine has given an error of its own, which the client could have at once

    @property
    def has_spare(self) -> bool:
        """Whether another backend may be able to serve the same model."""
        tried = [self._backend, *self.failed] if self._backend else self.failed
        return self._pool.backends != tried and self._pool.has_other(self.model, tried)

    async def choose(self) -> Backend:
        """Returns the best backend that has not failed this request, and counts the request in its load."""
        backend = await self._pool.choose(
            self.model, self._affinity, self._credential, self.failed, screen=self._screen
        )
        is_out = backend.standing.ejected or not backend.healthy
        if self._answered and is_out and await self._pool.outliers.is_silent(backend, self._credential):
            raise Unreachable()  # the error in hand is better than a wait for a backend that is known to hang
        if self._backend:
            self._backend.load -= 1
        backend.load += 1
        self._backend, self._record.backend = backend, backend.url
        return backend

    def watching(
        self, size: int = 0, may_move: Callable[[], bool] = lambda: True
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Returns a block that ends with `Hung` if the backend hangs, provided that the request can go on elsewhere.

        A request that came here with another engine's error ends even if it cannot, as it would have with no retry.
        """
        if self._backend is None or self._pool.backends == [self._backend]:
            return contextlib.nullcontext()
        return self._pool.outliers.watching(
            self._backend, self._credential, size, lambda: (self._may_retry or self._answered) and may_move()
        )

    def give_up_on(self, backend: Backend, error: BackendFailed, *, delivered: bool = True) -> bool:
        """Notes that a backend has failed the request. Returns whether another may be tried, and pays for that.

        A request that was not `delivered` cannot have caused the fault, so it pays nothing.
        """
        drop_frames(error)
        self.failed.append(backend)
        if isinstance(error, Unreachable):
            backend.set_health(False)
        elif not isinstance(error, NoSuchModel | CannotContinue):
            self._blamed.append(backend)
            self._pool.outliers.suspect(backend, self._credential)
        if not delivered or isinstance(error, NotDelivered):
            return True
        if not self._may_retry:
            return False
        self._pool.take_retry()
        self._answered = isinstance(error, EngineFailed)
        self._retries, self._screen = self._retries - 1, True
        return True

    def note_moved(self, failed: Backend, error: ApiError) -> None:
        self._record.note_failover()
        moved = {"backend": failed.url, "successor": self._record.backend}
        log.warning("failover", request_id=self._record.request_id, error=error.code, **moved)

    def note_served(self) -> None:
        """Notes that the current backend has served the request, so it was not the request that others failed by."""
        if self._backend:
            self._pool.outliers.note_served(self._backend, self._blamed)

    def close(self) -> None:
        """Takes the request off its backend's load."""
        if self._backend:
            self._backend.load -= 1
            self._backend = None
            self._pool.note_ended()

    @property
    def _may_retry(self) -> bool:
        return self._retries > 0 and self.has_spare and self._pool.has_retry
