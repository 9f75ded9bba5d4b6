"""How a Responses request becomes the fields of a Chat request."""

import copy

import pytest

from middleware.apis.responses import RESPONSES
from middleware.errors import ApiError
from tests.core.block_support import (
    HELLO,
    NAME,
    PATH,
    PICTURE,
    SEAL,
    chat_image,
    chat_result,
    chat_tool,
    chat_turn,
    options,
    responses_request,
    says,
    text,
    tool_names,
)
from tests.core.support import seeded

IMAGE = {"type": "input_image", "image_url": PICTURE, "detail": "auto"}
READ = {"type": "function", "name": "read", "parameters": PATH}
AGENTS = {"type": "namespace", "name": "agents", "tools": [{"type": "function", "name": "spawn"}]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
WEB_SEARCH = {"type": "web_search"}


def reasoning(summary=None, **fields):
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": summary}] if summary else [], **fields}


def call(call_id, name="read", arguments="{}", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **fields}


def output(call_id, content):
    return {"type": "function_call_output", "call_id": call_id, "output": content}


def forced(name):
    return {"type": "function", "function": {"name": name}}


def test_a_whole_request_becomes_these_chat_fields():
    request = responses_request(
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}], "unknown": 1},
        reasoning("Look first."),
        says("assistant", {"type": "output_text", "text": "One moment.", "annotations": []}),
        call("a", arguments='{"path": "é"}'),
        output("a", "Empty"),
        instructions="Be brief.",
        max_output_tokens=100,
        temperature=0.5,
        stream=True,
        tools=[{**READ, "description": "Reads.", "strict": True}, WEB_SEARCH],
        tool_choice="auto",
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", "name": "place", "schema": PATH, "strict": True}, "verbosity": "low"},
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content", "message.output_text.logprobs"],
        top_logprobs=2,
        store=False,
        prompt_cache_key="k",
        client_metadata={"a": "b"},
        stream_options={"include_obfuscation": False},
    )
    assert (request.stream, request.controls.on, request.controls.effort) == (True, True, "low")
    assert request.body == {
        "model": "m",
        "messages": [
            says("system", "Be brief."),
            HELLO,
            chat_turn("One moment.", "Look first.", [("a", "read", '{"path": "é"}')]),
            chat_result("a", "Empty"),
        ],
        "max_tokens": 100,
        "temperature": 0.5,
        "stream": True,
        "tools": [chat_tool("read", PATH, "Reads.", strict=True)],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "logprobs": True,
        "top_logprobs": 2,
        "response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": PATH, "strict": True}},
    }


def test_a_string_is_a_question_and_unknown_fields_reach_the_engine():
    unknown = {"min_p": 0.1, "chat_template_kwargs": {"style": "terse"}, "next_years_field": [1]}
    assert responses_request(input="Hi", **unknown).body == {"model": "m", "messages": [HELLO], **unknown}


def test_leading_instructions_become_one_message_and_later_ones_keep_their_place():
    leading = says("developer", "Two."), says("developer", text("Three.")), says("system", "Four.")
    request = responses_request(*leading, HELLO, says("developer", "Late."), instructions="One.")
    assert request.messages == [says("system", "One.\n\nTwo.\n\nThree.\n\nFour."), HELLO, says("developer", "Late.")]


@pytest.mark.parametrize("role", ["user", "developer", "assistant"])
def test_a_list_of_one_text_gives_what_a_string_gives(role):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": "Words"}
    listed, plain = (responses_request(HELLO, says(role, content), HELLO) for content in (part, "Words"))
    assert listed.body == plain.body


def test_results_follow_in_the_order_of_their_calls_and_before_anything_that_came_between():
    items = call("a"), call("b"), output("b", [text("See:"), IMAGE]), says("user", "Wait."), output("a", "First")
    assert responses_request(HELLO, *items).messages[1:] == [
        chat_turn(calls=[("a", "read", "{}"), ("b", "read", "{}")]),
        chat_result("a", "First"),
        chat_result("b", [text("See:"), chat_image()]),
        says("user", "Wait."),
    ]


@pytest.mark.parametrize(
    ("given", "sent"), [('{"path": ', '{"INVALID_JSON":"{\\"path\\": "}'), ("[]", '{"INVALID_JSON":"[]"}'), (" ", "{}")]
)
def test_arguments_that_are_no_json_object_become_one(given, sent):
    request = responses_request(HELLO, call("a", arguments=given), output("a", "Bad arguments"))
    assert request.messages[1] == chat_turn(calls=[("a", "read", sent)])


@pytest.mark.parametrize(
    ("item", "restored"),
    [
        (reasoning(encrypted_content=SEAL.encrypt("Sealed.")), "Sealed."),
        (reasoning("Summary.", encrypted_content=SEAL.encrypt("Sealed.")), "Sealed."),
        (reasoning("Summary.", content=[{"type": "reasoning_text", "text": "Raw."}]), "Raw."),
        (reasoning("Summary.", content=None, encrypted_content="gAAAAABo"), "Summary."),
        (reasoning(encrypted_content="gAAAAABo"), None),
        ({"type": "web_search_call", "id": "ws_1", "status": "completed"}, None),
        ({"type": "compaction", "encrypted_content": "gAAAAABo"}, None),
    ],
)
def test_thinking_comes_from_our_seal_or_else_from_its_text(item, restored):
    assert responses_request(HELLO, item, says("assistant", "Yes"), HELLO).messages[1] == chat_turn("Yes", restored)


@pytest.mark.parametrize("status", [None, "completed", "incomplete"])
def test_a_lone_reasoning_item_at_the_end_is_no_prefill(status):
    request = responses_request(HELLO, reasoning("Cut off", status=status))
    assert (request.messages, request.continued) == ([HELLO], False)


@pytest.mark.parametrize(("status", "continued"), [(None, False), ("completed", False), ("incomplete", True)])
def test_a_last_assistant_message_is_a_prefill_only_if_it_is_unfinished(status, continued):
    request = responses_request(HELLO, {**says("assistant", "The answer"), "status": status})
    assert (request.messages, request.continued) == ([HELLO, chat_turn("The answer")], continued)


def test_namespace_and_custom_tools_become_functions_and_so_do_their_calls():
    request = responses_request(
        HELLO,
        call("a", "spawn", namespace="agents"),
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": '*** "Begin"\n'},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched"},
        output("a", "Spawned"),
        tools=[AGENTS, PATCH, {"type": "tool_search"}],
    )
    one_string = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    advice = "Put the tool's whole text in the argument `input`. It must follow this lark grammar:\nstart: X"
    assert request.body["tools"] == [chat_tool("agents__spawn"), chat_tool("patch", one_string, advice)]
    assert request.messages[1:] == [
        chat_turn(calls=[("a", "agents__spawn", "{}"), ("b", "patch", '{"input":"*** \\"Begin\\"\\n"}')]),
        chat_result("a", "Spawned"),
        chat_result("b", "Patched"),
    ]


def test_tools_may_come_in_an_input_item():
    more = {"type": "additional_tools", "role": "developer", "tools": [AGENTS, READ, WEB_SEARCH]}
    request = responses_request(more, says("developer", "Be brief."), HELLO, tools=[READ])
    assert (tool_names(request), request.messages) == (["read", "agents__spawn"], [says("system", "Be brief."), HELLO])


@pytest.mark.parametrize(
    ("choice", "sent", "names"),
    [
        *((word, word, None) for word in (None, "auto", "none", "required")),
        ({"type": "function", "name": "read"}, forced("read"), None),
        ({"type": "function", "name": "spawn", "namespace": "agents"}, forced("agents__spawn"), None),
        ({"type": "custom", "name": "patch"}, forced("patch"), None),
        (WEB_SEARCH, None, None),
        ({"type": "allowed_tools", "mode": "required", "tools": [READ, WEB_SEARCH]}, "required", ["read"]),
        ({"type": "allowed_tools", "tools": [AGENTS]}, "auto", ["agents__spawn"]),
    ],
)
def test_each_form_of_tool_choice(choice, sent, names):
    request = responses_request(tools=[READ, AGENTS, PATCH, WEB_SEARCH], tool_choice=choice)
    assert request.body.get("tool_choice") == sent
    assert tool_names(request) == (names or ["read", "agents__spawn", "patch"])


def test_a_choice_among_no_tools_is_left_out():
    request = responses_request(tools=[], tool_choice="auto", parallel_tool_calls=True)
    assert request.body == {"model": "m", "messages": [HELLO]}


def test_an_earlier_response_gives_its_items_but_not_its_instructions():
    history = {"history": [HELLO, reasoning("Look."), call("a")]}
    assert responses_request(output("a", "Done"), given=history, instructions="New.").messages == [
        says("system", "New."),
        HELLO,
        chat_turn("", "Look.", [("a", "read", "{}")]),
        chat_result("a", "Done"),
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": None, "instructions": "Be brief."}, "input"),
        ({"input": [reasoning("Alone")]}, "input"),
        ({"input": [HELLO, {"type": "poem"}]}, "input[1].type"),
        ({"input": [says("robot", "Hi")]}, "input[0].role"),
        ({"input": [says("user", "See:", {"type": "input_image", "file_id": "f"})]}, "input[0].content[1].image_url"),
        ({"input": [says("user", {"type": "input_file", "file_id": "f"})]}, "input[0].content[0].type"),
        ({"input": [HELLO, call("a", name=None)]}, "input[1].name"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tools": [{**AGENTS, "tools": [{"type": "function"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [READ], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "write"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"background": True, "store": False}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_very_field(fields, param):
    with pytest.raises(ApiError) as refused:
        RESPONSES.decode({"input": "Hi", **fields}, options())
    assert (refused.value.status, refused.value.param) == (400, param)


def test_a_growing_conversation_gives_a_growing_list_of_messages():
    for rng in seeded(40):
        items, before = [says("developer", "One."), says("developer", "Two."), HELLO], []
        for turn in range(6):
            kept = copy.deepcopy(items)
            messages = responses_request(*items).messages
            assert items == kept, "the body is not changed"
            assert messages[: len(before)] == before and len(messages) > len(before)
            before, calls = messages, [f"{turn}-{number}" for number in range(rng.randint(0, 3))]
            items += [reasoning(encrypted_content=SEAL.encrypt(f"Turn {turn}."))] * rng.randint(0, 1)
            items += [says("assistant", "So.")] * rng.randint(not calls, 1) + list(map(call, calls))
            items += [output(each, rng.choice(["Done", [IMAGE]])) for each in rng.sample(calls, len(calls))]
            items += rng.sample([says("user", "Go on."), says("developer", "Hurry.")], rng.randint(not calls, 2))


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tools": [READ, WEB_SEARCH]}, None),
        ({"previous_response_id": f"resp_tp{NAME}"}, None),
        ({"conversation": None, "prompt": None, "tools": 5}, None),
        ({"tools": [WEB_SEARCH]}, "tools"),
        ({"tools": [READ, {"type": "mcp", "server_label": "browser"}]}, "tools"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools"),
        ({"previous_response_id": f"resp_{NAME}"}, "previous_response_id"),
        ({"input": [HELLO, chat_turn(calls=[("a", "read", "{}")]), chat_result("a", "Done")]}, "input"),
        ({"previous_input_messages": [{}]}, "previous_input_messages"),
    ],
)
def test_what_only_the_engine_can_do_is_recognised(fields, field):
    assert RESPONSES.engine_only({"input": "Hi", **fields}) == field
