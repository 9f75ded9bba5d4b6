"""Takes a choice from the end of one leg to the start of the next, or to its own end.

`middleware.output` decides where to cut and what to write. This module puts those steps in order, and asks the engine
for the ids and the text that they need.
"""

import contextlib
from functools import partial

from backends.model import ModelClient
from middleware.errors import ApiError
from middleware.events import FinishReason, ThinkingEnd
from middleware.formats.table import MarkerTable, StateName
from middleware.output import closing, cuts
from middleware.output.choice import Choice
from middleware.output.closing import ClosingSizes, Insertion
from middleware.output.gate import Cause
from middleware.output.output import Output
from middleware.request.plan import Plan
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Channel, Evidence, Span


async def measure_closing(model: ModelClient, plan: Plan) -> ClosingSizes:
    """Counts the tokens that a cut would write."""
    table = model.profile.table
    assert table.format is not None
    texts = closing.closing_for(Splitter.new(table), model.profile.closing)
    openers = table.in_use(table.format.start)

    async def size(marked: str) -> int:
        return len(await model.encode_own(marked, table))

    opener = table.mark(openers[0]) if openers else texts.marker
    markers = await size(opener) + await size(texts.marker) + await size(texts.after)
    return ClosingSizes(markers, wrap_up=await size(texts.last_words(plan.wrap_up)), newlines=await size(texts.before))


def _why_closed(cause: Cause, *, over: bool, ended_turn: bool) -> ThinkingEnd:
    """Returns why thinking is closed. While a grammar waits, the proxy also writes a closer that the model chose."""
    if cause is Cause.LOOP:
        return ThinkingEnd.LOOP
    if over or (cause is Cause.BUDGET and not ended_turn):
        return ThinkingEnd.BUDGET
    return ThinkingEnd.END_OF_TURN if ended_turn or cause is Cause.NO_ANSWER else ThinkingEnd.MODEL


def needs_recount(choice: Choice, output: Output) -> bool:
    """Whether a finished choice's count of thinking tokens may be wrong. After one leg with ids, it mostly is not."""
    return bool(choice.causes) or not (choice.traits.has_ids and _is_exact(choice) and _has_every_id(choice, output))


def _has_every_id(choice: Choice, output: Output) -> bool:
    return not output.uncounted and choice.knows_all_ids and choice.tokens > 0


def _is_exact(choice: Choice) -> bool:
    return choice.reader.splitter.exact and choice.traits.evidence is not Evidence.TEXT


class Handover:
    """Acts on one choice, with the help of one model. It has no state of its own."""

    def __init__(self, choice: Choice, model: ModelClient, output: Output) -> None:
        self._choice = choice
        self._model = model
        self._output = output
        self._request = output.plan.request
        self._table = model.profile.table_for(self._request)

    def room(self) -> int | None:
        """Returns how many more tokens the choice may have, or None if that is not known."""
        total = self._model.profile.output_limit(self._output.prompt_tokens, self._request.max_tokens)
        return None if total is None else total - self._choice.tokens

    async def attach(self, traits: StreamTraits, table: MarkerTable, state: StateName | None = None) -> None:
        await self._model.resolve(lambda: self._choice.attach(traits, table, state))

    async def finish(self, reason: FinishReason, stop: str | int | None = None) -> None:
        await self._model.resolve(lambda: self._choice.read(self._model.dialect.ending(reason, stop)))

    async def finish_if_out_of_room(self) -> None:
        if not self._choice.finish and (room := self.room()) is not None and room <= 0:
            await self.finish(FinishReason.LENGTH)

    async def end_at_stop(self) -> None:
        """Ends the choice if it has met a stop string."""
        choice, model, discard = self._choice, self._model, 0
        if (hit := choice.stop_hit) is None:
            return
        choice.keep_leg_ids()
        if choice.knows_all_ids:
            with contextlib.suppress(ApiError):  # the reply is complete, so it is not failed for its count
                discard = await model.resolve(lambda: cuts.past_stop(choice.ids, hit, model.token_text))
        choice.end_at_stop(model.dialect.ending(FinishReason.STOP, hit.stop), discard)

    async def close_thinking(self) -> None:
        """Keeps what the closed gate's rules allow, and then closes the thinking. That may also finish the choice."""
        choice, model = self._choice, self._model
        cause, last = choice.gate.cause, choice.gate.held[-1]
        assert cause is not None
        if self._table.format is None:  # there is no thinking to keep, and only an answer closes the gate
            choice.gate.give_up_on_call()
            choice.drop_leg(cause)
            return
        choice.note_cause(cause)
        read, known = choice.tokens, choice.ids_with_held()
        taken_back = read - choice.tokens  # a stop token can come in a step with text, before the finish says so
        ids = await self._ids_from_text() if known is None else known
        place = await model.resolve(lambda: cuts.place(choice, ids, self._table, model.token_text))
        keep, over, goes_on, before_text = place
        await self._catch_up(ids[:keep])
        if choice.reader.thinking and (goes_on or not (over or keep < len(ids) or last.finish)):
            return  # the ids show that the stream's coarser evidence was wrong, so the thinking goes on
        if not (over or choice.gate.rules.until_answer) and (cause is Cause.SCHEMA or before_text):
            choice.gate.give_up_on_call()
        choice.gate.note_thinking_closed()

        if choice.reader.thinking:
            # While a grammar waits, the engine is told to stop at the closer, which is then left out of `ids`.
            at_closer = cause is Cause.SCHEMA and not over and last.stop_token in self._table.by_id
            if at_closer and not choice.view.hide_thinking:
                choice.expect_repeats(taken_back)
            ended_turn = last.end_of_turn and keep == len(ids) and not at_closer
            choice.note_closing(_why_closed(cause, over=over, ended_turn=ended_turn))
            await self._write_closing(over=over or cause is Cause.LOOP, stopped_at_closer=at_closer)
        elif self._lacks_closer():
            await self._insert(Insertion(closing.empty_thinking(choice.reader.splitter)))
        await self.finish_if_out_of_room()

    async def recover(self) -> None:
        """Prepares a choice whose engine is gone. What it has not read is dropped, and the rest becomes ids."""
        choice, model, plan = self._choice, self._model, self._output.plan
        choice.drop_leg(Cause.FAILOVER)
        taken_back = 0
        if choice.traits.vocabulary == model.profile.fingerprint and choice.knows_all_ids:
            may_hide_call = self._request.has_tools and not choice.calls
            most = cuts.before_unseen_call(choice, self._table) if may_hide_call else choice.tokens
            keep = await model.resolve(lambda: cuts.whole_characters(choice.ids, most, model.token_text))
            if taken_back := choice.tokens - keep:
                choice.learn_ids(choice.ids[:keep])
        else:
            await self._ids_from_text()
        await self._catch_up(list(choice.ids))
        if not (choice.view.hide_thinking and choice.reader.thinking):
            choice.expect_repeats(taken_back)
        # Whatever the old engine did about it, the new one must not bind a grammar before the thinking ends.
        binds = (plan.binds_answer and not plan.may_call) or (plan.tools_bind and plan.defer_grammar)
        choice.gate.close_at_answer(binds and not choice.past_thinking)
        await self.finish_if_out_of_room()

    async def settle_count(self) -> None:
        """Makes a finished choice's count of thinking tokens as exact as the evidence allows."""
        choice, model, table = self._choice, self._model, self._table
        if not needs_recount(choice, self._output):
            return
        has_ids, exact, estimate = _has_every_id(choice, self._output), _is_exact(choice), None
        with contextlib.suppress(ApiError):  # the reply is complete, so it is not failed for its count
            same_ids = has_ids and choice.traits.vocabulary == model.profile.fingerprint
            if same_ids and table.recountable and model.profile.tokenizes:
                if table.atomic or choice.reader.splitter.thinking or not exact:
                    await model.resolve(lambda: choice.recount(table))
                return
            if not choice.thought or (exact and not choice.traits.has_ids):
                return
            if not choice.causes:  # a cut has counted already
                estimate = len(await model.tokenizer.encode(choice.thought.decode()))
        choice.mark_estimated(estimate)

    async def settle_layout(self) -> None:
        """Makes the positions in a finished choice's report exact, if the client wants one and the evidence allows."""
        choice, model, table = self._choice, self._model, self._table
        if not choice.layout:
            return
        same_ids = choice.knows_all_ids and choice.traits.vocabulary == model.profile.fingerprint
        if table.format is None:
            choice.layout.correct([Span(Channel.ANSWER, tokens=choice.tokens)])
        elif same_ids and table.recountable and model.profile.tokenizes:
            with contextlib.suppress(ApiError):  # the reply is complete, so it is not failed for its report
                await model.resolve(lambda: choice.settle_layout(table))

    def _lacks_closer(self) -> bool:
        """Whether the model has answered without thinking, and the engine would keep the grammar waiting for that."""
        choice = self._choice
        has_not_thought = choice.reader.splitter.state.name is StateName.START
        return self._output.plan.needs_closer and has_not_thought and not choice.gate.rules.awaits_call

    async def _ids_from_text(self) -> list[int]:
        """Tokenizes what the choice has read and its gate holds, and gives the choice its share of those ids.

        These need not be the tokens that the model chose, so the counts become estimates.
        """
        choice, model, table = self._choice, self._model, self._table
        choice.mark_estimated()
        said = choice.reader.said_in(table)
        choice.learn_ids(await model.encode_marked(said, table))
        held = (await model.resolve(lambda: choice.said_with_held(table)))[len(said) :]
        return [*choice.ids, *await model.encode_marked(held, table)]

    async def _catch_up(self, ids: list[int]) -> None:
        """Lets the choice read up to the end of `ids`.

        From here to the next leg, the proxy writes the steps, so their ids are known and every marker has its text.
        """
        choice, model, table, held = self._choice, self._model, self._table, self._choice.gate.held
        vocabulary = model.profile.fingerprint
        ours = StreamTraits(Evidence.IDS, model.token_text, True, printed=set(table.by_id), vocabulary=vocabulary)
        await self.attach(ours, table)
        for step in await model.resolve(lambda: cuts.catch_up(choice, ids, held, table, model.token_text)):
            await model.resolve(partial(choice.read, step))
        await model.resolve(lambda: choice.recount(table))

    async def _write_closing(self, *, over: bool, stopped_at_closer: bool) -> None:
        choice, profile = self._choice, self._model.profile
        need_header = profile.chat_loses_thinking(tools=True) or self._output.plan.describes_turn
        tools = closing.offers_call(choice, self._request, calls_need_header=need_header)
        texts = closing.closing_for(choice.reader.splitter, profile.closing, tools=tools)
        if stopped_at_closer:
            await self._insert(Insertion(texts.marker))  # the model wrote this closer, so it is no cut
            return
        for insertion in closing.insertions(choice, texts, self._output.plan.wrap_up, over=over):
            await self._insert(insertion)

    async def _insert(self, insertion: Insertion) -> None:
        """Adds the proxy's own text to the choice, or ends the choice where the engine would have ended it."""
        choice, model, request, room = self._choice, self._model, self._request, self.room()
        if not insertion.text or choice.finish:
            return
        ids, text = await model.encode_own(insertion.text, self._table), insertion.text.translate(self._table.names)
        stop = closing.stop_within(request, text, ids)
        if insertion.optional and (stop is not None or (room is not None and len(ids) >= room)):
            return
        if stop is not None:
            await self.finish(FinishReason.STOP, stop)
        elif room is not None and len(ids) > room:
            await self.finish(FinishReason.LENGTH)
        else:
            options = {"logprobs": request.logprobs, "cut": insertion.cut}
            await model.resolve(lambda: choice.read(closing.inserted_step(ids, text, model.token_text, **options)))
