"""How a Messages request becomes the fields of a Chat request."""

import copy

import pytest

from middleware.apis.messages import MESSAGES
from middleware.errors import ApiError
from tests.core.block_support import (
    HELLO,
    PATH,
    SEAL,
    chat_image,
    chat_result,
    chat_tool,
    chat_turn,
    messages_request,
    options,
    says,
    text,
    tool_names,
)
from tests.core.support import seeded

BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=%s;"
CLAUDE_CODE = [text(BILLING % "1a"), text("Be brief.")]
REMINDER = "<system-reminder>Two files changed.</system-reminder>"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
READ, WRITE = {"name": "read", "input_schema": PATH}, {"name": "write", "input_schema": PATH}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def thinking(words, signature=""):
    return {"type": "thinking", "thinking": words, "signature": signature}


def use(call_id, name="read", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def after_a_call(*blocks):
    """Returns the Chat messages for a user's blocks that follow the call `a`."""
    return messages_request(HELLO, says("assistant", use("a")), says("user", *blocks)).messages[2:]


def test_a_whole_request_becomes_these_chat_fields():
    request = messages_request(
        HELLO,
        says("assistant", thinking("Look first."), "One moment.", use("a", path="é")),
        says("user", result("a", "Empty")),
        system="Be brief.",
        max_tokens=100,
        stop_sequences=["END"],
        temperature=0.5,
        top_k=20,
        stream=True,
        tools=[{**READ, "description": "Reads.", "strict": True, "cache_control": {"type": "ephemeral"}}],
        output_config={"format": {"type": "json_schema", "schema": PATH}},
        metadata={"user_id": "u"},
        context_management={"edits": []},
    )
    assert request.stream and request.body == {
        "model": "m",
        "messages": [
            says("system", "Be brief."),
            HELLO,
            chat_turn("One moment.", "Look first.", [("a", "read", '{"path":"é"}')]),
            chat_result("a", "Empty"),
        ],
        "max_tokens": 100,
        "stop": ["END"],
        "temperature": 0.5,
        "top_k": 20,
        "stream": True,
        "tools": [chat_tool("read", PATH, "Reads.", strict=True)],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": PATH}},
    }


def test_unknown_fields_reach_the_engine():
    unknown = {"min_p": 0.1, "chat_template_kwargs": {"style": "terse"}, "next_years_field": [1]}
    assert messages_request(**unknown).body == {"model": "m", "messages": [HELLO], **unknown}


@pytest.mark.parametrize(
    "system",
    [
        [text(BILLING % "1a"), text("One."), text("Two.")],
        [text("One."), text(BILLING % "2b"), text("Two.")],
        f"{BILLING % '3c'}\n\nOne.\n\nTwo.",
    ],
)
def test_the_billing_line_stays_out_of_the_prompt(system):
    assert messages_request(system=system).messages == [says("system", "One.\n\nTwo."), HELLO]


@pytest.mark.parametrize("system", ["", [], [text(BILLING % "1a")]])
def test_empty_instructions_make_no_message(system):
    assert messages_request(system=system).messages == [HELLO]


def test_leading_instructions_become_one_message_and_later_ones_keep_their_place():
    request = messages_request(says("system", "Two."), HELLO, says("system", text("Late.")), system="One.")
    assert request.messages == [says("system", "One.\n\nTwo."), HELLO, says("system", "Late.")]


@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_a_list_of_one_text_gives_what_a_string_gives(role):
    cached = {**text("Words"), "cache_control": {"type": "ephemeral"}}
    listed, plain = (messages_request(HELLO, says(role, content), HELLO) for content in (cached, "Words"))
    assert listed.body == plain.body


def test_results_follow_in_the_order_of_their_calls_and_before_any_text():
    asked = says("user", "Then stop.", result("b", "Second"), result("a", [text("First")]))
    assert messages_request(HELLO, says("assistant", use("a"), use("b")), asked).messages[2:] == [
        chat_result("a", "First"),
        chat_result("b", "Second"),
        says("user", "Then stop."),
    ]


@pytest.mark.parametrize(
    ("block", "content"),
    [
        (result("a", [text("See:"), IMAGE]), [text("See:"), chat_image()]),
        (result("a", "No such file", is_error=True), "Error:\n\nNo such file"),
        (result("a", "Error: no such file", is_error=True), "Error: no such file"),
        (result("a", None), ""),
        (result("a", [PDF]), "[A document was left out here, because this model cannot read its format.]"),
    ],
)
def test_a_result_keeps_what_the_model_can_read(block, content):
    assert after_a_call(block) == [chat_result("a", content)]


def test_a_reminder_beside_results_does_not_begin_a_new_turn():
    assert after_a_call(result("a", "Done"), REMINDER) == [chat_result("a", f"Done\n\n{REMINDER}")]


def test_images_and_text_documents_become_parts():
    linked = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    parts = [chat_image(), chat_image("https://example.com/a.png"), text("Notes"), text("Buy milk.")]
    assert messages_request(says("user", IMAGE, linked, document)).messages == [{"role": "user", "content": parts}]


@pytest.mark.parametrize(
    ("block", "restored"),
    [
        (thinking("", SEAL.encrypt("Sealed.")), "Sealed."),
        (thinking("Edited.", SEAL.encrypt("Sealed.")), "Sealed."),
        (thinking("Shown.", "EqQBCkYIBRgC"), "Shown."),
        (thinking("", "EqQBCkYIBRgC"), None),
        ({"type": "redacted_thinking", "data": "EqQB"}, None),
        ({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, None),
    ],
)
def test_thinking_comes_from_our_signature_or_else_from_its_text(block, restored):
    assert messages_request(HELLO, says("assistant", block, "Yes"), HELLO).messages[1] == chat_turn("Yes", restored)


def test_a_last_assistant_message_is_a_prefill_with_no_thinking_before_it():
    request = messages_request(HELLO, says("assistant", "The answer is"))
    assert request.messages == [HELLO, chat_turn("The answer is")]
    assert (request.continued, request.body["add_generation_prompt"], request.controls.on) == (True, False, False)


@pytest.mark.parametrize("content", [thinking("Cut off"), ""])
def test_a_last_assistant_message_with_no_text_is_left_out(content):
    request = messages_request(HELLO, says("assistant", content))
    assert (request.messages, request.continued) == ([HELLO], False)


def test_a_deferred_tool_is_hidden_until_a_result_refers_to_it():
    tools = [READ, {**WRITE, "defer_loading": True}, {**READ, "name": "placeholder", "defer_loading": True}]
    assert tool_names(messages_request(tools=tools)) == ["read"]
    found = says("user", result("a", [{"type": "tool_reference", "tool_name": "write"}]))
    request = messages_request(HELLO, says("assistant", use("a")), found, tools=tools)
    assert tool_names(request) == ["read", "write"]
    assert request.messages[-1] == chat_result("a", "The tool write can now be called.")


def test_a_deferred_tool_is_shown_if_it_was_called_or_is_forced_or_cannot_be_searched_for():
    tools = [{**WRITE, "defer_loading": True}]
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    for request in (
        messages_request(HELLO, says("assistant", use("a", "write")), says("user", result("a", "")), tools=tools),
        messages_request(tools=tools, tool_choice={"type": "tool", "name": "write"}),
        messages_request(tools=[search, *tools]),
    ):
        assert tool_names(request) == ["write"]


def test_system_messages_may_add_and_remove_tools():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", **tool}}

    defined = change("addition", type="tool_definition", definition={**READ, "name": "list"})
    changes = [change("removal", name="write"), change("addition", name="write"), change("removal", name="read")]
    tools = [READ, {**WRITE, "defer_loading": True}]
    request = messages_request(HELLO, says("system", defined, *changes), tools=tools)
    assert (tool_names(request), request.messages) == (["write", "list"], [HELLO])


@pytest.mark.parametrize(
    ("choice", "fields"),
    [
        (None, {}),
        ({"type": "auto"}, {"tool_choice": "auto"}),
        ({"type": "none"}, {"tool_choice": "none"}),
        ({"type": "any", "disable_parallel_tool_use": True}, {"tool_choice": "required", "parallel_tool_calls": False}),
        ({"type": "tool", "name": "read"}, {"tool_choice": {"type": "function", "function": {"name": "read"}}}),
        ({"type": "tool", "name": "web_search"}, {}),
    ],
)
def test_each_form_of_tool_choice(choice, fields):
    request = messages_request(tools=[READ, WEB_SEARCH], tool_choice=choice)
    assert request.body == {"model": "m", "messages": [HELLO], "tools": [chat_tool("read", PATH)], **fields}


def test_a_choice_among_no_tools_is_left_out():
    assert messages_request(tools=[WEB_SEARCH], tool_choice={"type": "any"}).body == messages_request().body


@pytest.mark.parametrize(
    ("fields", "on", "effort", "budget"),
    [
        ({}, None, None, None),
        ({"output_config": {"effort": "low"}}, None, "low", None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, True, "max", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False, None, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 16}}, True, None, 16),
        ({"system": CLAUDE_CODE, "output_config": {"effort": "high"}}, False, None, None),
        ({"system": CLAUDE_CODE, "thinking": {"type": "adaptive"}}, True, None, None),
    ],
)
def test_only_thinking_is_a_switch_and_claude_code_turns_it_off_by_leaving_it_out(fields, on, effort, budget):
    request = messages_request(**fields)
    assert (request.controls.on, request.controls.effort, request.controls.budget) == (on, effort, budget)
    assert not request.body.keys() & {"thinking", "output_config"}


def test_omitted_thinking_is_hidden_by_the_encoder_alone():
    request = messages_request(thinking={"type": "adaptive", "display": "omitted"})
    assert (request.hide_thinking, request.controls.hide, request.view.hide_thinking) == (True, False, False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [says("robot", "Hi")]}, "messages[0].role"),
        ({"messages": [HELLO, says("user", "Read:", PDF)]}, "messages[1].content[1].source.type"),
        ({"messages": [says("user", {"type": "text", "text": 5})]}, "messages[0].content[0].text"),
        ({"messages": [says("assistant", IMAGE)]}, "messages[0].content[0].type"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"tools": [READ, {"input_schema": PATH}]}, "tools[1].name"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "write"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_very_field(fields, param):
    with pytest.raises(ApiError) as refused:
        MESSAGES.decode({"messages": [HELLO], **fields}, options())
    assert (refused.value.status, refused.value.param) == (400, param)


def test_a_growing_conversation_gives_a_growing_list_of_messages():
    for rng in seeded(40):
        history, before = [HELLO], []
        for turn in range(6):
            system = [text(BILLING % turn), text("Be brief.")]
            kept = copy.deepcopy(history)
            messages = messages_request(*history, system=system).messages
            assert history == kept, "the body is not changed"
            assert messages[: len(before)] == before and len(messages) > len(before)
            before, calls = messages, [f"{turn}-{number}" for number in range(rng.randint(0, 3))]
            history.append(says("assistant", thinking("", SEAL.encrypt(f"Turn {turn}.")), "So.", *map(use, calls)))
            results = [result(call, rng.choice(["Done", [IMAGE]])) for call in rng.sample(calls, len(calls))]
            history.append(says("user", *results, *rng.sample(["Go on.", REMINDER], rng.randint(not calls, 2))))
            history += [says("system", "Mind the time.")] * rng.randint(0, 1)


@pytest.mark.parametrize(
    ("headers", "user_id", "found"),
    [
        ({"X-Claude-Code-Session-Id": "new"}, '{"session_id": "old"}', ["new", "old"]),
        ({}, '{"session_id": "old"}', ["old"]),
        *(({}, other, []) for other in ("alice", "[1]", "7", "{}", None, 7)),
    ],
)
def test_claude_codes_session_id_is_found(headers, user_id, found):
    assert list(filter(None, MESSAGES.conversation_ids(headers, {"metadata": {"user_id": user_id}}))) == found
