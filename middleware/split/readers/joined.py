"""The reader for `counts` evidence when one of the engine's stop strings holds the closer."""

import re
from collections.abc import Sequence
from itertools import takewhile

from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Step

_LEAST_SPELLED = 3  # two tokens may be a real tag and an end-of-turn token, which has no text
_QUOTES = " `'\"("  # what stands before a tag that is being talked about
_SENTENCE_ENDS = ("", "\n", ".", "!", "?")  # and what stands before a real one; "" is any character but ASCII
_PIECE = re.compile(rb" ?[A-Za-z]+|\n+|.", re.DOTALL)


class JoinedReader(Reader):
    """Tells a spelled tag from the real token by the number of tokens in its step.

    SGLang holds its steps back while their text could begin a stop string, and then sends them as one. If a stop
    string begins like a tag, a spelled tag therefore arrives whole, as the real one does, but it has more tokens.
    The count proves that only for an engine that otherwise sends one token a step. With any other, and in any
    doubt, the tag is taken for real, since a missed closer would lose the whole answer.
    """

    def __init__(self, splitter: Splitter, traits: StreamTraits, said: bytearray, stops: Sequence[str]) -> None:
        super().__init__(splitter, traits, said)
        self._stops = stops
        self._firsts = frozenset(stop[:1] for stop in stops)
        self._sends_single_tokens = True

    def _marked(self, step: Step) -> str:
        if step.tokens > max(step.events, 1) and self._sends_single_tokens:
            text = step.text
            if tag := self.splitter.table.atom_texts.search(text):
                too_many = step.tokens >= _LEAST_SPELLED and step.tokens > self._most_tokens_if_real(text)
                if too_many and self._is_within_a_sentence(text[: tag.start()]):
                    return text
            elif text and text.isascii() and self._firsts.isdisjoint(text):
                self._sends_single_tokens = False  # neither a stop string nor a broken character held this step
        return super()._marked(step)

    def _is_within_a_sentence(self, before: str) -> bool:
        """Whether the tag interrupts a sentence, as a real one seldom does. A busy engine joins steps anywhere."""
        previous = (before.encode() or self.said)[-1:].decode(errors="ignore")
        return previous not in _SENTENCE_ENDS

    def _most_tokens_if_real(self, text: str) -> int:
        """Returns the most tokens that a step which was held back can have, if every tag in it is a token."""
        tag = self.splitter.table.atom_texts
        parts = tag.split(text)
        if not parts[0].strip(_QUOTES) and self._firsts.isdisjoint(parts[0]):
            parts[0] = ""  # nothing held it back, so it is in one token with the start of the tag
        most = len(parts) - 1 + sum(len(_PIECE.findall(part.encode())) for part in parts)
        # A word is one token, or the step would have left sooner, unless a stop string kept the step waiting in it.
        marked, stops = self.splitter.table.mark(text), map(self.splitter.table.mark, self._stops)
        starts = ((stop, at) for stop in stops for at, character in enumerate(marked) if character == stop[:1])
        return most + max((_letters_in_common(marked[at:], stop) for stop, at in starts), default=0)


def _letters_in_common(text: str, stop: str) -> int:
    common = takewhile(lambda pair: pair[0] == pair[1], zip(text, stop, strict=False))
    return sum(character.isalpha() for character, _ in common)
