"""Makes one attempt at a plan, by running legs until every choice has finished."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

from backends import errors
from backends.engine_request import EngineRequest
from backends.model import ModelClient
from backends.requests import calls, continuation
from backends.requests.final_ids import final_id_events
from backends.requests.first import first_prompt, first_request
from backends.stream.chunks import read_usage
from backends.stream.prompt_ids import compact
from middleware.errors import ApiError
from middleware.events import FinishReason, Usage
from middleware.output import cuts
from middleware.output.choice import Choice
from middleware.output.gate import Cause
from middleware.output.journal import Progress
from middleware.output.output import Output
from middleware.output.replay import Replay
from middleware.request.model import Request
from middleware.request.switching import effort_of
from middleware.split.splitter import Splitter
from proxy.lifecycle.handover import Handover, measure_closing, needs_recount
from proxy.lifecycle.leg import Leg
from proxy.lifecycle.pipeline import IdsIgnored, Pipeline
from proxy.lifecycle.reply import Reply
from proxy.lifecycle.routing import Routing
from proxy.lifecycle.whole import SilenceCut
from proxy.telemetry.record import RequestRecord
from proxy.telemetry.tracing.base import LegSpan


class StepUnreadable(Exception):
    """The engine would not decode the ids that place a marker in a long step. Single tokens need no such help."""


class Generation:
    """Runs the legs of one output.

    An ordinary request has one leg for all its choices. If a choice may be cut, or has lost its engine, each choice
    runs apart, with legs of its own.
    """

    def __init__(self, output: Output, routing: Routing, reply: Reply, record: RequestRecord) -> None:
        self.output = output
        self._plan = output.plan
        self._routing = routing
        self._reply = reply
        self._record = record
        self._running: set[Pipeline] = set()
        self._legs = 0
        self._tokenizing = asyncio.Lock()  # one choice gets the prompt's ids for all
        self._evidence: str | None = None  # this is the first leg's
        self._logged_causes: dict[int, int] = {}  # for each choice, how many causes came from another proxy's work

    async def run(self, model: ModelClient, progress: Progress | None = None) -> None:
        """Generates all the choices. `progress` is that of another proxy, which could not finish them."""
        output, plan = self.output, self._plan
        self._record.served_model = model.profile.model
        self._record.span.note_request(plan.request.body)
        try:
            if plan.budget is not None or plan.reserve or plan.stop_loops:
                limit = model.profile.output_limit(0, plan.request.max_tokens)
                async with self._watching(model, ()):
                    output.allow_for_closing(await measure_closing(model, plan), limit)
            if progress:
                await self._replay(model, progress)
            if plan.request.n > 1 and (plan.may_cut or output.has_tokens):
                await self._run_apart(model, recovering=output.has_tokens)
            else:
                await self._run_choices(model, range(plan.request.n), recovering=output.has_tokens)
            await self._reply.send(await final_id_events(output, model.dialect, self._routing.model))
        finally:
            self._write_record()

    def live_usage(self) -> Usage:
        """Returns the usage so far, including the tokens that a fast lane has not handed to their choice yet."""
        usage = self.output.usage()
        for completion, thinking in (pipeline.unread_tokens() for pipeline in self._running):
            usage.completion_tokens += completion
            usage.reasoning_tokens += thinking
        return usage

    async def _replay(self, model: ModelClient, progress: Progress) -> None:
        output, profile, tokens = self.output, model.profile, progress.prompt_tokens
        output.note_engine_usage(read_usage(progress.engine_usage))
        output.note_prompt(tokens, profile.output_limit(tokens, self._plan.request.max_tokens))
        events = await model.resolve(Replay(progress.entries, output, profile.format, model.token_text).run)
        self._reply.catch_up(events, progress.encoder)
        if not output.has_tokens:
            output.forget_choices()
        self._logged_causes = {index: len(choice.causes) for index, choice in output.choices.items()}
        for choice in output.choices.values() if progress.estimated else ():
            choice.mark_estimated()

    async def _run_apart(self, model: ModelClient, *, recovering: bool) -> None:
        """Runs each choice by itself, all at the same time. The first to fail ends them all."""
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(self._plan.request.n):
                    group.create_task(self._run_choices(model, [index], recovering=recovering))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_choices(self, model: ModelClient, indexes: Sequence[int], *, recovering: bool) -> None:
        """Runs either all the choices or one of them to the end, moving to another backend if one fails.

        With `recovering`, the one choice goes on from output that another backend or proxy made.
        """
        request = self._plan.request.for_choice(indexes[0]) if len(indexes) == 1 else self._plan.request
        while True:
            try:
                async with self._watching(model, indexes):
                    leg = await (self._recover if recovering else self._open)(model, request, indexes)
                await self._run_legs(model, request, indexes, leg)
                break
            except SilenceCut:
                self.output.forget_choices()  # they begin again, and the backend is now asked for a stream
            except ApiError as error:
                choices = self._choices(indexes)
                await self._send(choices)
                if choices and all(choice.finish for choice in choices):  # only the usage is missing
                    for choice in choices:
                        if not choice.traits.has_ids:
                            choice.mark_estimated()
                    break
                if not self.output.has_tokens:
                    raise  # the exchange can simply send the request again
                model, recovering = await self._routing.instead_of(model, error), True
                if len(indexes) > 1:
                    await self._run_apart(model, recovering=True)
                    return
        for choice in self._choices(indexes):
            if not (choice.layout or needs_recount(choice, self.output)):
                continue
            try:
                async with self._watching(model, ()):
                    handover = Handover(choice, model, self.output)
                    await handover.settle_count()
                    await handover.settle_layout()
            except errors.Hung:
                choice.mark_estimated()

    async def _open(self, model: ModelClient, request: Request, indexes: Sequence[int]) -> EngineRequest:
        """Returns the first leg. If its stream will not begin with the prompt's ids, the choices begin here."""
        first = first_request(model, self._plan, request)
        self._evidence = self._evidence or first.traits.evidence.value
        if self._plan.start_from_ids or first.could_stream or not first.traits.has_ids:
            await self._begin(model, request, indexes, first)
        if self._plan.start_from_ids:
            return await self._next_leg(model, request, self.output.choices[indexes[0]])
        return first

    async def _recover(self, model: ModelClient, request: Request, indexes: Sequence[int]) -> EngineRequest | None:
        """Returns the leg that continues a choice on another backend, or None if the choice needs no more."""
        await calls.prepare(model, request)
        if not self._choices(indexes):
            await self._begin(model, request, indexes, first_request(model, self._plan, request))
        (choice,) = self._choices(indexes)
        handover = Handover(choice, model, self.output)
        await handover.end_at_stop()
        if not choice.finish:
            continuation.check_portable(model, request, choice)
            await handover.recover()
        return None if choice.finish else await self._next_leg(model, request, choice)

    async def _begin(self, model: ModelClient, request: Request, indexes: Sequence[int], first: EngineRequest) -> None:
        if first.forced_state:
            start = Splitter.new(first.table, first.forced_state)
        else:
            start = await model.expected_start(request, first.table)
        for index in indexes:
            self.output.begin(index, start, first.traits)

    async def _run_legs(
        self, model: ModelClient, request: Request, indexes: Sequence[int], leg: EngineRequest | None
    ) -> None:
        """Runs `leg` and all that must follow it. Only a choice that runs by itself can need more than one."""
        while leg:
            await self._send(self._choices(indexes))
            try:
                with self._record.span.leg(model.backend.url, leg.path, leg.body) as span:
                    await self._run_leg(model, indexes, leg, span)
            except IdsIgnored:
                model.profile.note_ids_ignored()
            choice = self.output.choices[indexes[0]]
            if choice.finish and not choice.interrupted:
                break
            async with self._watching(model, indexes):
                leg = await self._following_leg(model, request, choice)
        await self._send(self._choices(indexes))

    async def _following_leg(self, model: ModelClient, request: Request, choice: Choice) -> EngineRequest | None:
        """Deals with whatever ended a choice's leg, and returns the next leg if the choice needs one."""
        handover = Handover(choice, model, self.output)
        if choice.gate.cause and not choice.stop_hit:
            await handover.close_thinking()
            if not (choice.finish or cuts.may_go_on(choice, self._plan)):
                await handover.finish(FinishReason.LENGTH)
        await handover.end_at_stop()
        return None if choice.finish else await self._next_leg(model, request, choice)

    async def _run_leg(self, model: ModelClient, indexes: Sequence[int], request: EngineRequest, span: LegSpan) -> None:
        headers = span.headers(model.headers)
        if self._legs:  # some releases of vLLM refuse an id that is running
            headers["X-Request-Id"] += f"-{self._legs}"
        self._legs += 1
        pipeline = Pipeline(request, model.profile, self.output, indexes, self._reply.encoder)
        before = sum(choice.tokens for choice in pipeline.choices)
        watching = partial(self._watching, model, indexes)
        self._running.add(pipeline)
        try:
            await Leg(request, model, pipeline, self._reply.outlet, self.output, self._record).run(headers, watching)
        except ApiError as error:
            if pipeline.question and request.is_coarse and not isinstance(error, errors.Hung):
                raise StepUnreadable from error
            raise
        finally:
            self._running.discard(pipeline)
            span.note_output(pipeline.choices, pipeline.usage)

        choices = pipeline.choices
        if pipeline.first and choices:
            self._evidence = choices[0].traits.evidence.value
        if pipeline.interrupted:
            return
        for choice in choices:
            await model.resolve(choice.stop_waiting)
        if not choices or not all(choice.finish for choice in choices):
            raise errors.ConnectionLost()
        for choice in choices:
            choice.keep_leg_ids()
        if pipeline.usage and not self.output.prompt_tokens:  # the first leg was cut before it gave any usage
            self.output.note_prompt(max(pipeline.usage.prompt_tokens - before, 0), None)
        if pipeline.usage and (reported := pipeline.usage.completion_tokens):
            self.output.note_uncounted(before + reported - sum(choice.tokens for choice in choices))

    def _watching(self, model: ModelClient, indexes: Sequence[int], size: int = 0) -> AbstractAsyncContextManager[None]:
        """Returns a block that ends with `Hung` if the backend hangs, in a leg or on a question between legs."""
        return self._routing.attempts.watching(size, lambda: self._could_move(model, self._choices(indexes)))

    def _could_move(self, model: ModelClient, choices: list[Choice]) -> bool:
        """Whether another backend like this one could continue the choices. If not, they had better keep waiting."""
        try:
            for choice in choices if self.output.has_tokens else ():
                continuation.check_portable(model, self._plan.request, choice)
        except errors.CannotContinue:
            return False
        return True

    async def _next_leg(self, model: ModelClient, request: Request, choice: Choice) -> EngineRequest:
        output, vocabulary = self.output, model.profile.fingerprint
        handover = Handover(choice, model, output)
        if model.profile.format is None and Cause.SCHEMA in choice.causes and not choice.tokens:
            choice.gate.give_up_on_call()  # a choice that was replayed has the rules with which it began
            leg = continuation.repeated_request(model, request)
            await handover.attach(leg.traits, leg.table)
            return leg
        async with self._tokenizing:
            if vocabulary not in output.prompts and not request.has_media:
                output.keep_prompt(vocabulary, compact(await first_prompt(model, self._plan, request)))
        prompt = output.prompts.get(vocabulary, ())
        leg = await continuation.next_request(model, self._plan, request, choice, prompt, handover.room())
        await handover.attach(leg.traits, leg.table, leg.forced_state)
        return leg

    def _choices(self, indexes: Sequence[int]) -> list[Choice]:
        return [self.output.choices[index] for index in indexes if index in self.output.choices]

    async def _send(self, choices: list[Choice]) -> None:
        """Sends the events that the choices have made between legs."""
        events = [event for choice in choices for event in self.output.collect(choice)]
        if events:
            self._record.note_output(token=self.output.has_tokens, answer=self.output.has_answer)
            await self._reply.send(events)

    def _write_record(self) -> None:
        record, choices = self._record, self.output.choices.values()
        causes = [cause for choice in choices for cause in choice.causes[self._logged_causes.get(choice.index, 0) :]]
        finishes = [choice.finish for choice in choices if choice.finish]
        record.evidence = self._evidence
        record.legs = self._legs
        record.leg_causes = ",".join(sorted(set(causes))) or None
        record.budget_cuts = causes.count(Cause.BUDGET)
        record.finished = len(finishes)
        record.finish_reason = ",".join(sorted(set(finishes))) or None
        record.unanswered = sum(bool(choice.finish) and not choice.gave_answer for choice in choices) or None
        record.stopped = sum(choice.stopped for choice in choices) or None
        record.thinking_end = ",".join(sorted(set(filter(None, map(self.output.thinking_end, choices))))) or None
        record.effort = effort_of(self._plan.request.body, self._plan.request.controls)
        record.budget, record.max_tokens = self.output.budget, self.output.limit
        record.note_usage(self.output.usage())
