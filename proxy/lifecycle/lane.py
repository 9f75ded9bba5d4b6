"""The fast path: splices the text of ordinary events into ready-made chunks, with no JSON parsed or built.

It opens after the general path has handled a plain step, and learns both layouts from that step. It takes only
events that cannot change any state but for adding text and tokens. Those it tells the choice of in bulk, through
the general path with the writer muted. Anything else closes it.
"""

import sys
from itertools import chain
from operator import add

import orjson

from backends import errors
from backends.requests.first import EngineRequest
from backends.stream import splice
from middleware.formats.table import is_symbol
from middleware.output.gate import Gate
from middleware.steps import Channel, Delta, Step
from middleware.types import Json
from proxy.lifecycle.handover import Track
from proxy.lifecycle.reply import Reply

_LOG_BYTES = 16 << 10  # of events, before the choice is told
_MARGIN = 32  # tokens, before a budget's gate would start to hold them
_COMMA = b'","'  # the log is the inside of a JSON array of strings, four for each event
_BLANK = "\ue000"


class Lane:
    @classmethod
    def open(
        cls, event: bytes, envelope: Json, step: Step, track: Track, call: EngineRequest, reply: Reply
    ) -> "Lane | None":
        choice, view = track.choice, track.choice.view
        if view.ids or view.running_usage or reply.journal or choice.presenter.unplaced or not _is_plain(step):
            return None
        splitter = choice.reader.at_rest()
        if splitter is None or not _at_rest(track.gate) or (choice.stops and choice.stops.held):
            return None
        thinking = splitter.state.channel is Channel.THINKING
        if not (thinking or choice.answered) or not (choice.traits.has_ids or call.chunks.has_counts):
            return None

        table, unwanted = choice.reader.splitter.table, call.chunks.unwanted
        # A token's name comes in one event. Other markers, and stop strings, can begin at the end of one.
        names = frozenset(table.by_text).union(unwanted.all if unwanted else ())
        firsts = {marker[0] for marker in splitter.state.moves if not is_symbol(marker[0])}
        firsts.update(choice.stops.firsts if choice.stops and not thinking else ())
        banned = splice.Banned(frozenset(firsts), names, frozenset(table.by_id))
        text, may_pad = step.thinking or step.text, bool(splitter.state.moves)
        shape = splice.shape_of(event, text, choice.traits.has_ids, banned, newlines_apart=may_pad)
        if shape is None:
            return None
        frame = b""
        if not (thinking and view.hide_thinking):
            blank = Delta(
                choice.index, thinking, _BLANK, choice_fields=step.choice_fields, delta_fields=step.delta_fields
            )
            frame = reply.preview(envelope, blank)
        if frame and frame.count(_BLANK.encode()) != 1:
            return None
        lane = cls(shape, frame, step, track, call, reply)
        return lane if lane._capacity > 0 else None

    def __init__(
        self, shape: splice.Shape, frame: bytes, like: Step, track: Track, call: EngineRequest, reply: Reply
    ) -> None:
        self.track = track
        self.unsettled = 0  # events that the choice has not been told of
        self._read = shape
        self._head, _, self._tail = frame.partition(_BLANK.encode())
        self._between = self._tail + self._head
        self._like = like
        self._chunks = call.chunks
        self._writer = reply.writer
        self._newlines = b""  # which a marker would make padding
        self._log = bytearray()
        self._capacity = min(_LOG_BYTES, self._room())

    def carry(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the client's bytes for the leading ordinary events, and what follows those events."""
        events = self._read(data)
        rest = events.pop()[3] if events[-1][3] else b""
        if not events:
            return b"", data
        entries = _COMMA.join(chain.from_iterable(events))
        # A token takes at least a byte of the log, so within its capacity no budget can be passed.
        if len(self._log) + len(entries) > self._capacity:
            self.settle()
            if len(entries) > self._room():
                return b"", data
        self._log += entries + _COMMA
        texts, held = [], self._newlines
        for text, newlines, _, _ in events:
            if text:
                texts.append(held + text)
                held = newlines
            else:
                held += newlines
        self._newlines = held
        self.unsettled += len(events)
        return self._head + self._between.join(texts) + self._tail if texts and self._head else b"", rest

    def settle(self) -> None:
        """Tells the choice of all that has passed."""
        if not self._log:
            return
        try:
            flat = orjson.loads(b'["' + self._log + b'"]')
        except orjson.JSONDecodeError:
            raise errors.Malformed("text that is not UTF-8") from None
        finally:
            self._log.clear()
            self.unsettled = 0
        texts, numbers = list(map(add, flat[0::4], flat[1::4])), flat[2::4]
        # The last event with text, and those after it, go one by one: the general path treats them specially.
        last = next((at for at in reversed(range(len(texts))) if texts[at]), 0)
        if self.track.choice.reader.splitter.table.atom_texts.search("".join(texts)):
            last = 0  # joined, a tag that was spelled over several events would look like the token
        self._writer.muted = bool(self._head)
        try:
            for start, end in [(0, last), *((at, at + 1) for at in range(last, len(texts)))]:
                if start < end:
                    self.track.gate.admit(self._step("".join(texts[start:end]), numbers[start:end]))
                    self.track.drain()
        finally:
            self._writer.muted = False
        self._capacity = min(_LOG_BYTES, self._room())

    def _step(self, text: str, numbers: list[str]) -> Step:
        like = self._like
        step = Step(like.index, events=len(numbers), choice_fields=like.choice_fields, delta_fields=like.delta_fields)
        step.text, step.thinking = ("", text) if like.thinking else (text, "")
        if like.ids:
            step.ids = orjson.loads(f"[{','.join(numbers)}]")
            step.tokens = len(step.ids)
        else:
            step.tokens = self._chunks.advance(step.index, int(numbers[-1]))
        return step

    def _room(self) -> int:
        choice, rules = self.track.choice, self.track.gate.rules
        if rules.limit is None or not choice.reader.thinking:
            return sys.maxsize
        return rules.earliest_cut - choice.thinking_tokens - _MARGIN


def _at_rest(gate: Gate) -> bool:
    """A gate that is scouting must see each step."""
    return not (gate.held or gate.ready or gate.cause or gate.scouting)


def _is_plain(step: Step) -> bool:
    extras = (*step.choice_fields.values(), *step.delta_fields.values(), step.finish, step.logprobs, step.tool_calls)
    return bool(step.text) != bool(step.thinking) and step.tokens > 0 and all(extra is None for extra in extras)
