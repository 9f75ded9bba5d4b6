"""Sends one request's events to its client, through the encoder of the client's API."""

from collections.abc import Sequence
from typing import Protocol

from middleware.apis.base import Api
from middleware.errors import ApiError
from middleware.events import Event, Failed
from middleware.request.model import Request
from middleware.types import Json


class Outlet(Protocol):
    """Takes a reply's bytes: a client's stream, the recorder of a resumable stream, or a `Body`."""

    @property
    def writes(self) -> int: ...

    def send(self, data: bytes, *, last: bool = False) -> bool:
        """Takes whole SSE events. Returns true if the sender should await `drain` before it produces more."""

    async def drain(self) -> None: ...


class Body:
    """Takes the bytes of a reply that is not streamed, which all come in the last write."""

    def __init__(self) -> None:
        self.data = b""
        self.writes = 0

    def send(self, data: bytes, *, last: bool = False) -> bool:
        self.data += data
        self.writes += 1
        return False

    async def drain(self) -> None:
        pass


class Reply:
    """Joins an encoder to an outlet. Bytes go to the outlet as soon as they are encoded, and never wait here."""

    def __init__(self, api: Api, request: Request, request_id: str, outlet: Outlet, checkpoint: Json | None) -> None:
        """`checkpoint` is the encoder's, if another proxy began the reply."""
        self.encoder = api.encoder(request, request_id)
        if checkpoint is not None:  # even a failure before `catch_up` must follow on from what the client has
            self.encoder.restore(checkpoint)
        self.outlet = outlet
        self._api = api
        self._request = request
        self._request_id = request_id
        self._inherited = checkpoint is not None
        self._caught_up = checkpoint is None

    def start_again(self) -> None:
        """Forgets all the events so far. That is possible only if the reply is not streamed."""
        self.encoder = self._api.encoder(self._request, self._request_id)

    def catch_up(self, events: Sequence[Event], checkpoint: Json) -> None:
        """Brings the encoder of an inherited reply to the state that it had in the other proxy."""
        self.encoder.absorb(events)
        self.encoder.restore(checkpoint)
        self._caught_up = True

    async def send(self, events: Sequence[Event]) -> None:
        if events and (data := self.encoder.encode(events)) and self.outlet.send(data):
            await self.outlet.drain()

    async def send_heartbeat(self, choice: int) -> None:
        if self._caught_up:
            self.outlet.send(self.encoder.heartbeat(choice))
            await self.outlet.drain()

    async def end(self, events: Sequence[Event]) -> None:
        """Sends the last events, which end with `Ended` or `Failed`."""
        self.outlet.send(self.encoder.encode(events), last=True)
        await self.outlet.drain()

    async def fail(self, events: Sequence[Event], error: ApiError) -> ApiError | None:
        """Ends the reply with some events and an error, or returns the error if it can still be an HTTP status."""
        if not (self.outlet.writes or self._inherited):
            return error
        await self.end([*events, Failed(error)])
        return None
