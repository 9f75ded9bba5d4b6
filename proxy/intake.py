"""Takes one leg's updates in: checks its prompt, and hands each step to its choice."""

from array import array
from collections.abc import Callable

from backends import echo, errors
from backends.call import Call
from backends.chunks import Update
from backends.link import Link
from middleware.errors import ApiError
from middleware.events import Json
from proxy.job import Job
from proxy.track import Track


class IdsIgnored(Exception):
    """The engine has begun again from the messages."""


class Intake:
    def __init__(
        self, job: Job, link: Link, call: Call, tracks: list[Track], begin: Callable[[list[int]], None], *, first: bool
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

    @property
    def interrupted(self) -> bool:
        return self._last is not None and self._last.interrupted

    async def wind_down(self) -> bool:
        """Returns whether the rest of an interrupted stream is worth reading, for its ids and usage."""
        rid = self._call.body.get("rid") if self._link.dialect.aborts_by_id else None
        return self._finished or (rid is not None and await self._link.abort(rid))

    def apply(self, update: Update) -> None:
        """May raise `Unspelled`, and is then called again with what is left of the update."""
        if update.usage or update.prompt_ids:
            self._note_prompt(update)
        if not self._tracks and update.steps:
            self._begin(update.prompt_ids or [])
        self._job.reply.writer.adopt(update.envelope)
        if self._last:
            self._last.drain()
        while update.steps:
            step = update.steps[0]
            if not 0 <= step.index < len(self._tracks):
                raise errors.malformed("a choice that was not asked for")
            self._last = track = self._tracks[step.index]
            if not track.interrupted:
                if step.finish == "abort":
                    raise ApiError(502, "engine_aborted", "The engine aborted the request.")
                track.gate.admit(step)
            self._finished |= bool(step.finish)
            update.steps.popleft()
            track.drain()
        for track, ids in zip(self._tracks, update.output_ids or (), strict=False):
            track.leg_gave(ids)

    def _note_prompt(self, update: Update) -> None:
        job, call, usage, length = self._job, self._call, update.usage, update.prompt_length
        final = not (update.steps and call.streamed)
        if usage and final:
            self.usage = usage
        if call.may_echo and update.prompt_ids:
            echo.check(update.prompt_ids, self._link.spellings)
        if length and call.prompt_length is not None:
            if length != call.prompt_length and "messages" in call.body:
                raise IdsIgnored
            call.prompt_length = None
        if not self._first:
            return
        if usage and (final or not job.usage):
            job.usage = usage
        if update.prompt_ids and (job.plan.governed or job.routing.has_spare):
            job.prompts[call.stream.vocabulary] = array("I", update.prompt_ids)
        if length and not job.prompt_tokens:
            job.prompt_tokens = length
            job.apply_reserve(self._link.profile.context)
