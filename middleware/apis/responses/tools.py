"""Turns a Responses request's tools into Chat's functions, and remembers how to turn the calls back."""

from typing import Literal, NamedTuple

import orjson
from pydantic import BaseModel

from middleware.apis.common.fields import checked, type_of
from middleware.apis.common.request import function_tool, tool_fields
from middleware.errors import invalid
from middleware.types import Json

# A custom tool takes free text. Engines have only functions, so it becomes one with this single argument.
_INPUT = "input"
_CUSTOM_SCHEMA = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}
SEARCH = "tool_search"  # the type of a client's search for more tools, and its name as a function
_WORDS = ("auto", "none", "required")


class _Tool(BaseModel):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = {}
    tools: list[Json] = []


class _Named(BaseModel):
    name: str
    namespace: str | None = None


class _Allowed(BaseModel):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Json]


class Callee(NamedTuple):
    """Describes a tool as its client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # the type of the tool


def function_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return orjson.dumps({_INPUT: text}).decode()


def custom_input(arguments: str) -> str:
    """Returns the text that the model gave a custom tool. If it did not use the one argument, that is all it wrote."""
    try:
        text = orjson.loads(arguments)[_INPUT]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return arguments
    return text if isinstance(text, str) else arguments


class Tools:
    """Gathers the tools that a client runs itself. Those that a provider would run are left out."""

    def __init__(self) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model knows
        self._functions: dict[str, Json] = {}

    def add(self, tools: list[Json], path: str, namespace: str | None = None) -> list[str]:
        """Adds tools, and returns the names by which the model knows them."""
        names = []
        for at, given in enumerate(tools):
            kind, where = type_of(given), f"{path}[{at}]"
            if not kind:
                raise invalid(f"{where}.type", "is required")
            if kind == "namespace":
                group = checked(_Tool, given, where)
                names += self.add(group.tools, f"{where}.tools", group.name)
            elif kind in ("function", "custom"):
                names.append(self._add_one(checked(_Tool, given, where), namespace, kind))
            elif kind == SEARCH and given.get("execution") == "client":
                names.append(self._add_one(checked(_Tool, {**given, "name": SEARCH}, where), None, kind))
        return names

    def as_fields(self, choice: object, parallel: bool | None) -> Json:
        """Returns Chat's fields for these tools and a `tool_choice`."""
        functions = list(self._functions.values())
        if choice is None or (isinstance(choice, str) and choice in _WORDS):
            return tool_fields(functions, choice, None, parallel)
        if not (isinstance(choice, dict) and type_of(choice)):
            raise invalid("tool_choice", f"must be {', '.join(_WORDS)} or an object with a type")
        if type_of(choice) in ("function", "custom"):
            named = {**nested, **choice} if isinstance(nested := choice.get("function"), dict) else choice  # as in Chat
            return tool_fields(functions, None, _name_of(named, "tool_choice"), parallel)
        if type_of(choice) == "allowed_tools":
            allowed = checked(_Allowed, choice, "tool_choice")
            return tool_fields(self._among(allowed.tools), allowed.mode, None, parallel)
        return tool_fields(functions, None, None, parallel)  # it chose a tool that was left out

    def _among(self, allowed: list[Json]) -> list[Json]:
        """Returns the functions that a list names, either by themselves or by their namespace."""
        names = {_name_of(tool, f"tool_choice.tools[{at}]") for at, tool in enumerate(allowed) if "name" in tool}
        return [self._functions[name] for name, callee in self.callees.items() if {name, callee.namespace} & names]

    def _add_one(self, tool: _Tool, namespace: str | None, kind: str) -> str:
        name = function_name(tool.name, namespace)
        self.callees[name] = Callee(tool.name, namespace, kind)
        if kind != "custom":
            self._functions[name] = function_tool(name, tool.description, tool.parameters, tool.strict)
            return name
        description = f"{tool.description}\n\nPut the tool's whole text in the argument `{_INPUT}`."
        if isinstance(grammar := tool.format.get("definition"), str):
            description += f" It must follow this {tool.format.get('syntax', '')} grammar:\n{grammar}"
        self._functions[name] = function_tool(name, description.lstrip(), _CUSTOM_SCHEMA, None)
        return name


def _name_of(given: Json, path: str) -> str:
    tool = checked(_Named, given, path)
    return function_name(tool.name, tool.namespace)
