"""Writes Responses requests, and reads and checks their replies."""

import copy
import json

from tests.support.apis.result import Said, chat_usage, data_lines, named_event

PATH = "/v1/responses"
LAST_LINES = ("data: [DONE]",)  # the last event of a stream begins with one of these

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
# Each family of events adds a part to one list of an item.
_PARTS = {"response.content_part": "content", "response.reasoning_summary_part": "summary"}
# Each family of events writes the text of one type of part, which is in that list.
_TEXTS = {
    "response.output_text": ("output_text", "content"),
    "response.reasoning_text": ("reasoning_text", "content"),
    "response.reasoning_summary_text": ("summary_text", "summary"),
}
# Each family of events writes one field of one type of call.
_CALLS = {
    "response.function_call_arguments": ("function_call", "arguments"),
    "response.custom_tool_call_input": ("custom_tool_call", "input"),
}
_CHANGING = ("status", "output", "usage", "error", "incomplete_details", "completed_at")


def write(chat):
    body = {name: value for name, value in chat.items() if name != "stream_options"}
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    if body.pop("continue_final_message", None):
        body.pop("add_generation_prompt", None)
        body["input"][-1]["status"] = "incomplete"
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if given := body.pop("response_format", None):
        if given["type"] in ("text", "json_object", "json_schema"):
            body["text"] = {"format": {"type": given["type"], **given.get("json_schema", {})}}
        else:
            body["response_format"] = given
    if body.get("tools"):
        body["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", "name": choice["function"]["name"]}
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    if "reasoning" not in body:
        if "reasoning_effort" in body:
            body["reasoning"] = {"effort": body.pop("reasoning_effort")}
        elif body.get("enable_thinking") is False and "thinking_budget" not in body:
            del body["enable_thinking"]
            body["reasoning"] = {"effort": "none"}
    return body


def _items(message):
    role, content = message["role"], message.get("content")
    if role == "tool":
        call_id = message.get("tool_call_id", "unknown")
        yield {"type": "function_call_output", "call_id": call_id, "output": _parts(content, "input_text")}
        return
    if thinking := message.get("reasoning_content") or message.get("reasoning"):
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thinking}]}
    if content or not message.get("tool_calls"):
        parts = _parts(content or "", "output_text" if role == "assistant" else "input_text")
        yield {"type": "message", "role": role, "content": parts}
    for call in message.get("tool_calls") or []:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        yield {"type": "function_call", "call_id": call["id"], "name": name, "arguments": text}


def _parts(content, text_type):
    def native(part):
        if part["type"] == "image_url":
            return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
        return {**part, "type": text_type} if part["type"] == "text" else part

    return [native(part) for part in content] if isinstance(content, list) else content


def is_heartbeat(event):
    return event["type"] == "response.in_progress" and event["sequence_number"] > 1


def read_error(body):
    error = body["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error["message"] and isinstance(error["type"], str) and isinstance(error["code"], str)
    return error


def read_whole(result, response):
    _check_identity(response)
    result.final, result.choices[0] = response, _said(response["output"])
    if response["status"] in ("queued", "in_progress", "cancelled"):
        assert response["background"]
    else:
        _read_ending(result)


def read_stream(result):
    *frames, done = data_lines(result)
    assert done == ["data: [DONE]"]
    result.events = [named_event(lines) for lines in frames]
    *events, last = result.events
    if last["type"] == "error":  # the proxy that had the response is gone, and the next number with it
        result.error, numbered = read_error(last), events
    else:
        numbered = result.events
        assert last["type"] in _ENDINGS and last["type"] == f"response.{last['response']['status']}"
        result.final = last["response"]
    assert [event["sequence_number"] for event in numbered] == list(range(len(numbered)))
    if last["type"] == "response.failed":
        assert events[-1]["type"] == "error"
        result.error = read_error(events.pop())
        assert result.final["error"]["code"] and result.final["error"]["message"] == result.error["message"]
    if result.error and not events:
        return
    _check_snapshots(result.events)
    output = _Output()
    for event in events[1:]:
        output.take(event)
    result.choices[0] = _said(output.items)
    if result.error:
        assert not result.final or _said(result.final["output"]) == result.choices[0]
    else:
        assert output.item is None, "every item is done"
        assert result.final["output"] == output.items
        _read_ending(result)


def _check_snapshots(events):
    """Checks that every event which carries the response has the same one."""
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    first, *later = [event["response"] for event in events if "response" in event]
    _check_identity(first)
    assert first["status"] in ("queued", "in_progress") and (first["output"], first["usage"]) == ([], None)
    blanks = dict.fromkeys((*_CHANGING, "thinking_report"))
    assert all(response | blanks == first | blanks for response in later)


class _Output:
    """Builds the items from their events as an SDK does, and compares each `done` event with what it has built."""

    def __init__(self):
        self.items = []
        self.item = self.part = None  # those that are open
        self.text_done = False

    def take(self, event):
        family, _, step = event["type"].rpartition(".")
        if event["type"] == "response.in_progress":
            return
        if family == "response.output_item":
            self._take_item(step, event["item"])
        else:
            assert self.item and event["item_id"] == self.item["id"], event
            if family in _PARTS:
                self._take_part(step, event, _PARTS[family])
            elif family in _TEXTS:
                kind, place = _TEXTS[family]
                assert self.part and self.part["type"] == kind
                assert event[f"{place}_index"] == len(self.item[place]) - 1
                self._take_text(step, event, self.part, "text")
            else:
                kind, name = _CALLS[family]
                assert self.item["type"] == kind
                self._take_text(step, event, self.item, name)
        assert event["output_index"] == len(self.items) - 1

    def _take_item(self, step, item):
        if step == "added":
            assert self.item is None, "one item is open at a time"
            assert item["status"] == "in_progress"
            assert not any(item.get(name) for name in ("content", "summary", "arguments", "input")), "it starts empty"
            self.item, self.text_done = copy.deepcopy(item), False
            self.items.append(self.item)
            return
        assert step == "done" and self.item and self.part is None
        assert self.text_done or item["type"] == "reasoning"
        self.item.update({name: item[name] for name in ("status", "encrypted_content") if name in item})
        assert item == self.item
        self.item = None

    def _take_part(self, step, event, place):
        if step == "added":
            assert self.part is None and event["part"]["text"] == ""
            self.part, self.text_done = copy.deepcopy(event["part"]), False
            self.item[place].append(self.part)
        else:
            assert step == "done" and self.text_done and event["part"] == self.part
            self.part = None
        assert event[f"{place}_index"] == len(self.item[place]) - 1

    def _take_text(self, step, event, holder, name):
        assert not self.text_done, "nothing follows the whole text"
        if step == "delta":
            holder[name] += event["delta"]
            if holder["type"] == "output_text":
                holder["logprobs"] += event["logprobs"]
        else:
            assert step == "done" and event[name] == holder[name]
            assert event.get("logprobs") == holder.get("logprobs")
            self.text_done = True


def _said(items):
    said = Said()
    assert len({item["id"] for item in items}) == len(items)
    for item in items:
        if item["type"] == "reasoning":
            assert not (item["summary"] and item.get("content")), "the thinking is shown once"
            said.add_text("thinking", "".join(part["text"] for part in item["summary"] or item.get("content", ())))
            said.sealed += [item["encrypted_content"]] if item.get("encrypted_content") else []
        elif item["type"] == "message":
            assert item["role"] == "assistant"
            for part in item["content"]:
                assert (part["type"], part["annotations"]) == ("output_text", [])
                said.add_text("text", part["text"])
                said.logprobs += [entry["token"] for entry in part["logprobs"]]
        else:
            assert item["call_id"] and item["call_id"] not in said.call_ids and item["name"]
            said.begin_call(item["call_id"])
            said.add_to_call(item["name"], item[dict(_CALLS.values())[item["type"]]])
    return said


def _check_identity(response):
    assert (response["object"], type(response["model"]), type(response["created_at"])) == ("response", str, int)
    assert response["id"].startswith("resp_")


def _read_ending(result):
    response, said = result.final, result.choices[0]
    statuses = [item["status"] for item in response["output"]]
    assert response["error"] is None
    if response["status"] == "incomplete":
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert set(statuses[:-1]) <= {"completed"} and "in_progress" not in statuses
        said.finish = "length"
    else:
        assert (response["status"], response["incomplete_details"]) == ("completed", None)
        assert set(statuses) <= {"completed"} and response["completed_at"] >= response["created_at"]
        said.finish = "tool_calls" if said.calls else "stop"
    usage = response["usage"]
    prompt, completion, details = usage["input_tokens"], usage["output_tokens"], usage["output_tokens_details"]
    assert usage["total_tokens"] == prompt + completion
    cached, estimated = usage["input_tokens_details"]["cached_tokens"], details.get("reasoning_tokens_estimated")
    result.usage = chat_usage(prompt, cached, completion, details["reasoning_tokens"], estimated)
