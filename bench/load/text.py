"""Makes the text of prompts and replies. The engine and the client each make it from the same seed."""

import codecs
import functools
import itertools
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_COMMON = (
    "the of to and a is that so we it if in for this not but then be with as let me think check wait first next "
    "value case sum each must gives because maybe answer number step function returns list error file test again"
)
_COMMON_CHINESE = "的 是 我们 所以 这个 问题 需要 可以 因为 首先 然后 答案 检查 函数 结果 如果 不 在 数 有"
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
_PROSE = [piece for _, pieces in _KINDS for piece in pieces]


def _divided(text: str, *cuts: int) -> tuple[str, ...]:
    """Returns the tokens of text that is cut at those bytes. Parts of a character are kept as surrogate escapes."""
    data = text.encode()
    return tuple(data[a:b].decode(errors="surrogateescape") for a, b in itertools.pairwise((0, *cuts, len(data))))


def _whole(tokens: Iterable[str]) -> list[tuple[str, ...]]:
    return [(token,) for token in tokens]


# In these two tables an entry is a run of tokens. A rare character takes two or three, as in a byte-level tokenizer.
_Table = Sequence[tuple[float, Sequence[tuple[str, ...]]]]
_CHINESE: _Table = (
    (0.72, _whole(_COMMON_CHINESE.split())),
    (0.12, _whole("\uff0c。\uff1a、\uff1f“”12")),
    (0.04, _whole(["。\n\n", "\n", "\uff1a\n"])),
    (0.08, [_divided("鹦", 2), _divided("鹉", 1, 2), _divided("龋", 2), _divided("饕", 1)]),
    (0.04, [_divided(" 🎉", 3, 4), _divided("🦜", 2, 3), _divided("✅", 2), ("😊",)]),
)
# This is source code inside a JSON string. A backslash joins any punctuation before it, which divides its escape.
_CODE: _Table = (
    (0.62, _whole(_WORDS)),
    (0.24, _whole(["(", ")", ".", ",", " =", "_", "[", "]", "   ", " <", " {", "}", " '", "0", "1"])),
    (0.08, _whole(["\\n", ' \\"', '\\"', "\\t"])),
    (0.06, [("):\\", "n"), (")\\", "n"), (",\\", "n"), ('\\")\\', "n")]),
)
_RUNS = (run for table in (_CHINESE, _CODE) for _, runs in table for run in runs)
_CALL = ["<tool_call>", "\n", '{"', "name", '":', ' "', "read", '",', ' "', "arguments", '":']
_BEFORE_CODE, _AFTER_CALL = [' {"', "text", '":', ' "'], ['"}', "}", "\n", "</tool_call>"]
BEFORE_ARGUMENTS, AFTER_ARGUMENTS = len(_CALL), len(_AFTER_CALL) - 1  # These count tokens of a long call.
VOCABULARY = list(dict.fromkeys(itertools.chain(_PROSE, *_RUNS, _CALL[1:], _BEFORE_CODE, _AFTER_CALL[:-1])))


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
    middle = random.Random(seed).choices(_PROSE, cum_weights=_CUMULATIVE, k=max(count - 2, 0))
    return [" so", *middle, " again"][:count]


def _from_runs(table: _Table, count: int, seed: int) -> list[str]:
    """Returns that many random tokens from a table of runs. They begin and end with plain words too."""
    runs = [run for _, some in table for run in some]
    weights = [weight for share, some in table for weight in _weights(share, len(some))]
    tokens = [" so"]
    for run in random.Random(seed).choices(runs, weights, k=count):
        if len(tokens) + len(run) < count:
            tokens += run
    return tokens + [" again"] * (count - len(tokens))


def texts(tokens: Iterable[str]) -> list[str]:
    """Returns the text that each token completes, which is none for the first bytes of a character."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    return [decoder.decode(token.encode(errors="surrogateescape")) for token in tokens]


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
    call: list[str]  # If that call is long, these are all its tokens.

    @property
    def pieces(self) -> list[str]:
        return self.opening + self.thinking + self.between + self.answer


@functools.cache
def script(format: str, tokens: int, seed: int, call: bool, kind: str) -> Script:
    """Returns a reply of that many tokens, counting its markers and the token that ends the turn.

    Four fifths of the other tokens are thinking. A reply with a tool call has that call in place of the last fifth.
    `kind` is "prose", "chinese" or "code". A reply of code thinks very little, and writes the rest inside a call.
    """
    opening, between, padding = _FRAMES[format]
    free = tokens - len(opening) - len(between) - 1
    if kind == "code":
        thinking = words(4, seed)
        code = _from_runs(_CODE, free - len(thinking + _CALL + _BEFORE_CODE + _AFTER_CALL), seed)
        arguments = "".join([*_BEFORE_CODE, *code, _AFTER_CALL[0]]).lstrip()
        whole = _CALL + _BEFORE_CODE + code + _AFTER_CALL
        return Script(opening, thinking, between, [], len(thinking) + padding, arguments, whole)
    some = functools.partial(_from_runs, _CHINESE) if kind == "chinese" else words
    thinking = some(free * 4 // 5, 2 * seed)
    answer = [] if call else some(free - len(thinking), 2 * seed + 1)
    arguments = f'{{"page": {seed}}}' if call else ""
    return Script(opening, thinking, between, answer, len(thinking) + padding, arguments, [])


def logprob(token: str) -> float:
    """Returns the logprob that the engine gives a token. It has as many digits as a real one."""
    return -1 / (1 + zlib.crc32(token.encode()) % 9973)
