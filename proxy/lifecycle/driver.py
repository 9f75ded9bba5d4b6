"""Takes choices through their legs. An ordinary request is one driver with all its choices, and one leg."""

import asyncio
from array import array
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import Any

from backends import errors
from backends.model import ModelClient
from backends.requests import continuation
from backends.requests.first import EngineRequest, chat_request
from middleware.errors import ApiError
from middleware.formats.table import StateName
from middleware.output.gate import Cause
from middleware.request.model import Request
from middleware.split.splitter import Splitter
from proxy.lifecycle.job import Job
from proxy.lifecycle.leg import Leg
from proxy.lifecycle.pipeline import IdsIgnored, Intake

_MAX_CUTS = 6  # a model that keeps returning to its thinking is not given legs for ever


async def together(runs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first to fail ends them all."""
    try:
        async with asyncio.TaskGroup() as group:
            for run in runs:
                group.create_task(run)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class Driver:
    def __init__(self, job: Job, link: ModelClient, indexes: Sequence[int]) -> None:
        self._job = job
        self._link = link
        self._indexes = indexes
        self._tracks = [job.tracks[index] for index in indexes if index in job.tracks]
        self._request = self._own_request()

    async def run(self, *, resuming: bool = False) -> None:
        """With `resuming`, its one choice goes on from output that another backend or proxy made."""
        job = self._job
        while True:
            try:
                await self._run_legs(await self._recovered() if resuming else await self._opening())
                break
            except ApiError as error:
                if self._tracks and all(track.choice.finish for track in self._tracks):
                    for track in self._tracks:  # only the usage is missing
                        track.estimated |= not track.choice.traits.has_ids
                    break
                if not job.has_tokens:
                    raise  # the request can simply be sent again
                job.reply.flush()
                self._link, resuming = await job.routing.instead_of(self._link, error), True
                if len(self._indexes) > 1:
                    await together(Driver(job, self._link, [index]).run(resuming=True) for index in self._indexes)
                    return
        for track in self._tracks:
            await track.settle(self._link, ids_complete=not job.uncounted)

    async def _opening(self) -> EngineRequest:
        call = self._first_call()
        self._job.evidence = self._job.evidence or call.traits.evidence.value
        if self._job.plan.start_from_ids or not call.traits.has_ids:
            self._begin(await self._link.expected_start(self._request, call.table), call)
        return await self._next_call() if self._job.plan.start_from_ids else call

    async def _recovered(self) -> EngineRequest | None:
        link, request = self._link, self._request
        if not self._tracks:
            call = self._first_call()
            self._begin(await link.expected_start(request, call.table), call)
        track = self._tracks[0]
        if track.stopped:
            await track.stop(link)
        if track.choice.finish:
            return None
        continuation.check_portable(link, request, track.choice)
        await track.recover(link, has_tools=request.has_tools)
        # Whatever the old engine did about it, the new one must not bind a grammar before the thinking ends.
        binds = request.constrained or (self._job.plan.tools_bind and self._job.plan.defer_grammar)
        track.gate.rules.until_answer = binds and not track.past_thinking
        if (room := self._room()) is not None and room <= 0:
            await track.finish(link, "length")
            return None
        return await self._next_call()

    async def _run_legs(self, call: EngineRequest | None) -> None:
        link = self._link
        while call:
            try:
                await self._run_leg(call)
            except IdsIgnored:
                link.profile.ids_on_chat = False
            track = self._tracks[0]
            if track.gate.cause and not track.stopped:
                await track.close_thinking(link, self._job.plan, self._room)
                if (self._job.plan.ends_at_cut or len(track.causes) > _MAX_CUTS) and not track.choice.finish:
                    await track.finish(link, "length")
            if track.stopped:
                await track.stop(link)
            call = None if track.choice.finish else await self._next_call()

    async def _run_leg(self, call: EngineRequest) -> None:
        job, link, tracks = self._job, self._link, self._tracks
        before = sum(track.choice.tokens for track in tracks)
        headers = dict(link.headers)
        if job.legs:  # some releases of vLLM refuse an id that is running
            headers["X-Request-Id"] += f"-{job.legs}"
        job.legs += 1

        def begin(prompt: Sequence[int]) -> None:
            self._begin(link.start_from(prompt, self._request, call.table, continued=self._request.continued), call)

        first = not before and not any(track.causes for track in tracks)
        intake = Intake(job, link, call, tracks, begin, first=first)
        await Leg(call, intake, job.reply, link).run(headers)
        if first and tracks:
            job.evidence = tracks[0].choice.traits.evidence.value
        if intake.interrupted:
            return
        for track in tracks:
            await link.resolve(track.stop_waiting)
        if not tracks or not all(track.choice.finish for track in tracks):
            raise errors.ConnectionLost()
        for track in tracks:
            track.end_leg()
        if reported := intake.usage.get("completion_tokens"):
            job.uncounted += before + reported - sum(track.choice.tokens for track in tracks)

    def _first_call(self) -> EngineRequest:
        plan = self._job.plan
        request = self._request
        if plan.defer_grammar and not plan.start_from_ids:  # or this call is made only to render its prompt
            request = self._until_answer(request)
        return chat_request(request, self._link.profile, self._link.token_text, may_cut=plan.may_cut)

    async def _next_call(self) -> EngineRequest:
        link, track, prompts = self._link, self._tracks[0], self._job.prompts
        choice, vocabulary = track.choice, link.profile.fingerprint
        request = continuation.later(link, self._request, choice.tokens, self._room())
        # A cut before a forced call may leave the choice in a header, from which it could otherwise think again.
        past_thinking = track.past_thinking or self._job.plan.past_thinking or (request.forces_tool and choice.cuts > 0)
        if track.gate.rules.until_answer:
            request = self._until_answer(request)
        if past_thinking and (Cause.BUDGET in track.causes or choice.cuts > 1):
            request = continuation.without_reopening(link, request, seen=choice.cuts > 1)
        if request.has_media:
            call = continuation.by_message(link, request, choice)
        else:
            if vocabulary not in prompts:
                prompts[vocabulary] = array("I", await link.prompt_ids(self._first_call().body))
            ids = [*prompts[vocabulary], *choice.ids]
            call = await continuation.from_ids(
                link, request, ids, self._room(), past_thinking=past_thinking, shows_ids=choice.view.ids
            )
        await track.attach(
            link, call.traits, call.table, StateName.PLAIN if request.constrained and past_thinking else None
        )
        return call

    def _until_answer(self, request: Request) -> Request:
        request, table = request.unconstrained(), self._link.profile.table
        if self._job.plan.tools_bind:
            request = request.with_body({**request.body, "tool_choice": "none"})
        if not (table.format and table.atomic) or table.format.answer_start:
            return request
        # The engine then stops by itself, and no token is wasted.
        closers = [table.by_text[closer].id for closer in table.in_use(table.format.end)]
        body = {name: value for name, value in request.body.items() if name != "min_tokens"}  # which would ban them
        return request.with_body({**body, "stop_token_ids": [*(body.get("stop_token_ids") or ()), *closers]})

    def _own_request(self) -> Request:
        request = self._job.plan.request
        if len(self._indexes) == request.n:
            return request
        seed = request.body.get("seed")
        body = {**request.body, "n": 1, **({} if seed is None else {"seed": seed + self._indexes[0]})}
        return replace(request, body=body, n=1)

    def _begin(self, start: Splitter, call: EngineRequest) -> None:
        plan = self._job.plan
        if (self._request.constrained or plan.tools_bind) and not (
            self._link.profile.capabilities.parses_thinking or plan.defer_grammar
        ):
            start = Splitter.new(start.table, StateName.PLAIN)  # the grammar binds from the first token
        self._tracks += (self._job.begin(index, start, call.traits) for index in self._indexes)

    def _room(self) -> int | None:
        return self._job.room(self._link.profile, self._tracks[0].choice.tokens)
