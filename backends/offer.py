"""Defines the ways to offer tools to a model through an engine that has no tool parser."""

from enum import Enum

from middleware.calls.tools import function_of
from middleware.packed import unpacked
from middleware.types import Json


class Offer(Enum):
    """Says how a request must be written for the engine to render its tools, and to return the calls as text."""

    AUTO = "auto"  # this is the `tool_choice`
    NONE = "none"  # and so is this, for an engine that refuses `auto`
    VARIABLE = "variable"  # the tools are a variable of the template, since `none` would change the prompt

    def applied_to(self, body: Json) -> Json:
        """Returns a copy of a request that has tools, in which they are offered in this way."""
        if self is not Offer.VARIABLE:
            return {**body, "tool_choice": self.value}
        tools = unpacked(body["tools"])
        if not (isinstance(tools, list) and all(map(function_of, tools))):
            return Offer.NONE.applied_to(body)  # the engine says what is wrong with them
        variables = {**(body.get("chat_template_kwargs") or {}), "tools": [_as_rendered(tool) for tool in tools]}
        others = {name: value for name, value in body.items() if name not in ("tools", "tool_choice")}
        return {**others, "chat_template_kwargs": variables}


def _as_rendered(tool: Json) -> Json:
    """Returns a tool with the keys, in their order, that vLLM gives a template for one in `tools`."""
    given = tool["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}
