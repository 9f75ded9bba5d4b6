"""Carries ordinary tokens from an engine's chunks to the client's, with no chunk parsed or built.

A lane takes only chunks that cannot change any state, except by adding text and tokens. It logs them, and hands them
back in bulk, so that the choice can read them later. Any other chunk closes the lane. `lane_rules.py` opens one.
"""

from itertools import takewhile
from operator import add

import orjson

from backends.stream import splice
from backends.stream.chunks import ChunkReader
from backends.stream.splice import Match
from backends.stream.sse import EVENT_END
from middleware.apis.base import Stencil
from middleware.output import loops
from middleware.output.choice import Choice
from middleware.output.output import Output
from middleware.steps import CallFragment, Step

MARGIN = 32  # the lane stops this many tokens before a budget's gate would start to hold them
_LOG_BYTES = 16 << 10  # once the log is this long, the choice should read it
_MOST_DEFERRED = 8  # chunks; more than this with no text are not just the parts of a character
_BACKSLASH = ord("\\")
_join_lines = b"\n".join  # the log has a line for each of the first four items of a match


class Lane:
    """Serves one choice, whose state it only reads."""

    def __init__(
        self,
        shape: splice.Shape,
        rules: splice.Rules,
        stencil: Stencil,
        like: Step,
        choice: Choice,
        output: Output,
        chunks: ChunkReader,
    ) -> None:
        """`like` is the step of the chunk from which the shape was made."""
        self.choice = choice
        self.unread = 0  # how many chunks have passed that the choice has not read
        self.full = False  # the choice should read them now
        self._shape = shape
        self._rules = rules
        self._stencil = stencil
        self._like = like
        self._output = output
        self._chunks = chunks
        self._only_text = not (shows_tokens(like, choice) or choice.journal)
        self._in_string = rules.in_string
        self._waiting = b""  # newlines that a marker would make padding, or the backslash of an unfinished escape
        # The gate holds steps that have no text, and a lost engine discards them. So their tokens may be neither sent
        # nor journaled until text follows, and their chunks stay here as if they had not arrived.
        self._deferred = b""
        self._unplaced: list[Match] = []  # such chunks, whose tokens go out with the text that has now come
        self._log = bytearray()
        self._logprob_bytes = 0  # how much of the log they take
        self._room = 0  # how many tokens a budget left when the log began
        self._full_at = 0  # the log is not full up to this length
        self._journaled = chunks.count(like.index)  # the running count at the end of the journal
        # The gate looks for loops only in what the choice has read.
        self._log_bytes = loops.INTERVAL if choice.gate.rules.stop_loops and choice.reader.thinking else _LOG_BYTES

    def carry_one(self, data: bytes) -> bytes | None:
        """Returns the client's bytes if `data` is one ordinary chunk and the log has room for it, and otherwise None.

        Most reads are that, so this does what `carry` would with as little code as possible.
        """
        match: Match = self._shape.fullmatch(data).groups(b"")  # type: ignore[assignment, union-attr]
        if match[4] or (not self._only_text and (self._deferred or not _has_text(match))):
            return None
        waiting = self._waiting
        if match[2] or not data.isascii() or (self._in_string and (waiting or _BACKSLASH in match[0])):
            if not self._fit(matches := [match], data):
                return None
            match = matches[0]
        lines = _join_lines(match)
        if len(self._log) + len(lines) > self._full_at:
            return None
        self._log += lines
        self.unread += 1
        if not self._only_text:
            return self._pass_with_tokens(match)
        if not match[0]:
            self._waiting += match[1]
            return b""
        self._waiting = match[1]
        return self._stencil.fill_one(waiting + match[0])

    def carry(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the client's bytes for the ordinary chunks at the start of `data`, and the rest of `data`."""
        data, self._deferred = self._deferred + data, b""
        matches = self._shape.findall(data)
        rest = matches.pop()[4] if matches[-1][4] else b""
        fit = self._fit(matches, data)
        may_defer = not rest and fit == len(matches)
        while fit and not (self._only_text or _has_text(matches[fit - 1])):
            fit -= 1
        if fit < len(matches):
            may_defer &= len(matches) - fit <= _MOST_DEFERRED
            matches, rest = matches[:fit], data.split(EVENT_END, fit)[-1]
        if matches and not self._add_to_log(matches):
            return b"", data
        if may_defer:
            self._deferred, rest = rest, b""
        if not self._only_text:
            return b"".join([self._pass_with_tokens(match) for match in matches]), rest
        texts, waiting = [], self._waiting
        for text, end, _, _, _ in matches:
            if text:
                texts.append(waiting + text)
                waiting = end
            else:
                waiting += end
        self._waiting = waiting
        return self._stencil.fill(texts) if texts else b"", rest

    def take_steps(self) -> list[Step]:
        """Returns all that has passed as a few steps, which the choice must read before the lane is used again."""
        if not self._log:
            return []
        lines = bytes(self._log).split(b"\n")[:-1]
        self._log.clear()
        self.unread, self.full, self._logprob_bytes, self._full_at = 0, False, 0, 0
        texts, logprobs, numbers = list(map(add, lines[0::4], lines[1::4])), lines[2::4], lines[3::4]
        # The last chunk with text, and those after it, go one by one, because the general path treats them specially.
        last = next((at for at in reversed(range(len(texts))) if texts[at]), 0)
        if not self._like.tool_calls and self.choice.table.atom_texts.search(_unescaped(b"".join(texts))):
            last = 0  # if they were joined, a tag that was spelled over several chunks would look like the token
        steps = []
        for start, end in [(0, last), *((at, at + 1) for at in range(last, len(texts)))]:
            if start < end:
                step = self._step(b"".join(texts[start:end]), logprobs[start:end], numbers[start:end])
                if not step.ids:
                    step.tokens = self._chunks.advance(step.index, int(numbers[end - 1]))
                steps.append(step)
        return steps

    def _fit(self, matches: list[Match], data: bytes) -> int:
        """Returns how many of the matches pass the checks that a pattern cannot make."""
        rules, fit = self._rules, len(matches)
        if not (data.isascii() or _is_utf8(data)):  # the general path refuses the chunk at fault, or waits for its end
            fit = min(fit, len(list(takewhile(_is_utf8, data.split(EVENT_END)))))
        if rules.in_string:
            fit = min(fit, splice.fit_escapes(matches, self._waiting))
        if rules.has_logprobs:  # without ids, the general path gives each logprob a step of its own
            fit = min(fit, splice.fit_logprobs(matches, single=not rules.has_ids))
        return fit

    def _add_to_log(self, matches: list[Match]) -> bool:
        """Logs some chunks, unless the general path must take them. Returns whether it did."""
        log = self._log
        lines = _join_lines(matches[0]) if len(matches) == 1 else b"".join(map(_join_lines, matches))
        if not log:
            self._room = self.choice.gate.room(self.choice.reader) - MARGIN
            self._full_at = min(self._log_bytes, self._room // 2)
        size = len(log) + len(lines)
        if self._rules.has_logprobs:
            self._logprob_bytes += sum([len(match[2]) for match in matches])
        # A token takes at least a byte of the log, so no budget can be passed while the log fits in the room.
        if (most_tokens := size - self._logprob_bytes) > self._room:
            return False
        log += lines
        self.unread += len(matches)
        self.full = size > self._log_bytes or 2 * most_tokens > self._room
        return True

    def _pass_with_tokens(self, match: Match) -> bytes:
        """Returns the client's bytes for a chunk whose tokens the client or the journal wants, besides its text.

        Its step enters the journal now, since the journal must end where the stored bytes do.
        """
        text, end, logprobs, numbers, _ = match
        if journal := self.choice.journal:
            step = self._step(text + end, [logprobs], [numbers])
            if not step.ids:
                step.tokens = max(int(numbers) - self._journaled, 0)
                self._journaled += step.tokens
            self._output.note_carried(journal.entry_for(step))
        if not (text or end):
            self._unplaced.append(match)
            return b""
        if self._unplaced:
            matches, self._unplaced = [*self._unplaced, match], []
            logprobs = _joined([each[2] for each in matches])
            numbers = b",".join([each[3] for each in matches])
        if text:
            text, self._waiting = self._waiting + text, end
        else:
            self._waiting += end
        return self._stencil.fill_with_tokens(text, logprobs, numbers)

    def _step(self, escaped: bytes, logprobs: list[bytes], numbers: list[bytes]) -> Step:
        """Returns one step for several chunks. If their `numbers` are not ids, it lacks its count of tokens."""
        like, text = self._like, _unescaped(escaped)
        step = Step(like.index, chunks=len(numbers), choice_fields=like.choice_fields, delta_fields=like.delta_fields)
        if like.tool_calls:
            step.tool_calls = [with_arguments(like.tool_calls[0], text)] if text else None
        elif like.thinking:
            step.thinking = text
        else:
            step.text = text
        if like.logprobs:
            step.logprobs = orjson.loads(_joined(logprobs))
        if like.ids:
            ids: list[int] = orjson.loads(b"[%b]" % b",".join(numbers))
            step.ids, step.tokens = ids, len(ids)
        return step


def shows_tokens(step: Step, choice: Choice) -> bool:
    """Whether a step has ids or logprobs that the client asked for."""
    return bool(step.logprobs or (choice.view.ids and step.ids))


def with_arguments(fragment: CallFragment, arguments: str) -> CallFragment:
    """Returns a piece of a call that is like `fragment` but for its arguments."""
    fields = fragment.fields
    return CallFragment.from_fields({**fields, "function": {**fields["function"], "arguments": arguments}})


def _has_text(match: Match) -> bool:
    return bool(match[0] or match[1])


def _joined(arrays: list[bytes]) -> bytes:
    """Returns one JSON array for several, none of which is empty."""
    return b"[%b]" % b",".join([array[1:-1] for array in arrays])


def _unescaped(text: bytes) -> str:
    result: str = orjson.loads(b'"%b"' % text)
    return result


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
