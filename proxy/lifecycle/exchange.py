"""Runs the life of one request, whichever API it came through. However it goes, it ends in `serve`."""

from dataclasses import replace

from backends.errors import EngineError, TextOnly
from backends.model import ModelClient
from backends.requests import calls, context, fitting
from backends.requests.abilities import ModelAbilities
from middleware.apis.base import Api
from middleware.errors import ApiError
from middleware.events import Ended
from middleware.output.journal import Progress
from middleware.output.output import Output
from middleware.request import results
from middleware.request.model import Request
from middleware.request.pace import EACH_TOKEN
from middleware.request.plan import Plan, make_plan
from proxy.budget import PER_STREAM, Hold
from proxy.caller import Caller
from proxy.config.policy import policy_for
from proxy.lifecycle.generation import Generation, StepUnreadable
from proxy.lifecycle.heartbeat import Heartbeat
from proxy.lifecycle.memory import Memory
from proxy.lifecycle.reply import Outlet, Reply
from proxy.lifecycle.resumable import Resumable
from proxy.lifecycle.routing import Routing
from proxy.service import Service
from proxy.telemetry.logs import as_api_error
from proxy.telemetry.record import RequestRecord


def size_of(request: Request) -> int:
    """Estimates the bytes that a request holds while it is served, apart from its packed prompt and its output."""
    return request.size + PER_STREAM * request.n


def whole_size(request: Request) -> int:
    """Estimates the bytes that a request holds before it has any output, with its packed prompt."""
    return size_of(request) + (request.packer.size if request.packer else 0)


class Exchange:
    """Chooses a backend, restores remembered thinking, makes a plan, and starts generations until one has tokens."""

    def __init__(
        self,
        service: Service,
        caller: Caller,
        api: Api,
        request: Request,
        outlet: Outlet,
        record: RequestRecord,
        resumable: Resumable | None = None,
    ) -> None:
        self._settings = service.settings
        self._budget = service.budget
        self._max_budget = caller.max_budget
        self._in_session = bool(caller.session)
        self._request = request
        self._keeps_reply = request.keeps_reply
        self._record = record
        self._resumable = resumable
        self._inherited = inherited = resumable.inherited if resumable else None
        # After a takeover, this proxy's default model may differ from the one that the stream began with.
        model = request.model or (inherited.model if inherited else None)
        self._routing = Routing(service, caller, request, record, model)
        self._memory = Memory(service, caller, request, record, resumable)
        self._reply = Reply(api, request, record.request_id, outlet, inherited.encoder if inherited else None)
        self._generation: Generation | None = None

    async def serve(self) -> ApiError | None:
        """Writes the whole reply to the outlet. Returns an error only if it came before anything was written."""
        with Hold(self._budget, size_of(self._request), self._growth):
            return await self._serve()

    async def _serve(self) -> ApiError | None:
        outlet, seconds = self._reply.outlet, self._settings.heartbeat
        heartbeat = Heartbeat(outlet, seconds, self._send_heartbeat) if self._request.stream else None
        try:
            try:
                if self._resumable and self._resumable.background:  # its client waits only until the stream exists
                    await self._reply.send_heartbeat(0)
                output = await self._generate()
                self._routing.attempts.note_served()
                # The next request may reach another replica the moment that the client sees the end.
                await self._memory.store()
            finally:
                if heartbeat:
                    heartbeat.stop()
                self._memory.end()
                self._routing.close()
            await self._reply.end([*output.take_endings(), Ended(output.usage(), output.reports())])
        except ConnectionError:
            raise
        except Exception as error:
            endings = self._generation.output.take_endings() if self._generation else []
            return await self._reply.fail(endings, as_api_error(error, self._record))
        return None

    def take_progress(self) -> Progress:
        """Returns the journal entries that have not been taken yet, with the rest of what another proxy would need."""
        progress = Progress(model=self._routing.served_model, encoder=self._reply.encoder.checkpoint())
        if self._generation:
            output = self._generation.output
            progress.entries, progress.engine_usage = output.take_journal(), output.engine_usage.extra
            progress.prompt_tokens, progress.estimated = output.prompt_tokens, output.estimated
        return progress

    def leave_to_another_proxy(self) -> None:
        """Notes that another proxy will finish the request, and so will report it."""
        self._memory.abandon()

    @property
    def _has_tokens(self) -> bool:
        return self._generation is not None and self._generation.output.has_tokens

    def _growth(self) -> int:
        packer, generation = self._request.packer, self._generation
        return (packer.size if packer else 0) + (generation.output.size if generation else 0)

    async def _generate(self) -> Output:
        model = await self._routing.choose()
        while True:
            try:
                return await self._generate_on(model)
            except ApiError as error:
                if self._has_tokens:
                    raise
                if isinstance(error, TextOnly) and results.have_media(self._request):
                    self._request = results.with_media_left_out(self._request)
                else:
                    model = await self._routing.instead_of(model, error)

    async def _generate_on(self, model: ModelClient) -> Output:
        """Runs the request on one backend, and again with no `max_tokens` if that does not fit the context."""
        async with self._routing.attempts.watching():
            request = await fitting.with_keep_variable(fitting.with_thinking_gathered(self._request, model), model)
            restored = await self._memory.restore(request, model)
        try:
            return await self._run_restored_or_plain(restored, request, model)
        except EngineError as error:
            if self._has_tokens or not (request.max_tokens and context.asks_too_much(error)):
                raise
        restored = restored and context.without_limit(restored)
        return await self._run_restored_or_plain(restored, context.without_limit(request), model)

    async def _run_restored_or_plain(self, restored: Request | None, plain: Request, model: ModelClient) -> Output:
        """Runs the request with its restored thinking, if it has any and the engine takes it, and else without."""
        if restored:
            self._memory.note_restored(fits=True)
            try:
                return await self._run(restored, model)
            except EngineError as error:
                # Engines word a full context in many ways, so any refusal earns a try without.
                if error.status not in (400, 413) or self._has_tokens:
                    raise
            self._memory.note_restored(fits=False)
        return await self._run(plain, model)

    async def _run(self, request: Request, model: ModelClient, *, each_token: bool = False) -> Output:
        """Plans the request and runs it. If a non-streaming reply cannot be read, it is asked for in another way."""
        async with self._routing.attempts.watching():
            profile, plan = model.profile, await self._make_plan(request, model)
        if each_token:
            plan = replace(plan, pace=EACH_TOKEN)
        # The engine streams even a reply that the client wants whole, so its streaming tool parser runs.
        checks_calls = request.has_tools and not (request.stream or plan.may_cut or profile.garbles_calls)
        checks_calls &= profile.capabilities.parses_tools is not False
        try:
            output = await self._run_plan(plan, model, transcribed=checks_calls)
        except StepUnreadable:
            each_token = True
        else:
            if not (checks_calls and output.has_garbled_call(profile.table)):
                return output
            self._routing.model.profile.note_garbled_call()  # from now on, such replies are asked for in one piece
        self._reply.start_again()
        return await self._run(request, self._routing.model, each_token=each_token)  # a failover may have moved it

    async def _make_plan(self, request: Request, model: ModelClient) -> Plan:
        # This comes after the restoring, which recognises turns by the messages as the client has them.
        request = context.within_context(await fitting.with_messages_fitted(request, model), model.profile)
        policy = policy_for(self._settings, model.profile.model, self._max_budget)
        skipped = await calls.prepare(model, request)
        plan = await make_plan(
            request, ModelAbilities(model), policy, may_fail_over=self._routing.has_spare, in_session=self._in_session
        )
        if plan.defer_grammar and plan.request.constrained:
            await model.check_grammar(request.with_body(calls.for_raw_calls(plan.request, model.profile)))
        self._record.skipped = ",".join(plan.skipped + skipped) or None
        return plan

    async def _run_plan(self, plan: Plan, model: ModelClient, *, transcribed: bool = False) -> Output:
        memory, resumable = self._memory, self._resumable is not None
        output = Output(
            plan,
            journaled=resumable and self._settings.redis is not None,  # only Redis lets another proxy take over
            transcribed=transcribed or memory.stores_thinking,
            holds_endings=resumable or memory.stores_anything,
            keeps_reply=self._keeps_reply,
        )
        self._generation = Generation(output, self._routing, self._reply, self._record)
        memory.follow(self._generation)
        await self._generation.run(model, self._inherited)
        return output

    async def _send_heartbeat(self) -> None:
        choice = self._generation.output.open_choice() if self._generation else 0
        if choice is not None:
            await self._reply.send_heartbeat(choice)
