"""Defines the schema of a tool syntax, which says as data how a model family writes its tool calls.

A syntax is a few *layouts*. A layout is the text that the model writes, with placeholders such as `$name` where the
parts of a call go. The same layouts serve to read calls, to recognise a template, and to build a grammar.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from middleware.formats.schema import TAG_IN_MARKER, Markers, OneOrMore

Layout = Annotated[str, Field(max_length=256)]
Layouts = Annotated[tuple[Layout, ...], OneOrMore]

PLACEHOLDER = re.compile(r"(\$(?:name|arguments|key|value|is_string|index|id))")


class Syntax(BaseModel):
    """Describes how one model family writes tool calls. docs/tool-calls.md explains each key.

    In `call` and `argument`, the first layout is the one that the model's template writes. Any others are variants
    that models write too. With `argument`, the arguments are *tagged*. Without it, they are one object.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    aliases: tuple[str, ...] = ()

    start: Layout = ""  # this and `end` are the wrapper around the calls
    end: Layout = ""
    wraps_each: bool = False  # each call has a wrapper of its own
    call: Annotated[Layouts, Field(min_length=1)]
    separator: Layout = ""
    argument: Layouts = ()
    quote: Layout = ""  # in the object, strings stand between two of these, and keys have no quotes

    tokens: Markers = ()
    call_id: Literal["any", "nine_characters", "name_and_index"] = "any"
    style: str | None = None  # xgrammar's name for this way of writing arguments
    format: str | None = None  # the reasoning format whose own headers show the calls
    lead_headers: Layouts = ()  # in that format, those of the messages that another follows, the thinking's first
    answer_headers: Layouts = ()

    @model_validator(mode="after")
    def _has_its_placeholders(self) -> Self:
        before, found, _ = self.call[0].partition("$arguments")
        if not found or "$name" not in before:
            raise ValueError("the first `call` must hold $name, and then $arguments")
        if any("$name" not in layout or layout.count("$arguments") > 1 for layout in self.call):
            raise ValueError("each `call` must hold $name, and $arguments at most once")
        if any(PLACEHOLDER.match((self.start + layout).lstrip()) for layout in self.call):
            raise ValueError("`start` or `call` must begin with some text, by which a call can be found")
        for layout in self.argument:
            before, _, after = layout.partition("$value")
            if "$key" not in before or not after.strip() or PLACEHOLDER.search(after):
                raise ValueError("each `argument` must hold $key, then $value, and then the text that ends the value")
        if self.argument and not all(layout.partition("$arguments")[2].strip() for layout in self.call):
            raise ValueError("with `argument`, each `call` needs some text after $arguments, which ends them")
        if bool(self.start.strip()) != bool(self.end.strip()) or PLACEHOLDER.search(self.start + self.end):
            raise ValueError("`start` and `end` go together, and hold no placeholders")
        if bool(self.format) != bool(self.lead_headers) or bool(self.format) != bool(self.answer_headers):
            raise ValueError("`format`, `lead_headers` and `answer_headers` go together")
        if self.argument and self.quote:
            raise ValueError("give `argument` or `quote`, not both")
        return self

    @property
    def opener(self) -> str:
        """Returns the tag with which the calls begin, or "" if they begin with ordinary text."""
        tag = TAG_IN_MARKER.match(PLACEHOLDER.split(self.start + self.call[0])[0].lstrip())
        return tag.group() if tag else ""

    @property
    def tags(self) -> tuple[str, ...]:
        """Returns the strings to look up in a model's vocabulary."""
        layouts = (self.start, self.end, self.separator, self.quote, *self.call, *self.argument)
        texts = (text for layout in layouts for text in PLACEHOLDER.split(layout)[::2])
        return tuple(dict.fromkeys([*(tag for text in texts for tag in TAG_IN_MARKER.findall(text)), *self.tokens]))
