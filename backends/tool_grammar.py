"""Finds whether an engine's own grammar for tool calls would keep the model from thinking.

Some tool parsers constrain the whole turn, for all tools, for strict ones, or for one call at a time. With no
reasoning parser, that grammar binds from the first token and forbids the thinking markers.
"""

from enum import Enum

from backends.link import Link
from backends.samples import TOOL
from backends.trial import Trial
from middleware.errors import ApiError
from middleware.events import Json
from middleware.request import ChatRequest


class ToolGrammar(Enum):
    ALLOWS_THINKING = "allows thinking"
    # The other two forbid it. `tool_choice: "none"` takes the grammar away, and on some engines the tools too.
    NONE_KEEPS_TOOLS = "none keeps the tools in the prompt"
    NONE_DROPS_TOOLS = "none drops the tools from the prompt"


async def tool_grammar_for(link: Link, request: ChatRequest) -> ToolGrammar:
    """Tries tools like the request's, once for each kind. A failure leaves the request as the engine would take it."""
    if not request.has_tools or link.profile.wire.gates or link.profile.wire.parses_tools is False:
        return ToolGrammar.ALLOWS_THINKING
    strict = any(map(_is_strict, request.body["tools"])) if isinstance(request.body["tools"], list) else False
    tools: Json = {"tools": [{**TOOL, "function": {**TOOL["function"], "strict": True}} if strict else TOOL]}
    if request.body.get("parallel_tool_calls") is False:
        tools["parallel_tool_calls"] = False
    try:
        return await link.profile.remembered(["tool grammar", tools], lambda: _try(link, tools))
    except ApiError:
        return ToolGrammar.ALLOWS_THINKING


def _is_strict(tool: object) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and bool(function.get("strict"))


async def _try(link: Link, tools: Json) -> ToolGrammar:
    """Compares a reply with tools to one that is the same but for the grammar."""
    profile, trials = link.profile, link.trials()
    assert profile.format is not None
    if profile.format.routed:
        return ToolGrammar.ALLOWS_THINKING  # a grammar for these formats describes the thinking too
    state = profile.switched_state if profile.off_by_default else profile.default_state
    markers = profile.grammar.in_use(profile.format.end if state in ("opened", "thinking") else profile.format.start)
    atoms = [profile.token_ids[tag] for tag in profile.token_ids if markers[0].startswith(tag)]

    def has_marker(trial: Trial) -> bool:
        return atoms[0] in trial.ids if atoms and trial.ids else markers[0].strip() in trial.text

    # A bias makes the model write the marker at once if it may. Without one, it has to think first.
    asked = {**profile.thinking_on(), **tools}
    forced = [{**asked, "logit_bias": {str(atoms[0]): 100}, "max_tokens": 1}] if atoms else []
    for options in (*forced, trials.long(asked)):
        free = await trials.attempt({**options, "tool_choice": "none"})
        if free and has_marker(free):
            bound = await trials.attempt(options)
            if bound is None or has_marker(bound):
                break
            same_prompt = bound.prompt_tokens == free.prompt_tokens
            return ToolGrammar.NONE_KEEPS_TOOLS if same_prompt else ToolGrammar.NONE_DROPS_TOOLS
    return ToolGrammar.ALLOWS_THINKING
