"""Reads what a request says about its tools. Whatever is malformed is passed over here, and refused by the engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from middleware.packed import Packed
from middleware.types import Json


@dataclass(frozen=True, slots=True)
class Tools:
    """Holds a request's tools, and what it demands of the calls."""

    functions: Mapping[str, Json]  # the definitions, by name
    required: bool = False  # the model must call a tool
    named: str | None = None  # the one tool that it must call
    single: bool = False  # it may make only one call

    @classmethod
    def of(cls, body: Json) -> Self:
        """Returns the tools of a Chat request."""
        given, choice = body.get("tools"), body.get("tool_choice")
        functions = _PackedFunctions(given) if isinstance(given, Packed) else _by_name(given)
        named = function_of(choice).get("name")
        return cls(
            functions, choice == "required" or named is not None, named, body.get("parallel_tool_calls") is False
        )

    @property
    def need_grammar(self) -> bool:
        """Whether the request demands something that only a grammar can ensure."""
        return self.required or self.single or any(function.get("strict") for function in self.functions.values())

    def binds(self, function: Json) -> bool:
        """Whether the model may call this tool, and must then follow its schema."""
        return self.named in (None, function["name"]) and bool(self.required or function.get("strict"))


class _PackedFunctions(Mapping[str, Json]):
    """Gives the definitions of packed tools by name, and parses them only when one is asked for."""

    def __init__(self, tools: Packed) -> None:
        self._tools = tools
        self._positions = tools.fact(_positions)

    def __getitem__(self, name: str) -> Json:
        position = self._positions[name]
        return function_of(self._tools.value[position])

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def _by_name(tools: object) -> dict[str, Json]:
    functions = map(function_of, tools if isinstance(tools, list) else ())
    return {function["name"]: function for function in functions if function}


def _positions(tools: list[object]) -> dict[str, int]:
    return {function["name"]: at for at, function in enumerate(map(function_of, tools)) if function}


def function_of(holder: object) -> Json:
    """Returns the `function` of a tool, a call or a tool choice. The result is empty unless that has a name."""
    function = holder.get("function") if isinstance(holder, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}
