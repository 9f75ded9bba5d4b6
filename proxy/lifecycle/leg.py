"""Runs one request to an engine. It does the waiting and the I/O around a pipeline."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import aiohttp

from backends import errors
from backends.client import Headers
from backends.engine_request import EngineRequest
from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.output.output import Output
from middleware.packed import to_pieces
from proxy.lifecycle.pipeline import Pipeline
from proxy.lifecycle.reply import Outlet
from proxy.lifecycle.whole import WholeReply
from proxy.telemetry.record import RequestRecord
from proxy.transport.engine import EngineStream

_MAX_WHOLE = 1 << 30
_WIND_DOWN = 3  # seconds to wait for the end of a stream that has been aborted
_ABORTS, _ABORT_SECONDS = 3, 0.25  # an abort that reaches its engine ends the stream well within that time
_LINGER = 0.5  # after [DONE], the end of the body is worth this wait, because it saves the connection


class Leg:
    """Sends one request to an engine, feeds the reply to a pipeline, and gives the result to the client's outlet."""

    def __init__(
        self,
        request: EngineRequest,
        model: ModelClient,
        pipeline: Pipeline,
        outlet: Outlet,
        output: Output,
        record: RequestRecord,
    ) -> None:
        self._request = request
        self._model = model
        self._client = model.backend.client
        self._pipeline = pipeline
        self._outlet = outlet
        self._output = output
        self._record = record
        self._winding_down = False
        self._reads = 0  # how many reads from the engine's socket took the general path

    async def run(self, headers: Headers, watching: Callable[[int], AbstractAsyncContextManager[None]]) -> None:
        """Returns when the engine's reply has ended, or when a choice has interrupted it.

        `watching` takes the size of the request, and gives a block that fails if the engine is found to hang.
        """
        if not self._request.streamed:
            await self._run_whole(headers, watching)
            return
        body = to_pieces(self._request.body)
        async with watching(len(body) if isinstance(body, bytes) else body.size):
            response = await self._client.generate(self._request.path, body, headers)
            del body  # it would otherwise be kept for as long as the reply lasts
            if self._request.prompt_length is not None:
                self._request.forget_ids()
                self._output.note_continued(self._pipeline.choices[0].index)
            await self._take(response)

    async def _run_whole(self, headers: Headers, watching: Callable[[int], AbstractAsyncContextManager[None]]) -> None:
        """Runs a request that is not streamed. If its client leaves, the tokens so far are still counted."""
        pipeline, body = self._pipeline, to_pieces(self._request.body)
        with WholeReply(self._request, self._model, body, headers) as reply:
            data = None
            try:
                async with watching(len(body) if isinstance(body, bytes) else body.size):
                    data = await reply.body()
                    self._send(pipeline.feed_whole(data))
                    await self._catch_up()
            except asyncio.CancelledError:
                if data is None and (data := await reply.abort()):
                    with contextlib.suppress(ApiError, TimeoutError):
                        async with asyncio.timeout(_WIND_DOWN):
                            pipeline.feed_abandoned(data)
                            await self._catch_up()
                raise

    async def _take(self, response: aiohttp.ClientResponse) -> None:
        client, pipeline = self._client, self._pipeline
        try:
            if response.content_type != "text/event-stream":
                self._send(pipeline.feed_whole(await client.read(response, _MAX_WHOLE)))
                await self._catch_up()
                return
            with EngineStream(response, self._feed) as stream:
                await self._read(stream)
                self._winding_down = True
                with contextlib.suppress(ApiError, TimeoutError):
                    await self._wind_down(stream)
        finally:
            self._send(pipeline.take_unsent())

    async def _read(self, stream: EngineStream) -> None:
        client, pipeline = self._client, self._pipeline
        try:
            while not (pipeline.done or pipeline.interrupted) and await stream.run(client.silence):
                await self._catch_up()
        except errors.ConnectionLost:
            client.note_loss()
            raise
        finally:
            pipeline.close_lane()

    def _feed(self, data: bytes) -> bool:
        """Handles one read from the engine's socket. Returns true if the request's task has something to do."""
        pipeline = self._pipeline
        if (lane := pipeline.lane) is not None and (sent := lane.carry_one(data)) is not None:
            self._client.heard = True
            return self._outlet.send(sent) if sent else False
        try:
            sent = pipeline.feed(data)
        except Exception:
            self._send(pipeline.take_unsent())  # a recorder must not store the journal without these bytes
            raise
        if pipeline.only_lane:
            self._client.heard = True
            return self._outlet.send(sent) if sent else False
        self._client.heard |= not data.startswith(b":")  # a server can send comments while its engine hangs
        self._reads += 1
        interrupted = pipeline.interrupted and not self._winding_down
        return self._send(sent) or pipeline.question is not None or pipeline.done or interrupted

    def _send(self, data: bytes) -> bool:
        self._record.note_output(token=self._output.has_tokens, answer=self._output.has_answer)
        return self._outlet.send(data) if data else False

    async def _catch_up(self) -> None:
        """Waits for a slow client, and fetches any text that the pipeline needs."""
        await self._outlet.drain()
        while question := self._pipeline.question:
            await self._model.tokenizer.fetch_text(question)
            self._send(self._pipeline.proceed())
            await self._outlet.drain()

    async def _wind_down(self, stream: EngineStream) -> None:
        """Reads the rest of a stream, if that will bring its ids and usage or keep the connection."""
        pipeline = self._pipeline
        if not pipeline.done and pipeline.interrupted:
            async with asyncio.timeout(_WIND_DOWN) as deadline:
                if not await self._abort():
                    return
                repeating = asyncio.create_task(self._repeat_abort(deadline))
                try:
                    while not pipeline.done and await stream.run(_WIND_DOWN):
                        await self._catch_up()
                finally:
                    repeating.cancel()
        if pipeline.done:
            await stream.run(_LINGER)

    async def _abort(self) -> bool:
        """Asks the engine to stop generating, and returns whether the stream's end is now on its way."""
        return self._pipeline.finished or await self._model.abort(self._request)

    async def _repeat_abort(self, deadline: asyncio.Timeout) -> None:
        """Aborts again while the engine keeps generating, and then gives up on the stream's end.

        Behind a load balancer, an abort may reach another replica, which accepts it too.
        """
        tries = 1
        while True:
            before = self._reads
            await asyncio.sleep(_ABORT_SECONDS)
            if self._reads == before:
                continue
            if tries == _ABORTS or not await self._abort():
                if not deadline.expired():
                    deadline.reschedule(0)
                return
            tries += 1
