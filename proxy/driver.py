"""Takes choices through their legs. An ordinary request is one driver with all its choices, and one leg."""

from collections.abc import Callable
from dataclasses import replace

from backends import echo, errors, resume
from backends.call import Call, chat_call
from backends.chunks import Update
from backends.link import Link
from middleware.choice import Choice
from middleware.errors import ApiError
from middleware.events import Delta, Json
from middleware.gate import Cause, Rules
from middleware.request import ChatRequest
from middleware.splitter import Splitter
from middleware.stops import StopMatcher
from proxy.leg import Leg
from proxy.plan import Plan
from proxy.reply import Reply
from proxy.track import Track

_MAX_CUTS = 6  # a model that keeps returning to its thinking is not given legs for ever


class _IdsIgnored(Exception):
    """The engine has begun again from the messages."""


class Driver:
    def __init__(
        self, plan: Plan, link: Link, indexes: range, reply: Reply, show: Callable[[Choice, list[Delta]], None]
    ) -> None:
        self.link = link
        self.tracks: list[Track] = []
        self.legs = 0
        self.usage: Json = {}  # the first leg's, as far as it came
        self.prompt: list[int] | None = None
        self.prompt_tokens = 0
        self.uncounted = 0  # tokens in the engine's usage that its stream did not show
        self._plan = plan
        self._indexes = indexes
        self._reply = reply
        self._show = show
        self._request = self._own_request()
        self._rules = Rules(plan.budget, 0, plan.defer_grammar, bool(plan.reserve), self._stop_tokens())
        self._markers = 0  # tokens that opening and closing the thinking take
        self._call = self._first_call()
        self.evidence = self._call.stream.evidence  # the first leg's
        self._leg_usage: Json = {}
        self._leg_finished = False
        self._last: Track | None = None

    async def run(self) -> None:
        plan, link = self._plan, self.link
        if plan.budget is not None or plan.reserve:
            await self._measure_insertions()
        if plan.start_from_ids or not self._call.stream.has_ids:
            self._begin(await link.expected_start(self._request, self._call.grammar))
        if plan.start_from_ids:
            await self._prepare_next_leg()
        while True:
            try:
                await self._run_leg()
            except _IdsIgnored:
                link.profile.ids_on_chat = False
                await self._prepare_next_leg()
                continue
            track = self.tracks[0]
            if track.gate.cause and not track.stopped:
                await track.close_thinking(link, plan, self._room)
                if len(track.causes) > _MAX_CUTS and not track.choice.finish:
                    await track.finish(link, "length")
            if track.stopped:
                await track.stop(link)
            if track.choice.finish:
                break
            await self._prepare_next_leg()
        for track in self.tracks:
            await track.settle(link, ids_complete=not self.uncounted)

    # What a leg needs of its driver.

    @property
    def interrupted(self) -> bool:
        return self._last is not None and self._last.interrupted

    async def wind_down(self) -> bool:
        """Returns whether the rest of an interrupted stream is worth reading, for its ids and usage."""
        rid = self._call.body.get("rid") if self.link.dialect.aborts_by_id else None
        return self._leg_finished or (rid is not None and await self.link.abort(rid))

    def apply(self, update: Update) -> None:
        """May raise `Unspelled`, and is then called again with what is left of the update."""
        self._note_prompt(update)
        if not self.tracks and update.steps:
            start = self.link.start_from(
                update.prompt_ids or [], self._request, self._call.grammar, continued=self._request.continued
            )
            self._begin(start)
        self._reply.writer.adopt(update.envelope)
        if self._last:
            self._last.drain()
        while update.steps:
            step = update.steps[0]
            if not 0 <= step.index < len(self.tracks):
                raise errors.malformed("a choice that was not asked for")
            self._last = track = self.tracks[step.index]
            if not track.interrupted:
                if step.finish == "abort":
                    raise ApiError(502, "engine_aborted", "The engine aborted the request.")
                track.gate.admit(step)
            self._leg_finished |= bool(step.finish)
            update.steps.popleft()
            track.drain()
        for track, ids in zip(self.tracks, update.output_ids or (), strict=False):
            track.leg_gave(ids)

    def _note_prompt(self, update: Update) -> None:
        call, usage = self._call, update.usage
        if usage and not (update.steps and call.streamed):
            self._leg_usage = usage
        length = update.prompt_length
        if not length:
            return
        if call.may_echo and update.prompt_ids:
            echo.check(update.prompt_ids, self.link.spellings)
        if call.prompt_length is not None:
            if length != call.prompt_length and "messages" in call.body:
                raise _IdsIgnored
            call.prompt_length = None
        if self.legs == 1:
            self.usage = usage if usage and (not self.usage or not update.steps) else self.usage
            if update.prompt_ids and self._plan.governed and not self._plan.start_from_ids:
                self.prompt = update.prompt_ids
            if not self.prompt_tokens:
                self.prompt_tokens = length
                self._apply_reserve()

    async def _run_leg(self) -> None:
        self.legs += 1
        self._leg_usage, self._leg_finished, self._last = {}, False, None
        before = sum(track.choice.tokens for track in self.tracks)
        headers = dict(self.link.headers)
        if self.legs > 1 or self._indexes.start:  # some releases of vLLM refuse an id that is running
            headers["X-Request-Id"] += f"-{self._indexes.start}.{self.legs}"
        await Leg(self._call, self, self._reply, self.link).run(headers)
        if self.legs == 1 and self.tracks:
            self.evidence = self.tracks[0].choice.stream.evidence
        if self.interrupted:
            return
        if not self.tracks or not all(track.choice.finish for track in self.tracks):
            raise errors.lost()
        for track in self.tracks:
            track.end_leg()
        if reported := self._leg_usage.get("completion_tokens"):
            self.uncounted = before + reported - sum(track.choice.tokens for track in self.tracks)

    async def _prepare_next_leg(self) -> None:
        link, track = self.link, self.tracks[0]
        choice, grammar = track.choice, link.profile.grammar
        request = resume.later(self._request, choice.tokens, self._room())
        if track.gate.rules.until_answer:
            request = self._until_answer(request)
        past_thinking = not (choice.reader.thinking or track.gate.rules.until_answer) and (
            bool(track.causes) or choice.answered or self._plan.start_from_ids
        )
        if grammar.format and grammar.format.reopen and past_thinking and Cause.BUDGET in track.causes:
            openers = {str(atom.id): -100 for text, atom in grammar.by_text.items() if text in grammar.format.start}
            request = request.with_body(
                {**request.body, "logit_bias": {**(request.body.get("logit_bias") or {}), **openers}}
            )
        if request.has_media:
            self._call = resume.by_message(link, request, choice)
        else:
            if self.prompt is None:
                self.prompt = await link.prompt_ids(self._first_call().body)
            self._call = await resume.from_ids(
                link, request, [*self.prompt, *choice.ids], self._room(), past_thinking=past_thinking
            )
        await track.attach(
            link, self._call.stream, self._call.grammar, "plain" if request.constrained and past_thinking else None
        )

    def _own_request(self) -> ChatRequest:
        request = self._plan.request
        if len(self._indexes) == request.n:
            return request
        seed = request.body.get("seed")
        body = {**request.body, "n": 1, **({} if seed is None else {"seed": seed + self._indexes.start})}
        return replace(request, body=body, n=1)

    def _stop_tokens(self) -> list[int]:
        return self._request.body.get("stop_token_ids") or []

    def _first_call(self) -> Call:
        request = self._until_answer(self._request) if self._plan.defer_grammar else self._request
        return chat_call(request, self.link.profile, self.link.spellings, may_cut=self._plan.governed)

    def _until_answer(self, request: ChatRequest) -> ChatRequest:
        request, grammar = request.unconstrained(), self.link.profile.grammar
        if not (grammar.format and grammar.atomic) or grammar.format.answer_start:
            return request
        # The engine then stops by itself, and no token is wasted.
        closers = [grammar.by_text[closer].id for closer in grammar.in_use(grammar.format.end)]
        body = {name: value for name, value in request.body.items() if name != "min_tokens"}  # which would ban them
        return request.with_body({**body, "stop_token_ids": [*self._stop_tokens(), *closers]})

    def _begin(self, start: Splitter) -> None:
        plan, request = self._plan, self._request
        if request.constrained and not (self.link.profile.wire.gates or plan.defer_grammar):
            start = Splitter.new(start.grammar, "plain")  # the grammar binds from the first token
        view = replace(request.view, ids=request.view.ids and self._call.stream.has_ids)
        keep = bool(request.body.get("include_stop_str_in_output") or request.body.get("no_stop_trim"))
        for index in self._indexes:
            stops = StopMatcher(plan.stops, keep=keep) if plan.stops else None
            choice = Choice(index, start, self._call.stream, view, stops, request.body.get("min_tokens") or 0)
            self.tracks.append(Track(choice, self._rules, self._show))

    async def _measure_insertions(self) -> None:
        link, rules = self.link, self._rules
        grammar = link.profile.grammar
        assert grammar.format is not None
        closer = await link.encode_own(Splitter.new(grammar).handover(), grammar)
        openers = grammar.in_use(grammar.format.start)
        self._markers = len(closer) + len(
            await link.encode_own(grammar.mark(openers[0]), grammar) if openers else closer
        )
        self._apply_reserve()
        if self._plan.wrap_up:
            rules.wrap_up = len(await link.encode_own(self._plan.wrap_up, grammar))

    def _apply_reserve(self) -> None:
        if self._plan.reserve and (room := self._room(0)) is not None:
            limit = max(room - self._plan.reserve - self._markers, 0)
            self._rules.limit = limit if self._rules.limit is None else min(limit, self._rules.limit)

    def _room(self, spent: int | None = None) -> int | None:
        """Tokens left for the choice, under `max_tokens` and the model's context."""
        context = self.link.profile.context
        total = self._request.max_tokens or (
            context - self.prompt_tokens - 1 if context and self.prompt_tokens else None
        )
        return None if total is None else total - (self.tracks[0].choice.tokens if spent is None else spent)
