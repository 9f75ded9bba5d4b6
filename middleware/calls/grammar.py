"""Builds the structural tag that holds a model to what a request demands of its calls, in the model's own syntax.

A *structural tag* is a grammar in xgrammar's JSON form, which both engines take as a `response_format`.
"""

from middleware.calls.tools import Tools
from middleware.formats.syntax import PLACEHOLDER, Syntax
from middleware.types import Json

_PATTERNS = {"$index": "[0-9]{1,9}", "$id": "[A-Za-z0-9]{9}"}
_ANY_OBJECT: Json = {"type": "object"}
_MAX_WHITESPACE = 32  # between values; a model whose own token is refused may otherwise write whitespace for ever
# Templates differ in the newlines around a call. A model that is refused its own may be forced into another call.
_NEWLINES: Json = {"type": "regex", "pattern": "\\n{0,2}"}


def structural_tag(syntax: Syntax, tools: Tools, *, schemas: bool = True) -> Json:
    """Returns the tag for a request. Without `schemas`, it leaves the arguments free.

    If a call is required, the output must begin with one. Otherwise any text is allowed, and the grammar binds only
    once the model has begun a call, so the model can think under it.
    """
    shared = bool(syntax.start) and not syntax.wraps_each
    start, end = ("", "") if shared else (syntax.start, syntax.end)
    calls = [
        _call(syntax, function, start, end, exact=schemas and tools.binds(function))
        for name, function in tools.functions.items()
        if tools.named in (None, name)
    ]
    series = _series(calls, syntax.separator, single=tools.single or tools.named is not None)
    wrapped = {"type": "tag", "begin": syntax.start.rstrip("\n"), "content": series, "end": syntax.end.lstrip("\n")}
    if tools.required:
        grammar = _sequence(_NEWLINES, wrapped, _NEWLINES) if shared else series
    else:
        trigger = wrapped["begin"] if shared else PLACEHOLDER.split(start + syntax.call[0])[0]
        tags = [wrapped] if shared else calls
        # Without an opener, an answer may begin as a call does, so only a tool's name shows that it is one.
        triggers = [trigger] if syntax.opener else list(dict.fromkeys(tag["begin"] for tag in tags))
        grammar = {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": tools.single}
    return {"type": "structural_tag", "format": grammar}


def _series(calls: list[Json], separator: str, *, single: bool) -> Json:
    """Returns the grammar for one call, or for one or more."""
    one = _sequence({"type": "or", "elements": calls}, _NEWLINES)
    if single:
        return _sequence(_NEWLINES, one)
    if separator.strip():
        listed = {"type": "tags_with_separator", "tags": calls, "separator": separator, "at_least_one": True}
        return _sequence(_NEWLINES, listed, _NEWLINES)
    return _sequence(_NEWLINES, {"type": "plus", "content": one})


def _call(syntax: Syntax, function: Json, start: str, end: str, *, exact: bool) -> Json:
    """Returns the grammar for a call to one tool. If `exact`, its arguments must follow the tool's schema."""
    head, _, tail = (start + syntax.call[0] + end).partition("$arguments")
    begin, *rest = _with_name(head, function["name"])
    *closing, last = _with_name(tail, function["name"])
    arguments: Json = {"type": "any_text"}
    if syntax.style == "json" or (exact and syntax.style):
        parameters = _in_key_order(function.get("parameters")) if syntax.quote else function.get("parameters")
        schema = parameters if exact and parameters else _ANY_OBJECT
        arguments = {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MAX_WHITESPACE}
        if syntax.style != "json":  # older engines know no styles
            arguments["style"] = syntax.style
    inside = [*_elements(rest), arguments, *_elements(closing)]
    return {"type": "tag", "begin": begin, "content": _sequence(*inside) if inside[1:] else arguments, "end": last}


def _in_key_order(schema: object) -> object:
    """Returns a schema with all its `properties` sorted, as Gemma 4's template sorts them in tools and in calls.

    A grammar keeps the schema's order, and a model that follows its own would lose the arguments that it passes over.
    """
    if isinstance(schema, list):
        return [_in_key_order(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _in_key_order(value) for key, value in schema.items()}
    if isinstance(properties := result.get("properties"), dict):
        result["properties"] = {key: properties[key] for key in sorted(properties, key=str.lower)}
    return result


def _with_name(layout: str, name: str) -> list[str]:
    """Splits a layout into text and placeholders, with the tool's name filled in. It begins and ends with text."""
    pieces = [""]
    for piece in PLACEHOLDER.split(layout):
        if piece in _PATTERNS:
            pieces += piece, ""
        else:
            pieces[-1] += name if piece == "$name" else piece
    return pieces


def _elements(pieces: list[str]) -> list[Json]:
    return [
        {"type": "regex", "pattern": _PATTERNS[piece]}
        if piece in _PATTERNS
        else {"type": "const_string", "value": piece}
        for piece in pieces
        if piece
    ]


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}
