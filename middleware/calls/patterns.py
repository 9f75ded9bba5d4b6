"""Compiles a syntax, for one vocabulary, into patterns that can be matched against text which is still arriving."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from middleware.formats.schema import TAG_IN_MARKER
from middleware.formats.syntax import PLACEHOLDER, Syntax
from middleware.formats.table import MarkerTable, is_symbol

_SPACE = r"\s{0,64}+"  # every repeat has a limit, so that a pattern never keeps much text waiting
_FIELDS = {
    "$name": r"""[^\n"'<>{}\[\]\ud800-\udfff]{1,256}""",
    "$key": r'[^\n"<>\ud800-\udfff]{1,256}',
    "$id": r"[\w.:-]{1,64}",
    "$index": r"\d{1,9}",
    "$is_string": "[A-Za-z]{1,5}",
}
_PUNCTUATION = "{}[],:;"


class Undecided(Exception):
    """The text so far does not show what comes next."""


class Pattern:
    """Matches one piece of a layout. Models vary quotes, and the space around tags and punctuation, so any will do."""

    def __init__(self, layout: str, *, then: str = "") -> None:
        """`layout` is marked text. `then` is whitespace that is taken as well, if it follows exactly."""
        parts = [*_parts(layout.strip()), *(f"{re.escape(character)}?" for character in then)]
        self._whole = re.compile("".join(parts))
        # This one also matches any beginning of the layout that reaches the end of the text.
        self._begun = re.compile("".join(rf"(?:{part}|\Z)" for part in parts))
        self._may_grow = bool(then) or layout.rstrip().endswith(tuple(_FIELDS))

    def match(self, text: str, at: int, final: bool) -> re.Match[str] | None:
        """Matches at one place. Raises `Undecided` if that depends on more text, unless the text is `final`."""
        begun = self._begun.match(text, at)
        if begun is None or begun.end() < len(text):
            return begun
        whole = self._whole.match(text, at)
        if not final and (whole is None or self._may_grow):
            raise Undecided
        return whole


class Head(NamedTuple):
    """Matches what a call has before its arguments."""

    pattern: Pattern
    has_arguments: bool  # otherwise the pattern is the whole call
    lacks_opener: bool = False  # the model has left the wrapper's start out, or the syntax has no opener at all
    is_ordinary_text: bool = False  # not even a tag of the call's own sets it apart


class Patterns:
    """Holds all the patterns of one syntax."""

    def __init__(self, syntax: Syntax, table: MarkerTable | None) -> None:
        """With a `table`, the patterns are for its marked text. Without one, they are for plain text."""
        mark = table.mark if table else str
        self.syntax = syntax
        self.quote = mark(syntax.quote)
        start, end = mark(syntax.start), mark(syntax.end)
        calls = [mark(layout).partition("$arguments") for layout in syntax.call]
        arguments = [mark(layout).partition("$value") for layout in syntax.argument]

        self.heads: list[Head] = []  # these begin the first call
        self.next_heads: list[Head] = []  # and these one that follows another
        firsts = set()
        for (before, has_arguments, _), layout in zip(calls, syntax.call, strict=True):
            has_tag = bool(TAG_IN_MARKER.match(layout.lstrip()))
            for opening in dict.fromkeys((start, "")):
                lacks_opener = not opening and bool(start or not has_tag)
                traits = (bool(has_arguments), lacks_opener, lacks_opener and not has_tag)
                if opening or has_tag or not start:  # a wrapper cannot be left out if nothing else marks the call
                    self.heads.append(Head(Pattern(opening + before), *traits))
                    firsts.add((opening + before).lstrip()[0])
                for separator in dict.fromkeys((mark(syntax.separator).strip(), "")):
                    self.next_heads.append(Head(Pattern(separator + opening + before), bool(has_arguments)))
        self.firsts = frozenset(firsts)
        self.head_start = _any_character(firsts)

        tails = dict.fromkeys(after for _, has_arguments, after in calls if has_arguments)
        self.tails = [Pattern(tail) for tail in tails]
        # Complete arguments make a call without the tag after them. A missing bracket may belong anywhere in them.
        self.may_lack_tail = not calls[0][2].lstrip().startswith(("}", "]"))
        self.end = Pattern(end) if end else None

        self.keys = [Pattern(before, then=before[len(before.rstrip()) :]) for before, _, _ in arguments]
        self.value_ends = [Pattern(after) for after in dict.fromkeys(after for _, _, after in arguments)]
        after_values = (*(text for before, _, after in arguments for text in (before, after)), *tails)
        self.value_firsts = frozenset(text.lstrip()[0] for text in after_values if arguments)
        self.value_end_start = _any_character(self.value_firsts)
        self.newline_ends_value = bool(arguments) and arguments[0][2].startswith("\n")
        self.newline_ends_argument = bool(arguments) and arguments[0][2].endswith("\n")


@functools.lru_cache(128)
def patterns_for(syntax: Syntax, table: MarkerTable | None) -> Patterns:
    return Patterns(syntax, table)


def _any_character(characters: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, characters)) or "(?!)")


def _parts(layout: str) -> Iterator[str]:
    """Yields a regular expression for each character and placeholder of a layout, and for the gaps between them."""
    pieces = [
        piece
        for n, text in enumerate(PLACEHOLDER.split(layout))
        for piece in ([text] if n % 2 else re.findall(r"\s+|.", text))
    ]
    for n, piece in enumerate(pieces):
        if n == 0 or _may_have_gap(pieces[n - 1], piece):
            yield _SPACE
        if piece in _FIELDS:
            yield f"(?:{_FIELDS[piece]})" if piece in pieces[:n] else f"(?P<{piece[1:]}>{_FIELDS[piece]})"
        elif piece == '"':
            yield "[\"']?" if '="' in layout else "[\"']"  # a tag's attribute may also have none
        elif not piece.isspace():
            yield re.escape(piece)


def _may_have_gap(before: str, after: str) -> bool:
    sets_apart = any(piece in _PUNCTUATION or is_symbol(piece[0]) for piece in (before, after))
    return not after.isspace() and (sets_apart or before.isspace() or before == ">" or after == "<")
