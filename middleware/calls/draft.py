"""Holds a call while it is being read, and decides when the client may see it."""

from copy import copy
from typing import Self

import orjson
from mypy_extensions import mypyc_attr

from middleware.calls.history import is_json_object
from middleware.calls.literals import Malformed
from middleware.steps import Channel, Span

MAX_HELD = 1 << 20  # characters of one call


@mypyc_attr(serializable=True)  # without this, the compiled class cannot be copied
class Draft:
    """Keeps a call back until it is complete or its arguments have grown long.

    Until then, a call that turns out to be malformed can still be given to the client as the text that it was.
    """

    def __init__(self, hold: int) -> None:
        """`hold` is the length of the arguments past which they go out as they come."""
        self.name = ""  # a few layouts give it only after the arguments
        self.id = ""
        self.sent = False
        self.size = 0  # of the arguments so far
        self.quoted = False  # the arguments are a string that should hold their object, so they wait for its end
        self.keys_to_come: frozenset[str] = frozenset()  # the tool has these, and the tagged arguments so far do not
        self._hold = hold
        self._gap = ""
        self._raw: list[str] = []
        self._raw_size = 0
        self._arguments: list[str] = []

    @property
    def too_long(self) -> bool:
        return not self.sent and self._raw_size > MAX_HELD

    def copy(self) -> Self:
        twin = copy(self)
        twin._raw, twin._arguments = self._raw.copy(), self._arguments.copy()
        return twin

    def note_gap(self, newlines: int) -> None:
        """Takes the newlines before the call, which are padding if it is one, and otherwise text."""
        self._gap = "\n" * newlines

    def note_raw(self, text: str) -> None:
        """Takes more of the call as the model wrote it."""
        if not self.sent:
            self._raw.append(text)
            self._raw_size += len(text)

    def write(self, json: str, out: list[Span]) -> None:
        """Takes more of the arguments."""
        self.size += len(json)
        if not self.sent:
            self._arguments.append(json)
            if self.name and not self.quoted and (self.size > self._hold or self.too_long):
                self.send(out)
        elif json:
            out.append(Span(Channel.TOOL, json))

    def unquote(self) -> None:
        """Replaces complete arguments that are `quoted` with the object that they hold."""
        if self.quoted:
            self._arguments, self.quoted = [orjson.loads("".join(self._arguments))], False
            if not is_json_object(self._arguments[0]):
                raise Malformed

    def send(self, out: list[Span]) -> None:
        if not self.sent:
            if self._gap:
                out.append(Span(Channel.ANSWER, self._gap, padding=True))
            out.append(Span(Channel.TOOL, "".join(self._arguments), tool=self.name, call_id=self.id))
            self.sent, self._raw, self._arguments = True, [], []

    def as_text(self) -> str:
        return self._gap + "".join(self._raw)
