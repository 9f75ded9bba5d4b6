"""Defines the parser that finds the tool calls in one choice's answer, in any syntax.

It takes the splitter's spans, whose answer is marked text, and gives spans of plain text and of calls. The work for
each character is constant, and the result does not depend on how the text was divided.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from mypy_extensions import mypyc_attr

from middleware.calls.draft import MAX_HELD, Draft
from middleware.calls.history import new_call_id
from middleware.calls.literals import Literal, Malformed, escaped
from middleware.calls.patterns import Head, Pattern, Patterns, Undecided, patterns_for
from middleware.calls.tools import Tools
from middleware.calls.values import NOT_STRING, STRING, Value, declared_keys, expected_for
from middleware.events import FinishReason
from middleware.formats.table import MarkerTable
from middleware.steps import Channel, Span

STREAMED_HOLD = 64  # characters of arguments; most malformed calls show it sooner, and then go out as text
_RECENT = 128  # characters of the answer that are remembered, to judge a call which lacks its opener
_PLAUSIBLE_NAME = re.compile(r"[\w.:/-]*\w")  # a prefix alone, such as "functions.", is no name
_QUOTES_WHAT_FOLLOWS = re.compile(r"(?:>|```\w*)\s*\Z")  # a spelled tag, or the start of a block of code
_OBJECT_START, _QUOTED_OBJECT_START, _NO_TAIL = Pattern("{"), Pattern('"{'), Pattern("")
_ONLY_SPACE = re.compile(r"\s{0,64}+\Z")
_PADDING = re.compile(r"\n{0,64}")


@dataclass(frozen=True, slots=True)
class CallRules:
    """Holds what the parser needs to know about a request."""

    tools: Tools
    earlier_calls: int = 0  # how many calls the conversation has had
    streamed: bool = False
    hold: int = MAX_HELD  # see `Draft`
    constrained: bool = False  # a grammar applies, which knows only text, so a spelled tag counts like a real one


class Copying(Enum):
    """Says how text goes out while the parser only passes it on."""

    TEXT = auto()  # as the answer
    JSON = auto()  # as arguments, unchanged, since it is the inside of a JSON string
    ESCAPED = auto()  # as arguments, once it has been escaped for a JSON string


class Passage(NamedTuple):
    """Tells the fast lane what the parser would do with more text that has none of the `alerts`."""

    copying: Copying
    alerts: frozenset[str]
    holds_newlines: bool  # trailing newlines wait for more text
    held: bool = False  # nothing goes out before the reply's end


@mypyc_attr(serializable=True)  # without this, the compiled class cannot be copied
class CallParser:
    """Reads the answer of one choice.

    `_step` is the method for the place that the parser has reached. Each such method reads some of `_text`, or changes
    `_step`. It raises `Undecided` if it needs more text, and `Malformed` if the call that is being read is none.
    """

    def __init__(self, rules: CallRules, table: MarkerTable, *, by_text: bool) -> None:
        """With `by_text`, the stream does not show which tags are real, so all of them count."""
        self._rules = rules
        self._adopt(table, by_text)
        self._step: Callable[[CallParser], None] = CallParser._in_text
        self._text = ""  # marked text that has not been read yet, from `_at` on
        self._at = 0
        self._out: list[Span] = []
        self._ended = self._final = False  # no more text will come; with `_final`, that is not due to a limit
        self._recent = ""  # the end of the answer, from its first visible character on
        self._newlines = 0  # these wait, since a call or the end of a value may follow them
        self._calls = 0
        self._draft = Draft(rules.hold)
        self._literal = Literal()
        self._value: Value | None = None

    @property
    def busy(self) -> bool:
        """Whether the parser is inside a call or its wrapper, or holds text that may begin one."""
        return self._step is not CallParser._in_text or bool(self._text)

    def copy(self) -> Self:
        twin = copy(self)
        twin._draft, twin._literal = self._draft.copy(), copy(self._literal)
        twin._value = self._value and self._value.copy()
        return twin

    def move_to(self, table: MarkerTable, *, by_text: bool) -> None:
        """Prepares for another leg's stream, which has the same syntax."""
        old_names, was_marked = self._table.names, self._marked
        self._adopt(table, by_text)
        if (old_names, was_marked) != (table.names, self._marked):
            text = self._text.translate(old_names)
            self._text = table.mark(text) if self._marked else text

    def passage(self) -> Passage | None:
        """Returns how ordinary text would pass through the parser now, or None if it would have to be read."""
        patterns, held = self._patterns, not self._draft.sent
        if self._text or self._newlines:
            return None
        if self._step is CallParser._in_text:
            return Passage(Copying.TEXT, patterns.firsts, True)
        if held and self._rules.streamed:
            return None
        if self._value and self._value.is_string:
            return Passage(Copying.ESCAPED, patterns.value_firsts, True, held)
        if self._step is CallParser._in_object and self._literal.in_raw_string:
            return Passage(Copying.ESCAPED, frozenset(patterns.quote[0]), False, held)
        if self._step is CallParser._in_object and self._literal.in_json_string:
            return Passage(Copying.JSON, frozenset(), False, held)
        return None

    def read(self, spans: list[Span], finish: FinishReason | None = None) -> list[Span]:
        """Takes the spans of one step, and returns those that are now certain. `finish` ends the answer."""
        out = self._out = []
        for span in spans:
            if span.channel is Channel.ANSWER and span.text and (self.busy or not span.padding):
                self._text += span.text if self._marked else self._plain(span.text)
                self._run()
                if span.tokens:
                    out.append(Span(Channel.ANSWER, tokens=span.tokens))
                continue
            if span.text:
                self._end_answer(cut=False)
            out.append(span)
        if finish:
            self._end_answer(cut=finish is not FinishReason.STOP)
        return out

    def _adopt(self, table: MarkerTable, by_text: bool) -> None:
        assert table.syntax is not None
        self._table, self._marked = table, not (by_text or self._rules.constrained)
        self._patterns: Patterns = patterns_for(table.syntax, table if self._marked else None)

    def _run(self) -> None:
        while True:
            try:
                self._step(self)
            except Malformed:
                self._give_up()
            except Undecided:
                self._text, self._at = self._text[self._at :], 0
                return

    def _end_answer(self, *, cut: bool) -> None:
        """Releases all that is held. A call that a limit has `cut` goes out as far as it got."""
        self._ended, self._final = True, not cut
        self._run()
        if self._step not in (CallParser._in_text, CallParser._after_call):
            if self._draft.name and self._draft.size and not self._draft.quoted:
                self._draft.send(self._out)
                self._write_unfinished()
                self._text, self._step = "", CallParser._in_text
            else:
                self._give_up()
        if self._step is CallParser._after_call and self._text.isspace():
            self._out.append(Span(Channel.ANSWER, self._text, padding=True))
        else:
            self._say(self._plain(self._text))
        if self._newlines:
            self._out.append(Span(Channel.ANSWER, "\n" * self._newlines))
        self._text, self._newlines, self._step = "", 0, CallParser._in_text
        self._ended = self._final = False

    # Each method of this group is a `_step`.

    def _in_text(self) -> None:
        """Passes the answer on, up to the next place where a call may begin."""
        found = self._patterns.head_start.search(self._text, self._at)
        self._say(self._take(found.start() if found else len(self._text)))
        if found is None:
            raise Undecided
        if not self._begin_call([head for head in self._patterns.heads if self._may_stand_here(head)]):
            self._say(self._take(self._at + 1))

    def _before_object(self) -> None:
        self._draft.quoted = not self._match([_OBJECT_START], self._at)
        if self._draft.quoted and not self._match([_QUOTED_OBJECT_START], self._at):
            raise Malformed
        self._literal, self._step = Literal(python=bool(self._patterns.quote)), CallParser._in_object

    def _in_object(self) -> None:
        """Reads arguments that are one object."""
        literal = self._literal
        json: list[str] = []
        try:
            literal.read(self._text, self._at, json, self._final, self._patterns.quote, self._plain)
        finally:
            self._consume(literal.at)
            self._draft.write("".join(json), self._out)
        if not literal.done:
            raise Malformed if self._final or self._draft.too_long else Undecided
        self._draft.unquote()
        self._step = CallParser._after_object

    def _after_object(self) -> None:
        if not (tail := self._tail(self._at)):
            raise Malformed
        self._end_call(tail)

    def _after_whole_head(self) -> None:
        """Ends a call whose layout has no arguments."""
        if not self._may_follow_call(self._at):
            raise Malformed
        self._draft.write("{}", self._out)
        self._end_call(None)

    def _between_arguments(self) -> None:
        """Reads the next tagged argument's key, or else the end of the call."""
        draft = self._draft
        if found := self._match(self._patterns.keys, self._at):
            key, flag = _key_of(found), found.groupdict().get("is_string")
            parameters = self._rules.tools.functions.get(draft.name, {}).get("parameters")
            expected = (STRING if flag.lower() == "true" else NOT_STRING) if flag else expected_for(parameters, key)
            draft.keys_to_come = (draft.keys_to_come if draft.size else declared_keys(parameters)) - {key}
            self._consume(found.end())
            draft.write(f'{", " if draft.size else "{"}"{escaped(key)}": ', self._out)
            self._value, self._step = Value(expected, self._rules.hold), CallParser._in_value
        elif (tail := self._tail(self._at)) and not self._is_only_a_mention():
            draft.write("}" if draft.size else "{}", self._out)
            self._end_call(tail)
        else:
            raise Malformed

    def _in_value(self) -> None:
        """Reads a tagged value. Its closing tag counts only before another key or the end of the call."""
        patterns = self._patterns
        found = patterns.value_end_start.search(self._text, self._at)
        self._add_to_value(found.start() if found else len(self._text))
        if found is None:
            raise Malformed if self._final else Undecided
        end = self._match(patterns.value_ends, self._at)
        if end and (self._match(patterns.keys, end.end()) or self._tail(end.end())):
            self._close_value(patterns.newline_ends_value)
            self._consume(end.end())
        elif not end and self._value_lacks_its_end():
            self._close_value(patterns.newline_ends_argument)
        else:
            self._add_to_value(self._at + 1)

    def _after_call(self) -> None:
        """Reads the end of the wrapper, or the start of another call. Anything else is more of the answer."""
        patterns = self._patterns
        if self._ended and _ONLY_SPACE.match(self._text, self._at):
            raise Undecided
        if patterns.end and (end := self._match([patterns.end], self._at)):
            self._at = end.end()
        elif not self._begin_call(patterns.next_heads):
            if (newlines := _PADDING.match(self._text, self._at)) and newlines.group():
                self._out.append(Span(Channel.ANSWER, self._take(newlines.end()), padding=True))
            self._step = CallParser._in_text

    # The methods of this group look at the text, and change nothing.

    def _match(self, patterns: Sequence[Pattern], at: int) -> re.Match[str] | None:
        return next(filter(None, (pattern.match(self._text, at, self._final) for pattern in patterns)), None)

    def _may_stand_here(self, head: Head) -> bool:
        """Whether a call could begin after the answer so far. Without its opener, it must begin a line of its own."""
        if not (head.lacks_opener and self._recent):
            return True
        begins_line = self._newlines > 0 or self._recent.rstrip(" \t").endswith("\n")
        return begins_line and not (head.is_ordinary_text or _QUOTES_WHAT_FOLLOWS.search(self._recent))

    def _tail(self, at: int) -> re.Match[str] | None:
        """Matches what a call has after its arguments. Tags may be missing there, if the call is plainly over."""
        for pattern in self._patterns.tails:
            tail = pattern.match(self._text, at, self._final)
            if tail and ("name" in tail.groupdict()) != bool(self._draft.name) and self._may_follow_call(tail.end()):
                return tail
        is_missing = self._patterns.may_lack_tail and self._draft.size and self._call_is_over(at)
        return self._match([_NO_TAIL], at) if is_missing else None

    def _value_lacks_its_end(self) -> bool:
        """Whether the model has gone on without a closing tag, to an argument that is still due or out of the call."""
        patterns = self._patterns
        if key := self._match(patterns.keys, self._at):
            return _key_of(key) in self._draft.keys_to_come and self._newlines >= patterns.newline_ends_argument
        tail = self._match(patterns.tails, self._at)
        return tail is not None and self._call_is_over(tail.end())

    def _call_is_over(self, at: int) -> bool:
        """Whether, apart from the wrapper's end, the turn ends here or a call to one of the tools begins."""
        patterns = self._patterns
        if patterns.end and (end := self._match([patterns.end], at)):
            at = end.end()
        if head := self._match([head.pattern for head in patterns.next_heads], at):
            return head.groupdict().get("name", "").strip() in self._rules.tools.functions
        return bool(_ONLY_SPACE.match(self._text, at))

    def _is_only_a_mention(self) -> bool:
        """Whether the call is an unknown name between tags, after some text, as in "Write <tag>name</tag>"."""
        return bool(self._recent) and not self._draft.size and self._draft.name not in self._rules.tools.functions

    def _may_follow_call(self, at: int) -> bool:
        """Whether a call can end here. In a wrapper, only its end, another call or the turn's end may follow."""
        patterns = self._patterns
        if patterns.end is None:
            return True
        try:
            following = (patterns.end, *(head.pattern for head in patterns.next_heads))
            return any(pattern.match(self._text, at, False) for pattern in following)
        except Undecided:
            if self._ended:
                return True
            raise

    def _plain(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._table.names)

    # The methods of this group write the output.

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return self._plain(text)

    def _consume(self, end: int) -> str:
        """Takes text that belongs to the call."""
        self._draft.note_raw(text := self._take(end))
        return text

    def _with_newlines_held(self, text: str) -> str:
        """Returns `text` behind the newlines that were held, and holds those at its end instead."""
        body = text.rstrip("\n")
        ready, self._newlines = ("\n" * self._newlines + body, 0) if body else ("", self._newlines)
        self._newlines += len(text) - len(body)
        return ready

    def _say(self, text: str) -> None:
        """Adds text to the answer."""
        if text := self._with_newlines_held(text):
            self._out.append(Span(Channel.ANSWER, text))
            self._recent = (self._recent + text if self._recent else text.lstrip())[-_RECENT:]

    def _begin_call(self, heads: Sequence[Head]) -> bool:
        """Begins a call if one of `heads` matches, and returns whether it did."""
        for head in heads:
            if not (found := head.pattern.match(self._text, self._at, self._final)):
                continue
            draft = Draft(self._rules.hold)
            if "name" in found.groupdict() and not self._name(draft, found["name"], must_exist=head.lacks_opener):
                continue
            draft.note_gap(self._newlines)
            self._draft, self._newlines = draft, 0
            self._consume(found.end())
            after_head = CallParser._between_arguments if self._patterns.keys else CallParser._before_object
            self._step = after_head if head.has_arguments else CallParser._after_whole_head
            return True
        return False

    def _name(self, draft: Draft, name: str, *, must_exist: bool = False) -> bool:
        """Gives a call its name and id. The client is told of a call to an unknown tool, so that it can correct it."""
        name = name.strip()
        if name not in self._rules.tools.functions and (must_exist or not _PLAUSIBLE_NAME.fullmatch(name)):
            return False
        draft.name, draft.id = name, new_call_id(self._patterns.syntax, name, self._rules.earlier_calls + self._calls)
        return True

    def _end_call(self, tail: re.Match[str] | None) -> None:
        draft = self._draft
        if not (draft.name or (tail and self._name(draft, tail.groupdict().get("name", "")))):
            raise Malformed
        draft.send(self._out)
        self._calls += 1
        self._at, self._step = tail.end() if tail else self._at, CallParser._after_call

    def _add_to_value(self, end: int) -> None:
        assert self._value is not None
        text = self._with_newlines_held(self._consume(end))
        self._draft.write(self._value.read(text) if text else "", self._out)

    def _close_value(self, layout_has_newline: bool) -> None:
        assert self._value is not None
        newlines, self._newlines = max(self._newlines - layout_has_newline, 0), 0
        self._draft.write(self._value.read("\n" * newlines), self._out)
        self._draft.write(self._value.close(), self._out)
        self._value, self._step = None, CallParser._between_arguments

    def _write_unfinished(self) -> None:
        """Writes out what is held of a call that a limit has cut, apart from the beginning of a marker."""
        value_ends = (pattern.match(self._text, 0, True) for pattern in self._patterns.value_ends)
        if self._value and any(value_ends):
            with suppress(Malformed):  # the value keeps what it could not read, which is written next
                self._close_value(self._patterns.newline_ends_value)
        elif self._value:
            self._add_to_value(len(self._text))
        elif self._step is CallParser._in_object:
            self._draft.write(self._plain(self._text), self._out)
        self._release_value()

    def _release_value(self) -> None:
        if self._value:
            newlines = "\\n" * self._newlines if self._value.is_string else ""
            self._draft.write(self._value.rest() + newlines, self._out)
        self._value, self._newlines = None, 0

    def _give_up(self) -> None:
        """Goes back to the answer, because the call is malformed. It becomes text, unless it has begun to go out."""
        if self._draft.sent:
            self._release_value()
            self._out.append(Span(Channel.TOOL, broken=True))
            self._calls += 1
        else:
            self._value, self._newlines = None, 0
            self._say(self._draft.as_text())
        self._step = CallParser._in_text


def _key_of(found: re.Match[str]) -> str:
    return found["key"].strip().strip("'")
