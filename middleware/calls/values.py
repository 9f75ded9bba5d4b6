"""Gives a tagged argument its type, and writes it as JSON.

Between tags, the string "5" and the number 5 look the same, so the tool's schema decides. A value that does not fit
its type is kept as a string, for the client to judge.
"""

from collections.abc import Iterator
from copy import copy
from typing import NamedTuple, Self

from middleware.calls.literals import Literal, Malformed, escaped
from middleware.types import Json

_NOT_STRINGS = frozenset({"object", "array", "boolean", "null", "integer", "number"})
# Python's names for the types appear in schemas that people write by hand, and give the type of an `enum`'s value.
_TYPE_NAMES = {
    "str": "string",
    "dict": "object",
    "list": "array",
    "bool": "boolean",
    "NoneType": "null",
    "int": "integer",
    "float": "number",
}
_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_HELD_IF_AMBIGUOUS = 1 << 16  # characters; a value that may be a string shows only at its end that it is none
_HELD_OTHERWISE = 512


class Expected(NamedTuple):
    """Says what an argument may be."""

    types: frozenset[str]  # JSON Schema's names
    strings: frozenset[str] = frozenset()  # an `enum` lists these, so they are strings whatever they look like


STRING, NOT_STRING = Expected(frozenset({"string"})), Expected(_NOT_STRINGS)


def expected_for(parameters: object, key: str) -> Expected:
    """Returns what a tool's schema allows for one argument. If it does not say, every type is allowed."""
    objects = list(_alternatives([parameters], parameters))
    named = [
        each["properties"][key]
        for each in objects
        if isinstance(each.get("properties"), dict) and key in each["properties"]
    ]
    types: set[str] = set()
    strings: set[str] = set()
    for schema in _alternatives(named or [each.get("additionalProperties") for each in objects], parameters):
        listed = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
        names = [*_as_list(schema.get("type")), *(type(value).__name__ for value in listed)]
        types.update(_TYPE_NAMES.get(name, name.lower()) for name in names if isinstance(name, str))
        types.update(["null"] if names and schema.get("nullable") else [])
        strings.update(value for value in listed if isinstance(value, str))
    known = frozenset(types) & (_NOT_STRINGS | STRING.types)
    return Expected(known or _NOT_STRINGS | STRING.types, frozenset(strings))


def declared_keys(parameters: object) -> frozenset[str]:
    """Returns the names of the arguments that a tool's schema lists."""
    listed = (each.get("properties") for each in _alternatives([parameters], parameters))
    return frozenset(key for properties in listed if isinstance(properties, dict) for key in properties)


def _alternatives(schemas: list[object], root: object) -> Iterator[Json]:
    """Yields some schemas, and once each all those that they combine or refer to."""
    waiting, seen = list(schemas), set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += (each for name in ("anyOf", "oneOf", "allOf") for each in _as_list(schema.get(name)))
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target = root
            for name in reference.split("/")[1:]:
                target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            waiting.append(target)


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Value:
    """Turns the raw text of one tagged value into JSON, piece by piece.

    A string goes out as it comes. Anything else is held until its end, or until it is long, since it may yet turn out
    to be a string. If it goes wrong after that, the rest goes out as it is, and `close` raises `Malformed`.
    """

    def __init__(self, expected: Expected, least_held: int) -> None:
        self.is_string = False  # that is settled, and the opening quote has gone out
        self._expected = expected
        self._limit = max(least_held, _HELD_IF_AMBIGUOUS if "string" in expected.types else _HELD_OTHERWISE)
        self._literal = Literal(python=True)
        self._unread = ""  # the literal needs more text to read this
        self._raw: list[str] | None = []  # the text that is held, or None once its JSON has begun to go out
        self._json: list[str] = []
        self._size = 0
        self._type = ""
        self._is_broken = False

    def copy(self) -> Self:
        twin = copy(self)
        twin._literal, twin._raw, twin._json = copy(self._literal), copy(self._raw), self._json.copy()
        return twin

    def read(self, text: str) -> str:
        """Takes more of the value, and returns the JSON that is now certain."""
        if self.is_string:
            return escaped(text)
        if self._is_broken:
            return text
        if self._raw is None:
            self._is_broken = not self._may_be_literal(text, final=False)
            return self.rest() if self._is_broken else self._take_json()
        if len(text) > (room := self._limit + 1 - self._size):  # the choice below is always made at the same place
            return self.read(text[:room]) + self.read(text[room:])
        self._raw.append(text)
        self._size += len(text)
        if self._expected.types == STRING.types or not self._may_be_literal(text, final=False):
            return self._as_string()
        if self._size > self._limit:
            if self._type not in ("object", "array"):
                return self._as_string()
            self._raw = None
        return self._take_json() if self._raw is None else ""

    def close(self) -> str:
        """Returns the rest of the JSON, now that the value has ended."""
        if self.is_string:
            return '"'
        is_literal = not self._is_broken and self._may_be_literal("", final=True) and self._literal.done
        if is_literal and (self._raw is None or not self._reads_better_as_string()):
            return self._take_json()
        return self._as_string() + '"'

    def rest(self) -> str:
        """Returns all that is held of a value which will never end."""
        unread, self._unread = self._unread, ""
        return self._take_json() + unread

    def _may_be_literal(self, text: str, *, final: bool) -> bool:
        """Reads more text as a literal. Returns whether it can still be one, of a type that need not be a string."""
        text, literal, types = self._unread + text, self._literal, self._expected.types
        written = len(self._json)
        try:
            literal.read(text, 0, self._json, final)
        except Malformed:
            return False
        finally:
            self._unread = text[literal.at :].lstrip() if literal.done else text[literal.at :]
        if not self._type and (json := "".join(self._json[written:])):
            self._type = _BY_FIRST_CHARACTER.get(json[0], "integer" if json.lstrip("-").isdigit() else "number")
        fits = self._type in {"", *types} - {"string"} or (self._type == "integer" and "number" in types)
        return not (literal.done and self._unread) and (fits or "string" not in types)

    def _reads_better_as_string(self) -> bool:
        """Whether a whole literal is listed as a string, or has whitespace around it that only a string can keep."""
        raw = "".join(self._raw or ())
        is_padded = raw != raw.strip() and self._type not in ("object", "array")
        return raw in self._expected.strings or (is_padded and "string" in self._expected.types)

    def _as_string(self) -> str:
        if self._raw is None:
            raise Malformed
        text = "".join(self._raw)
        self.is_string, self._raw, self._json, self._unread = True, None, [], ""
        return '"' + escaped(text)

    def _take_json(self) -> str:
        json, self._json = "".join(self._json), []
        return json
