"""Asks an engine that has no tool parser for a model's raw calls, under the grammar that the request demands."""

from dataclasses import replace

import orjson

from backends.model import ModelClient
from backends.profile import Profile, TagSupport
from backends.samples import TOOL
from middleware.calls.grammar import structural_tag
from middleware.calls.tools import Tools
from middleware.calls.turn import Turn
from middleware.errors import invalid
from middleware.formats.syntax import Syntax
from middleware.formats.table import StateName
from middleware.output.choice import Choice
from middleware.request.model import GRAMMAR_FIELDS, Request
from middleware.types import Json

_MAX_REFUSED = 1024  # schemas


async def prepare(model: ModelClient, request: Request) -> tuple[str, ...]:
    """Finds which structural tags the engine takes, if the request needs one. Returns what cannot be ensured.

    That is tried only when a request first needs it, since the engine has to compile a grammar.
    """
    profile = model.profile
    if (syntax := profile.syntax_for(request)) is None:
        return ()
    tools = Tools.of(request.body)
    if request.forces_tool and request.body["tool_choice"] != "required" and tools.named not in tools.functions:
        raise invalid("tool_choice", "must name a tool of this request in `function.name`")
    if not tools.need_grammar:
        return ()
    sample = Tools.of({"tools": [TOOL], "tool_choice": "required"})

    async def find_support() -> TagSupport:
        for support in (TagSupport.FULL, TagSupport.NO_SCHEMAS):
            tag = _tag_for(syntax, sample, profile, schemas=support is TagSupport.FULL)
            if await model.trials().attempt({"response_format": tag, "max_tokens": 1}):
                return support
        return TagSupport.NONE

    profile.learned.tags = support = await model.answers.remembered(["tags", syntax.model_dump()], find_support)
    complete = support is TagSupport.FULL and syntax.style and await _takes_schemas(model, syntax, tools)
    return () if complete else ("tool_grammar",)


async def _takes_schemas(model: ModelClient, syntax: Syntax, tools: Tools) -> bool:
    """Whether the engine can compile all the schemas that are to bind. The profile learns of those that it cannot.

    A `pattern` with a lookahead is a common cause. That tool's arguments then stay free, so the request is served.
    """

    async def compiles(some: Tools) -> bool:
        fields = {"response_format": _tag_for(syntax, some, model.profile), "max_tokens": 1}

        async def attempt() -> bool:
            return await model.trials().attempt(fields) is not None

        return await model.answers.remembered(["compiles", fields], attempt)

    bound = {name: function for name, function in tools.functions.items() if tools.binds(function)}
    if not bound or await compiles(tools):
        return True
    refused = model.profile.learned.refused_schemas
    for name, function in bound.items():
        if not await compiles(Tools({name: function}, required=True)):
            if len(refused) >= _MAX_REFUSED:
                refused.pop()
            refused.add(_schema_key(function))
    return False


def _without_refused_schemas(tools: Tools, profile: Profile) -> Tools:
    if not (refused := profile.learned.refused_schemas):
        return tools
    functions = {
        name: {"name": name} if _schema_key(function) in refused else function
        for name, function in tools.functions.items()
    }
    return replace(tools, functions=functions)


def _schema_key(function: Json) -> int:
    return hash(orjson.dumps(function.get("parameters")))


def for_raw_calls(request: Request, profile: Profile) -> Json:
    """Returns the request's body, changed so that the engine returns calls as text if the proxy is to parse them."""
    if (syntax := profile.syntax_for(request)) is None:
        return request.body
    body = profile.own_calls.offer.applied_to(request.without_fields("parallel_tool_calls").body)
    if profile.capabilities.keeps_special:
        body["skip_special_tokens"] = False
    tools, support = Tools.of(request.body), profile.learned.tags
    if not (tools.need_grammar and tools.functions) or support is TagSupport.NONE or request.has_other_grammar:
        return body
    if syntax.format and (profile.chat_loses_calls(request) or (request.continued and not tools.required)):
        return body  # only `for_rest_of_turn` can put the grammar in its place
    tools = _without_refused_schemas(tools, profile)
    return _under(body, _tag_for(syntax, tools, profile, schemas=support is TagSupport.FULL))


def for_rest_of_turn(request: Request, profile: Profile, choice: Choice) -> Request:
    """Returns the request for a choice's next leg, under a grammar for the rest of the turn if its calls need one."""
    syntax, format = profile.own_calls.syntax, profile.format
    if not (syntax and format and profile.describes_turn(request) and (tools := Tools.of(request.body)).functions):
        return request
    turn, splitter = Turn(syntax, format, _without_refused_schemas(tools, profile)), choice.reader.splitter
    if splitter.state.name is not StateName.HEADER:
        tag = turn.from_text(may_be_answer=not splitter.thinking)
    elif choice.tokens:
        has_thought = bool(choice.thinking_tokens or choice.cuts)
        tag = turn.from_header(splitter.header.translate(splitter.table.names), may_think=not has_thought)
    else:
        tag = turn.from_start()
    return request.with_body(_under({**request.body, "tool_choice": "auto"}, tag))


def _tag_for(syntax: Syntax, tools: Tools, profile: Profile, *, schemas: bool = True) -> Json:
    if syntax.format and profile.format:
        return Turn(syntax, profile.format, tools).from_start()
    return structural_tag(syntax, tools, schemas=schemas)


def _under(body: Json, tag: Json) -> Json:
    """Returns a body with a structural tag in place of any grammar that it has."""
    return {**{name: value for name, value in body.items() if name not in GRAMMAR_FIELDS}, "response_format": tag}
