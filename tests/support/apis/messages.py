"""Writes Messages requests, and reads and checks their replies."""

import contextlib
import copy
import json

from tests.support.apis.result import Said, chat_usage, data_lines, named_event

PATH = "/v1/messages"
LAST_LINES = ("event: message_stop", "event: error")  # the last event of a stream begins with one of these

_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_FINISHES = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_ERRORS = (
    "invalid_request_error", "authentication_error", "permission_error", "not_found_error", "request_too_large",
    "rate_limit_error", "api_error", "timeout_error", "overloaded_error",
)  # fmt: skip
# Each type of delta belongs to one type of block, and has its text in one field.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}


def write(chat):
    body = {name: value for name, value in chat.items() if name != "stream_options"}
    messages = body["messages"]
    if messages and messages[0]["role"] == "system":
        body["system"], messages = _blocks(messages[0]["content"]), messages[1:]
    body["messages"] = [_message(message) for message in messages]
    if body.pop("continue_final_message", None):  # this API always goes on with a last message of the assistant's
        body.pop("add_generation_prompt", None)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if (body.get("response_format") or {}).get("type") == "json_schema":
        schema = body.pop("response_format")["json_schema"]["schema"]
        _configure(body, format={"type": "json_schema", "schema": schema})
    _write_tools(body)
    if "thinking" not in body:
        _write_controls(body)
    return body


def _configure(body, **members):
    body["output_config"] = {**body.get("output_config", {}), **members}


def _message(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id", "unknown")}
        return {"role": "user", "content": [{**result, "content": _blocks(message["content"])}]}
    if message["role"] != "assistant":
        return {"role": message["role"], "content": _blocks(message["content"])}
    blocks = []
    if thinking := message.get("reasoning_content") or message.get("reasoning"):
        blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
    if content := message.get("content"):
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else _blocks(content)
    for call in message.get("tool_calls") or []:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        given = json.loads(arguments) if isinstance(arguments, str) else arguments
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": given})
    return {"role": "assistant", "content": blocks}


def _blocks(content):
    if not isinstance(content, list):
        return content
    return [_image(part["image_url"]["url"]) if part["type"] == "image_url" else part for part in content]


def _image(url):
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _write_tools(body):
    if body.get("tools"):
        functions = [dict(tool["function"]) for tool in body["tools"]]
        body["tools"] = [{"input_schema": each.pop("parameters", {"type": "object"}), **each} for each in functions]
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "tool", "name": choice["function"]["name"]}
    elif choice:
        body["tool_choice"] = {"type": _CHOICES[choice]}
    if body.pop("parallel_tool_calls", None) is False:
        body["tool_choice"] = {"type": "auto", **body.get("tool_choice", {}), "disable_parallel_tool_use": True}


def _write_controls(body):
    """Writes `thinking`. A switch that is off beside an effort or a budget has no equal here, so those stay."""
    on, effort, budget = body.get("enable_thinking"), body.get("reasoning_effort"), body.get("thinking_budget")
    thinking = {}
    if budget is None and (on, effort) in ((False, None), (None, "none")):
        thinking = {"type": "disabled"}
    elif (on is None or on is True) and effort in (None, *_EFFORTS):
        if type(budget) is int and budget > 0:
            thinking = {"type": "enabled", "budget_tokens": budget}
        elif budget is None and (on or effort):
            thinking = {"type": "adaptive"}
        if thinking and effort:
            _configure(body, effort=effort)
    if thinking:
        for name in ("enable_thinking", "reasoning_effort", "thinking_budget"):
            body.pop(name, None)
    if body.get("include_reasoning") is False:
        del body["include_reasoning"]
        thinking["display"] = "omitted"
    if thinking:
        body["thinking"] = thinking


def is_heartbeat(event):
    return event["type"] == "ping" or (event["type"] == "content_block_delta" and "" in event["delta"].values())


def read_error(body):
    assert body["type"] == "error" and body["error"]["type"] in _ERRORS and body["error"]["message"]
    return body["error"]


def read_whole(result, message):
    _check_identity(message)
    result.final, result.choices[0] = message, _said(message["content"], {})
    _read_ending(result)


def read_stream(result):
    result.events = [named_event(lines) for lines in data_lines(result)]
    events = [event for event in result.events if event != {"type": "ping"}]
    if result.events[-1]["type"] == "error":
        result.error = read_error(events.pop())
        if not events:
            return
    assert result.events[0]["type"] == "message_start"
    result.final = message = copy.deepcopy(events.pop(0)["message"])
    _check_identity(message)
    assert (message["content"], message["stop_reason"], message["stop_sequence"]) == ([], None, None)
    assert type(message["usage"]["input_tokens"]) is type(message["usage"]["output_tokens"]) is int
    if not result.error:
        *events, ending, stop = events
        assert (ending["type"], stop) == ("message_delta", {"type": "message_stop"})
        message.update(ending["delta"], usage=message["usage"] | ending["usage"])
    arguments, still_open = _read_blocks(events, message["content"])
    result.choices[0] = _said(message["content"], arguments)
    if not result.error:
        assert not still_open, "every block stops"
        _read_ending(result)


def _read_blocks(events, content):
    """Fills `content` as an SDK does. Returns each call's JSON text by its index, and whether a block is open."""
    block, arguments = None, {}
    for event in events:
        if event["type"] == "content_block_start":
            assert block is None, "one block is open at a time"
            content.append(block := dict(event["content_block"]))
            assert not any(block.get(name) for name in ("text", "thinking", "signature", "input")), "it starts empty"
        elif event["type"] == "content_block_delta":
            kind, name = _DELTAS[event["delta"]["type"]]
            assert block and block["type"] == kind, "a delta fits the open block"
            assert not block.get("signature"), "the signature comes last, and once"
            if kind == "tool_use":
                arguments[event["index"]] = arguments.get(event["index"], "") + event["delta"][name]
            else:
                block[name] += event["delta"][name]
        else:
            assert event["type"] == "content_block_stop" and block, event
            if block["type"] == "tool_use":
                block["input"] = _parsed(arguments.get(event["index"]))
            block = None
        assert event["index"] == len(content) - 1
    return arguments, block is not None


def _parsed(arguments):
    """Returns a call's input. A stream has whatever the model wrote, which a whole reply wraps if it is no object."""
    with contextlib.suppress(ValueError):
        if isinstance(given := json.loads(arguments or "{}"), dict):
            return given
    return {"INVALID_JSON": arguments}


def _said(content, arguments):
    """Reads the blocks. A whole reply has no JSON text for a call, so its input is written as models write it."""
    said = Said()
    for index, block in enumerate(content):
        if block["type"] == "tool_use":
            given = block["input"]
            assert block["id"] and block["id"] not in said.call_ids and block["name"] and isinstance(given, dict)
            written = given.get("INVALID_JSON") or json.dumps(given, ensure_ascii=False)
            said.begin_call(block["id"])
            said.add_to_call(block["name"], arguments.get(index, written))
        else:
            assert block["type"] in ("thinking", "text")
            said.add_text(block["type"], block[block["type"]])
            said.sealed += [block["signature"]] if block["type"] == "thinking" else []
    return said


def _check_identity(message):
    assert (message["type"], message["role"], type(message["model"])) == ("message", "assistant", str)
    assert message["id"].startswith("msg_")


def _read_ending(result):
    message, said = result.final, result.choices[0]
    reason, usage = message["stop_reason"], message["usage"]
    assert all(said.sealed), "all thinking has a signature"
    assert all(block["text"] for block in message["content"] if block["type"] == "text"), "no text is empty"
    assert (reason == "stop_sequence") == (message["stop_sequence"] is not None)
    assert reason != ("end_turn" if said.calls else "tool_use")
    said.finish = _FINISHES[reason]
    cached, details = usage["cache_read_input_tokens"], usage["output_tokens_details"]
    prompt = usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached
    thinking, estimated = details["thinking_tokens"], details.get("thinking_tokens_estimated")
    result.usage = chat_usage(prompt, cached, usage["output_tokens"], thinking, estimated)
