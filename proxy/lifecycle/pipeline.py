"""Takes one leg's updates in: checks its prompt, and hands each step to its choice."""

from collections.abc import Callable, Sequence

from backends import errors
from backends.dialects import echo
from backends.model import ModelClient
from backends.requests.first import EngineRequest
from backends.stream.chunks import Chunk
from middleware.steps import Step
from middleware.types import Json
from proxy.lifecycle.handover import Track
from proxy.lifecycle.job import Job
from proxy.lifecycle.lane import Lane


class IdsIgnored(Exception):
    """The engine has begun again from the messages."""


class Intake:
    def __init__(
        self,
        job: Job,
        link: ModelClient,
        call: EngineRequest,
        tracks: list[Track],
        begin: Callable[[Sequence[int]], None],
        *,
        first: bool,
    ) -> None:
        """If `tracks` is empty, `begin` fills it from the prompt's ids."""
        self.usage: Json = {}  # the leg's final one
        self._job = job
        self._link = link
        self._call = call
        self._tracks = tracks
        self._begin = begin
        self._first = first
        self._finished = False
        self._last: Track | None = None
        self._sample: tuple[Json, Step] | None = None  # the last update, if it was a single step
        self.may_open_lane = call.streamed and call.body.get("n") in (None, 1) and not call.body.get("logprobs")

    @property
    def interrupted(self) -> bool:
        return self._last is not None and self._last.interrupted

    async def wind_down(self) -> bool:
        """Returns whether the rest of an interrupted stream is worth reading, for its ids and usage."""
        rid = self._call.body.get("rid") if self._link.dialect.aborts_by_id else None
        return self._finished or (rid is not None and await self._link.abort(rid))

    def apply(self, update: Chunk) -> None:
        """May raise `NeedsText`, and is then called again with what is left of the update."""
        if update.usage or update.prompt_ids:
            self._note_prompt(update)
        if not self._tracks and update.steps:
            self._begin(update.prompt_ids or ())
        self._job.reply.writer.adopt(update.envelope)
        self._sample = (update.envelope, update.steps[0]) if len(update.steps) == 1 else None
        if self._last:
            self._last.drain()
        while update.steps:
            step = update.steps[0]
            if not 0 <= step.index < len(self._tracks):
                raise errors.Malformed("a choice that was not asked for")
            self._last = track = self._tracks[step.index]
            if not track.interrupted:
                if step.finish == "abort":
                    raise errors.Aborted()
                track.gate.admit(step)
            self._finished |= bool(step.finish)
            update.steps.popleft()
            track.drain()
        for track, ids in zip(self._tracks, update.output_ids or (), strict=False):
            track.leg_gave(ids)

    def open_lane(self, event: bytes) -> Lane | None:
        """`event` is the one that was applied last."""
        if self._sample is None or self._last is None or self._last.interrupted or self._call.prompt_length:
            return None
        if lane := Lane.open(event, *self._sample, self._last, self._call, self._job.reply):
            self._job.lanes.add(lane)
        return lane

    def close_lane(self, lane: Lane) -> None:
        self._job.lanes.remove(lane)
        lane.settle()

    def _note_prompt(self, update: Chunk) -> None:
        job, call, usage, length = self._job, self._call, update.usage, update.prompt_length
        final = not (update.steps and call.streamed)
        if usage and final:
            self.usage = usage
        if call.may_echo and update.prompt_ids:
            echo.check(update.prompt_ids, self._link.token_text)
        if length and call.prompt_length is not None:
            uncounted = self._link.profile.capabilities.uncounted_prompt
            if call.prompt_length not in (length, length + uncounted) and "messages" in call.body:
                raise IdsIgnored
            call.prompt_length = None
        if not self._first:
            return
        if usage and (final or not job.usage):
            job.usage = usage
        if update.prompt_ids and (job.plan.may_cut or job.routing.has_spare):
            job.prompts[call.traits.vocabulary] = update.prompt_ids
        if length and not job.prompt_tokens:
            job.prompt_tokens = length
            job.apply_reserve(self._link.profile)
