"""Reads a Chat request. It checks the fields that the proxy acts on, and leaves the rest to the engine."""

from dataclasses import replace

from middleware.apis.base import Options
from middleware.apis.report import REQUEST_FIELD
from middleware.errors import invalid
from middleware.request.coercion import required, with_proper_types
from middleware.request.controls import asks_for_inline, read_controls, without_controls
from middleware.request.model import GUIDED_KINDS, Request, View
from middleware.request.returned import most_complete
from middleware.types import Json

MAX_CHOICES = 128
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# Each of these makes the reply reveal the prompt. With `echo`, vLLM gives the prompt's logprobs too.
_SHOW_PROMPT = frozenset({
    "return_token_ids", "return_prompt_token_ids", "return_prompt_text", "return_input_ids_in_sglext",
    "prompt_logprobs", "echo",
})  # fmt: skip


def decode(given: Json, options: Options) -> Request:
    """Checks a request, and gives the fields that the proxy reads their proper types. `given` is not changed."""
    if preset := options.preset:
        alias, controls, given = given["model"], preset.controls_for(given), preset.fields_for(given)
    else:
        alias, controls = None, read_controls(given)
    if not options.restore:
        controls = replace(controls, restore=False)
    body = _without_guided_fields(with_proper_types(without_controls(given)))
    body["messages"] = _checked_messages(body.get("messages"))
    report = body.pop(REQUEST_FIELD, None)
    n, stream, stream_options = body.get("n", 1), body.get("stream", False), body.get("stream_options", {})
    if not 1 <= n <= MAX_CHOICES:
        raise invalid("n", f"must be from 1 to {MAX_CHOICES}")
    view = View(
        field=options.asked_field or ("inline" if asks_for_inline(given) else options.default_field),
        hide_thinking=controls.hide,
        exact_text=options.exact_text,
        ids=body.get("return_token_ids", False),
        usage=stream_options.get("include_usage", False) or options.always_usage or not stream,
        running_usage=stream and stream_options.get("continuous_usage_stats", False),
        keep_stop=bool(body.get("include_stop_str_in_output") or body.get("no_stop_trim")),
        # Zero counts as set, since `prompt_logprobs: 0` does reveal the prompt.
        shows_prompt=any(body[name] is not False for name in _SHOW_PROMPT.intersection(body)),
        report=report is not None and required(report, bool, REQUEST_FIELD),
        alias=alias,
    )
    request = Request(body, view, stream, n, controls)
    if view.field == "inline" and (request.constrained or request.has_structural_tag):
        return request.with_reasoning_field("reasoning_content")  # tags would break the grammar of `content`
    return request


def _without_guided_fields(body: Json) -> Json:
    """Moves constraints from vLLM's old `guided_*` fields into `structured_outputs`, which replaced them."""
    guided = {kind: value for kind in GUIDED_KINDS if (value := body.pop(f"guided_{kind}", None))}
    has_format = body.get("response_format", {}).get("type") not in (None, "text")
    return {"structured_outputs": guided, **body} if guided and not has_format else body


def _checked_messages(messages: object) -> list[Json]:
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise invalid("messages", "must be an array of one or more objects")
    return [_under_both_names(_checked_message(message, at)) for at, message in enumerate(messages)]


def _checked_message(message: Json, at: int) -> Json:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if not isinstance(role, str):
        raise invalid(f"messages[{at}].role", "must be a string")
    if not (content is None or isinstance(content, str) or _is_list_of(content, (dict, str))):
        raise invalid(f"messages[{at}].content", "must be a string, an array of parts, or null")
    if calls and not _is_list_of(calls, (dict,)):
        raise invalid(f"messages[{at}].tool_calls", "must be an array of objects")
    if role not in _ROLES and role.lower() in _ROLES:  # SGLang takes these in any case
        return {**message, "role": role.lower()}
    return message


def _is_list_of(value: object, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, list) and all(isinstance(each, kinds) for each in value)


def _under_both_names(message: Json) -> Json:
    """Puts a turn's thinking under both of its usual names, since each engine has a route that reads only one."""
    if message["role"] != "assistant" or not (message.get("reasoning_content") or message.get("reasoning")):
        return message
    copies = [copy for name in ("reasoning_content", "reasoning") if isinstance(copy := message.get(name), str)]
    thinking = most_complete(copies) or "".join(copies[:1])  # which may be only whitespace
    return {**message, "reasoning_content": thinking, "reasoning": thinking} if thinking else message
