"""Makes a request from the Chat fields into which another API's body has been translated."""

from dataclasses import replace

from middleware.apis.base import Options
from middleware.apis.chat.decode import decode
from middleware.errors import invalid
from middleware.request.model import Request
from middleware.types import Json


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Returns a tool as Chat defines it. Some templates fail unless it has a description and parameters."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": {**function, "strict": True} if strict else function}


def tool_fields(tools: list[Json], choice: str | None, forced: str | None, parallel: bool | None) -> Json:
    """Returns Chat's fields for some tools. `choice` is one of Chat's words, and `forced` names the tool to call."""
    if forced is not None and all(tool["function"]["name"] != forced for tool in tools):
        raise invalid("tool_choice", "names no tool of this request that the model can call")
    if not tools:  # the engines refuse a choice among no tools
        return {}
    given = {"type": "function", "function": {"name": forced}} if forced is not None else choice
    fields = {"tools": tools, "tool_choice": given, "parallel_tool_calls": parallel}
    return {name: value for name, value in fields.items() if value is not None}


def request_from(chat: Json, options: Options) -> Request:
    """Decodes the Chat fields. The view hides no thinking, since the encoder must seal even what it does not show."""
    as_chat = Options(exact_text=options.exact_text, always_usage=True, preset=options.preset, restore=options.restore)
    request = decode(chat, as_chat)
    if request.n != 1:
        raise invalid("n", "must be 1 in this API")
    view = replace(request.view, field="reasoning_content", hide_thinking=False, running_usage=False, ids=False)
    return replace(request, view=view)
