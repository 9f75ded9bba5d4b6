"""Gives a request its model on a backend, and the same model on another when that one fails."""

import asyncio

from backends.errors import BackendFailed
from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.request.model import Request
from proxy.caller import Caller
from proxy.lifecycle.attempts import Attempts, affinity_of
from proxy.service import Service
from proxy.telemetry.record import RequestRecord


class Routing:
    """Holds the model that one request is using."""

    def __init__(
        self, service: Service, caller: Caller, request: Request, record: RequestRecord, model: str | None
    ) -> None:
        """`model` names the model, and None leaves the choice to the pool."""
        self.attempts = Attempts(service, caller, affinity_of(caller, request.messages), record, model)
        self._caller = caller
        self._alias = request.view.alias
        self._record = record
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
        return self.attempts.has_spare

    async def choose(self) -> ModelClient:
        """Returns the model on the best backend that has not failed this request."""
        attempts, failure = self.attempts, None
        while True:
            try:
                backend = await attempts.choose()
            except ApiError as error:
                raise (failure or error) from None
            try:
                async with attempts.watching():
                    profile = await backend.profile(attempts.model, self._caller.credential)
            except BackendFailed as error:
                failure = error
                attempts.give_up_on(backend, error, delivered=False)
                continue
            self._caller.check_model(attempts.model, self._alias, profile.model)
            attempts.model = attempts.model or profile.model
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
            if not isinstance(error, BackendFailed) or failed.backend in self.attempts.failed:
                raise error
            if not self.attempts.give_up_on(failed.backend, error):
                raise error
            try:
                successor = await self.choose()
            except ApiError:
                raise error from None
            self.attempts.note_moved(failed.backend, error)
            return successor

    def close(self) -> None:
        self.attempts.close()
