"""Turns a value that arrives in pieces into JSON, and finds where it ends.

The value is written as JSON, as a Python literal, or in Gemma's way, with a marker for a quote and bare keys. Numbers
and JSON's escapes are copied as text, so nothing is rounded. No parser in a library takes these forms in pieces.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import orjson
from mypy_extensions import mypyc_attr

_MAX_DEPTH = 256
_MAX_WORD = 512  # characters in a number or a bare key
_SPACE = re.compile(r"[ \t\r\n]+")
_WORD = re.compile(rf"[\w.+-]{{1,{_MAX_WORD}}}")
_BARE_KEY = re.compile(rf"[^:,{{}}\[\]\ud800-\udfff]{{1,{_MAX_WORD}}}")
_JSON_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING_TEXT = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_HIGH_SURROGATE = r"(?i:d[89ab][0-9a-f]{2})"  # JSON readers refuse half of a pair, so that counts as no escape
_CODE_POINT = rf"(?i:(?!d[89a-f])[0-9a-f]{{4}})|{_HIGH_SURROGATE}\\u(?i:d[c-f][0-9a-f]{{2}})"
_JSON_ESCAPE = re.compile(rf'\\(?:["\\/bfnrt]|u(?:{_CODE_POINT}))')
_PYTHON_ESCAPE = re.compile(r"\\(?:'|x[0-9a-fA-F]{2}|U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4})")
_ESCAPE_BEGUN = re.compile(rf"(?:\\u{_HIGH_SURROGATE})?\\(?:[uxU][0-9a-fA-F]{{0,7}})?\Z")
_AFTER_STRING = re.compile(r"\s{0,64}+(?:([,:}\]])|(\Z))")
_CLOSERS = {"{": "}", "[": "]"}
_MARKER = "marker"  # stands for the syntax's own quote, whose marked text can differ between legs


class Malformed(Exception):
    """The text cannot be what the syntax expects here."""


class _Expected(Enum):
    VALUE = auto()
    KEY = auto()
    COLON = auto()
    COMMA = auto()  # or the closing bracket
    NOTHING = auto()


def escaped(text: str) -> str:
    """Returns the inside of a JSON string."""
    return orjson.dumps(text)[1:-1].decode()


@dataclass(slots=True)
@mypyc_attr(serializable=True)  # without this, the compiled class cannot be copied
class Literal:
    """Reads one value. No field is changed in place, so a shallow copy is a checkpoint."""

    python: bool = False  # Python's escapes count in double quotes too
    at: int = 0  # how far the last `read` got in its text, even if it raised
    _brackets: str = ""  # the closers of the open objects and arrays
    _expected: _Expected = _Expected.VALUE
    _just_opened: bool = False
    _quote: str = ""  # what ends the string that is being read, if one is

    @property
    def done(self) -> bool:
        return self._expected is _Expected.NOTHING and not self._quote

    @property
    def in_json_string(self) -> bool:
        return self._quote == '"'

    @property
    def in_raw_string(self) -> bool:
        """Whether it is between two of the syntax's own quotes, where a backslash is only a character."""
        return self._quote == _MARKER

    def read(
        self, text: str, at: int, out: list[str], final: bool, quote: str = "", plain: Callable[[str], str] = str
    ) -> None:
        """Appends to `out` the JSON for as much of `text` as is certain, up to the end of the value.

        `quote` is the syntax's own quote, and `plain` turns marked text into plain text.
        """
        self.at = at
        while self.at < len(text) and not self.done:
            before = self.at
            if self._quote == _MARKER:
                self._read_raw_string(text, out, final, quote, plain)
            elif self._quote:
                self._read_string(text, out, final, plain)
            else:
                self._read_token(text, out, final, quote)
            if self.at == before:
                return

    def _read_token(self, text: str, out: list[str], final: bool, quote: str) -> None:
        character, expected = text[self.at], self._expected
        if space := _SPACE.match(text, self.at):
            self._write(space.group() if self._brackets else "", space.end(), out)
            return
        if character == self._brackets[-1:] and (expected is _Expected.COMMA or self._just_opened):
            self._brackets = self._brackets[:-1]
            self._after_value()
        elif expected is _Expected.COMMA and character == ",":
            self._expected = _Expected.KEY if self._brackets[-1] == "}" else _Expected.VALUE
        elif expected is _Expected.COLON and character == ":":
            self._expected = _Expected.VALUE
        elif expected is _Expected.VALUE and character in _CLOSERS and len(self._brackets) < _MAX_DEPTH:
            self._brackets += _CLOSERS[character]
            self._expected, self._just_opened = _Expected.KEY if character == "{" else _Expected.VALUE, True
        elif expected in (_Expected.VALUE, _Expected.KEY):
            self._read_scalar(text, out, final, quote)
            return
        else:
            raise Malformed
        self._write(character, self.at + 1, out)

    def _read_scalar(self, text: str, out: list[str], final: bool, quote: str) -> None:
        """Reads a number or a word, or else the quote that begins a string.

        A syntax with a `quote` of its own has bare keys, and a bare word that JSON does not know is a string there too.
        """
        at, is_key = self.at, self._expected is _Expected.KEY
        if quote and text.startswith(quote, at):
            self._quote, json, end = _MARKER, '"', at + len(quote)
        elif quote and not final and len(text) - at < len(quote) and quote.startswith(text[at:]):
            return
        elif text[at] in _STRING_TEXT:
            self._quote, json, end = text[at], '"', at + 1
        elif word := (_BARE_KEY if is_key and quote else _WORD).match(text, at):
            json, end = word.group(), word.end()
            if end == len(text) and not final:
                return
            if is_key or not _JSON_WORD.fullmatch(json := _PYTHON_WORDS.get(json, json)):
                if not quote:
                    raise Malformed
                json = f'"{escaped(json.rstrip())}"'
        else:
            raise Malformed
        self._write(json, end, out)
        self._after_value()
        if is_key:
            self._expected = _Expected.COLON

    def _read_string(self, text: str, out: list[str], final: bool, plain: Callable[[str], str]) -> None:
        """Reads on in a quoted string. A raw newline, and a backslash that escapes nothing, stand for themselves."""
        at = self.at
        run = _STRING_TEXT[self._quote].match(text, at)
        if run and run.end() > at:
            self._write(escaped(plain(run.group())), run.end(), out)
        elif text[at] == self._quote:
            self._quote = ""
            self._write('"', at + 1, out)
        elif escape := _JSON_ESCAPE.match(text, at):
            self._write(escape.group(), escape.end(), out)
        elif (escape := _PYTHON_ESCAPE.match(text, at)) and (self.python or "'" in (self._quote, text[at + 1])):
            self._write(escaped(escape.group().encode().decode("unicode_escape")), escape.end(), out)
        elif final or not _ESCAPE_BEGUN.match(text, at):
            self._write("\\\\", at + 1, out)

    def _read_raw_string(self, text: str, out: list[str], final: bool, quote: str, plain: Callable[[str], str]) -> None:
        """Reads on between two of the syntax's own quotes. One that no punctuation follows is part of the string."""
        at = self.at
        if text.startswith(quote, at):
            after = _AFTER_STRING.match(text, at + len(quote))
            if after and after[1]:
                self._quote = ""
                self._write('"', at + len(quote), out)
            if after and (after[1] or not final):
                return
        elif not final and len(text) - at < len(quote) and quote.startswith(text[at:]):
            return
        end = found if (found := text.find(quote[0], at + 1)) >= 0 else len(text)
        self._write(escaped(plain(text[at:end])), end, out)

    def _after_value(self) -> None:
        self._expected, self._just_opened = _Expected.COMMA if self._brackets else _Expected.NOTHING, False

    def _write(self, json: str, end: int, out: list[str]) -> None:
        out.append(json)
        self.at = end
