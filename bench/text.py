"""What the model says. The engine and the client each make it from the same seed."""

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
# Each kind of token, with its share of the text. Within a kind, frequency falls with rank.
_KINDS = (
    (0.79, _WORDS),
    (0.13, [",", ".", " ", "1", "2", "0", " =", " (", ")", ":", " -", "'s", " <", " >", " {", "}"]),
    (0.04, [".\n\n", "\n", ":\n", "\n\n", ".\n"]),
    (0.02, [' "', '"', '",', " \\"]),
    (0.02, [" —", "’s", " ×", " café", " ≤", "你好", " π", " 🎉"]),
)
VOCABULARY = [piece for _, pieces in _KINDS for piece in pieces]


def _weights(share: float, count: int) -> list[float]:
    total = sum(1 / rank for rank in range(1, count + 1))
    return [share / rank / total for rank in range(1, count + 1)]


_CUMULATIVE = list(itertools.accumulate(w for share, pieces in _KINDS for w in _weights(share, len(pieces))))
# The tokens before the thinking and between it and the answer, and how many of them count as thinking.
_FRAMES = {
    "think": (["<think>", "\n"], ["\n", "</think>", "\n\n"], 2),
    "harmony": (
        ["<|channel|>", "analysis", "<|message|>"],
        ["<|end|>", "<|start|>", "assistant", "<|channel|>", "final", "<|message|>"],
        0,
    ),
}


def words(count: int, seed: int) -> list[str]:
    """They begin and end with a plain word, so that none of their newlines touches a marker."""
    middle = random.Random(seed).choices(VOCABULARY, cum_weights=_CUMULATIVE, k=max(count - 2, 0))
    return [" so", *middle, " again"][:count]


@functools.cache
def prose(tokens: int, seed: int = 0) -> str:
    return "".join(words(tokens, -1 - seed))


@dataclass(frozen=True)
class Script:
    opening: list[str]
    thinking: list[str]
    turn: list[str]
    answer: list[str]
    reasoning_tokens: int
    arguments: str  # of the tool call that takes the answer's place, if one does

    @property
    def pieces(self) -> list[str]:
        return self.opening + self.thinking + self.turn + self.answer


@functools.cache
def script(format: str, tokens: int, seed: int, call: bool) -> Script:
    """A reply of that many tokens, markers and the end of the turn included. Four fifths of the rest is thinking."""
    opening, turn, padding = _FRAMES[format]
    free = tokens - len(opening) - len(turn) - 1
    thinking = words(free * 4 // 5, 2 * seed)
    answer = [] if call else words(free - len(thinking), 2 * seed + 1)
    return Script(opening, thinking, turn, answer, len(thinking) + padding, f'{{"page": {seed}}}' if call else "")
