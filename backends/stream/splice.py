"""Recognises, without parsing JSON, the events that differ from a sample only in their text and numbers."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import orjson

_MAX_LAYOUT = 2048  # bytes; a longer event holds something that will not repeat
_IDENTITY = re.compile(rb'(?<="id":")[^"\\]*|(?<="model":")[^"\\]*|(?<="created":)\d+')
_IDS = re.compile(rb'"token_ids":\[[\d,]+\]')
_COUNT = re.compile(rb'"completion_tokens":\d+')
_OTHER_NUMBERS = re.compile(rb'(?<!"completion_tokens":)(?<!\d)\d+')
_USAGE = b',"usage":{'
_ESCAPED = frozenset('"\\\t\n')

# Gives for each leading event that fits: its text, still in JSON; trailing newlines, if set apart; its ids or count;
# and nothing. If bytes are left over, a last entry has only them, in the fourth place.
Shape = Callable[[bytes], list[tuple[bytes, bytes, bytes, bytes]]]


class Banned(NamedTuple):
    """An event that holds one of these does not fit."""

    characters: frozenset[str]
    strings: frozenset[str]
    ids: frozenset[int]


def shape_of(sample: bytes, text: str, has_ids: bool, banned: Banned, *, newlines_apart: bool) -> Shape | None:
    delta = sample.find(b'"delta":{')
    before, found, tail = sample[delta:].partition(b'":' + orjson.dumps(text))
    if delta < 0 or not found or not before.endswith((b'"content', b'"reasoning', b'"reasoning_content')):
        return None
    if delta + len(before) + len(tail) > _MAX_LAYOUT or len((_IDS if has_ids else _COUNT).findall(tail)) != 1:
        return None
    # The proxy has no use for the usage's other numbers, nor for the identity of any event but the first.
    # With those left open, all streams share one pattern.
    head = _IDENTITY.sub(b"", sample[:delta]) + before
    choice, usage, counts = tail.partition(_USAGE)
    counts = _COUNT.sub(b'"completion_tokens":' + (b"#" if has_ids else b"@"), _OTHER_NUMBERS.sub(b"#", counts))
    tail = _IDS.sub(b'"token_ids":[@]', choice) + usage + counts
    if tail.count(b"@") != 1 or b"#" in choice:
        return None
    return _compile(head, tail, has_ids, banned, newlines_apart)


@functools.lru_cache(256)
def _compile(head: bytes, tail: bytes, has_ids: bool, banned: Banned, newlines_apart: bool) -> Shape:
    start = re.escape(head).replace(b'"created":', rb'"created":\d++')
    for key in (b'"id":"', b'"model":"'):
        start = start.replace(key + b'"', key + rb'[^"]*+"')
    ordinary = rb"(?!(?:%b)[,\]])(?:[1-9]\d{0,8}+|0)" % b"|".join(b"%d" % token for token in sorted(banned.ids) or [-1])
    number = b"(%b%b)" % (ordinary, _seldom(b"," + ordinary)) if has_ids else rb"(\d{1,9}+)"
    end = re.escape(tail).replace(re.escape(b"#"), rb"\d++").replace(b"@", number)
    return re.compile(rb'data: %b":"%b"%b\n\n|(.+)' % (start, _text(banned, newlines_apart), end), re.DOTALL).findall


def _text(banned: Banned, newlines_apart: bool) -> bytes:
    """The pattern of a JSON string's inside, in two groups: the text, and its trailing newlines."""
    refused, suspect = _firsts(banned.characters), _firsts(banned.strings)
    plain = rb'[^"\\\x00-\x1f%b]*+' % re.escape(bytes(refused | suspect))
    others, newlines = [], b""
    if innocent := bytes(byte for byte in suspect - refused if byte >= 0x20 and chr(byte) not in _ESCAPED):
        strings = b"|".join(re.escape(orjson.dumps(string)[1:-1]) for string in sorted(banned.strings))
        others.append(rb"(?!%b)[%b]" % (strings, re.escape(innocent)))
    if _firsts(_ESCAPED).isdisjoint(refused | suspect):
        others += rb'\\["\\t]', rb'(?:\\n)++(?!")' if newlines_apart else rb"\\n"
        newlines = _seldom(rb"\\n") if newlines_apart else b""
    return b"(%b%b)(%b)" % (plain, _seldom(b"(?:%b)%b" % (b"|".join(others) or b"(?!)", plain)), newlines)


def _seldom(pattern: bytes) -> bytes:
    """`pattern*`, but quicker where there is none: entering a repeat is costly."""
    return b"(?:|(?:%b)++)" % pattern


def _firsts(strings: Iterable[str]) -> set[int]:
    return {string.encode()[0] for string in strings}
