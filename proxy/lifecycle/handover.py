"""One choice on its way through the legs: passes its steps on, and makes its cuts."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace

from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.formats.table import MarkerTable, StateName
from middleware.output import cuts
from middleware.output.choice import Choice
from middleware.output.gate import Cause, Gate, GateRules
from middleware.output.stops import engine_stops
from middleware.split.readers import StreamTraits
from middleware.steps import Delta, Evidence, Step
from proxy.lifecycle.plan import Plan


class Track:
    def __init__(self, choice: Choice, rules: GateRules, show: Callable[[Choice, list[Delta]], None]) -> None:
        self.choice = choice
        self.gate = Gate(choice, rules)
        self.estimated = False
        self.causes: list[Cause] = []
        self._send = show
        self._repeated_ids = self._repeated_logprobs = 0  # that the client has, of tokens that a failover took back
        self._leg_ids: list[int] | None = None

    @property
    def interrupted(self) -> bool:
        return self.gate.cause is not None or self.stopped

    @property
    def stopped(self) -> bool:
        return bool(self.choice.stops and self.choice.stops.hit)

    @property
    def past_thinking(self) -> bool:
        reader = self.choice.reader
        closed = reader.splitter.state.name not in (StateName.START, StateName.HEADER)
        cut_for_grammar = Cause.SCHEMA in self.causes and not self.gate.rules.until_answer
        return not reader.thinking and (closed or cut_for_grammar)

    def drain(self) -> None:
        """May raise `NeedsText`, and then goes on from there."""
        ready = self.gate.ready
        while ready and not self.stopped:
            self._read(ready[0])
            ready.popleft()

    def leg_gave(self, ids: list[int]) -> None:
        """Takes the ids of a leg whose stream had none, which arrive at its end. May raise `NeedsText`."""
        choice, gate = self.choice, self.gate
        if gate.waiting_for_ids and len(ids) == choice.tokens + sum(step.tokens for step in gate.held):
            traits = replace(choice.traits, evidence=Evidence.IDS, has_ids=True)
            self._show(choice, choice.attach(traits, choice.start.table))
            choice.learn_ids(ids[: choice.tokens])
            gate.stop_waiting(ids[choice.tokens :])
        elif not choice.traits.has_ids:
            self._leg_ids = ids
        self.stop_waiting()

    def stop_waiting(self) -> None:
        """Reads the steps that waited for the leg's ids, whether or not those came."""
        if self.gate.waiting_for_ids:
            self.gate.stop_waiting(None)
        self.drain()

    def end_leg(self) -> None:
        if self._leg_ids is not None:
            self.choice.learn_ids([*self.choice.ids, *self._leg_ids])
            self._leg_ids = None

    async def attach(
        self, link: ModelClient, traits: StreamTraits, table: MarkerTable, state: StateName | None = None
    ) -> None:
        deltas = await link.resolve(lambda: self.choice.attach(traits, table, state))
        if self.choice.tokens:  # or the reply would begin before an engine has accepted the request
            self._show(self.choice, deltas)
        self.gate = Gate(self.choice, self.gate.rules)

    async def stop(self, link: ModelClient) -> None:
        """Ends the choice at the stop string that it has met."""
        choice = self.choice
        assert choice.stops and choice.stops.hit
        hit, discard = choice.stops.hit, 0
        if self._leg_ids is not None:
            choice.learn_ids([*choice.ids, *self._leg_ids][: choice.tokens])
        if len(choice.ids) == choice.tokens:
            with contextlib.suppress(ApiError):  # the reply is complete, so it is not failed for its count
                discard = await link.resolve(lambda: cuts.past_stop(choice.ids, hit, link.token_text))
        ending = Step(finish="stop", choice_fields={link.dialect.stop_field: hit.stop})
        self._show(choice, choice.end_at_stop(ending, discard))

    async def recover(self, link: ModelClient, *, has_tools: bool) -> None:
        """Its engine is gone. What the choice has not read is dropped, and the rest becomes ids for `link`."""
        choice, table = self.choice, link.profile.table
        self.causes.append(Cause.FAILOVER)
        self.gate, self._leg_ids = Gate(choice, replace(self.gate.rules, wait_for_ids=False)), None
        taken_back = 0
        if choice.traits.vocabulary == link.profile.fingerprint and len(choice.ids) == choice.tokens:
            keep = cuts.before_unseen_call(choice, table) if has_tools else choice.tokens
            keep = await link.resolve(lambda: cuts.whole_characters(choice.ids, keep, link.token_text))
            if taken_back := choice.tokens - keep:
                choice.learn_ids(choice.ids[:keep])
        else:
            await self._ids_from_text(link)
        await self._catch_up(link, list(choice.ids))
        if not (choice.view.hide_thinking and choice.reader.thinking):
            self._repeated_ids += taken_back
            self._repeated_logprobs += taken_back

    async def close_thinking(self, link: ModelClient, plan: Plan, room: Callable[[], int | None]) -> None:
        """Keeps what the gate's rules allow, and hands over to the answer. That may also finish the choice."""
        choice, gate, table = self.choice, self.gate, link.profile.table
        assert gate.cause is not None
        self.causes.append(gate.cause)
        ids = await self._all_ids(link)
        keep, over, goes_on = await link.resolve(lambda: cuts.place(choice, ids, gate, table, link.token_text))
        await self._catch_up(link, ids[:keep])
        if choice.reader.thinking and (goes_on or not (over or keep < len(ids) or gate.held[-1].finish)):
            return  # the ids show that the stream's coarser evidence was wrong, so the thinking goes on
        self.gate.rules = replace(gate.rules, until_answer=False, must_answer=False)

        if choice.reader.thinking:
            # While a grammar waits, the engine is told to stop at the closer, which is then left out of `ids`.
            at_closer = gate.cause is Cause.SCHEMA and not over and gate.held[-1].stop_token in table.by_id
            await self._write_closing(link, plan, room, over=over, stopped_at_closer=at_closer)
        if not choice.finish and (left := room()) is not None and left <= 0:
            await self.finish(link, "length")

    async def finish(self, link: ModelClient, reason: str, stop: str | int | None = None) -> None:
        step = Step(finish=reason, choice_fields={link.dialect.stop_field: stop})
        await link.resolve(lambda: self._read(step))

    async def settle(self, link: ModelClient, *, ids_complete: bool) -> None:
        """Makes the count as exact as the evidence allows."""
        choice, table = self.choice, link.profile.table
        has_ids = ids_complete and len(choice.ids) == choice.tokens > 0
        splitter = choice.reader.splitter
        exact = splitter.exact and choice.traits.evidence is not Evidence.TEXT
        if choice.traits.has_ids and exact and has_ids and not self.causes:
            return
        with contextlib.suppress(ApiError):  # the reply is complete, so it is not failed for its count
            same_ids = has_ids and choice.traits.vocabulary == link.profile.fingerprint
            if same_ids and table.recountable and link.profile.tokenizes:
                if table.atomic or splitter.thinking or not exact:
                    await link.resolve(lambda: choice.recount(table))
                return
            if not choice.thought or (exact and not choice.traits.has_ids):
                return
            if not self.causes:  # a cut has counted already
                splitter.thinking_tokens = len(await link.tokenizer.encode(choice.thought.decode()))
        self.estimated = True

    def _show(self, choice: Choice, deltas: list[Delta]) -> None:
        for delta in deltas if self._repeated_ids or self._repeated_logprobs else ():
            ids, logprobs = min(self._repeated_ids, len(delta.ids)), min(self._repeated_logprobs, len(delta.logprobs))
            del delta.ids[:ids], delta.logprobs[:logprobs]
            self._repeated_ids -= ids
            self._repeated_logprobs -= logprobs
        self._send(choice, deltas)

    def _read(self, step: Step) -> None:
        self._show(self.choice, self.choice.read(step))

    async def _all_ids(self, link: ModelClient) -> list[int]:
        """Of what the choice has read and the gate has held, less any end-of-turn token."""
        choice, held = self.choice, self.gate.held
        ended = bool(held) and held[-1].end_of_turn
        if choice.traits.has_ids:
            ids = [*choice.ids, *(token for step in held for token in step.ids or ())]
        elif self._leg_ids is not None:
            ids, self._leg_ids = [*choice.ids, *self._leg_ids], None
            if not ended:
                del ids[choice.tokens + sum(step.tokens for step in held) :]
        else:
            return await self._ids_from_text(link)
        ids = ids[:-1] if ended else ids
        choice.learn_ids(ids[: choice.tokens])
        return ids

    async def _ids_from_text(self, link: ModelClient) -> list[int]:
        """These need not be the tokens that the model chose, so the counts become estimates."""
        choice, table = self.choice, link.profile.table
        self.estimated = True
        choice.learn_ids(await link.encode_marked(choice.reader.said_in(table), table))
        held = "".join(table.mark(step.thinking + step.text) for step in self.gate.held)
        return [*choice.ids, *await link.encode_marked(held, table)]

    async def _catch_up(self, link: ModelClient, ids: list[int]) -> None:
        """From here to the next leg, the steps are ours: their ids are known, and every marker has its text."""
        choice, held, table = self.choice, self.gate.held, link.profile.table
        ours = StreamTraits(
            Evidence.IDS, link.token_text, True, printed=set(table.by_id), vocabulary=link.profile.fingerprint
        )
        await self.attach(link, ours, table)
        step = await link.resolve(lambda: cuts.catch_up(choice, ids, held, table, link.token_text))
        await link.resolve(lambda: self._read(step))
        await link.resolve(lambda: choice.recount(table))

    async def _write_closing(
        self, link: ModelClient, plan: Plan, room: Callable[[], int | None], *, over: bool, stopped_at_closer: bool
    ) -> None:
        """Ends the thinking as the template would. `over` says that the thinking has passed its limit."""
        choice, rules, request = self.choice, self.gate.rules, plan.request
        # A hand-over that allows a call also allows more thinking, so the model is offered it only once.
        calls_in_header = request.forces_tool and link.profile.chat_loses_thinking(tools=True)
        tools = request.has_tools and (calls_in_header or not request.constrained) and not choice.cuts
        closing = cuts.closing(choice.reader.splitter, link.profile.closing, tools=tools)
        if stopped_at_closer:
            await self._insert(link, plan, closing.marker, room())  # the model's own, so this is no cut
            return
        spare = sys.maxsize if rules.limit is None else rules.limit - choice.thinking_tokens
        if over and 0 < rules.wrap_up <= spare:
            await self._insert(link, plan, cuts.last_words(plan.wrap_up, closing), room())
        elif spare == rules.newlines or (spare > rules.newlines and not choice.reader.said.endswith(b"\n")):
            await self._insert(link, plan, closing.before, room(), optional=True)
        await self._insert(link, plan, closing.marker, room(), cut=True)
        await self._insert(link, plan, closing.after, room(), optional=True)

    async def _insert(
        self, link: ModelClient, plan: Plan, marked: str, room: int | None, *, optional: bool = False, cut: bool = False
    ) -> None:
        """Writes text of our own. If that would end the choice, optional text is left out instead."""
        if not marked or self.choice.finish:
            return
        table = link.profile.table
        ids, text = await link.encode_own(marked, table), marked.translate(table.names)
        stops = engine_stops(plan.request.body)
        met: list[str | int] = [
            *(stop for stop in stops if stop in text),
            *(t for t in ids if t in self.gate.rules.stop_tokens),
        ]
        if optional and (met or (room is not None and len(ids) >= room)):
            return
        if met or (room is not None and len(ids) > room):
            await self.finish(link, "stop" if met else "length", met[0] if met else None)
            return
        logprobs = bool(plan.request.body.get("logprobs"))
        await link.resolve(lambda: self._read(cuts.inserted(ids, text, link.token_text, logprobs=logprobs, cut=cut)))
