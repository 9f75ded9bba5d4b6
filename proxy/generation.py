"""One chat request's choices, run to their end and summed up."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from backends.link import Link
from middleware.choice import Choice
from middleware.events import Delta, Json
from middleware.writer import usage_report
from proxy.driver import Driver
from proxy.logs import Record
from proxy.plan import Plan
from proxy.reply import Reply
from proxy.track import Track


class Generation:
    def __init__(
        self, plan: Plan, link: Link, reply: Reply, record: Record, listener: Callable[[Delta], None] | None
    ) -> None:
        """A `listener` hears each delta. The finish reasons then wait for `finish`, so that it can act first."""
        self._listener = listener
        self._endings: list[Delta] = []
        self._request = plan.request
        self._reply = reply
        self._record = record
        n = self._request.n
        shares = [range(index, index + 1) for index in range(n)] if plan.governed else [range(n)]
        self._drivers = [Driver(plan, link, indexes, reply, self._show) for indexes in shares]

    @property
    def tracks(self) -> list[Track]:
        return [track for driver in self._drivers for track in driver.tracks]

    def open_choice(self) -> int | None:
        finished = {track.choice.index for track in self.tracks if track.choice.finish}
        return next((index for index in range(self._request.n) if index not in finished), None)

    @property
    def accepted(self) -> bool:
        return any(track.choice.tokens for track in self.tracks)

    async def run(self) -> None:
        try:
            await self._drive()
            await self._write_final_ids()
        finally:
            self._write_record()

    def finish(self) -> None:
        for delta in self._endings:
            self._reply.writer.write(delta)
        self._reply.writer.finish(self.usage())

    def counts(self) -> tuple[int, int, int]:
        """Of prompt, completion and reasoning tokens."""
        choices, drivers = [track.choice for track in self.tracks], self._drivers
        completion = sum(choice.tokens for choice in choices) + sum(driver.uncounted for driver in drivers)
        thinking = min(sum(choice.thinking_tokens for choice in choices), completion)
        return max(driver.prompt_tokens for driver in drivers), completion, thinking

    def usage(self) -> Json:
        estimated = any(track.estimated for track in self.tracks)
        return usage_report(self._drivers[0].usage, *self.counts(), estimated=estimated)

    async def _drive(self) -> None:
        if len(self._drivers) == 1:
            await self._drivers[0].run()
            return
        try:
            async with asyncio.TaskGroup() as group:
                for driver in self._drivers:
                    group.create_task(driver.run())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _show(self, choice: Choice, deltas: list[Delta]) -> None:
        running = None
        if self._request.view.running_usage:
            first = self._drivers[0]
            prompt_tokens = max(driver.prompt_tokens for driver in self._drivers)
            running = usage_report(first.usage, prompt_tokens, choice.tokens, choice.thinking_tokens)
        for delta in deltas:
            if self._listener:
                self._listener(delta)
                if delta.finish:
                    self._endings.append(Delta(delta.index, finish=delta.finish, choice_fields=delta.choice_fields))
                    delta = replace(delta, finish=None, choice_fields={})
            self._reply.writer.write(delta, running)
        self._record.mark(token=choice.tokens > 0, answer=choice.answered)

    async def _write_final_ids(self) -> None:
        """Ids that the client asked for in SGLang's ways, which come only at the end."""
        body, writer, link = self._request.body, self._reply.writer, self._drivers[0].link
        in_choices = self._request.view.ids and link.dialect.ids_field != "token_ids"
        if not (in_choices or body.get("return_output_ids_in_sglext") or body.get("return_prompt_token_ids")):
            return
        tracks = self.tracks
        visible = await link.resolve(lambda: [track.choice.visible_ids(link.profile.grammar) for track in tracks])
        if body.get("return_output_ids_in_sglext"):
            writer.adopt({"sglext": {"output_ids": visible}})
        for track, ids in zip(tracks, visible, strict=True):
            fields = {link.dialect.ids_field: ids} if in_choices else {}
            if (prompt := self._drivers[0].prompt) and not self._request.stream:
                fields["prompt_token_ids"] = prompt
            unsent = ids if in_choices and not track.choice.view.ids else []
            writer.write(Delta(track.choice.index, ids=unsent, choice_fields=fields))

    def _write_record(self) -> None:
        record, tracks = self._record, self.tracks
        record.evidence = self._drivers[0].evidence.value
        record.legs = sum(driver.legs for driver in self._drivers)
        record.leg_causes = ",".join(sorted({cause for track in tracks for cause in track.causes})) or None
        record.finish_reason = ",".join(sorted({t.choice.finish for t in tracks if t.choice.finish})) or None
        record.estimated = any(track.estimated for track in tracks)
        record.count(self.usage())
