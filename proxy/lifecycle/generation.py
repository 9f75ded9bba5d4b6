"""One chat request's choices, run to their end and summed up."""

from collections.abc import Callable
from dataclasses import replace

from backends.model import ModelClient
from middleware.apis.chat.encode import usage_report
from middleware.output import cuts
from middleware.output.choice import Choice
from middleware.output.gate import Cause
from middleware.output.journal import Replay
from middleware.split.splitter import Splitter
from middleware.steps import Delta
from middleware.types import Json
from proxy.cycles import weakly
from proxy.lifecycle.driver import Driver, together
from proxy.lifecycle.job import Job
from proxy.lifecycle.plan import Plan
from proxy.lifecycle.reply import Reply
from proxy.lifecycle.routing import Routing
from proxy.telemetry.logs import Record


class Generation:
    def __init__(
        self, plan: Plan, routing: Routing, reply: Reply, record: Record, listener: Callable[[Delta], None] | None
    ) -> None:
        """A `listener` hears each delta. The finish reasons then wait for `finish`, so that it can act first."""
        self._job = Job(plan, reply, routing, weakly(self._show), reply.journal)
        self._request = plan.request
        self._writer = reply.writer
        self._record = record
        self._listener = listener
        self._endings: list[tuple[Delta, Json | None]] = []  # each with its running usage

    @property
    def choices(self) -> list[Choice]:
        return [track.choice for _, track in sorted(self._job.tracks.items())]

    @property
    def has_tokens(self) -> bool:
        return self._job.has_tokens

    def open_choice(self) -> int | None:
        finished = {choice.index for choice in self.choices if choice.finish and not self._listener}
        return next((index for index in range(self._request.n) if index not in finished), None)

    async def run(self, link: ModelClient, earlier: tuple[Json, list[Json]] | None = None) -> None:
        """`earlier` is the checkpoint and the journal of a proxy that could not finish."""
        job, n = self._job, self._request.n
        self._record.served_model = link.profile.model
        job.has_final_ids = link.profile.capabilities.has_final_ids
        try:
            if job.plan.budget is not None or job.plan.reserve:
                await self._measure_insertions(link)
            if earlier:
                await self._replay(link, *earlier)
            resuming = job.has_tokens
            if not resuming:
                job.tracks.clear()
            if n > 1 and (job.plan.may_cut or resuming):
                await together(Driver(job, link, [index]).run(resuming=resuming) for index in range(n))
            else:
                await Driver(job, link, range(n)).run(resuming=resuming)
            await self._write_final_ids(link)
        finally:
            self._write_record()

    def write_endings(self) -> None:
        while self._endings:
            self._writer.write(*self._endings.pop(0))

    def finish(self) -> None:
        self.write_endings()
        self._writer.finish(self.usage())

    def counts(self) -> tuple[int, int, int]:
        """Of prompt, completion and reasoning tokens."""
        job = self._job
        completion, thinking = job.uncounted, 0
        for track in job.tracks.values():
            completion += track.choice.tokens
            thinking += track.choice.thinking_tokens
        for lane in job.lanes:  # nearly always a token an event, and settled before the end
            completion += lane.unsettled
            thinking += lane.unsettled * lane.track.choice.reader.thinking
        return job.prompt_tokens, completion, min(thinking, completion)

    def usage(self) -> Json:
        return usage_report(self._job.usage, *self.counts(), estimated=self._estimated())

    def checkpoint(self) -> Json:
        """What the journal of the choices does not hold."""
        job = self._job
        return {"usage": job.usage, "prompt_tokens": job.prompt_tokens, "estimated": self._estimated()}

    async def _replay(self, link: ModelClient, checkpoint: Json, entries: list[Json]) -> None:
        job = self._job
        job.usage, job.prompt_tokens = checkpoint.get("usage", {}), checkpoint.get("prompt_tokens", 0)
        job.apply_reserve(link.profile)
        replay = Replay(
            entries, link.profile.format, link.token_text, lambda *start: job.begin(*start).choice, self._show
        )
        await link.resolve(replay.run)
        self._writer.restore(checkpoint["writer"])
        job.reply.caught_up()
        for track in job.tracks.values():
            track.estimated = checkpoint["estimated"]

    async def _measure_insertions(self, link: ModelClient) -> None:
        job, table = self._job, link.profile.table
        assert table.format is not None
        closing = cuts.closing(Splitter.new(table), link.profile.closing)
        closer = await link.encode_own(closing.marker, table)
        openers = table.in_use(table.format.start)
        opener = await link.encode_own(table.mark(openers[0]), table) if openers else closer
        job.markers = len(opener) + len(closer) + len(await link.encode_own(closing.after, table))
        job.newlines = len(await link.encode_own(closing.before, table))
        job.wrap_up = len(await link.encode_own(cuts.last_words(job.plan.wrap_up, closing), table))
        job.apply_reserve(link.profile)

    def _show(self, choice: Choice, deltas: list[Delta]) -> None:
        job, running = self._job, None
        if self._request.view.running_usage:
            running = usage_report(job.usage, job.prompt_tokens, choice.tokens, choice.thinking_tokens)
        for delta in deltas:
            if self._listener:
                self._listener(delta)
                if delta.finish:
                    ending = Delta(delta.index, finish=delta.finish, choice_fields=delta.choice_fields)
                    self._endings.append((ending, running))
                    delta = replace(delta, finish=None, choice_fields={})
            self._writer.write(delta, running)
        self._record.mark(token=choice.tokens > 0, answer=choice.answered)

    async def _write_final_ids(self, link: ModelClient) -> None:
        """Ids that the client asked for in SGLang's ways, which come only at the end."""
        body, choices = self._request.body, self.choices
        in_choices = self._request.view.ids and link.dialect.ids_field != "token_ids"
        if not (in_choices or body.get("return_output_ids_in_sglext") or body.get("return_prompt_token_ids")):
            return
        visible = await link.resolve(lambda: [choice.visible_ids(link.profile.table) for choice in choices])
        if body.get("return_output_ids_in_sglext"):
            self._writer.adopt({"sglext": {"output_ids": visible}})
        for choice, ids in zip(choices, visible, strict=True):
            fields = {link.dialect.ids_field: ids} if in_choices else {}
            prompt = self._job.prompts.get(link.profile.fingerprint)
            if prompt and self._job.plan.may_cut and not self._request.stream:
                fields["prompt_token_ids"] = list(prompt)
            unsent = ids if in_choices and not choice.view.ids else []
            self._writer.write(Delta(choice.index, ids=unsent, choice_fields=fields))

    def _estimated(self) -> bool:
        return any(track.estimated for track in self._job.tracks.values())

    def _write_record(self) -> None:
        record, job, choices = self._record, self._job, self.choices
        causes = [cause for track in job.tracks.values() for cause in track.causes]
        record.evidence = job.evidence
        record.legs = job.legs
        record.leg_causes = ",".join(sorted(set(causes))) or None
        record.budget_cuts = causes.count(Cause.BUDGET)
        record.finished = sum(bool(choice.finish) for choice in choices)
        record.finish_reason = ",".join(sorted({choice.finish for choice in choices if choice.finish})) or None
        record.unanswered = sum(bool(choice.finish) and not choice.answered for choice in choices) or None
        record.estimated = self._estimated()
        record.count(self.usage())
