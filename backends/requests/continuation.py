"""Builds the request for a later leg, which goes on from the prompt and a choice's output so far."""

from collections.abc import Sequence
from dataclasses import replace

from backends.engine_request import EngineRequest
from backends.errors import CannotContinue, EngineError, Unsuited
from backends.model import ModelClient
from backends.probe.standin import switches_of
from backends.requests.calls import for_raw_calls, for_rest_of_turn
from backends.requests.first import chat_request
from backends.requests.steps import coarsened
from backends.samples import QUESTION
from backends.stream.chunks import ChunkReader
from backends.stream.prompt_ids import joined
from middleware.calls.tools import Tools
from middleware.formats.schema import Format
from middleware.formats.table import StateName
from middleware.output.choice import Choice
from middleware.output.gate import Cause
from middleware.packed import Packed, unpacked
from middleware.request.model import Request, text_of
from middleware.request.plan import Plan
from middleware.request.switches import EFFORT
from middleware.split.readers import StreamTraits
from middleware.split.token_text import BROKEN
from middleware.steps import Evidence
from middleware.types import Json

# These describe the first leg's prompt or its reply, and would spoil or repeat on a later one.
_FIRST_LEG_ONLY = (
    "echo", "truncate_prompt_tokens", "return_prompt_text", "request_id", "rid", "input_ids", "kv_transfer_params",
    "max_completion_tokens", "return_input_ids_in_sglext",
)  # fmt: skip
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_CHAT_ONLY = (
    "messages", *_TOOL_FIELDS, "top_logprobs", "chat_template_kwargs", "reasoning_effort", "continue_final_message",
    "add_generation_prompt",
)  # fmt: skip
_DEFAULT_LIMIT = 8192  # for the completions route, if the engine does not tell its context length


async def next_request(
    model: ModelClient, plan: Plan, request: Request, choice: Choice, prompt: Sequence[int], room: int | None
) -> EngineRequest:
    """Returns what the engine is sent to go on with a choice, which may have `room` more tokens.

    `request` is the one for that choice alone. `prompt` is not used if the request has images, as ids cannot hold them.
    """
    request = _with_limits_left(model, request, choice.tokens, room)
    # A cut before a forced call may leave the choice in a header, from which it could otherwise think again.
    past_thinking = choice.past_thinking or plan.past_thinking or (request.forces_tool and choice.cuts > 0)
    if choice.gate.rules.until_answer:
        request = plan.until_answer(request, model.profile.table)
    elif choice.gate.rules.awaits_call:
        request = request.unconstrained()
    elif plan.may_call and not request.has_media:
        request = without_tools(request)
    request = for_rest_of_turn(request, model.profile, choice)
    if past_thinking and (Cause.BUDGET in choice.causes or Cause.LOOP in choice.causes or choice.cuts > 1):
        request = _without_reopening(model, request, seen=choice.cuts > 1)
    if request.has_media:
        leg = _by_message(model, request, choice)
    else:
        leg = await _from_ids(model, request, prompt, choice, room, past_thinking=past_thinking)
    if request.constrained and past_thinking:
        leg.forced_state = StateName.PLAIN  # all that follows is the constrained answer, whatever tags it holds
    return coarsened(leg, model, plan, request)


def repeated_request(model: ModelClient, request: Request) -> EngineRequest:
    """Returns the client's own request as a later leg, for a choice that has kept nothing of its first."""
    request = request.without_fields("echo", "request_id", "rid")
    leg = chat_request(request, model.profile, model.token_text, may_cut=True)
    return replace(leg, chunks=replace(leg.chunks, asked={}))


def without_tools(request: Request) -> Request:
    """Returns the request for an answer from ids, which still describe the tools to the model.

    Some engines loosen a grammar if the request has tools, and the completions route has no parser for them.
    """
    return request.without_fields(*_TOOL_FIELDS)


def check_portable(model: ModelClient, request: Request, choice: Choice) -> None:
    """Raises unless a choice that another backend began can go on at this one."""
    profile, traits, format = model.profile, choice.traits, choice.start.table.format
    has_ids = traits.has_ids and traits.vocabulary == profile.fingerprint
    if choice.called:
        raise CannotContinue("the client has seen part of a tool call (`hold_tool_calls` prevents that)")
    if choice.answered and request.constrained and not (choice.gate.rules.awaits_call and choice.parts.own_calls):
        raise CannotContinue("the client has seen part of an answer, and its schema cannot be applied from there")
    if request.has_structural_tag:
        raise CannotContinue("a structural tag cannot be applied from the middle of a reply")
    if choice.parts.own_calls or (choice.calls and choice.calls.busy):
        _check_calls_portable(model, request, choice)
    if not profile.tokenizes or format != profile.format:
        raise Unsuited("no other backend has the same thinking format and a /tokenize route")
    if choice.view.ids and choice.ids and (request.has_media or not has_ids):
        raise Unsuited("the client asked for token ids, and the other backend cannot continue from the same ids")
    if request.has_media and not (model.dialect.appends_continuation and not needs_completions(model, request)):
        raise Unsuited("the request has images, which cannot be sent to the other backend as token ids")
    if not has_ids and traits.evidence is Evidence.ENGINE and choice.thought and (format is None or format.routed):
        raise Unsuited("the lost engine's reasoning parser did not send the model's raw output")


def _check_calls_portable(model: ModelClient, request: Request, choice: Choice) -> None:
    """Raises unless a choice can go on in which the proxy has found a call, or the beginning of one."""
    if choice.table.syntax != model.profile.table_for(request).syntax:
        raise Unsuited("the proxy does not parse the other backend's tool calls in the same way")
    if model.profile.syntax_for(request) and Tools.of(request.body).need_grammar:
        raise CannotContinue("a tool call's grammar cannot be continued (`hold_tool_calls` prevents that)")


def _without_reopening(model: ModelClient, request: Request, *, seen: bool) -> Request:
    """Bans the opener after a cut, if the format is known to think again or the model was `seen` to.

    Other models keep the token, since an answer may need to quote it.
    """
    table = model.profile.table
    if not (table.format and (table.format.reopen or seen) and model.profile.capabilities.takes_bias):
        return request
    openers = {str(atom.id): -100 for text, atom in table.by_text.items() if text in table.format.start}
    return request.with_body({**request.body, "logit_bias": {**(request.body.get("logit_bias") or {}), **openers}})


def needs_completions(model: ModelClient, request: Request) -> bool:
    """Whether a leg that starts past the thinking would go wrong on the chat route."""
    return not model.profile.ids_on_chat or _parser_would_misread(model, request)


def why_no_later_leg(model: ModelClient, request: Request) -> str | None:
    """Returns the reason why a leg from token ids cannot serve this request, if there is one."""
    if model.profile.capabilities.joins and not model.profile.capabilities.ids_on_completions:
        return "the engine joins this model's thinking to its answer"
    return _why_not_on_completions(model, request) if needs_completions(model, request) else None


def _why_not_on_completions(model: ModelClient, request: Request) -> str | None:
    profile = model.profile
    if not profile.capabilities.ids_on_completions:
        return "this engine does not continue from token ids"
    needs_parser = request.forces_tool or (request.has_tools and not (profile.format and profile.format.routed))
    if needs_parser and not profile.syntax_for(request):
        return "this engine cannot use its tool parser when it continues from token ids"
    return None


def _parser_would_misread(model: ModelClient, request: Request) -> bool:
    """Whether the engine's reasoning parser cannot be told that the thinking is over."""
    profile = model.profile
    splits = profile.engine_splits(tools=request.has_tools)
    # A forced call needs the chat route for its grammar, and leaves no more thinking to lose.
    loses = profile.chat_loses_thinking(tools=request.has_tools) and not request.forces_tool
    delays_tag = request.has_structural_tag and profile.capabilities.parses_thinking
    if (splits or loses or delays_tag) and profile.format and profile.format.routed:
        return True  # it would expect a header
    expects_thinking = would_drop_grammar(model, request) or (splits and not model.dialect.parser_reads_prompt)
    return expects_thinking and not (profile.switch and profile.switch.read_by_engine)


def _with_thinking_off(model: ModelClient, request: Request) -> Request:
    """Tells SGLang that the thinking is over. Its parsers and grammars read the switch, and never the ids."""
    if model.dialect.parser_reads_prompt:
        return request
    body, switch = {name: value for name, value in request.body.items() if name != EFFORT}, model.profile.switch
    return request.with_body(switch.set(body, False) if switch and switch.read_by_engine else body)


def would_drop_grammar(model: ModelClient, request: Request) -> bool:
    """Whether the engine would wait for a closer that the prompt already holds, and so never apply the grammar."""
    return request.constrained and model.profile.capabilities.parses_thinking and not model.dialect.parser_reads_prompt


def _with_limits_left(model: ModelClient, request: Request, spent: int, room: int | None) -> Request:
    """Returns the request for a later leg, whose limits allow for the tokens that were `spent`."""
    body = {name: value for name, value in request.body.items() if name not in _FIRST_LEG_ONLY}
    if (request.max_tokens or model.profile.default_limit) and room is not None:
        body["max_tokens"] = room
    if least := body.pop("min_tokens", None):
        body["min_tokens"] = min(max(least - spent, 0), room or least)
    return request.with_body(body)


async def _from_ids(
    model: ModelClient,
    request: Request,
    prompt: Sequence[int],
    choice: Choice,
    room: int | None,
    *,
    past_thinking: bool,
) -> EngineRequest:
    """Returns a request from the ids of the prompt and the choice, for the chat route or else for completions."""
    profile, length = model.profile, len(prompt) + len(choice.ids)
    ids, last = joined(prompt, choice.ids), [*prompt[-16:], *choice.ids[-16:]][-16:]
    (ending,) = await model.resolve(lambda: model.token_text.of(last))
    if model.dialect.echoes_broken_prompt and ending.endswith(BROKEN):
        raise CannotContinue("the output so far ends in U+FFFD, which would make this engine repeat the prompt")
    if BROKEN in ending:
        request = request.with_fields(skip_special_tokens=False)  # see `Vllm.avoid_echo`

    lacks_ids = choice.view.ids and not profile.capabilities.has_ids  # SGLang gives them only on the completions route
    joins = profile.capabilities.joins and not past_thinking
    binds_now = past_thinking or request.has_structural_tag
    if lacks_ids or joins or needs_completions(model, request if binds_now else request.unconstrained()):
        if obstacle := _why_not_on_completions(model, request):
            raise CannotContinue(obstacle)
        leg = _completions_request(model, request, ids, length, room)
    else:
        request = _with_thinking_off(model, request) if past_thinking else request
        leg = chat_request(request, profile, model.token_text, may_cut=True)
        leg.body.update(model.dialect.prompt_ids(ids))
        if not model.profile.capabilities.has_ids:
            leg.body.pop(
                "return_token_ids", None
            )  # the client asked a vLLM that has failed, and this engine would refuse it
    return replace(leg, may_echo=False, prompt_length=length, chunks=replace(leg.chunks, asked={}))


def _completions_request(
    model: ModelClient, request: Request, ids: list[int] | Packed, length: int, room: int | None
) -> EngineRequest:
    profile, capabilities = model.profile, model.profile.capabilities
    has_ids = (
        capabilities.has_ids or capabilities.has_final_ids or capabilities.drops_ids
    )  # no parser runs on this route
    body = {
        name: value
        for name, value in capabilities.own_grammar(for_raw_calls(request, profile)).items()
        if name not in _CHAT_ONLY
    }
    top = request.body.get("top_logprobs") or 0
    body.update(
        model=request.model or profile.model,
        prompt=ids,
        max_tokens=profile.output_limit(length, room) or _DEFAULT_LIMIT,  # left out, it would be 16
        logprobs=top if body.get("logprobs") else None,
        return_token_ids=has_ids,
        stream=True,
        stream_options={"include_usage": True},
    )
    if profile.hides_markers and not has_ids:
        body["skip_special_tokens"] = False
    lagging = model.dialect.text_lags_with_stop and bool(body.get("stop"))
    return EngineRequest(
        "/v1/completions",
        body,
        ChunkReader({}, request.view.hide_thinking, has_ids=has_ids, top_logprobs=top),
        StreamTraits(
            Evidence.IDS if has_ids else Evidence.TEXT,
            model.token_text,
            has_ids,
            lagging,
            vocabulary=profile.fingerprint,
        ),
        profile.table_for(request, atoms=has_ids),
    ).packed(request.packer)


async def continues_by_message(model: ModelClient, request: Request) -> bool:
    """Whether a request with images can go on as a continued message, which some templates rewrite."""
    format = model.profile.format
    if format is None or _parser_would_misread(model, request) or would_drop_grammar(model, request):
        return False
    if model.dialect.appends_continuation:
        return True
    if format.routed or format.handover or request.continued:
        return False
    written = _closed_block(model, format, "Zebra")
    chat = _continuing({**switches_of(request), "messages": [QUESTION]}, written)

    async def survives() -> bool:
        try:
            return (await model.tokenizer.decode(await model.tokenizer.render(chat))).rstrip().endswith(written.strip())
        except EngineError as error:
            if error.status not in (400, 422):
                raise
            return False

    return await model.answers.remembered(["continues", chat], survives)


def _by_message(model: ModelClient, request: Request, choice: Choice) -> EngineRequest:
    """Returns a request that continues the output as a message. On vLLM, the thinking must just have been closed."""
    profile, body = model.profile, request.body
    if model.dialect.appends_continuation:
        text = choice.reader.text().translate(choice.table.names)
        if request.continued:
            text, body = text_of(request.messages[-1]) + text, {**body, "messages": request.messages[:-1]}
    else:
        assert profile.format is not None
        text = _closed_block(model, profile.format, choice.thought.decode().strip("\n"))
    request = request.with_body(_continuing(body, text)) if choice.tokens else request
    leg = chat_request(request, profile, model.token_text, may_cut=True)
    return replace(leg, chunks=replace(leg.chunks, asked={}))


def _closed_block(model: ModelClient, format: Format, thought: str) -> str:
    """Returns a block of thinking laid out as templates do, since some take it apart and must find it again."""
    opener, closer = (model.profile.table.in_use(markers)[0] for markers in (format.start, format.end))
    return f"{opener.rstrip()}\n{thought}\n{closer}\n\n"


def _continuing(body: Json, text: str) -> Json:
    messages = [*unpacked(body["messages"]), {"role": "assistant", "content": text}]
    return {**body, "messages": messages, "continue_final_message": True, "add_generation_prompt": False}
