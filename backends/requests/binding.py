"""Finds whether a grammar would bind from the first token, and so keep the model from thinking.

Some tool parsers constrain the whole turn, for all tools, for strict ones, or for one call at a time. A reasoning
parser should make any grammar wait for the end of the thinking, but a few take the thinking to be over at once.
Each question is tried when a request first needs it, since the engine has to compile a grammar for it.
"""

from backends.model import ModelClient
from backends.probe.trial import Trial
from backends.samples import TOOL
from middleware.errors import ApiError
from middleware.formats.table import StateName
from middleware.packed import unpacked
from middleware.request.abilities import ToolGrammar
from middleware.request.model import Request
from middleware.types import Json


async def tool_grammar_for(model: ModelClient, request: Request) -> ToolGrammar:
    """Tries tools like the request's, once for each kind. A failure leaves the request as the engine would take it."""
    if (
        not request.has_tools
        or model.profile.capabilities.parses_thinking
        or model.profile.capabilities.parses_tools is False
    ):
        return ToolGrammar.ALLOWS_THINKING
    strict = isinstance(given := unpacked(request.body["tools"]), list) and any(map(_is_strict, given))
    tools: Json = {"tools": [{**TOOL, "function": {**TOOL["function"], "strict": True}} if strict else TOOL]}
    if request.body.get("parallel_tool_calls") is False:
        tools["parallel_tool_calls"] = False
    try:
        return await model.answers.remembered(["tool grammar", tools], lambda: _try(model, tools))
    except ApiError:
        return ToolGrammar.ALLOWS_THINKING


async def schema_waits(model: ModelClient) -> bool:
    """Whether the engine by itself applies a schema only after the thinking."""
    capabilities = model.profile.capabilities
    if (
        not capabilities.parses_thinking or capabilities.drops_ids
    ):  # releases that old let a grammar past some of their parsers
        return False
    if not model.dialect.parser_reads_prompt:
        return True  # the probe has seen that its parser expects thinking
    bound = {"response_format": {"type": "json_object"}}
    try:
        return await model.answers.remembered(["schema waits"], lambda: _compare(model, {}, bound)) is None
    except ApiError:
        return True


async def prompt_states_schema(model: ModelClient) -> bool:
    """Whether the engine writes a request's schema into the prompt, as it does for a few families."""
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": TOOL["function"]["parameters"]}}

    async def compare() -> bool:
        trials = model.trials()
        without = await trials.attempt({"max_tokens": 1})
        under = await trials.attempt({"max_tokens": 1, "response_format": schema})
        return bool(without and under and without.prompt_tokens != under.prompt_tokens)

    try:
        return await model.answers.remembered(["states schema"], compare)
    except ApiError:
        return False


def _is_strict(tool: object) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return isinstance(function, dict) and bool(function.get("strict"))


async def _try(model: ModelClient, tools: Json) -> ToolGrammar:
    if (trials := await _compare(model, {**tools, "tool_choice": "none"}, tools)) is None:
        return ToolGrammar.ALLOWS_THINKING
    same_prompt = trials[0].prompt_tokens == trials[1].prompt_tokens
    return ToolGrammar.NONE_KEEPS_TOOLS if same_prompt else ToolGrammar.NONE_DROPS_TOOLS


async def _compare(model: ModelClient, free: Json, bound: Json) -> tuple[Trial, Trial] | None:
    """Returns the two trials if the model writes a thinking marker with the `free` fields but not the `bound` ones."""
    profile, trials = model.profile, model.trials()
    assert profile.format is not None
    if profile.format.routed:
        return None  # a grammar for these formats describes the thinking too
    state = profile.switched_state if profile.off_by_default else profile.default_state
    opened = state in (StateName.OPENED, StateName.THINKING)
    markers = profile.table.in_use(profile.format.end if opened else profile.format.start)
    atoms = [profile.token_ids[tag] for tag in profile.token_ids if markers[0].startswith(tag)]

    def has_marker(trial: Trial) -> bool:
        return atoms[0] in trial.ids if atoms and trial.ids else markers[0].strip() in trial.text

    # A bias makes the model write the marker at once if it may. Without one, it has to think first.
    asked = profile.thinking_on()
    forced = (
        [{**asked, "logit_bias": {str(atoms[0]): 100}, "max_tokens": 1}]
        if atoms and profile.capabilities.takes_bias
        else []
    )
    for options in (*forced, trials.long(asked) if opened else asked):
        without = await trials.attempt({**options, **free})
        if without and has_marker(without):
            under = await trials.attempt({**options, **bound})
            return None if under is None or has_marker(under) else (without, under)
    return None
