"""Turns one leg's bytes into the client's bytes. This runs for every token, so nothing here waits or does I/O."""

from collections import deque
from collections.abc import Sequence

from backends import errors
from backends.engine_request import EngineRequest
from backends.profile import Profile
from backends.stream.chunks import Chunk
from backends.stream.prompt_ids import compact
from backends.stream.sse import LAST_DATA, SseReader, first_event_end
from middleware.apis.base import Encoder
from middleware.events import EngineFields, Event, FinishReason, Usage
from middleware.output.choice import Choice
from middleware.output.output import Output
from middleware.split.splitter import Splitter
from middleware.split.token_text import NeedsText
from middleware.steps import Step
from middleware.types import Json
from proxy.lifecycle import lane_rules
from proxy.lifecycle.lane import Lane

_FRUITLESS_LANES = 16  # an engine whose chunks never repeat a layout is left to the general path


class IdsIgnored(Exception):
    """The engine has begun again from the messages, though it was given its prompt as ids."""


class Pipeline:
    """Passes bytes through the SSE reader, the chunk reader, the choices and the encoder.

    If a choice needs the text of some ids, the pipeline sets `question` and only queues further bytes. Its owner
    fetches the text and calls `proceed`.
    """

    def __init__(
        self, request: EngineRequest, profile: Profile, output: Output, indexes: Sequence[int], encoder: Encoder
    ) -> None:
        """The leg serves the choices with these indexes. If they do not exist yet, they begin with its first step."""
        self.question: NeedsText | None = None
        self.done = False  # the engine has ended its stream
        self.finished = False  # the engine has sent a finish reason
        self.usage: Usage | None = None  # the engine's usage at the end of the leg
        self.only_lane = False  # the fast lane has carried all of the last bytes
        self.carried = 0  # how many chunks the fast lane has handed to a choice
        self._request = request
        self._profile = profile
        self._output = output
        self._indexes = indexes
        self._encoder = encoder
        self.choices = [output.choices[index] for index in indexes if index in output.choices]
        self.first = not any(choice.tokens or choice.causes for choice in self.choices)
        self._expected_prompt = request.prompt_length

        self._sse = SseReader()
        self._unread: deque[bytes] = deque()  # the data of SSE events
        self._chunk: Chunk | None = None  # what is left of the chunk that is being applied
        self._last: Choice | None = None  # the choice that had the last step
        self._events: list[Event] = []
        self._unsent: list[bytes] = []

        self.lane: Lane | None = None  # the owner may offer it each read first, which spares a call
        self._lanes_left = _FRUITLESS_LANES if request.has_plain_chunks else 0
        self._sample: tuple[Json, Step] | None = None  # the last chunk, if it had a single step

    @property
    def interrupted(self) -> bool:
        """Whether a choice wants no more of this leg."""
        return self._last is not None and self._last.interrupted

    def unread_tokens(self) -> tuple[int, int]:
        """Estimates the completion and thinking tokens that the lane has carried and the choice has not read yet."""
        lane = self.lane
        return (lane.unread, lane.unread * lane.choice.reader.thinking) if lane else (0, 0)

    def feed(self, data: bytes) -> bytes:
        """Takes any part of the engine's stream, and returns what the client is to get for it."""
        if lane := self.lane:
            sent, data = lane.carry(data)
            if not (data or lane.full):
                self.only_lane = True
                return sent
            self._unsent.append(sent)
        self.only_lane = False
        while data:
            self.close_lane()
            data = self._feed_general(data)
            if self.lane and data:
                sent, data = self.lane.carry(data)
                self._unsent.append(sent)
        if self.lane and self.lane.full:
            self._read_lane(self.lane)
        return self.take_unsent()

    def feed_whole(self, body: bytes) -> bytes:
        """Takes an engine's reply that was not streamed."""
        self._unread.append(body)
        return self.proceed()

    def feed_abandoned(self, body: bytes) -> None:
        """Takes a whole reply that the proxy has aborted because its client left, so that its tokens are counted."""
        self._chunk = self._request.chunks.read(body)
        for step in self._chunk.steps:
            step.finish = None if step.finish is FinishReason.ABORT else step.finish
        self.proceed()

    def proceed(self) -> bytes:
        """Goes on once the text for `question` has been fetched, and returns what the client is to get."""
        self.question = None
        self._apply_unread()
        return self.take_unsent()

    def take_unsent(self) -> bytes:
        """Returns the bytes that have not been returned yet. There can be some after a method has raised."""
        self._encode()
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def close_lane(self) -> None:
        if lane := self.lane:
            self.lane = None
            self._lanes_left -= 1
            self._read_lane(lane)

    def _feed_general(self, data: bytes) -> bytes:
        """Takes one SSE event down the general path, and opens a lane behind it if it can. Returns the rest."""
        end = first_event_end(data) if self._lanes_left > 0 and not self.question else 0
        data, rest = (data[:end], data[end:]) if end else (data, b"")
        self._unread += (payloads := self._sse.feed(data))
        if not self.question:
            self._apply_unread()
        if end and payloads and self._sample and self._last and self._may_open_lane(self._sample[1], self._last):
            self._encode()  # the stencil must see the encoder as the client has it
            sample = lane_rules.Sample(payloads[-1], self._sample[0], self._sample[1])
            self.lane = lane_rules.open_lane(sample, self._last, self._output, self._request.chunks, self._encoder)
        return rest

    def _may_open_lane(self, step: Step, choice: Choice) -> bool:
        is_busy = self.question or self.done or choice.interrupted or self._expected_prompt
        return not is_busy and lane_rules.suits(step, choice, self._request.chunks)

    def _read_lane(self, lane: Lane) -> None:
        """Lets the choice read what the lane has carried. The client has that already, so it is not encoded."""
        for step in lane.take_steps():
            self._lanes_left = _FRUITLESS_LANES
            self.carried += step.chunks
            lane.choice.admit(step)
            lane.choice.read_ready()
        self._encoder.absorb(self._output.collect(lane.choice))

    def _encode(self) -> None:
        if self._events:
            events, self._events = self._events, []
            self._unsent.append(self._encoder.encode(events))

    def _apply_unread(self) -> None:
        try:
            while not self.done and (self._chunk or self._unread):
                if self._chunk is None:
                    if (data := self._unread.popleft()) == LAST_DATA:
                        self.done = True
                        return
                    self._chunk = self._request.chunks.read(data)
                self._apply(self._chunk)
                self._chunk = None
        except NeedsText as question:
            self.question = question

    def _apply(self, chunk: Chunk) -> None:
        """Gives each of a chunk's steps to its choice. After `NeedsText`, it is called again with what is left."""
        if chunk.usage or chunk.prompt_ids:
            self._check_prompt(chunk)
            self._note_usage(chunk)
        if not self.choices and chunk.steps:
            self._begin_choices(chunk.prompt_ids or ())
        self._events.append(EngineFields(chunk.fields))
        self._sample = (chunk.fields, chunk.steps[0]) if len(chunk.steps) == 1 else None
        if self._last and self._last.gate.ready:
            self._read_ready(self._last)
        while chunk.steps:
            step = chunk.steps[0]
            if not 0 <= step.index < len(self.choices):
                raise errors.Malformed("a choice that was not asked for")
            self._last = choice = self.choices[step.index]
            if not choice.interrupted:
                if step.finish is FinishReason.ABORT:
                    raise errors.Aborted()
                choice.admit(step)
            self.finished |= bool(step.finish)
            chunk.steps.popleft()
            self._read_ready(choice)
        for choice, ids in zip(self.choices, chunk.output_ids, strict=False) if chunk.output_ids else ():
            choice.receive_leg_ids(ids)
            self._events += self._output.collect(choice)

    def _read_ready(self, choice: Choice) -> None:
        try:
            choice.read_ready()
        finally:
            self._events += self._output.collect(choice)

    def _begin_choices(self, prompt: Sequence[int]) -> None:
        leg, request = self._request, self._output.plan.request
        if leg.forced_state:
            start = Splitter.new(leg.table, leg.forced_state)
        else:
            token_text = leg.traits.token_text
            start = self._profile.start_from(prompt, request, leg.table, token_text, continued=request.continued)
        self.choices = [self._output.begin(index, start, leg.traits) for index in self._indexes]

    def _check_prompt(self, chunk: Chunk) -> None:
        """Raises if the engine's prompt is not the one that was meant, or if the engine would repeat it."""
        request, capabilities, length = self._request, self._profile.capabilities, chunk.prompt_length
        if request.may_echo and chunk.prompt_ids:
            capabilities.dialect.check_echo(chunk.prompt_ids, request.traits.token_text)
        if length and self._expected_prompt is not None:
            if self._expected_prompt not in (length, length + capabilities.uncounted_prompt) and request.has_messages:
                raise IdsIgnored
            self._expected_prompt = None

    def _note_usage(self, chunk: Chunk) -> None:
        """Keeps the leg's final usage. Only a first leg tells the output about the prompt, as later ones add to it."""
        output, plan = self._output, self._output.plan
        final = not (chunk.steps and self._request.streamed)
        if chunk.usage and final:
            self.usage = chunk.usage
        if not self.first:
            return
        if chunk.usage and (final or not output.engine_usage.extra):
            output.note_engine_usage(chunk.usage)
        ids = chunk.prompt_ids
        if ids and (plan.may_cut or plan.may_fail_over) and not (self._profile.renders and output.can_spare(ids)):
            output.keep_prompt(self._request.traits.vocabulary, compact(ids))
        if not output.prompt_tokens and (length := chunk.prompt_length):
            output.note_prompt(length, self._profile.output_limit(length, plan.request.max_tokens))
