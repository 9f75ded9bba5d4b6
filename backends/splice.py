"""Recognises, without parsing JSON, the events that differ from a sample only in their text and numbers."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import orjson

_HEAD = b"\0"  # stands for a stream's own beginning of an event, so that all streams can share one pattern
_IDS = re.compile(rb'"token_ids":\[[\d,]+\]')
_COUNT = re.compile(rb'"completion_tokens":\d+')
_USAGE = b',"usage":{'


@dataclass(frozen=True, slots=True)
class Shape:
    head: bytes
    # For each event: its text less trailing newlines, those, and its ids or count. Last, whatever is left over.
    _find: Callable[[bytes], list[tuple[bytes, bytes, bytes, bytes]]]

    def read(self, data: bytes) -> tuple[list[tuple[bytes, bytes, bytes, bytes]], bytes]:
        """The leading events of this shape, with their texts still in JSON, and the bytes after them."""
        found = self._find(data.replace(self.head, _HEAD))
        return found, found.pop()[3].replace(_HEAD, self.head) if found[-1][3] else b""


def shape_of(sample: bytes, text: str, has_ids: bool, banned: str, banned_ids: Collection[int]) -> Shape | None:
    """An event whose text has a `banned` character, or that has a banned id, is not of the shape."""
    delta = sample.find(b'"delta":{')
    before, found, tail = sample[delta:].partition(b'":' + orjson.dumps(text))
    if delta < 0 or not found or not before.endswith((b'"content', b'"reasoning', b'"reasoning_content')):
        return None
    choice, usage, counts = tail.partition(_USAGE)
    if len((_IDS if has_ids else _COUNT).findall(tail)) != 1:
        return None
    # The usage's other numbers change too, and the proxy has no use for them.
    counts = re.sub(rb'(?<!"completion_tokens":)(?<!\d)\d+', b"#", counts)
    tail = (
        _IDS.sub(b'"token_ids":[@]', choice)
        + usage
        + _COUNT.sub(b'"completion_tokens":' + (b"#" if has_ids else b"@"), counts)
    )
    if tail.count(b"@") != 1 or b"#" in choice:
        return None
    pattern = _pattern(tail, has_ids, frozenset(banned), frozenset(banned_ids))
    return Shape(b"data: " + sample[:delta] + before + b'":"', pattern.findall)


@functools.lru_cache(256)
def _pattern(tail: bytes, has_ids: bool, banned: frozenset[str], banned_ids: frozenset[int]) -> re.Pattern[bytes]:
    plain = rb'[^"\\\x00-\x1f%b]' % re.escape(bytes({character.encode()[0] for character in banned}))
    if banned.isdisjoint('"\\\t\n'):
        text = rb'(%b*+(?:(?:\\["\\t]|(?:\\n)++(?!"))%b*+)*+)((?:\\n)*+)' % (plain, plain)
    else:
        text = rb"(%b*+)()" % plain
    ordinary = rb"(?!(?:%b)[,\]])\d++" % b"|".join(b"%d" % token for token in sorted(banned_ids) or [-1])
    number = rb"(%b(?:,%b)*+)" % (ordinary, ordinary) if has_ids else rb"(\d++)"
    rest = re.escape(tail).replace(re.escape(b"#"), rb"\d++").replace(b"@", number)
    return re.compile(rb'%b%b"%b\n\n|(.+)' % (_HEAD, text, rest), re.DOTALL)
