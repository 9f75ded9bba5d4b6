"""Matches, without parsing JSON, the chunks that differ from a sample chunk only in their text and numbers.

Nearly all chunks of a stream are like that, and one regular expression reads them much faster than a parser.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import orjson

_MAX_LAYOUT = 2048  # bytes; a longer chunk holds something that will not repeat
_IDENTITY = re.compile(rb'(?<="id":")[^"\\]*|(?<="model":")[^"\\]*|(?<="created":)\d+')
_IDS = re.compile(rb'"token_ids":\[[\d,]+\]')
_COUNT = re.compile(rb'"completion_tokens":\d+')
_OTHER_NUMBERS = re.compile(rb'(?<!"completion_tokens":)(?<!\d)\d+')
_USAGE = b',"usage":{'
_ESCAPED = frozenset('"\\\t\n')

# A shape takes bytes of a stream, and returns a tuple for each chunk at their start that matches. The tuple holds the
# chunk's text (still escaped as JSON), its trailing newlines if those are set apart, its ids or its token count, and
# an empty fourth item. If bytes are left over, a last tuple holds only them, as its fourth item.
Shape = Callable[[bytes], list[tuple[bytes, bytes, bytes, bytes]]]


class Banned(NamedTuple):
    """The characters, strings and token ids that keep a chunk from matching, because it needs a full reading."""

    characters: frozenset[str]
    strings: frozenset[str]
    ids: frozenset[int]


def shape_of(
    sample: bytes, text: str, has_ids: bool, banned: Banned, *, newlines_apart: bool, in_string: bool = False
) -> Shape | None:
    """Returns a matcher for chunks that are laid out like `sample`, or None if the sample is unsuitable.

    `text` is the text of the sample's delta. The matcher captures each chunk's ids if `has_ids`, and otherwise its
    count of tokens. With `newlines_apart`, it captures the text's trailing newlines separately. With `in_string`, the
    text must itself be valid inside a JSON string, as that of a call's arguments is.
    """
    delta = sample.find(b'"delta":{')
    before, found, tail = sample[delta:].partition(b'":' + orjson.dumps(text))
    if delta < 0 or not found or not before.endswith((b'"content', b'"reasoning', b'"reasoning_content')):
        return None
    if delta + len(before) + len(tail) > _MAX_LAYOUT or len((_IDS if has_ids else _COUNT).findall(tail)) != 1:
        return None
    # The proxy has no use for the usage's other numbers, nor for the identity of any chunk but the first.
    # The pattern accepts any value for those, so all streams share one pattern.
    head = _IDENTITY.sub(b"", sample[:delta]) + before
    choice, usage, counts = tail.partition(_USAGE)
    counts = _COUNT.sub(b'"completion_tokens":' + (b"#" if has_ids else b"@"), _OTHER_NUMBERS.sub(b"#", counts))
    tail = _IDS.sub(b'"token_ids":[@]', choice) + usage + counts
    if tail.count(b"@") != 1 or b"#" in choice:
        return None
    return _compile(head, tail, has_ids, _text_pattern(banned, newlines_apart, in_string), banned.ids)


@functools.lru_cache(256)
def _compile(head: bytes, tail: bytes, has_ids: bool, text: bytes, banned_ids: frozenset[int]) -> Shape:
    """Builds the matcher from the bytes that come before and after a chunk's text.

    In `tail`, `@` stands for the ids or the count to capture, and `#` for a number to ignore.
    """
    start = re.escape(head).replace(b'"created":', rb'"created":\d++')
    for key in (b'"id":"', b'"model":"'):
        start = start.replace(key + b'"', key + rb'[^"]*+"')
    ordinary = rb"(?!(?:%b)[,\]])(?:[1-9]\d{0,8}+|0)" % b"|".join(b"%d" % token for token in sorted(banned_ids) or [-1])
    number = b"(%b%b)" % (ordinary, _zero_or_more(b"," + ordinary)) if has_ids else rb"(\d{1,9}+)"
    end = re.escape(tail).replace(re.escape(b"#"), rb"\d++").replace(b"@", number)
    return re.compile(rb'data: %b":"%b"%b\n\n|(.+)' % (start, text, end), re.DOTALL).findall


@functools.lru_cache(256)
def _text_pattern(banned: Banned, newlines_apart: bool, in_string: bool) -> bytes:
    """Returns the pattern for the inside of a JSON string that holds nothing banned.

    It has two groups: the text, and its trailing newlines.
    """
    refused, string_starts = _first_bytes(banned.characters), _first_bytes(banned.strings)
    plain = rb'[^"\\\x00-\x1f%b]*+' % re.escape(bytes(refused | string_starts))
    others, newlines = [], b""
    if allowed := bytes(byte for byte in string_starts - refused if byte >= 0x20 and chr(byte) not in _ESCAPED):
        strings = b"|".join(re.escape(orjson.dumps(string)[1:-1]) for string in sorted(banned.strings))
        others.append(rb"(?!%b)[%b]" % (strings, re.escape(allowed)))
    may_escape = _first_bytes(_ESCAPED).isdisjoint(refused | string_starts)
    if may_escape and in_string:
        others.append(rb'\\\\(?:[nt]|\\["\\])')  # these are whole escapes of the arguments, escaped once more
    elif may_escape:
        others += rb'\\["\\t]', rb'(?:\\n)++(?!")' if newlines_apart else rb"\\n"
        newlines = _zero_or_more(rb"\\n") if newlines_apart else b""
    return b"(%b%b)(%b)" % (plain, _zero_or_more(b"(?:%b)%b" % (b"|".join(others) or b"(?!)", plain)), newlines)


def _zero_or_more(pattern: bytes) -> bytes:
    """Returns a pattern like `pattern*` that is quicker when nothing matches, since entering a repeat is costly."""
    return b"(?:|(?:%b)++)" % pattern


def _first_bytes(strings: Iterable[str]) -> set[int]:
    return {string.encode()[0] for string in strings}
