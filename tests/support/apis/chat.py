"""Writes Chat requests, and reads and checks their replies."""

import json

from tests.support.apis.result import Said, data_lines

PATH = "/v1/chat/completions"


def write(body):
    return body


def is_heartbeat(event):
    return any(choice["delta"] == {} and not choice.get("finish_reason") for choice in event.get("choices", ()))


def read_whole(result, body):
    result.usage = body.get("usage")
    for choice in body.get("choices", ()):
        add_choice(result.choices.setdefault(choice["index"], Said()), choice, choice["message"])


def read_error(body):
    return body["error"]


def read_stream(result):
    *frames, done = data_lines(result)
    assert done[-1] == "data: [DONE]"
    for lines in frames:
        assert len(lines) == 1 and lines[0].startswith("data: "), lines
        result.events.append(json.loads(lines[0][6:]))
    chunks = result.events
    if "error" in chunks[-1]:
        *chunks, last = chunks
        result.error = last["error"]
    assert len({chunk["id"] for chunk in chunks}) <= 1
    for chunk in chunks:
        assert result.usage is None, "usage comes last"
        if not chunk["choices"]:
            result.usage = chunk.get("usage")
        for choice in chunk["choices"]:
            delta = choice["delta"]
            assert ("role" in delta) == (choice["index"] not in result.choices), "role comes first, and once"
            assert len(delta.keys() & {"content", "reasoning", "reasoning_content"}) <= 1
            add_choice(result.choices.setdefault(choice["index"], Said()), choice, delta)
    assert result.error or all(said.finish for said in result.choices.values())


def add_choice(said, choice, message):
    assert said.finish is None or not any(message.values()), "nothing follows the finish reason"
    said.add_text("thinking", message.get("reasoning_content") or message.get("reasoning") or "")
    said.add_text("text", message.get("content") or "")
    said.finish = choice.get("finish_reason") or said.finish
    said.ids += choice.get("token_ids") or []
    said.logprobs += [entry["token"] for entry in (choice.get("logprobs") or {}).get("content") or []]
    for call in message.get("tool_calls") or []:
        if call.get("id"):
            said.begin_call(call["id"])
        function = call["function"]
        said.add_to_call(function.get("name") or "", function.get("arguments") or "", call.get("index", -1))
