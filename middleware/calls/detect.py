"""Finds the syntax in which a template writes tool calls, from sample calls that it has rendered.

A known syntax is the template's if it reads the hard sample back exactly. For an unknown template, a syntax is
inferred from the easy sample, and must then pass the same test.
"""

import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from pydantic import ValidationError

from middleware.calls.history import fitted_id
from middleware.calls.parser import CallParser, CallRules
from middleware.calls.tools import Tools
from middleware.events import FinishReason
from middleware.formats.schema import TAG_IN_MARKER
from middleware.formats.syntax import Syntax
from middleware.formats.table import MarkerTable
from middleware.steps import Channel, Span
from middleware.types import Json


class Sample(NamedTuple):
    """One call for a template to render."""

    name: str
    arguments: Json


# No template writes these words, so they can be found in a prompt. The keys are in order, as some templates sort them.
EASY = (Sample("zebra", {"heron": "walrus", "ibis": "yak"}), Sample("okapi", {"jay": "lemur"}))
HARD = (
    Sample("zebra", {"count": 7, "heron": ' a "b"\n\tc < d\n', "ibis": "007", "nest": {"list": [1.5, "e", False]}}),
    Sample("okapi", {"flag": True}),
)
RESULT = "pelican"
_IDS = ("a1b2c3d4e", "f5g6h7i8j")
_TYPES = {"count": "integer", "flag": "boolean", "nest": "object", "heron": "string", "ibis": "string", "jay": "string"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": name, "description": key} for key, name in _TYPES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "f", "parameters": _PARAMETERS}} for name, _ in EASY
]
_CALL_NUMBER = re.compile(r'(?<=[":])[012](?=["<])')
_PIECE = re.compile(r"<[^<>\s]*>?|\[[A-Z_/]+\]|\w+|.", re.DOTALL)  # markers are compared in these, not in characters


def turn_with(samples: Sequence[Sample], syntax: Syntax | None = None) -> list[Json]:
    """Returns an assistant's message with some calls, and their results. The ids have the form that `syntax` needs."""
    calls: list[Json] = [
        {
            "id": fitted_id(_IDS[index], syntax, name, index),
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for index, (name, arguments) in enumerate(samples)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def reads_back(syntax: Syntax, rendered: str, samples: Sequence[Sample]) -> bool:
    """Whether a syntax finds exactly the samples in the turn that a template has rendered for them."""
    if syntax.opener not in rendered:
        return False
    parser = CallParser(CallRules(Tools.of({"tools": TOOLS})), MarkerTable(None, {}, syntax), by_text=True)
    spans = parser.read([Span(Channel.ANSWER, rendered)], FinishReason.STOP)
    return [Sample(span.tool, json.loads(span.text)) for span in spans if span.tool] == list(samples)


def infer(rendered: str) -> Syntax | None:
    """Returns the syntax that the rendered `EASY` calls suggest. `rendered` begins where an answer would."""
    for call_id in _IDS:
        rendered = rendered.replace(call_id, "$id")
    rendered = _CALL_NUMBER.sub("$index", rendered).replace('"true"', '"$is_string"')  # no easy value is one of these
    objects = r'\{\s*"heron":\s*"walrus",\s*"ibis":\s*"yak"\s*\}', r'\{\s*"jay":\s*"lemur"\s*\}'
    fields: Json
    if found := re.match(rf"(.*?)zebra(.*?){objects[0]}(.*?)okapi.*?{objects[1]}(.*)", rendered, re.DOTALL):
        before, after_name, between, after = found.groups()
        fields = {"style": "json"}
    elif found := re.match("(.*?)zebra(.*?)heron(.*?)walrus(.*?)ibis.*?yak(.*?)okapi.*?lemur(.*)", rendered, re.DOTALL):
        before, after_name, after_key, between_arguments, between, after = found.groups()
        closer = _common_start(between_arguments, between)
        opener = between_arguments.removeprefix(closer)
        after_name, between, after = (
            after_name.removesuffix(opener),
            between.removeprefix(closer),
            after.removeprefix(closer),
        )
        fields = {"argument": f"{opener}$key{after_key}$value{closer}"}
    else:
        return None
    tail = _common_start(between, after)
    head = _common_end(before, between.removeprefix(tail))
    start, rest = before.removesuffix(head).lstrip(), after.removeprefix(tail)
    last_tag = TAG_IN_MARKER.search(rest)  # what follows the wrapper's closing tag ends the turn
    try:
        return Syntax(
            name="inferred",
            start=start,
            call=(f"{head}$name{after_name}$arguments{tail}".strip(),),
            separator=between.removeprefix(tail).removesuffix(head),
            end=rest[: last_tag.end()] if start and last_tag else "",
            **fields,
        )
    except ValidationError:
        return None


def after_common_start(text: str, other: str) -> str:
    """Returns `text` from where it differs from `other`."""
    return text.removeprefix(_common_start(text, other))


def _common_start(one: str, other: str) -> str:
    return "".join(_alike(_PIECE.findall(one), _PIECE.findall(other)))


def _common_end(one: str, other: str) -> str:
    return "".join(_alike(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1])[::-1])


def _alike(one: list[str], other: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
