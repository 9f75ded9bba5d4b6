"""One choice of one request: tokens in, text and a reason to stop out."""

import codecs
import itertools
from dataclasses import dataclass


@dataclass
class Step:
    ids: list
    text: str
    first: bool


def stop_strings(body):
    stop = body.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def overlap(text, marker):
    """How many characters at the end of `text` could be the start of `marker`."""
    return max(n for n in range(len(marker)) if text.endswith(marker[:n]))


class Generation:
    """`tokens` are the ids so far. `done` means it is over, and `aborted` that the client ended it."""

    def __init__(self, model, body, prompt_ids, source, *, index, limit, sizes, skip_special, keep_stop):
        self.body, self.prompt_ids, self.index = body, prompt_ids, index
        self.prompt = model.tokenizer.decode(prompt_ids)
        self.tokens, self.done, self.aborted = [], False, False
        self.finish = self.matched = None
        self.stops = stop_strings(body)
        self.text = ""  # decoded, and not yet taken
        self._tokenizer, self._source, self._limit, self._sizes = model.tokenizer, source, limit, sizes
        self._skip_special, self._keep_stop = skip_special, keep_stop
        self._ends = {*(body.get("stop_token_ids") or ()), *(() if body.get("ignore_eos") else model.eos_ids)}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent, self._taken = "", 0

    def advance(self, at_most=None):
        size = next(self._sizes, 1)
        for token in itertools.islice(self._source, min(size, at_most or size)):
            self.tokens.append(token)
            if token in self._ends:
                self.finish, self.matched = "stop", token
            if not self.finish or self._keep_stop:
                self._write(self.decode(self._tokenizer.piece(token, self._skip_special)))
            if not self.finish and len(self.tokens) >= self._limit:
                self.finish = "length"
            if self.finish:
                return

    def decode(self, piece):
        return self._decoder.decode(piece)

    def _write(self, text):
        self.text += text
        recent = self._recent + text
        for stop in self.stops:
            if (at := recent.find(stop)) >= 0:
                extra = len(recent) - at - (len(stop) if self._keep_stop else 0)
                self.text = self.text[: max(len(self.text) - extra, 0)]
                self.finish, self.matched = "stop", stop
                return
        self._recent = recent[-max(map(len, self.stops), default=1) :]

    def take(self, held=0):
        """The new ids, and the new text but for its last `held` characters."""
        cut = max(len(self.text) - held, 0)
        step = Step(self.tokens[self._taken :], self.text[:cut], not self._taken)
        self.text, self._taken = self.text[cut:], len(self.tokens)
        return step


class VllmGeneration(Generation):
    """Ids leave at once. Text waits for whole characters, and trails by the longest stop string."""

    _unfinished = None

    def decode(self, piece):
        if self._unfinished is None:
            self._unfinished = ""
            if self.prompt.endswith("\ufffd"):  # the whole prompt then counts as text not yet sent
                prompt = (self._tokenizer.piece(token, self._skip_special) for token in self.prompt_ids)
                piece = b"".join(prompt) + piece
        self._unfinished += super().decode(piece)
        if self._decoder.getstate()[0] or self._unfinished.endswith("\ufffd"):
            return ""
        text, self._unfinished = self._unfinished, ""
        return text

    def _write(self, text):
        super()._write(text)
        wanted = self.body.get("repetition_detection") or {}
        for size in range(1, wanted.get("max_pattern_size", 0) + 1):
            if self.tokens[-size * wanted["min_count"] :] == self.tokens[-size:] * wanted["min_count"]:
                self.finish, self.matched = "repetition", "repetition_detected"

    def step(self):
        lags = not (self.finish or self._keep_stop)
        return self.take(max(map(len, self.stops), default=1) - 1 if lags else 0)


class SglangGeneration(Generation):
    """Whole steps wait while a stop string could be starting. A character cut at the end is U+FFFD."""

    _begun = False

    def decode(self, piece):
        if not self._begun:  # the rest of a character that began in the prompt is lost
            piece = piece.lstrip(bytes(range(0x80, 0xC0)))
            self._begun = bool(piece)
        return super().decode(piece)

    def step(self):
        if self.finish:
            self.text += self._decoder.decode(b"", final=True)
        elif any(overlap(self._recent, stop) for stop in self.stops):
            return None
        return self.take()
