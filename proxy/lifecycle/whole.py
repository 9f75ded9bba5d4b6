"""Waits for an engine's reply that is not streamed, and so shows no sign of life before its end."""

import asyncio
import contextlib
import time

from backends import errors
from backends.client import Body, Headers
from backends.engine_request import EngineRequest
from backends.model import ModelClient
from middleware.errors import ApiError
from proxy.telemetry.logs import log

_MAX_BYTES = 1 << 30
_ABORT_SECONDS = 1  # an abort that reaches its engine ends the reply well within this time
_GATEWAY_TIMEOUTS = (408, 504, 524)  # the statuses with which gateways give up on a silent engine
_SHORTEST_IDLE_LIMIT = 25  # seconds; a connection that is closed any sooner was not closed for its silence


class SilenceCut(Exception):
    """Something between the proxy and a working engine has given up on a silent request, which can be streamed."""


class WholeReply:
    """Sends one request, and has its reply under way for the length of a `with` block."""

    def __init__(self, request: EngineRequest, model: ModelClient, body: Body, headers: Headers) -> None:
        self._request = request
        self._model = model
        self._began = time.monotonic()
        self._reply = asyncio.create_task(self._fetch(body, headers))

    def __enter__(self) -> "WholeReply":
        self._model.backend.silent_requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._model.backend.silent_requests -= 1
        if not self._reply.cancel() and not self._reply.cancelled():
            self._reply.exception()  # this marks an error as seen

    async def body(self) -> bytes:
        """Returns the reply's body. It waits for as long as the engine is seen to work after each `engine_timeout`."""
        model, silence = self._model, self._model.backend.client.silence
        while not (await asyncio.wait([self._reply], timeout=silence))[0]:
            if not (await self._engine_works() or self._reply.done()):
                raise errors.Silent(silence)
        try:
            return self._reply.result()
        except ApiError as error:
            if not (self._request.could_stream and self._looks_cut(error) and await self._engine_works()):
                raise
        if not model.backend.cuts_silence:
            model.backend.cuts_silence = True
            log.warning("silence_cut", backend=model.backend.url)
        raise SilenceCut

    async def abort(self) -> bytes | None:
        """Ends the generation at once, and returns the reply with the output so far if the engine gives that.

        SGLang would take up to four seconds to notice a closed connection.
        """
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_ABORT_SECONDS):
                if self._reply.done() or (self._request.abortable and await self._model.abort(self._request)):
                    return await self._reply
        return None

    async def _fetch(self, body: Body, headers: Headers) -> bytes:
        client = self._model.backend.client
        data = await client.read(await client.generate(self._request.path, body, headers, patient=True), _MAX_BYTES)
        client.heard = True
        return data

    async def _engine_works(self) -> bool:
        """Whether the engine is seen to generate. The question is dropped if the reply comes first."""
        asking = asyncio.create_task(self._model.backend.is_working(self._model.profile.model, self._model.headers))
        try:
            await asyncio.wait([asking] if self._reply.done() else [asking, self._reply], return_when="FIRST_COMPLETED")
            return asking.done() and asking.result()
        finally:
            asking.cancel()

    def _looks_cut(self, error: ApiError) -> bool:
        if isinstance(error, errors.EngineError) and error.status in _GATEWAY_TIMEOUTS:
            return True
        is_broken = isinstance(error, errors.ConnectionLost) or error.status in (502, 503)
        return is_broken and time.monotonic() - self._began >= _SHORTEST_IDLE_LIMIT
