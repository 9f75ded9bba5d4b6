"""The life of one chat request. However it goes, it ends in one place."""

import asyncio

from aiohttp import web

from backends.errors import EngineError
from backends.link import Link
from middleware.request import ChatRequest
from proxy.access import Caller
from proxy.generation import Generation
from proxy.logs import Record, as_api_error
from proxy.memory import Memory
from proxy.plan import make_plan
from proxy.reply import Reply
from proxy.service import Service


class Exchange:
    def __init__(self, service: Service, caller: Caller, request: ChatRequest, reply: Reply, record: Record) -> None:
        self._service = service
        self._caller = caller
        self._request = request
        self._reply = reply
        self._record = record
        self._memory = Memory(service, caller, record)
        self._generation: Generation | None = None

    async def serve(self) -> web.StreamResponse:
        reply = self._reply
        heartbeat = asyncio.create_task(reply.keep_alive(self._service.settings.heartbeat, self._open_choice))
        try:
            try:
                generation = await self._generate()
                # The next request may reach another replica the moment that the client sees the end.
                if self._memory.end():
                    await self._service.reporter.flush()
            finally:
                heartbeat.cancel()
                self._memory.end()
            generation.finish()
        except ConnectionError:
            raise
        except Exception as error:
            return await reply.fail(as_api_error(error, self._record))
        return await reply.close(may_think=self._record.format != "none")

    async def _generate(self) -> Generation:
        request, record, backend = self._request, self._record, self._service.backend
        record.backend = backend.url
        headers = self._caller.headers_for(backend)
        link = Link(backend, await backend.profile(request.model, self._caller.credential), headers)
        record.format = link.profile.format_name

        restored = await self._memory.restore(request, link)
        if restored is not request:
            try:
                return await self._run(restored, link)
            except EngineError as error:
                # Engines word a full context in many ways, so any refusal earns a try without.
                if error.status not in (400, 413) or (self._generation and self._generation.accepted):
                    raise
                outcomes = record.restore or {}
                outcomes["overflow"] = outcomes.pop("restored", 0)
        return await self._run(request, link)

    async def _run(self, request: ChatRequest, link: Link) -> Generation:
        plan = await make_plan(request, link, self._service.settings)
        self._record.skipped = ",".join(plan.skipped) or None
        listener = self._memory.hear if self._memory.writes else None
        self._generation = Generation(plan, link, self._reply, self._record, listener)
        self._memory.follow(self._generation)
        await self._generation.run()
        return self._generation

    def _open_choice(self) -> int | None:
        return self._generation.open_choice() if self._generation else 0
