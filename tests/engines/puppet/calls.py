"""Writes tool calls as a family's models do. It shares nothing with the proxy's parser, so that it can test that."""

import json
from dataclasses import dataclass
from string import Template

WEATHER_CALL = ("get_weather", {"city": "Paris"})


@dataclass(frozen=True)
class CallForm:
    """One family's syntax for calls. Each text is a `string.Template`."""

    each: str  # one call, with $name, $arguments, and its $index in the conversation
    section: str = "$calls"  # what holds all the calls of a turn
    between: str = None  # what parts two calls; None if a turn has at most one
    argument: str = None  # a tagged argument, with $key, $value and $is_string; None if the arguments are one object
    values: str = "json"  # or "python" or "gemma"; a tagged string is written as it is
    closer: str = ""  # the marker that a parser could take for the end of a value
    preamble: str = "$text"  # $text that comes before the calls; empty if there can be none
    id_pattern: str = ".+"  # a regex for the ids that the family needs

    def write(self, calls, first_index=0):
        """Gives the text of some calls, each of which is a name and its arguments."""
        written = [
            Template(self.each).substitute(name=name, arguments=self._arguments(arguments), index=index)
            for index, (name, arguments) in enumerate(calls, first_index)
        ]
        return Template(self.section).substitute(calls=(self.between or "").join(written))

    def _arguments(self, arguments):
        write = {"json": _json, "python": repr, "gemma": _gemma}[self.values]
        if self.argument is None:
            return write(arguments)
        return "".join(
            Template(self.argument).substitute(
                key=key,
                value=value if isinstance(value, str) else write(value),
                is_string=_json(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return _json(value)
