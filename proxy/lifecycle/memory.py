"""Handles one request's dealings with the store: it restores earlier thinking, and stores the new and the counts."""

import asyncio
import secrets
import time
from collections import Counter

from backends.model import ModelClient
from backends.requests.rendering import rendering_for
from middleware.errors import ApiError
from middleware.output.choice import Phase
from middleware.output.thoughts import NextTurn
from middleware.request import turns
from middleware.request.history import with_thinking
from middleware.request.model import Request
from middleware.request.naming import Turn, questions_of
from middleware.request.turns import Rendering
from proxy.caller import Caller
from proxy.lifecycle.generation import Generation
from proxy.lifecycle.recall import recall
from proxy.lifecycle.resumable import Resumable
from proxy.service import Service
from proxy.telemetry.record import RequestRecord
from state.store import Miss, Report, Unavailable

_PHASES = tuple(Phase)


class Memory:
    """Restores a request's earlier thinking, and reports its generation to the store while it runs and at its end."""

    def __init__(
        self, service: Service, caller: Caller, request: Request, record: RequestRecord, stream: Resumable | None
    ) -> None:
        self._service = service
        self._caller = caller
        self._record = record
        self._request_id, self._model_name = record.request_id, request.model
        # A stream's reports carry its name and its owner, so that they count once whichever proxy finishes it.
        self._id = stream.name if stream else secrets.token_hex(16)
        self._owner = stream.owner if stream else None
        self._began = time.monotonic()
        # Callers with no key share their turns, so they must know the whole question to get one.
        self._trusted = not caller.anonymous
        self._outcomes: dict[str, int] = {}  # how many earlier turns had each outcome
        self._next_turn: NextTurn | None = None  # this is set if the reply's thinking is to be stored
        self._generation: Generation | None = None

    @property
    def stores_thinking(self) -> bool:
        return self._next_turn is not None

    @property
    def stores_anything(self) -> bool:
        return self.stores_thinking or bool(self._caller.session)

    async def restore(self, request: Request, model: ModelClient) -> Request | None:
        """Returns the request with the thinking that its client has dropped, or None if there is none to put back."""
        if not self._service.settings.remember:
            return None
        try:
            rendering = await rendering_for(model, request)
        except ApiError:  # the request itself may well succeed
            return None
        name, positions = model.profile.model, turns.positions_to_store(request, rendering)
        self._next_turn = NextTurn(name, request, positions, self._trusted) if positions else None
        if self._caller.anonymous and request.view.shows_prompt:  # it could read another caller's thinking
            return None
        return await self._with_earlier_thinking(request, name, rendering)

    def note_restored(self, *, fits: bool) -> None:
        """Records whether the engine is given the restored thinking, or has refused the longer prompt."""
        count = self._outcomes.pop("restored", 0) + self._outcomes.pop("overflow", 0)
        self._record.restore = self._outcomes = {**self._outcomes, "restored" if fits else "overflow": count}

    def follow(self, generation: Generation) -> None:
        """Makes a generation the one that is reported, both while it runs and at its end."""
        self._generation = generation
        if self._caller.session:
            self._service.reporter.watch(self._caller.scope, self._report)

    def abandon(self) -> None:
        """Drops the generation, so that nothing more is reported of it."""
        self._generation = None

    async def store(self) -> None:
        """Ends the request, and waits until its report is in the store."""
        for written in self.end():
            await written.wait()

    def end(self) -> list[asyncio.Event]:
        """Gives the reporter the last report, and returns what to wait for. Repeating this does nothing."""
        report = self._report() if self.stores_anything else None
        if report and self._generation:
            report.ended = True
            if self._next_turn:
                report.thoughts, report.thoughtless = self._next_turn.records_for(self._generation.output)
        worth_it = bool(report and (report.session or report.thoughts or report.thoughtless))
        self._generation = None
        return self._service.reporter.end(self._caller.scope, self._report, report if worth_it else None)

    async def _with_earlier_thinking(self, request: Request, model: str, rendering: Rendering) -> Request | None:
        messages = list(request.messages)
        wanted = turns.rendered_turns(messages[:-1] if request.continued else messages, rendering)
        if not wanted:
            return None
        if not request.controls.restore:
            self._record.restore = {"off": len(wanted)}
            return None
        questions = questions_of(messages)
        earlier = [Turn(model, questions[at], messages[at]) for at in wanted]
        try:
            found = await recall(self._service.store, self._caller.scope, earlier, trusted=self._trusted)
        except Unavailable:
            self._record.restore = {"unavailable": len(wanted)}
            return None
        outcomes: Counter[str] = Counter()
        for at, thought in zip(wanted, found, strict=True):
            if isinstance(thought, Miss):
                outcomes["client" if messages[at].get("reasoning_content") else thought.value] += 1
            elif turns.lacks(messages[at], thought):
                messages[at] = with_thinking("reasoning_content", messages[at], rendering.fit(thought))
                outcomes["restored"] += 1
            else:
                outcomes["client"] += 1
        self._record.restore = self._outcomes = dict(outcomes)
        return request.with_fields(messages=messages) if outcomes["restored"] else None

    def _report(self) -> Report | None:
        """Returns how the generation stands, or None if no engine has given it a token."""
        generation = self._generation
        if generation is None or not generation.output.has_tokens:
            return None
        choices, usage = generation.output.choices, generation.live_usage()
        phases = [choice.phase for choice in choices.values() if not choice.finish] or [choices[min(choices)].phase]
        status = {
            "request_id": self._request_id,
            "model": self._model_name,
            "phase": min(phases, key=_PHASES.index).value,
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "reasoning_tokens": usage.reasoning_tokens,
        }
        return Report(self._id, self._caller.session_name, status, owner=self._owner, began=self._began)
