"""Asks an engine that has no tool parser for a model's raw calls, under the grammar that the request demands."""

from backends.model import ModelClient
from backends.profile import Profile, TagSupport
from backends.samples import TOOL
from middleware.calls.grammar import structural_tag
from middleware.calls.tools import Tools
from middleware.errors import invalid
from middleware.request.model import GRAMMAR_FIELDS, Request
from middleware.types import Json


async def prepare(model: ModelClient, request: Request) -> tuple[str, ...]:
    """Finds which structural tags the engine takes, if the request needs one. Returns what cannot be ensured.

    That is tried only when a request first needs it, since the engine has to compile a grammar.
    """
    profile = model.profile
    if (syntax := profile.syntax_for(request)) is None or not (tools := Tools.of(request.body)).need_grammar:
        return ()
    if tools.named is not None and tools.named not in tools.functions:
        raise invalid("tool_choice", "names no tool of this request")
    sample = Tools.of({"tools": [TOOL], "tool_choice": "required"})

    async def find_support() -> TagSupport:
        for support in (TagSupport.FULL, TagSupport.NO_SCHEMAS):
            tag = structural_tag(syntax, sample, schemas=support is TagSupport.FULL)
            if await model.trials().attempt({"response_format": tag, "max_tokens": 1}):
                return support
        return TagSupport.NONE

    profile.learned.tags = support = await model.answers.remembered(["tags", syntax.model_dump()], find_support)
    return () if support is TagSupport.FULL and syntax.style else ("tool_grammar",)


def for_raw_calls(request: Request, profile: Profile) -> Json:
    """Returns the request's body, changed so that the engine returns calls as text if the proxy is to parse them."""
    if (syntax := profile.syntax_for(request)) is None:
        return request.body
    body = {name: value for name, value in request.body.items() if name != "parallel_tool_calls"}
    body["tool_choice"] = profile.capabilities.dialect.raw_tool_choice
    if profile.capabilities.keeps_special:
        body["skip_special_tokens"] = False
    tools, support = Tools.of(request.body), profile.learned.tags
    has_other_grammar = (request.constrained or request.has_structural_tag) and not tools.required
    if not (tools.need_grammar and tools.functions) or support is TagSupport.NONE or has_other_grammar:
        return body
    tag = structural_tag(syntax, tools, schemas=support is TagSupport.FULL)
    return {**{name: value for name, value in body.items() if name not in GRAMMAR_FIELDS}, "response_format": tag}
