"""Responses and Messages requests that are loose or malformed: what an engine takes is taken, and the rest is named."""

import copy
import re

import orjson
import pytest

from middleware.apis.messages import MESSAGES
from middleware.apis.responses import RESPONSES
from middleware.apis.responses.history import is_reference, listed
from middleware.errors import ApiError
from middleware.events import Ended, Started, Usage
from tests.core.block_support import (
    HELLO,
    NAME,
    PATH,
    PICTURE,
    SEAL,
    Writer,
    chat_image,
    chat_result,
    chat_tool,
    chat_turn,
    messages_request,
    options,
    responses_request,
    says,
    text,
    tool_names,
)
from tests.core.support import seeded

SHARED = {"model": "m", "stream": True, "temperature": 0.5, "metadata": {"user_id": '{"session_id": "s"}'}}
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x"}}
CALL = {"type": "function_call", "call_id": "a", "name": "read", "namespace": "files", "arguments": "{}"}
READ = {"type": "function", "name": "read", "description": "Reads.", "parameters": PATH, "strict": True}
BLOCKS = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "image", "source": {"type": "url", "url": PICTURE}},
    {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
    {"type": "document", "source": {"type": "content", "content": [text("C")]}},
    {"type": "search_result", "title": "D", "content": [text("E")]},
    {"type": "tool_reference", "tool_name": "read"},
]
# Between them, these two have every kind of field that the decoders read.
FULL = {
    MESSAGES.name: {
        **SHARED,
        "system": [text("x-anthropic-billing-header: a\nBe brief.")],
        "messages": [
            says("user", *BLOCKS),
            says("assistant", {"type": "thinking", "thinking": "Hm", "signature": SEAL.encrypt("Hm")}, "So.", USE),
            says("user", {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("No")]}, "Go"),
            says("system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "read"}}, "Late."),
        ],
        "max_tokens": 10,
        "stop_sequences": ["END"],
        "tools": [{"name": "read", "description": "Reads.", "input_schema": PATH, "defer_loading": True}],
        "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": PATH}},
    },
    RESPONSES.name: {
        **SHARED,
        "instructions": "Be brief.",
        "input": [
            {"type": "additional_tools", "tools": [READ]},
            says("user", {"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": PICTURE}),
            {"type": "reasoning", "id": "r", "summary": [text("Hm")], "encrypted_content": SEAL.encrypt("Hm")},
            {**says("assistant", {"type": "refusal", "refusal": "No"}), "type": "message", "status": "completed"},
            CALL,
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "x"},
            {"type": "function_call_output", "call_id": "a", "output": [text("Done")]},
        ],
        "tools": [
            READ,
            {"type": "namespace", "name": "files", "tools": [READ]},
            {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: X"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": PATH, "strict": True}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["message.output_text.logprobs"],
        "max_output_tokens": 10,
        "top_logprobs": 1,
        "parallel_tool_calls": True,
        "truncation": "auto",
        "store": True,
        "background": False,
        "prompt_cache_key": "k",
        "previous_response_id": None,
    },
}
ODD = [None, True, 0, -1, 1.5, 2**63, "", "x", "9" * 30, "nan", [], [None], ["x"], [[]], [{}], {}, {"type": []}]
ODD += ["text", "function", "assistant", "tool_result", "namespace", {"type": "text"}]


def places(value, path=()):
    """Yields the path of each value inside a body."""
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(member, dict | list) and member != PATH:
            yield from places(member, (*path, key))


def with_value(value, path, new):
    """Returns a copy of a body with another value at a path."""
    if not path:
        return new
    changed = copy.copy(value)
    changed[path[0]] = with_value(value[path[0]], path[1:], new)
    return changed


def refusal(api, body):
    """Takes a body through all that reads it, and returns the error if there is one."""
    before = orjson.dumps(body)
    api.engine_only(body)
    api.conversation_ids({}, body)
    try:
        request = api.decode(body, options())
    except ApiError as error:
        return error
    writer = Writer()
    events = [Started(1, True), *writer.think("Hm"), *writer.call(0, "read", "{}"), *writer.end(), Ended(Usage())]
    assert api.encoder(request, "id").encode(events) and orjson.dumps(request.body)
    if api is RESPONSES and not any(map(is_reference, request.items)):
        assert len(listed(request.items, NAME)) == len(request.items)
    assert orjson.dumps(body) == before
    return None


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES], ids=lambda api: api.name)
def test_an_odd_value_anywhere_is_taken_or_gets_a_400_that_names_its_field(api):
    full, rng = FULL[api.name], next(seeded(1))
    assert refusal(api, full) is None
    for path in places(full):
        for value in (None, *rng.sample(ODD, 6)):
            if not (error := refusal(api, with_value(full, path, value))):
                continue
            assert error.status == 400 and f"`{error.param}`" in error.message, (path, value)
            named = tuple(int(key) if key.isdigit() else key for key in re.findall(r"\w+", error.param))
            # A changed `type` or `role` makes other members wrong, and a lost tool makes the choice of it wrong.
            shared = min(len(named), len(path) - (path[-1] in ("type", "role")))
            assert named[:shared] == path[:shared] or named == ("tool_choice",), (path, value, error.param)


@pytest.mark.parametrize("api", [MESSAGES, RESPONSES], ids=lambda api: api.name)
def test_a_null_counts_as_a_missing_field(api):
    least = {"messages": [HELLO]} if api is MESSAGES else {"input": "Hi"}
    body = api.decode({**dict.fromkeys(FULL[api.name]), **least}, options()).body
    assert {name: value for name, value in body.items() if value is not None} == {"messages": [HELLO]}


def test_numbers_and_switches_may_be_strings():
    messages = messages_request(max_tokens="10", stream="true", thinking={"type": "enabled", "budget_tokens": "5"})
    assert (messages.max_tokens, messages.stream, messages.controls.budget) == (10, True, 5)
    responses = responses_request(max_output_tokens=10.0, stream=1, store="false", temperature="0.5")
    assert (responses.max_tokens, responses.stream, responses.store) == (10, True, False)
    assert responses.response["temperature"] == 0.5


def test_the_loose_blocks_that_the_engines_take_are_taken():
    found = [{"type": "tool_reference", "name": "read"}, {"type": "resource_link", "uri": "file:///a"}]
    request = messages_request(
        says("user", {"type": "text", "text": None}, {"type": "image", "source": {"data": "AAAA"}}),
        says("assistant", {"type": "thinking", "thinking": None, "signature": None}, {**USE, "input": None}),
        says("user", {"type": "tool_result", "id": "a", "content": found, "is_error": None}),
        tools=[{"type": None, "name": "read", "description": None, "input_schema": {"properties": {}}}],
        output_config={"effort": None, "format": {"schema": PATH}},
    )
    note = "[A block was left out here, because this model cannot read its format.]"
    assert request.messages == [
        says("user", chat_image("data:image/jpeg;base64,AAAA")),
        chat_turn(calls=[("a", "read", "{}")]),
        chat_result("a", f"The tool read can now be called.\n\n{note}"),
    ]
    assert request.body["tools"] == [chat_tool("read")] and request.constrained


def test_the_loose_items_that_the_engines_take_are_taken():
    nested = {"type": "input_image", "image_url": {"url": PICTURE}}
    flat = {"type": "image_url", "image_url": PICTURE, "detail": "low"}
    found = [{"text": "Saved."}, {"type": "input_file", "file_data": "AAAA"}]
    request = responses_request(
        says("user", {"type": "input_text"}, nested, flat),
        {"type": "function_call", "id": "a", "name": "read", "arguments": {"path": "x"}},
        {"type": "function_call_output", "call_id": "a", "output": found},
    )
    assert request.messages == [
        says("user", chat_image(), {"type": "image_url", "image_url": {"url": PICTURE, "detail": "low"}}),
        chat_turn(calls=[("a", "read", '{"path":"x"}')]),
        chat_result("a", "Saved.\n\n[A file was left out here, because this model cannot read its format.]"),
    ]


def test_a_client_searches_for_tools():
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": PATH}
    request, writer = responses_request(tools=[search]), Writer()
    assert request.body["tools"] == [chat_tool("tool_search", PATH, "Finds tools.")]
    events = [Started(1, True), *writer.call(0, "tool_search", '{"path":"x"}', "a"), *writer.end(), Ended(Usage())]
    (call,) = orjson.loads(RESPONSES.encoder(request, "id").encode(events))["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"path": "x"})

    found = {"type": "tool_search_output", "call_id": "a", "tools": [READ]}
    request = responses_request(HELLO, call, found, tools=[search])
    result = chat_result("a", "These tools can now be called: read.")
    assert request.messages == [HELLO, chat_turn(calls=[("a", "tool_search", '{"path":"x"}')]), result]
    assert tool_names(request) == ["tool_search", "read"]

    request = responses_request({**call, "execution": "server"}, {**found, "execution": "server"}, HELLO)
    assert (request.messages, tool_names(request)) == ([HELLO], ["read"])


def test_thinking_only_between_tools_is_off():
    assert messages_request(thinking={"type": "between_tools"}, output_config={"effort": "low"}).controls.on is False


def test_a_system_message_may_last_only_until_the_next_user_message():
    note, said = says("system", "Hurry."), says("assistant", "Yes.")
    brief = {**note, "clear_at": "next_user_message"}
    assert messages_request(HELLO, brief, said, HELLO, brief).messages == [HELLO, said, HELLO, note]


def test_instructions_are_enough_and_a_choice_of_tool_may_have_its_shape_from_chat():
    choice = {"type": "function", "function": {"name": "read"}}
    request = responses_request(input=[], instructions="Greet.", tools=[READ], tool_choice=choice)
    assert (request.messages, request.body["tool_choice"]) == ([says("system", "Greet.")], choice)
