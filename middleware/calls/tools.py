"""Reads what a request says about its tools. Whatever is malformed is passed over here, and refused by the engine."""

from dataclasses import dataclass
from typing import Self

from middleware.types import Json


@dataclass(frozen=True, slots=True)
class Tools:
    """Holds a request's tools, and what it demands of the calls."""

    functions: dict[str, Json]  # the definitions, by name
    required: bool = False  # the model must call a tool
    named: str | None = None  # the one tool that it must call
    single: bool = False  # it may make only one call

    @classmethod
    def of(cls, body: Json) -> Self:
        """Returns the tools of a Chat request."""
        given, choice = body.get("tools"), body.get("tool_choice")
        functions = {
            function["name"]: function
            for function in map(function_of, given if isinstance(given, list) else ())
            if function
        }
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


def function_of(holder: object) -> Json:
    """Returns the `function` of a tool, a call or a tool choice. The result is empty unless that has a name."""
    function = holder.get("function") if isinstance(holder, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}
