"""Carries ordinary tokens from an engine's chunks to the client's, with no JSON parsed or built.

The lane opens after the general path has handled a plain step. It learns the engine's layout from that step's chunk,
and the client's from the encoder's stencil. It then takes only chunks that cannot change any state, except by adding
text and tokens. It logs them, and hands them back in bulk, so that the choice can read them later. Any other chunk
closes the lane.
"""

from itertools import chain
from operator import add

import orjson

from backends.stream import splice
from backends.stream.chunks import ChunkReader
from middleware.apis.base import GAP, NOTHING_TO_SEND, Encoder, Stencil
from middleware.calls.parser import Copying, Passage
from middleware.events import EngineFields, PartDelta, PartKind, StepEnd
from middleware.formats.table import is_symbol
from middleware.output import loops
from middleware.output.choice import Choice
from middleware.steps import Channel, Step
from middleware.types import Json

_LOG_BYTES = 16 << 10  # once the log is this long, the choice should read it
_MARGIN = 32  # the lane stops this many tokens before a budget's gate would start to hold them
_COMMA = b'","'  # the log is the inside of a JSON array of strings, four for each chunk
_KINDS = {Channel.THINKING: PartKind.THINKING, Channel.ANSWER: PartKind.TEXT, Channel.TOOL: PartKind.TOOL_CALL}
_UNPARSED = Passage(Copying.TEXT, frozenset(), holds_newlines=False)  # for text that no call parser reads


class Lane:
    """Serves one choice, whose state it only reads."""

    @staticmethod
    def suits(step: Step, choice: Choice, chunks: ChunkReader) -> bool:
        """Whether more steps like the one that a choice has just read could change nothing but its text and counts."""
        view = choice.view
        if view.ids or view.running_usage or choice.journal or choice.parts.unplaced:
            return False
        splitter = choice.reader.at_rest()
        if splitter is None or not (_is_plain(step) and choice.gate.at_rest) or (choice.stops and choice.stops.held):
            return False
        if not (splitter.thinking or choice.answered) or not (choice.traits.has_ids or chunks.has_counts):
            return False
        if choice.calls and not splitter.thinking and choice.calls.passage() is None:
            return False
        return choice.gate.room(choice.reader) > _MARGIN

    @classmethod
    def open(
        cls, data: bytes, fields: Json, step: Step, choice: Choice, chunks: ChunkReader, encoder: Encoder
    ) -> "Lane | None":
        """Returns a lane for chunks like the last one, if they have a layout. That chunk was `fields` and `step`.

        The step and the choice must be such that a lane `suits` them.
        """
        splitter = choice.reader.at_rest()
        assert splitter is not None
        thinking = splitter.thinking
        # A token's name comes in one chunk. Other markers, and stop strings, can begin at the end of one.
        names = frozenset(choice.table.by_text).union(chunks.unwanted.all if chunks.unwanted else ())
        passage = (choice.calls.passage() if choice.calls and not thinking else None) or _UNPARSED
        firsts = {marker[0] for marker in (*splitter.state.moves, *passage.alerts) if not is_symbol(marker[0])}
        firsts.update(choice.stops.firsts if choice.stops and not thinking else ())
        banned = splice.Banned(frozenset(firsts), names, frozenset(choice.table.by_id))
        text, may_pad = step.thinking or step.text, bool(splitter.state.moves) or passage.holds_newlines
        in_string = passage.copying is Copying.JSON
        shape = splice.shape_of(data, text, choice.traits.has_ids, banned, newlines_apart=may_pad, in_string=in_string)
        stencil = shape and _stencil(fields, step, choice, encoder, splitter.state.channel, passage)
        return cls(shape, stencil, step, choice, chunks) if shape and stencil else None

    def __init__(self, shape: splice.Shape, stencil: Stencil, like: Step, choice: Choice, chunks: ChunkReader) -> None:
        self.choice = choice
        self.unread = 0  # how many chunks have passed that the choice has not read
        self.full = False  # the choice should read them now
        self._match = shape
        self._stencil = stencil
        self._like = like
        self._chunks = chunks
        self._newlines = b""  # these wait for more text, since a marker would make them padding
        self._log = bytearray()
        self._room = 0
        # The gate looks for loops only in what the choice has read.
        self._log_bytes = loops.INTERVAL if choice.gate.rules.stop_loops and choice.reader.thinking else _LOG_BYTES

    def carry(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the client's bytes for the ordinary chunks at the start of `data`, and the rest of `data`."""
        chunks = self._match(data)
        rest = chunks.pop()[3] if chunks[-1][3] else b""
        if not chunks:
            return b"", data
        if not self._log:
            self._room = self.choice.gate.room(self.choice.reader) - _MARGIN
        entries = _COMMA.join(chain.from_iterable(chunks))
        if not (entries.isascii() or _is_utf8(entries)):
            return b"", data  # the general path refuses the chunk at fault
        # A token takes at least a byte of the log, so no budget can be passed while the log fits in the room.
        if (size := len(self._log) + len(entries)) > self._room:
            return b"", data
        self._log += entries + _COMMA
        self.full = size > self._log_bytes or 2 * size > self._room
        texts, held = [], self._newlines
        for text, newlines, _, _ in chunks:
            if text:
                texts.append(held + text)
                held = newlines
            else:
                held += newlines
        self._newlines = held
        self.unread += len(chunks)
        return self._stencil.fill(texts) if texts else b"", rest

    def take_steps(self) -> list[Step]:
        """Returns all that has passed as a few steps, which the choice must read before the lane is used again."""
        if not self._log:
            return []
        flat = orjson.loads(b'["' + self._log + b'"]')
        self._log.clear()
        self.unread, self.full = 0, False
        texts, numbers = list(map(add, flat[0::4], flat[1::4])), flat[2::4]
        # The last chunk with text, and those after it, go one by one, because the general path treats them specially.
        last = next((at for at in reversed(range(len(texts))) if texts[at]), 0)
        if self.choice.table.atom_texts.search("".join(texts)):
            last = 0  # if they were joined, a tag that was spelled over several chunks would look like the token
        bounds = [(0, last), *((at, at + 1) for at in range(last, len(texts)))]
        return [self._step("".join(texts[start:end]), numbers[start:end]) for start, end in bounds if start < end]

    def _step(self, text: str, numbers: list[str]) -> Step:
        """Returns one step for several chunks. `numbers` has the ids of each, or else its running count."""
        like = self._like
        step = Step(like.index, chunks=len(numbers), choice_fields=like.choice_fields, delta_fields=like.delta_fields)
        step.text, step.thinking = ("", text) if like.thinking else (text, "")
        if like.ids:
            step.ids = orjson.loads(f"[{','.join(numbers)}]")
            step.tokens = len(step.ids)
        else:
            step.tokens = self._chunks.advance(step.index, int(numbers[-1]))
        return step


class _EscapingStencil(Stencil):
    """Fills another stencil with raw text that becomes a string inside a call's arguments, and so is escaped twice."""

    def __init__(self, inner: Stencil) -> None:
        self._inner = inner

    def fill(self, texts: list[bytes]) -> bytes:
        return self._inner.fill([text.replace(b"\\", b"\\\\").replace(b'"', b'\\"') for text in texts])


def _stencil(
    fields: Json, step: Step, choice: Choice, encoder: Encoder, channel: Channel, passage: Passage
) -> Stencil | None:
    if passage.held or (channel is Channel.THINKING and choice.view.hide_thinking):
        return NOTHING_TO_SEND
    part = choice.parts.open
    if part is None or part.kind is not (_KINDS[channel] if passage.copying is Copying.TEXT else PartKind.TOOL_CALL):
        return None
    end = StepEnd(choice.index, step.choice_fields, step.delta_fields)
    stencil = encoder.stencil([EngineFields(fields), PartDelta(part, GAP), end])
    return _EscapingStencil(stencil) if stencil and passage.copying is Copying.ESCAPED else stencil


def _is_plain(step: Step) -> bool:
    """Whether a step has text on one side, and nothing else for the client."""
    extras = (*step.choice_fields.values(), *step.delta_fields.values(), step.finish, step.logprobs, step.tool_calls)
    return bool(step.text) != bool(step.thinking) and step.tokens > 0 and extras.count(None) == len(extras)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
