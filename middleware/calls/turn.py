"""Builds the structural tag for a routed format, in which each tool call is a message with a header.

No marker ends the thinking of such a format for good, so the tag describes the whole turn, with the thinking as free
text. A grammar always starts at its root, so each leg gets the tag for the rest of the turn from where it begins.
"""

from collections.abc import Iterable

from middleware.calls.tools import Tools
from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from middleware.types import Json


class Turn:
    """Describes the turns that a request allows: some leading messages, and then calls or an answer."""

    def __init__(self, syntax: Syntax, format: Format, tools: Tools) -> None:
        assert format.tool_handover is not None
        self._syntax, self._tools = syntax, tools
        self._between = format.tool_handover  # this ends one message, and begins the next one's header
        self._opening = self._between.removeprefix(format.message_end[0])

    def from_start(self) -> Json:
        """Returns the tag for a whole turn."""
        return self.from_header(self._opening, may_think=True)

    def from_header(self, written: str, *, may_think: bool) -> Json:
        """Returns the tag for the rest of a turn from a place in a header, whose text so far is `written`.

        `may_think` matters before a required call. The model thinks only once, or it could put the call off for ever.
        """
        return {"type": "structural_tag", "format": self._from_header(written, may_think=may_think)}

    def from_text(self, *, may_be_answer: bool) -> Json:
        """Returns the tag for the rest of a turn from a place in the text of a message that is no call."""
        grammar = _sequence(self._text(), self._after_text())
        if may_be_answer and not self._tools.required:
            grammar = _any_of(grammar, self._answer_text())
        return {"type": "structural_tag", "format": grammar}

    def _from_header(self, written: str, *, may_think: bool) -> Json:
        leads = self._syntax.lead_headers
        if self._tools.required:
            leads = leads[:1] if may_think else ()
        elif written == self._opening:
            return self._after_text()
        rests = self._rests(leads, written)
        led = [_sequence(_any_of(*rests), self._text(), self._after_text())] if rests else []
        ways = [*led, *self._endings(written)]
        return _any_of(*ways) if ways else self._from_header("", may_think=may_think)  # a new header replaces it

    def _after_text(self) -> Json:
        """Returns the grammar for all that follows a leading message."""
        ending = _any_of(*self._endings(self._opening))
        if self._tools.required:
            return ending
        lead = _sequence(_any_of(*self._rests(self._syntax.lead_headers, self._opening)), self._text())
        return _sequence({"type": "star", "content": lead}, ending)

    def _endings(self, written: str) -> list[Json]:
        """Returns the ways to end the turn from a place in a header: with calls, and with an answer."""
        ways, tools = [], self._tools
        if calls := self._calls(written):
            more = _sequence({"type": "const_string", "value": self._between}, _any_of(*self._calls(self._opening)))
            only_one = tools.single or tools.named is not None
            ways.append(_any_of(*calls) if only_one else _sequence(_any_of(*calls), {"type": "star", "content": more}))
        if not tools.required and (answers := self._rests(self._syntax.answer_headers, written)):
            ways.append(_sequence(_any_of(*answers), self._answer_text()))
        return ways

    def _calls(self, written: str) -> list[Json]:
        """Returns the grammar for a call to each tool whose header can begin with `written`."""
        calls, tools = [], self._tools
        for name, function in tools.functions.items():
            headers = (layout.partition("$arguments")[0].replace("$name", name) for layout in self._syntax.call)
            if tools.named in (None, name) and (rests := self._rests(headers, written)):
                schema = function.get("parameters") if tools.binds(function) else None
                calls.append(
                    _sequence(_any_of(*rests), {"type": "json_schema", "json_schema": schema or {"type": "object"}})
                )
        return calls

    def _rests(self, headers: Iterable[str], written: str) -> list[Json]:
        """Returns what is left to write of each header that can begin with `written`."""
        whole = (self._opening + header for header in headers)
        return [
            {"type": "const_string", "value": text.removeprefix(written)} for text in whole if text.startswith(written)
        ]

    def _text(self) -> Json:
        """Returns the grammar for a message's text, up to the next header."""
        return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": self._between}

    def _answer_text(self) -> Json:
        return {"type": "any_text", "excludes": [self._between]}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def _any_of(*elements: Json) -> Json:
    return {"type": "or", "elements": list(elements)}
