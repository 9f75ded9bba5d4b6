"""Tells an operator what will not work with a model, and how to fix it.

Each finding is a problem, which can make replies wrong, or a limit, which cannot.
"""

from collections.abc import Iterator

import structlog

from backends.errors import KeyRefused, Unreachable
from backends.profile import Profile
from middleware.errors import ApiError
from middleware.steps import Evidence
from middleware.types import Json

log = structlog.get_logger()

PIN = "Set the model's `format` under [[models]] in the config"
ADD_TOOL_PARSER = (
    "Set `tool_syntax` under [[models]] in the config, or start the engine with its --tool-call-parser; "
    "vLLM needs --enable-auto-tool-choice too."
)
_ADD_PARSER = "Start the engine with its --reasoning-parser."
_TOKENIZE = "If there is a gateway in front of the engine, let /tokenize and /detokenize through it."


def finding(what: str, fix: str) -> Json:
    return {"what": what, "fix": fix}


def failure(error: ApiError) -> Json:
    """Returns the finding that explains why a probe failed."""
    if error.status in (401, 403) or isinstance(error, KeyRefused):
        return finding("The engine needs an API key, or refuses this one.", "Give its key with --backend-key.")
    if isinstance(error, Unreachable) or error.status == 404:
        return finding(error.message, "Check that this is the URL of a running vLLM or SGLang server.")
    return finding(error.message, "See the engine's log.")


def problems(profile: Profile) -> Iterator[Json]:
    """Yields a finding for each thing that can make replies wrong."""
    format, capabilities = profile.format, profile.capabilities
    if format is None:
        return
    if profile.suspect:
        what = f"The config sets the format {format.name}, but the model's markers are those of {profile.suspect}."
        yield finding(what, "Correct the model's `format`, or remove it.")
    if not (capabilities.splits or profile.renders or (profile.tokenizes and capabilities.has_ids)):
        what = "The proxy cannot see the engine's prompts, so an unusual template variable may make it split wrongly."
        yield finding(what, f"{_TOKENIZE} Or start the engine with its --reasoning-parser.")
    if format.engine_only and not capabilities.parses_thinking:
        yield finding(
            "This model's thinking markers have no text, so only the engine can split its output.", _ADD_PARSER
        )
    if capabilities.joins and not (profile.renders and profile.ids_on_chat and capabilities.ids_on_completions):
        what = "The engine's parser removes the markers, so the thinking can arrive as part of the answer."
        yield finding(what, "Upgrade the engine." if capabilities.drops_ids else _ADD_PARSER)
    if format.routed and profile.chat_loses_thinking(tools=True) and not capabilities.ids_on_completions:
        yield finding("The engine's tool parser discards the thinking of requests that have tools.", _ADD_PARSER)


def missing(profile: Profile) -> Iterator[Json]:
    """Yields the limits that come from the engine's release or a gateway, and which an operator can lift."""
    capabilities = profile.capabilities
    upgrade = f"Upgrade to {capabilities.dialect.complete_since} or later"
    if profile.refuses_chat:
        what = "The engine refuses a plain chat with this model, so requests are passed on and nothing is split."
        yield finding(what, "That is right for an embedding model. For a chat model, see the engine's log.")
    if profile.format is None:
        return
    if not profile.renders:
        routes = "/tokenize does not render chats" if profile.tokenizes else "/tokenize or /detokenize does not work"
        what = f"The engine's {routes}, so there are no budgets, no remembered thinking and no schemas after thinking."
        yield finding(what, f"{upgrade}. {_TOKENIZE}")
    elif not profile.ids_on_chat:
        lost = "requests that need the engine's tool parser" if capabilities.ids_on_completions else "requests"
        what = f"The engine's chat route cannot continue from token ids, so {lost} have no budgets and no failover."
        yield finding(what, f"{upgrade}, and use no router that rewrites requests for prefill and decode.")
    elif not capabilities.ids_on_completions and profile.evidence is Evidence.ENGINE and profile.format.routed:
        what = "/v1/completions does not work, so this model can have no budget and cannot fail over."
        yield finding(what, "Let /v1/completions through to the engine.")
    if profile.chat_loses_thinking(tools=True) and not capabilities.drops_ids:
        what = "The engine's tool parser loses the thinking, so the proxy has it generated on /v1/completions."
        yield finding(f"{what} The model's own sampling defaults do not apply there.", _ADD_PARSER)
    can_start_from_ids = profile.renders and capabilities.ids_on_completions
    if profile.format.routed and capabilities.splits and profile.own_calls.syntax and not can_start_from_ids:
        what = (
            "The engine drops this model's tool calls, and the proxy needs /tokenize and /v1/completions to get them."
        )
        yield finding(what, "Let those routes through to the engine, or start it with its --tool-call-parser.")
    if capabilities.drops_ids:
        what = "The engine's reasoning parser drops the markers' token ids, so thinking counts are estimates."
        yield finding(what, f"{upgrade}.")
    elif not (capabilities.has_ids or capabilities.has_final_ids):
        what = "The engine gives no token ids, so counts may be estimates."
        yield finding(what, f"{upgrade}; on SGLang, use the Python front end.")


def limits(profile: Profile) -> Iterator[Json]:
    """Yields a finding for each feature that will not work, though replies stay right."""
    format = profile.format
    yield from missing(profile)
    if (syntax := profile.own_calls.syntax) and syntax.name == "inferred":
        what = f"The tool syntax was inferred, and a call looks like {syntax.start + syntax.call[0] + syntax.end!r}."
        yield finding(what, "Define one under [tool_syntaxes] in the config if that is wrong.")
    if syntax and not profile.own_calls.renders_tools:
        what = "The template leaves a request's tools out of the prompt, so the model does not learn of them."
        yield finding(what, "Describe them in the system prompt, or give the engine a template that renders them.")
    if syntax and not syntax.style:
        what = "The engine has no grammar for this tool syntax's arguments, so `strict` has no effect on them."
        yield finding(what, "If xgrammar has a style for them, define the syntax with that `style`.")
    if format is None:
        if profile.suspect:
            what = "The vocabulary has thinking tags, but nothing shows that the model uses them, so nothing is split."
            yield finding(what, f'{PIN} to "{profile.suspect}" if it does think.')
        return
    # Nearly every model with plain <think> tags has these alternatives, and needs no pin.
    if profile.alternatives and format.name != "think":
        what = f"The markers of {format.name} are also those of {', '.join(profile.alternatives)}."
        yield finding(what, f"{PIN} if the model thinks again within its answer, or quotes tool tags as it thinks.")
    if format.name == "inferred":
        yield finding(f"The tags {format.start[0]} and {format.end[0]} were inferred.", f"{PIN} if they are wrong.")
    if profile.evidence is Evidence.ENGINE:
        what = "The engine's own parser splits the text, so a closing tag that the model quotes may end the thinking."
        yield finding(what, "Nothing needs to change, unless that happens often.")
    elif not profile.table.by_id or profile.evidence is Evidence.TEXT:
        what = "The proxy has to find the markers by their text, so a closing tag that is quoted ends the thinking."
        yield finding(what, "There is no fix.")
    if profile.renders and not (profile.switch and profile.switch.off is not None):
        what = "The chat template has no known variable that turns thinking off."
        yield finding(what, "Nothing needs to change. The proxy turns thinking off with a budget of zero instead.")
    if profile.renders and not profile.history_field:
        what = "Earlier thinking does not reach the prompt: the template or the engine drops it."
        yield finding(what, "If the model was trained to see it, use a template that reads `reasoning_content`.")


class Warnings:
    """Logs each problem and missing capability of one backend's models once, however often they are probed."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    def log(self, backend: str, profile: Profile) -> None:
        for found in (*problems(profile), *missing(profile)):
            if (key := (profile.model, found["what"])) not in self._logged:
                self._logged.add(key)
                log.warning("model_limited", backend=backend, model=profile.model, **found)
