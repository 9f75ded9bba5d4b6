"""Matches, without parsing JSON, the chunks that differ from a sample chunk only in their text and numbers.

Nearly all chunks of a stream are like that, and one regular expression reads them much faster than a parser.
"""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import orjson

_MAX_LAYOUT = 2048  # bytes; a longer chunk holds something that will not repeat
_IDENTITY = re.compile(rb'(?<="id":")[^"\\]*|(?<="model":")[^"\\]*|(?<="created":)\d+')
_IDS = re.compile(rb'"token_ids":\[[\d,]+\]')
_COUNT = re.compile(rb'"completion_tokens":\d+')
_OTHER_NUMBERS = re.compile(rb'(?<!"completion_tokens":)(?<!\d)\d+')
_LOGPROBS = re.compile(rb'"logprobs":\{"content":\[\{.*\}\]\}(?=,"finish_reason":null)')
_REST_OF_DELTA = re.compile(rb'(?:\}\}\])?(?:,"\w+":null)*(?=\})')
_DELTA, _USAGE = b'"delta":{', b',"usage":{'
_TEXT_KEYS = (b'"content', b'"reasoning', b'"reasoning_content', b'"arguments')
_ESCAPED = frozenset('"\\\t\n')
# This matches the inside of a JSON string, escaped once more. Its group is the backslash of an unfinished escape.
_INSIDE_STRING = re.compile(rb'(?:[^\\]++|\\\\(?:[bfnrt/]|\\["\\]))*+((?:\\\\)?)')

# A match describes one chunk. It holds the chunk's text (still escaped as JSON), any end of that text which has to wait
# for more, the array of its logprobs if it has any, its ids or its token count, and an empty fifth item.
Match = tuple[bytes, bytes, bytes, bytes, bytes]
# A shape's `findall` takes bytes of a stream, and returns a match for each chunk at their start that fits. If bytes are
# left over, a last match holds only them, as its fifth item.
Shape = re.Pattern[bytes]


class Banned(NamedTuple):
    """The characters, strings and token ids that keep a chunk from matching, because it needs a full reading."""

    characters: frozenset[str]
    strings: frozenset[str]
    ids: frozenset[int]


class Rules(NamedTuple):
    """Says which chunks a shape is to match, and what it is to capture of them."""

    has_ids: bool  # it captures each chunk's ids, and otherwise its count of tokens
    banned: Banned
    newlines_apart: bool = False  # the text's trailing newlines have to wait
    in_string: bool = False  # the text is inside a JSON string, so the matches must pass `fit_escapes` too
    needs_text: bool = False  # a chunk with no text does not fit
    empty_deltas: bool = False  # a chunk fits if its delta is empty, as when vLLM's parsers hold text back
    has_logprobs: bool = False  # the matches must pass `fit_logprobs` too


def shape_of(sample: bytes, text: str, rules: Rules) -> Shape | None:
    """Returns a matcher for chunks that are laid out like `sample`, or None if the sample is unsuitable.

    `text` is the text of the sample's delta, or the arguments of its piece of a call.
    """
    delta = sample.find(_DELTA) + len(_DELTA)
    before, found, tail = sample[delta:].partition(b'":' + orjson.dumps(text))
    if delta < len(_DELTA) or not found or not before.endswith(_TEXT_KEYS) or b"\0" in tail:
        return None
    if rules.has_logprobs and b"\0" not in (tail := _LOGPROBS.sub(b'"logprobs":{"content":\0}', tail)):
        return None
    if delta + len(before) + len(tail) > _MAX_LAYOUT or len((_IDS if rules.has_ids else _COUNT).findall(tail)) != 1:
        return None
    # The proxy has no use for the usage's other numbers, nor for the identity of any chunk but the first.
    # The pattern accepts any value for those, so all streams share one pattern.
    choice, usage, counts = tail.partition(_USAGE)
    counts = _COUNT.sub(b'"completion_tokens":' + (b"#" if rules.has_ids else b"@"), _OTHER_NUMBERS.sub(b"#", counts))
    tail = _IDS.sub(b'"token_ids":[@]', choice) + usage + counts
    if tail.count(b"@") != 1 or b"#" in choice or tail.find(b"\0") > tail.find(b"@"):
        return None
    return _compile(_IDENTITY.sub(b"", sample[:delta]), before, tail, rules)


def fit_escapes(matches: list[Match], waiting: bytes) -> int:
    """Returns how many of the matches go on with a JSON string, and makes the backslash that ends any of them wait.

    Tokenizers often divide an escape. `waiting` is the backslash that the text before the matches ended with, if any.
    """
    for at, (text, _, logprobs, numbers, _) in enumerate(matches):
        if text and (waiting or b"\\" in text):
            if not (found := _INSIDE_STRING.fullmatch(waiting + text)):
                return at
            if waiting := found[1]:
                matches[at] = text[: -len(waiting)], waiting, logprobs, numbers, b""
    return len(matches)


def fit_logprobs(matches: list[Match], *, single: bool) -> int:
    """Returns how many of the matches have valid logprobs, and writes those as an encoder would.

    With `single`, a chunk may have only one.
    """
    for at, (text, waiting, logprobs, numbers, _) in enumerate(matches):
        try:
            entries = orjson.loads(logprobs)
            matches[at] = text, waiting, orjson.dumps(entries), numbers, b""
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return at
        if single and len(entries) > 1:
            return at
    return len(matches)


@functools.lru_cache(256)
def _compile(head: bytes, before: bytes, tail: bytes, rules: Rules) -> Shape:
    """Builds the matcher from a chunk's bytes up to its delta, those from there to its text, and those after the text.

    In `tail`, `@` stands for the ids or the count to capture, `#` for a number to ignore, and NUL for the logprobs.
    """
    start = re.escape(head).replace(b'"created":', rb'"created":\d++')
    for key in (b'"id":"', b'"model":"'):
        start = start.replace(key + b'"', key + rb'[^"]*+"')
    delta = b'%b":"%b"' % (re.escape(before), _text_pattern(rules))
    if rules.empty_deltas and (after := _REST_OF_DELTA.match(tail)):
        delta, tail = b"(?:%b%b|)" % (delta, re.escape(after[0])), tail[after.end() :]
    banned = b"|".join(b"%d" % token for token in sorted(rules.banned.ids) or [-1])
    ordinary = rb"(?!(?:%b)[,\]])(?:[1-9]\d{0,8}+|0)" % banned
    number = b"(%b%b)" % (ordinary, _zero_or_more(b"," + ordinary)) if rules.has_ids else rb"(\d{1,9}+)"
    end = re.escape(tail).replace(re.escape(b"#"), rb"\d++").replace(b"@", number)
    end = end.replace(b"\0", rb"(\[\{[^\n]*\}\])") if rules.has_logprobs else b"()" + end
    return re.compile(rb"data: %b%b%b\n\n|(.+)" % (start, delta, end), re.DOTALL)


def _text_pattern(rules: Rules) -> bytes:
    """Returns the pattern for the inside of a JSON string that holds nothing banned.

    It has two groups: the text, and its trailing newlines.
    """
    banned = rules.banned
    refused, string_starts = _first_bytes(banned.characters), _first_bytes(banned.strings)
    plain = rb'[^"\\\x00-\x1f%b]*+' % re.escape(bytes(refused | string_starts))
    others: list[bytes] = []
    newlines = b""
    if allowed := bytes(byte for byte in string_starts - refused if byte >= 0x20 and chr(byte) not in _ESCAPED):
        strings = b"|".join(re.escape(orjson.dumps(string)[1:-1]) for string in sorted(banned.strings))
        others.append(rb"(?!%b)[%b]" % (strings, re.escape(allowed)))
    if _first_bytes(_ESCAPED).isdisjoint(refused | string_starts):
        others.append(rb'\\["\\t]')
        if rules.newlines_apart and not rules.in_string:
            others.append(rb'(?:\\n)++(?!")')
            newlines = _zero_or_more(rb"\\n")
        elif not rules.in_string:
            others.append(rb"\\n")
    more = _zero_or_more(b"(?:%b)%b" % (b"|".join(others) or b"(?!)", plain))
    return b"%b(%b%b)(%b)" % (b'(?!")' if rules.needs_text else b"", plain, more, newlines)


def _zero_or_more(pattern: bytes) -> bytes:
    """Returns a pattern like `pattern*` that is quicker when nothing matches, since entering a repeat is costly."""
    return b"(?:|(?:%b)++)" % pattern


def _first_bytes(strings: Iterable[str]) -> set[int]:
    return {string.encode()[0] for string in strings}
