"""Runs the call parser on text, as the splitter would give it."""

import json
from typing import NamedTuple

from middleware.calls.parser import CallParser, CallRules
from middleware.calls.tools import Tools
from middleware.events import FinishReason
from middleware.formats.table import MarkerTable
from middleware.steps import Channel, Span
from proxy.config.catalogue import built_in_syntaxes

SYNTAXES = {syntax.name: syntax for syntax in built_in_syntaxes() if not syntax.format}
SPELLED = "\0"  # inside a tag, this makes it one that the model spelled from ordinary tokens


class Parsed(NamedTuple):
    text: str
    calls: list  # each is a name and the text of its arguments
    broken: int = 0


def tools_with(**schemas):
    """Returns the tools `f` and `g`, both of which have these arguments."""
    parameters = {"type": "object", "properties": schemas, "$defs": {"Count": {"type": "integer"}}}
    return [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in "fg"]


def table_of(syntax):
    """Returns a table in whose vocabulary all of the syntax's tags are tokens, except those that hold another."""
    tags = [tag for tag in syntax.tags if not any(token in tag != token for token in syntax.tokens)]
    return MarkerTable(None, {tag: 1000 + n for n, tag in enumerate(tags)}, syntax)


TABLES = {name: table_of(syntax) for name, syntax in SYNTAXES.items()}


def written(syntax, calls, layout=None):
    """Returns some calls, each a name and its arguments, in a syntax's own layouts."""
    layout = (layout or syntax.call[0]).replace("$index", "0").replace("$id", "abc123xyz")
    texts = [layout.replace("$name", name).replace("$arguments", _arguments(syntax, each)) for name, each in calls]
    between = syntax.end + "\n" + syntax.start if syntax.wraps_each else syntax.separator
    return syntax.start + between.join(texts) + syntax.end


def _arguments(syntax, arguments):
    if not syntax.argument:
        return _literal(arguments, syntax.quote)
    return "".join(
        syntax.argument[0]
        .replace("$key", key)
        .replace("$is_string", _literal(isinstance(value, str)))
        .replace("$value", value if isinstance(value, str) else _literal(value))
        for key, value in arguments.items()
    )


def _literal(value, quote=""):
    if quote and isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(each, quote)}" for key, each in value.items()) + "}"
    if quote and isinstance(value, list):
        return "[" + ",".join(_literal(each, quote) for each in value) + "]"
    return quote + value + quote if quote and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parser_for(syntax, tools, *, by_text=False, **rules):
    return CallParser(CallRules(Tools.of({"tools": tools}), **rules), TABLES[syntax], by_text=by_text)


def gathered(spans):
    text, calls = "", []
    for span in spans:
        if span.tool:
            calls.append((span.tool, ""))
        if span.channel is Channel.TOOL:
            calls[-1] = (calls[-1][0], calls[-1][1] + span.text)
        elif not span.padding:
            text += span.text
    return Parsed(text, calls, sum(span.broken for span in spans))


def parse(syntax, text, tools=None, *, size=None, finish=FinishReason.STOP, **options):
    """Gives the parser `size` characters at a time, or else all at once."""
    parser = parser_for(syntax, tools_with() if tools is None else tools, **options)
    marked = TABLES[syntax].mark(text).replace(SPELLED, "")
    size = size or len(marked) or 1
    spans = [
        span
        for at in range(0, len(marked), size)
        for span in parser.read([Span(Channel.ANSWER, marked[at : at + size])])
    ]
    return gathered(spans + parser.read([], finish))
