"""Reads `counts` evidence when one of the engine's stop strings holds the closer."""

import re
from collections.abc import Sequence
from itertools import takewhile

from middleware.split.readers.base import Reader, StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Step

# A step needs this many tokens to prove a tag spelled. Two may be a real tag and a stop token, which has no text.
_LEAST_SPELLED = 3
_QUOTES = " `'\"("  # the characters that stand before a tag that is being talked about
# A real tag usually follows one of these. "" stands for the start of the output, and for any character outside ASCII.
_SENTENCE_ENDS = ("", "\n", ".", "!", "?")
# Matches what is taken for one token: a word, a run of newlines, or any other byte.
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
        self._firsts = frozenset(stop[:1] for stop in stops)  # the characters at which the engine starts to hold back
        self._sends_single_tokens = True

    def _marked(self, step: Step) -> str:
        """Returns the step's text as marked text, leaving its tags as text if the count proves that one was spelled."""
        if step.tokens > max(step.chunks, 1) and self._sends_single_tokens:
            text = step.text
            if tag := self.splitter.table.atom_texts.search(text):
                too_many = step.tokens >= _LEAST_SPELLED and step.tokens > self._most_tokens_if_real(text)
                if too_many and self._is_within_a_sentence(text[: tag.start()]):
                    return text
            elif text and text.isascii() and self._firsts.isdisjoint(text):
                self._sends_single_tokens = False  # neither a stop string nor a broken character held this step
        return super()._marked(step)

    def _is_within_a_sentence(self, before: str) -> bool:
        """Whether a tag after the text `before` interrupts a sentence, which a real one seldom does.

        The count is not proof enough by itself, since a busy engine may join steps anywhere.
        """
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
    """Returns the number of letters in the beginning that `text` and `stop` share."""
    common = takewhile(lambda pair: pair[0] == pair[1], zip(text, stop, strict=False))
    return sum(character.isalpha() for character, _ in common)
