"""Compiles a format, for one model's vocabulary, into the marker table that the splitter runs on.

A model can write a tag such as `</think>` in two ways. If it writes the vocabulary's token for it, the tag is *real*.
If it builds the same text from ordinary tokens, as it may when it quotes the tag, the tag is *spelled*. Where the
vocabulary has such a token, only the real tag is a marker. Three terms describe how the two are kept apart:
- An *atom* is a tag of the format that the vocabulary has as a token of its own. All other tokens are *ordinary*.
- A *symbol* is the one character that stands for an atom. It is a lone surrogate, which decoded text can never hold.
- *Marked text* is output in which each real atom has been replaced by its symbol, and each spelled tag left as it is.

The table's markers are marked text too. Finding one is therefore plain text matching, and a spelled tag cannot match.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from middleware.steps import Channel

_FIRST_SYMBOL, _LAST_SYMBOL = chr(0xD800), chr(0xDFFF)
_NOTHING = "(?!)"  # a pattern that never matches
# Matches text that looks like the name of a token, whether or not the format uses it.
TAG = re.compile(r"(<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\])")


class StateName(StrEnum):
    """Names a state of the splitter. Journals store these values, so they must not change."""

    PLAIN = "plain"  # no marker is looked for
    START = "start"  # nothing has been written yet
    OPENED = "opened"  # the prompt has opened the thinking, and the model has written nothing yet
    THINKING = "thinking"
    CLOSED = "closed"  # the thinking has ended, and the answer has not begun
    ANSWER = "answer"
    # These three are for formats that wrap the answer in markers of its own.
    WRAPPING = "wrapping"  # the wrapper has opened, and has no text yet
    WRAPPED = "wrapped"
    UNWRAPPED = "unwrapped"  # the wrapper has closed
    # These three follow a closer that the proxy wrote.
    CUT = "cut"  # the model has written nothing since
    OVERRUN = "overrun"  # the model has written text, and may still write a closer of its own
    RECLOSED = "reclosed"  # the model has written that closer
    # These two are for formats whose output is a series of messages.
    HEADER = "header"
    TOOL = "tool"


class Atom(NamedTuple):
    """A tag that is one token of the vocabulary, with the symbol that stands for it in marked text."""

    id: int
    text: str
    symbol: str


class Move(NamedTuple):
    """Says what the splitter does when it finds one marker in one state."""

    target: StateName | None  # the next state; with None, the header that this marker ends decides it
    keep: bool = False  # the marker is not dropped, but begins the text or the header that follows
    pair: int = 0  # for an opener, its index among the format's openers, which selects the closer that matches it
    irregular: bool = False  # an engine's own parser might not make this move


class Reading(NamedTuple):
    """Holds the options that, together with the format, decide how one choice's output is read."""

    tools: bool = True  # the request has tools, so a tool opener ends the thinking
    # A journal that records no reading is replayed by the rules that it was written under. Among other differences,
    # those let the thinking begin again only in a format with `reopen`.
    legacy: bool = False
    atom_led: bool = False  # markers that begin with ordinary text are ignored, so ids can be read without their text


@dataclass(frozen=True, slots=True)
class State:
    """One state of the splitter, with the patterns that find its markers in marked text."""

    name: StateName
    channel: Channel  # where text goes in this state
    moves: Mapping[str, Move]  # the markers that count in this state, as marked text
    otherwise: StateName | None  # if set, the first text that is neither whitespace nor a marker leads to this state
    alert: re.Pattern[str]  # matches any symbol, and any character that could begin a marker
    markers: re.Pattern[str]  # matches a whole marker
    markers_or_partial: re.Pattern[str]  # also matches the beginning of a marker at the end of the text
    scans_text: bool  # some marker begins with ordinary text


class _Row(NamedTuple):
    """Describes a state before it is compiled. Its markers are plain text, not yet marked."""

    name: StateName
    channel: Channel
    moves: Mapping[str, Move]
    otherwise: StateName | None = None


def is_symbol(character: str) -> bool:
    """Whether a character of marked text stands for an atom."""
    return _FIRST_SYMBOL <= character <= _LAST_SYMBOL


def any_of(strings: Iterable[str]) -> str:
    """Returns a regular expression that matches any of `strings`, and prefers the longest."""
    return "|".join(map(re.escape, sorted(set(strings), key=len, reverse=True))) or _NOTHING


class MarkerTable:
    """Holds a format's atoms in one vocabulary, and the states that the splitter moves between.

    Without a format, all output is the answer. Without token ids there are no atoms, so markers are matched as text.
    With a `syntax`, the proxy parses the tool calls. Its tags are then atoms too, and stay marked in the answer.
    """

    def __init__(self, format: Format | None, token_ids: Mapping[str, int], syntax: Syntax | None = None) -> None:
        self.format = format
        self.syntax = syntax
        call_tags = syntax.tags if syntax else ()
        wanted = dict.fromkeys((*(format.tags if format and not format.spelled else ()), *call_tags))
        tags = [tag for tag in wanted if tag in token_ids]
        atoms = [Atom(token_ids[tag], tag, chr(ord(_FIRST_SYMBOL) + n)) for n, tag in enumerate(tags)]
        self.by_id = {atom.id: atom for atom in atoms}
        self.by_text = {atom.text: atom for atom in atoms}
        self.names = {ord(atom.symbol): atom.text for atom in atoms}  # lets `str.translate` undo `mark`
        self.call_symbols = {ord(atom.symbol): atom.symbol for atom in atoms if atom.text in call_tags}
        self.atom_texts = re.compile(any_of(tags))

        tool_openers = "".join(self.mark(marker) for marker in format.tool_start) if format else ""
        # These are the ids of the atoms that occur in a tool opener.
        self.tool_ids = frozenset(atom.id for atom in atoms if atom.symbol in tool_openers)
        # `opening_ids` has the last atom of each marker after which thinking may begin.
        openers = [self.mark(marker) for marker in format.start + format.header_end] if format else []
        last_symbols = {symbols[-1] for opener in openers if (symbols := list(filter(is_symbol, opener)))}
        self.opening_ids = frozenset(atom.id for atom in atoms if atom.symbol in last_symbols)
        self._tables: dict[Reading, dict[StateName, State]] = {}
        self.initial = StateName.PLAIN if format is None else StateName.HEADER if format.routed else StateName.START

        # A table is `atomic` if each opener and closer is one atom, so that ids alone show where the thinking is.
        delimiters = [*self.in_use(format.start), *self.in_use(format.end)] if format else []
        self.atomic = bool(delimiters) and all(marker in self.by_text for marker in delimiters)
        # It is `recountable` if a recount can find those markers. A recount decodes a few ids at a time, which would
        # break a character that spans tokens, so whatever is not an atom in a marker must be ASCII.
        self.recountable = format is not None and all(
            self.atom_texts.sub("", marker).isascii() for marker in format.start + format.end + format.header_end
        )

    def mark(self, text: str) -> str:
        """Returns `text` as marked text, taking every tag in it for the real token."""
        return self.atom_texts.sub(lambda tag: self.by_text[tag.group()].symbol, text)

    def in_use(self, markers: tuple[str, ...]) -> Sequence[str]:
        """Returns the variants of a marker that this model uses: those that hold an atom, or all if none does."""
        return self._with_atoms(markers) or markers

    def states(self, reading: Reading) -> Mapping[StateName, State]:
        """Returns the states by name. Every reading has the same names."""
        if reading not in self._tables:
            rows = [_Row(StateName.PLAIN, Channel.ANSWER, {})]
            if self.format:
                rows += self._routed(self.format) if self.format.routed else self._delimited(self.format, reading)
            self._tables[reading] = {row.name: self._compile(row, reading) for row in rows}
        return self._tables[reading]

    def _delimited(self, format: Format, reading: Reading) -> list[_Row]:
        """Returns the states of a format that puts its thinking between an opener and a closer.

        Each group of moves is built once, and each row lists the groups that apply in its state. Where two groups of a
        row have the same marker, the later group wins.
        """
        closed = StateName.ANSWER if reading.legacy and not format.answer_start else StateName.CLOSED
        opens = {marker: Move(StateName.THINKING, pair=n) for n, marker in enumerate(self.in_use(format.start))}
        closes = dict.fromkeys(self.in_use(format.end), Move(closed))
        wraps = dict.fromkeys(self.in_use(format.answer_start), Move(StateName.WRAPPING))
        unwraps = dict.fromkeys(self.in_use(format.answer_end), Move(StateName.UNWRAPPED))
        # A format lists the tool openers of several families. The vocabulary shows which is this model's.
        openers = self._with_atoms(format.tool_start) if self._with_atoms(format.end) else format.tool_start
        # Where the proxy parses the calls, no marker counts after their opener, since an argument may hold any text.
        to_call = Move(StateName.PLAIN if self.syntax else StateName.ANSWER, keep=True)
        calls = dict.fromkeys(openers if reading.tools else (), to_call)
        reopens = opens if format.reopen else {}
        rewraps = dict.fromkeys(wraps, Move(StateName.WRAPPED))
        # A wrapper that is out of its place counts only if it is a token, since a model may mention "<answer>" in text.
        strays = {marker: move for marker, move in (rewraps | unwraps).items() if self._with_atoms((marker,))}
        leaves = {**strays, **calls, **closes}
        # A closer at the very start of a reply is dropped, unless it is a phrase, with which any answer could begin.
        tags = {marker: move for marker, move in closes.items() if " " not in marker}
        # Until the answer has begun, an opener begins the thinking again, and a further closer is dropped.
        again = {marker: move._replace(irregular=True) for marker, move in (tags | opens).items()}
        if reading.legacy:
            again = reopens

        # After a cut, the model may finish its thought and write the closer itself. That one closer is dropped.
        # A model that first writes an opener or a call is past its thought, so any closer after that is text.
        inside_wrapper = any(marker in (format.handover or "") for marker in format.answer_start)
        answer, ends = (StateName.WRAPPED, unwraps) if inside_wrapper else (StateName.ANSWER, strays)
        quotes = dict.fromkeys(opens, Move(answer, keep=True))
        recloses = dict.fromkeys(closes, Move(StateName.RECLOSED))
        rows = [
            _Row(StateName.START, Channel.ANSWER, {**strays, **wraps, **tags, **opens}, otherwise=StateName.ANSWER),
            _Row(StateName.OPENED, Channel.THINKING, {**opens, **leaves}, otherwise=StateName.THINKING),
            _Row(StateName.THINKING, Channel.THINKING, leaves),
            _Row(StateName.CLOSED, Channel.ANSWER, {**strays, **wraps, **again}, otherwise=StateName.ANSWER),
            _Row(StateName.WRAPPING, Channel.ANSWER, {**unwraps, **again}, otherwise=StateName.WRAPPED),
            _Row(StateName.WRAPPED, Channel.ANSWER, {**unwraps, **reopens}),
            _Row(StateName.UNWRAPPED, Channel.ANSWER, {**unwraps, **rewraps, **reopens}),
            _Row(StateName.ANSWER, Channel.ANSWER, {**strays, **reopens}),
            _Row(StateName.CUT, Channel.ANSWER, {**ends, **wraps, **recloses, **again}, otherwise=StateName.OVERRUN),
            _Row(StateName.OVERRUN, Channel.ANSWER, {**ends, **calls, **quotes, **reopens, **recloses}),
            _Row(StateName.RECLOSED, Channel.ANSWER, {**ends, **rewraps, **reopens, **recloses}, otherwise=answer),
        ]
        own_call = {self.syntax.opener: to_call} if self.syntax and self.syntax.opener else {}
        return [
            row._replace(moves={**row.moves, **own_call})
            if row.moves and row.channel is Channel.ANSWER and not row.otherwise
            else row
            for row in rows
        ]

    def _with_atoms(self, markers: tuple[str, ...]) -> list[str]:
        return [marker for marker in markers if self.mark(marker) != marker]

    def _routed(self, format: Format) -> list[_Row]:
        """Returns the states of a format whose output is a series of messages, each with a header."""
        ends = dict.fromkeys(format.message_end, Move(StateName.HEADER))
        starts = dict.fromkeys(format.message_start, Move(StateName.HEADER, keep=True))
        # A marker that is a whole header is not looked for inside a header, where its end marker routes the message.
        restarts = {marker: move for marker, move in starts.items() if not marker.endswith(format.header_end)}
        routes = dict.fromkeys(format.header_end, Move(None))
        return [
            _Row(StateName.HEADER, Channel.MARKUP, {**restarts, **ends, **routes}),
            _Row(StateName.THINKING, Channel.THINKING, {**starts, **ends}),
            _Row(StateName.ANSWER, Channel.ANSWER, {**starts, **ends}),
            _Row(StateName.TOOL, Channel.TOOL, {**starts, **ends}),
        ]

    def _compile(self, row: _Row, reading: Reading) -> State:
        marked = {self.mark(marker): move for marker, move in row.moves.items()}
        if reading.atom_led:
            marked = {marker: move for marker, move in marked.items() if is_symbol(marker[0])}
        firsts = {marker[0] for marker in marked}
        partials = (marker[:n] for marker in marked for n in range(1, len(marker)))
        return State(
            row.name,
            row.channel,
            marked,
            row.otherwise,
            alert=re.compile(f"[{re.escape(''.join(firsts))}{_FIRST_SYMBOL}-{_LAST_SYMBOL}]"),
            markers=re.compile(any_of(marked)),
            markers_or_partial=re.compile(rf"(?P<partial>(?:{any_of(partials)})\Z)|{any_of(marked)}"),
            scans_text=not all(map(is_symbol, firsts)),
        )
