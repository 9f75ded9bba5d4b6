"""Builds the request for a choice's first leg, and any other request for an engine's chat route."""

from backends.client import CHAT
from backends.engine_request import EngineRequest
from backends.model import ModelClient
from backends.profile import Profile
from backends.requests.calls import for_raw_calls
from backends.requests.steps import coarsened, may_be_whole
from backends.stream.chunks import ChunkReader
from middleware.formats.table import StateName
from middleware.request.history import moved_to
from middleware.request.model import Request
from middleware.request.plan import Plan
from middleware.split.readers import StreamTraits
from middleware.split.token_text import TokenText
from middleware.steps import Evidence


def first_request(model: ModelClient, plan: Plan, request: Request) -> EngineRequest:
    """Returns what the engine is sent for `request`, which is the plan's own or that of one of its choices."""
    has_grammar = plan.binds_answer or plan.tools_bind
    if plan.defer_grammar and not plan.start_from_ids:  # otherwise this request serves only to render the prompt
        request = (
            plan.until_answer(request, model.profile.table) if plan.ends_with_thinking else request.unconstrained()
        )
    whole = may_be_whole(model, plan, request)
    first = chat_request(request, model.profile, model.token_text, may_cut=plan.may_cut, prefer_whole=whole)
    if has_grammar and not (model.profile.capabilities.parses_thinking or plan.defer_grammar):
        first.forced_state = StateName.PLAIN  # the grammar binds from the first token, so there is no thinking
    return coarsened(first, model, plan, request)


async def first_prompt(model: ModelClient, plan: Plan, request: Request) -> list[int]:
    """Returns the ids of a choice's prompt.

    Only the chat route can be relied on to write a schema into the prompt, so it is asked for one token if that
    matters. If it refuses the schema together with the tools, the prompt goes without the schema.
    """
    first = first_request(model, plan, request)
    if plan.schema_in_prompt:
        left_out = dict.fromkeys(("max_completion_tokens", "min_tokens", "request_id"))
        trial = await model.trials().attempt({**first.body, **left_out, "max_tokens": 1})
        if trial and trial.prompt_ids:
            return trial.prompt_ids
    return await model.prompt_ids(first)


def chat_request(
    request: Request, profile: Profile, token_text: TokenText, *, may_cut: bool = False, prefer_whole: bool = False
) -> EngineRequest:
    """Returns a chat request that asks for the best evidence that the engine has.

    With `may_cut`, it also asks for all that is needed if the proxy ends it early. With `prefer_whole`, it is not
    streamed even if it could be.
    """
    capabilities, dialect = profile.capabilities, profile.capabilities.dialect
    body = capabilities.own_grammar(for_raw_calls(request, profile))
    if may_cut and not request.stream:
        body = {name: value for name, value in body.items() if name not in dialect.unstreamable(body)}
    engine_parses_calls = request.has_tools and not profile.syntax_for(request)
    better_whole = (capabilities.drops_ids and request.view.ids) or (profile.garbles_calls and engine_parses_calls)
    can_stream = request.stream or not (dialect.unstreamable(body) or (better_whole and not may_cut))
    streamed = can_stream and not prefer_whole

    has_ids = capabilities.has_ids or ((capabilities.has_final_ids or capabilities.drops_ids) and not streamed)
    has_counts = capabilities.has_counts and streamed and not has_ids
    lagging = streamed and dialect.text_lags_with_stop and bool(body.get("stop"))
    engine_splits = profile.engine_splits(tools=request.has_tools)
    if engine_splits:
        evidence = Evidence.ENGINE
    else:
        evidence = Evidence.IDS if has_ids else Evidence.COUNTS if has_counts and not lagging else Evidence.TEXT

    body["stream"] = streamed
    options = body.pop("stream_options", None) or {}
    if streamed:
        # A cut stream has no final usage. But vLLM's parser recounts all the output for each running one.
        for_cut = may_cut and capabilities.asks_for_ids and (capabilities.details_prompt or not capabilities.splits)
        running = {"continuous_usage_stats": True} if has_counts or for_cut else {}
        body["stream_options"] = {**options, "include_usage": True, **running}
    if capabilities.drops_ids and streamed:
        body.pop("return_token_ids", None)
    elif capabilities.asks_for_ids:
        body.update(dialect.stream_flags if can_stream else dialect.whole_flags)
        if engine_splits:
            dialect.keep_parser(body)
    if may_cut and capabilities.has_final_ids:
        dialect.prepare_for_cut(body)
    abortable = not streamed and dialect.prepare_for_abort(body)
    if profile.history_field not in (None, "reasoning_content"):
        body["messages"] = [moved_to(profile.history_field, message) for message in request.messages]

    client_wants_special = body.get("skip_special_tokens") is False
    # With ids on the stream, a marker needs no text. Leaving it out keeps all other special tokens out too.
    needs_text = profile.hides_markers and not (capabilities.has_ids or engine_splits)
    ask_special = (needs_text or capabilities.delays_markers) and not client_wants_special
    may_echo = dialect.avoid_echo(body)
    # SGLang keeps them for a request with tools, whose calls may be made of them.
    unwanted = ask_special and not request.has_tools
    if ask_special:
        body["skip_special_tokens"] = False
    if not (capabilities.keeps_special or client_wants_special):
        body.pop("skip_special_tokens", None)

    return EngineRequest(
        CHAT,
        body,
        ChunkReader(
            request.body,
            request.view.hide_thinking,
            has_counts,
            profile.other_special if unwanted else None,
            has_ids,
        ),
        StreamTraits(
            evidence,
            token_text,
            has_ids,
            lagging,
            unwanted=(profile.token_ids if capabilities.delays_markers else profile.special or ()) if unwanted else (),
            printed=profile.learned.printed[body.get("skip_special_tokens") is False or bool(body.get("tools"))],
            vocabulary=profile.fingerprint,
        ),
        profile.table_for(request, atoms=evidence is not Evidence.TEXT),
        may_echo,
        could_stream=can_stream and not streamed,
        abortable=abortable,
    ).packed(request.packer)
