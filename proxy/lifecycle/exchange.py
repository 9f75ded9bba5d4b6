"""The life of one chat request. However it goes, it ends in one place."""

import asyncio

from backends.errors import EngineError
from backends.model import ModelClient
from backends.probe import limits
from backends.requests import fitting
from middleware.errors import ApiError
from middleware.request.model import Request
from middleware.types import Json
from proxy.caller import Caller
from proxy.lifecycle.generation import Generation
from proxy.lifecycle.memory import Memory
from proxy.lifecycle.plan import Plan, make_plan
from proxy.lifecycle.reply import Reply
from proxy.lifecycle.routing import Routing
from proxy.service import Service
from proxy.telemetry.logs import Record, as_api_error


class Exchange:
    def __init__(
        self,
        service: Service,
        caller: Caller,
        request: Request,
        reply: Reply,
        record: Record,
        earlier: tuple[Json, list[Json]] | None = None,
    ) -> None:
        self.memory = Memory(service, caller, record)
        self._settings = service.settings
        self._routing = Routing(service, caller, request, record)
        self._request = request
        self._reply = reply
        self._record = record
        self._earlier = earlier
        self._flush = service.reporter.flush
        self._generation: Generation | None = None

    async def serve(self) -> ApiError | None:
        """Returns the error, if there was one before anything was sent."""
        reply = self._reply
        heartbeat = asyncio.create_task(reply.keep_alive(self._settings.heartbeat, self._open_choice))
        try:
            try:
                generation = await self._generate()
                # The next request may reach another replica the moment that the client sees the end.
                if self.memory.end():
                    await self._flush()
            finally:
                heartbeat.cancel()
                self.memory.end()
                self._routing.close()
            generation.finish()
        except ConnectionError:
            raise
        except Exception as error:
            if self._generation:
                self._generation.write_endings()  # of the choices that did finish
            return await reply.fail(as_api_error(error, self._record))
        await reply.close()
        return None

    def checkpoint(self) -> Json:
        return {
            **(self._generation.checkpoint() if self._generation else {}),
            "writer": self._reply.writer.checkpoint(),
        }

    @property
    def _accepted(self) -> bool:
        return self._generation is not None and self._generation.has_tokens

    async def _generate(self) -> Generation:
        link = await self._routing.link()
        while True:
            try:
                return await self._with_memory(link)
            except ApiError as error:
                if self._accepted:
                    raise
                link = await self._routing.instead_of(link, error)

    async def _with_memory(self, link: ModelClient) -> Generation:
        request = await fitting.with_keep_variable(fitting.with_thinking_gathered(self._request, link), link)
        restored = await self.memory.restore(request, link)
        versions = [request] if restored is request else [restored, request]
        try:
            return await self._first_accepted(versions, link)
        except EngineError as error:
            if self._accepted or not (request.max_tokens and limits.asks_too_much(error)):
                raise
        return await self._first_accepted([limits.without_limit(version) for version in versions], link)

    async def _first_accepted(self, versions: list[Request], link: ModelClient) -> Generation:
        """Runs the request with its restored thinking, if there is such a version, and else as the client sent it."""
        if len(versions) > 1:
            self._count_restored_as("restored")
            try:
                return await self._run(versions[0], link)
            except EngineError as error:
                # Engines word a full context in many ways, so any refusal earns a try without.
                if error.status not in (400, 413) or self._accepted:
                    raise
            self._count_restored_as("overflow")
        return await self._run(versions[-1], link)

    def _count_restored_as(self, outcome: str) -> None:
        outcomes = self._record.restore or {}
        outcomes[outcome] = outcomes.pop("restored", 0) + outcomes.pop("overflow", 0)

    async def _run(self, request: Request, link: ModelClient) -> Generation:
        # This comes after the restoring, which recognises turns by the messages as the client has them.
        request = await fitting.with_instructions_fitted(request, link)
        plan = await make_plan(request, link, self._settings)
        self._record.skipped = ",".join(plan.skipped) or None
        streams_calls = request.has_tools and not (request.stream or plan.may_cut or link.profile.garbles_calls)
        generation = await self._run_plan(plan, link)
        if streams_calls and self._has_garbled_call(generation, request, link):
            # The client did not ask for a stream, so it must not suffer from the engine's streaming tool parser.
            link.profile.garbles_calls = True
            self._reply.start_again()
            return await self._run_plan(plan, link)
        return generation

    def _has_garbled_call(self, generation: Generation, request: Request, link: ModelClient) -> bool:
        """Whether the engine's tool parser has left a call's arguments incomplete, or lost a call that was begun."""
        choices, openers = generation.choices, link.profile.table.tool_ids
        if link.profile.capabilities.parses_tools is False or any(choice.finish == "length" for choice in choices):
            return False
        lost = any(not (choice.called or openers.isdisjoint(choice.ids)) for choice in choices)
        broken = (not request.could_be_arguments(*call) for call in self._reply.calls())
        return lost or (any(choice.called for choice in choices) and any(broken))

    async def _run_plan(self, plan: Plan, link: ModelClient) -> Generation:
        listener = self.memory.hear if self.memory.writes or self._reply.journal else None
        self._generation = Generation(plan, self._routing, self._reply, self._record, listener)
        self.memory.follow(self._generation)
        await self._generation.run(link, self._earlier)
        return self._generation

    def _open_choice(self) -> int | None:
        return self._generation.open_choice() if self._generation else 0
