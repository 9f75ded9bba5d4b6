"""Makes the text of prompts and replies. The engine and the client each make it from the same seed."""

import functools
import itertools
import random
from dataclasses import dataclass

_COMMON = (
    "the of to and a is that so we it if in for this not but then be with as let me think check wait first next "
    "value case sum each must gives because maybe answer number step function returns list error file test again"
)
_SYLLABLES = ("re", "con", "ta", "li", "ver", "mo", "sin", "da", "pel", "or", "ti", "gra", "nu", "es", "ble")
_WORDS = [f" {word}" for word in (*_COMMON.split(), *map("".join, itertools.product(_SYLLABLES, repeat=3)))]
# These are the kinds of token, each with its share of the text. Within a kind, later tokens are rarer.
_KINDS = (
    (0.79, _WORDS),
    (0.13, [",", ".", " ", "1", "2", "0", " =", " (", ")", ":", " -", "'s", " <", " >", " {", "}"]),
    (0.04, [".\n\n", "\n", ":\n", "\n\n", ".\n"]),
    (0.02, [' "', '"', '",', " \\"]),
    (0.02, [" —", "’s", " ×", " café", " ≤", "你好", " π", " 🎉"]),
)
VOCABULARY = [piece for _, pieces in _KINDS for piece in pieces]


def _weights(share: float, count: int) -> list[float]:
    """Divides a share among that many tokens by Zipf's law: a token's weight is inverse to its rank."""
    total = sum(1 / rank for rank in range(1, count + 1))
    return [share / rank / total for rank in range(1, count + 1)]


_CUMULATIVE = list(itertools.accumulate(w for share, pieces in _KINDS for w in _weights(share, len(pieces))))
# For each format, this gives the tokens before the thinking, the tokens between the thinking and the answer,
# and how many of all those count as reasoning tokens.
_FRAMES = {
    "think": (["<think>", "\n"], ["\n", "</think>", "\n\n"], 2),
    "harmony": (
        ["<|channel|>", "analysis", "<|message|>"],
        ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"],
        0,
    ),
}


def words(count: int, seed: int) -> list[str]:
    """Returns that many random tokens. The first and the last are plain words, so no newline touches a marker."""
    middle = random.Random(seed).choices(VOCABULARY, cum_weights=_CUMULATIVE, k=max(count - 2, 0))
    return [" so", *middle, " again"][:count]


@functools.cache
def prose(tokens: int, seed: int = 0) -> str:
    """Returns that many tokens of text for a prompt."""
    return "".join(words(tokens, -1 - seed))


@dataclass(frozen=True)
class Script:
    """What the model says in one reply, token by token."""

    opening: list[str]
    thinking: list[str]
    between: list[str]  # These tokens end the thinking and begin the answer.
    answer: list[str]
    reasoning_tokens: int
    arguments: str  # If a tool call takes the answer's place, these are its arguments.

    @property
    def pieces(self) -> list[str]:
        return self.opening + self.thinking + self.between + self.answer


@functools.cache
def script(format: str, tokens: int, seed: int, call: bool) -> Script:
    """Returns a reply of that many tokens, counting its markers and the token that ends the turn.

    Four fifths of the other tokens are thinking. A reply with a tool call has that call in place of the last fifth.
    """
    opening, between, padding = _FRAMES[format]
    free = tokens - len(opening) - len(between) - 1
    thinking = words(free * 4 // 5, 2 * seed)
    answer = [] if call else words(free - len(thinking), 2 * seed + 1)
    arguments = f'{{"page": {seed}}}' if call else ""
    return Script(opening, thinking, between, answer, len(thinking) + padding, arguments)
