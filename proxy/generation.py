"""The life of one chat request, from its profile to its usage."""

import contextlib

from backends import echo, errors, standin
from backends.backend import Backend
from backends.call import chat_call
from backends.chunks import Update
from backends.client import Headers
from backends.profile import Profile
from middleware import prompt
from middleware.choice import Choice
from middleware.errors import ApiError
from middleware.events import Evidence, Json, Step
from middleware.request import ChatRequest, text_of
from middleware.spelling import Spellings
from middleware.splitter import Splitter
from middleware.writer import usage_report
from proxy.leg import Leg
from proxy.logs import Record
from proxy.reply import Reply


class Generation:
    def __init__(
        self,
        request: ChatRequest,
        reply: Reply,
        record: Record,
        backend: Backend,
        profile: Profile,
        headers: Headers,
    ) -> None:
        self._request = request
        self._reply = reply
        self._record = record
        self._backend = backend
        self._profile = profile
        self._headers = headers
        self._tokenizer = backend.tokenizer(profile, headers)
        self._spellings = Spellings(profile.spellings)
        self._call = chat_call(request, profile, self._spellings)
        self.choices: list[Choice] = []
        self._usage: Json = {}  # the engine's, for all choices
        self._prompt_tokens = 0

    async def run(self) -> None:
        try:
            if not self._call.stream.has_ids:
                self._begin(await self._start_from_stand_in())
            await Leg(self._call, self._apply, self._reply, self._tokenizer).run(self._backend.client, self._headers)
            if not self.choices or not all(choice.finish for choice in self.choices):
                raise errors.lost()
            estimated = [await self._settle(choice) for choice in self.choices]
            self._record.estimated = any(estimated)
            if self._request.body.get("return_output_ids_in_sglext"):
                ids = await self._tokenizer.resolve(self._spellings, self._visible_ids)
                self._reply.writer.adopt({"sglext": {"output_ids": ids}})
            self._reply.writer.finish(self._report())
        finally:
            self._write_record()

    def _visible_ids(self) -> list[list[int]]:
        return [list(choice.visible_ids()) for choice in self.choices]

    def _begin(self, start: Splitter) -> None:
        request, stream = self._request, self._call.stream
        if request.constrained and not self._profile.wire.gates:
            start = Splitter.new(start.grammar, "plain")  # the grammar binds from the first token
        self.choices = [Choice(index, start, stream, request.view) for index in range(request.n)]

    def _start_from(self, ids: list[int], *, continued: bool) -> Splitter:
        if not (ids and self._profile.tokenizes):
            return Splitter.new(self._call.grammar, self._profile.default_state)
        return prompt.starting_state(
            self._call.grammar,
            ids,
            self._profile.cue,
            self._spellings,
            continued=continued,
            after_tool=self._request.after_tool,
        )

    async def _start_from_stand_in(self) -> Splitter:
        request, profile = self._request, self._profile
        if isinstance(given := request.body.get("input_ids"), list):
            return await self._tokenizer.resolve(self._spellings, lambda: self._start_from(given, continued=True))
        ids = await standin.prompt_like(request, profile, self._tokenizer) if profile.format and profile.renders else []
        start = await self._tokenizer.resolve(self._spellings, lambda: self._start_from(ids, continued=False))
        if request.continued and request.messages[-1].get("role") == "assistant":
            return prompt.continue_with(start, text_of(request.messages[-1]))
        return start

    def _apply(self, update: Update) -> None:
        if update.prompt_ids:
            self._prompt_tokens = len(update.prompt_ids)
        if not self.choices and update.steps:
            ids = update.prompt_ids or []
            if self._call.may_echo:
                echo.check(ids, self._spellings)
            self._begin(self._start_from(ids, continued=self._request.continued))
        if usage := update.usage:
            self._prompt_tokens = usage.get("prompt_tokens") or self._prompt_tokens
            if not (update.steps and self._call.streamed):
                self._usage = usage
        self._reply.writer.adopt(update.envelope)
        while update.steps:
            self._step(update.steps[0], update.usage)
            update.steps.popleft()
        for choice, ids in zip(self.choices, update.output_ids or (), strict=False):
            choice.learn_ids(ids)

    def _step(self, step: Step, usage: Json | None) -> None:
        if not 0 <= step.index < len(self.choices):
            raise errors.malformed("a choice that was not asked for")
        if step.finish == "abort":
            raise ApiError(502, "engine_aborted", "The engine aborted the request.")
        choice = self.choices[step.index]
        deltas = choice.read(step)
        running = None
        if self._request.view.running_usage:
            running = usage_report(usage or {}, self._prompt_tokens, choice.tokens, choice.thinking_tokens)
        for delta in deltas:
            self._reply.writer.write(delta, running)
        self._record.mark(token=choice.tokens > 0, answer=choice.answered)

    async def _settle(self, choice: Choice) -> bool:
        """Makes the choice's count as exact as the evidence allows. Returns whether it is an estimate."""
        reported = self._usage.get("completion_tokens")
        ids_whole = bool(choice.ids) and reported in (None, sum(len(each.ids) for each in self.choices))
        splitter, grammar = choice.reader.splitter, self._profile.grammar
        live_exact = splitter.exact and choice.evidence is not Evidence.TEXT
        if choice.stream.has_ids and live_exact and ids_whole:
            return False
        with contextlib.suppress(ApiError):  # a reply that is complete is not failed for its count
            if ids_whole and grammar.replayable and self._profile.tokenizes:
                if grammar.atomic or splitter.thinking or not live_exact:
                    choice.start = choice.start.on(grammar)
                    await self._tokenizer.resolve(self._spellings, choice.recount)
                return False
            if not choice.thought or (live_exact and not choice.stream.has_ids):
                return False
            splitter.thinking_tokens = len(await self._tokenizer.encode(choice.thought.decode()))
        return True

    def _report(self) -> Json:
        completion = self._usage.get("completion_tokens") or sum(choice.tokens for choice in self.choices)
        thinking = min(sum(choice.thinking_tokens for choice in self.choices), completion)
        return usage_report(self._usage, self._prompt_tokens, completion, thinking, estimated=self._record.estimated)

    def _write_record(self) -> None:
        record = self._record
        record.evidence = (self.choices[0].evidence if self.choices else self._call.stream.evidence).value
        record.finish_reason = ",".join(sorted({c.finish for c in self.choices if c.finish})) or None
        record.count(self._report())
