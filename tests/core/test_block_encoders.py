"""What the encoders of the Responses and Messages APIs write."""

import pytest

from middleware.apis import APIS
from middleware.apis.base import GAP
from middleware.errors import ApiError, ContextFull
from middleware.events import Ended, Failed, FinishReason, PartDelta, Started, StepEnd, Usage
from tests.core.block_support import NAME, SEAL, Writer, messages_request, responses_request
from tests.support.harness import read_reply

REQUESTS = {"responses": responses_request, "messages": messages_request}
HIDDEN = {"responses": {"include_reasoning": False}, "messages": {"thinking": {"display": "omitted"}}}
USAGE = Usage(prompt_tokens=10, completion_tokens=7, reasoning_tokens=3, cached_tokens=4)
BEGIN, END = [Started(0, True)], [Ended(USAGE)]
BEAT = "a heartbeat"
LOST = ApiError(502, "engine_lost", "The engine is gone.")

both_apis = pytest.mark.parametrize("api", REQUESTS)
both_modes = pytest.mark.parametrize("stream", [True, False])


def encoder_for(api, stream=True, **fields):
    return APIS[api].encoder(REQUESTS[api](stream=stream, **fields), "id")


def read(api, data, stream=True):
    return read_reply(200, {"Content-Type": "text/event-stream" if stream else "application/json"}, data.decode(), api)


def reply(api, steps, stream=True, **fields):
    """Encodes some steps, each of which is a list of events or `BEAT`, and checks the reply against its contract."""
    encoder = encoder_for(api, stream, **fields)
    return read(api, b"".join(encoder.heartbeat(0) if each is BEAT else encoder.encode(each) for each in steps), stream)


def usual_steps():
    writer = Writer()
    written = [writer.think("Secret "), writer.think("plan."), writer.say("So."), writer.call(0, "read", '{"a"', "c1")]
    return [BEGIN, *written, writer.call(0, "", ": 1}"), writer.end(), END]


def kinds(result):
    """Returns the type of each event, or of its delta if that has one."""
    typed = (event["delta"] if event["type"] == "content_block_delta" else event for event in result.events)
    return [each["type"] for each in typed]


@both_modes
def test_a_message_has_these_fields(stream):
    assert reply("messages", usual_steps(), stream).final == {
        "id": f"msg_{NAME}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [
            {"type": "thinking", "thinking": "Secret plan.", "signature": SEAL.encrypt("Secret plan.")},
            {"type": "text", "text": "So."},
            {"type": "tool_use", "id": "c1", "name": "read", "input": {"a": 1}},
        ],
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 6,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 4,
            "output_tokens": 7,
            "output_tokens_details": {"thinking_tokens": 3},
        },
    }


@both_modes
def test_a_response_has_these_items_and_counts(stream):
    response = reply("responses", usual_steps(), stream).final
    assert [item.pop("id") for item in response["output"]] == [f"rs_tp{NAME}_0", f"msg_tp{NAME}_1", f"fc_tp{NAME}_2"]
    said = {"type": "output_text", "text": "So.", "annotations": [], "logprobs": []}
    assert response["output"] == [
        {"type": "reasoning", "status": "completed", "summary": [{"type": "summary_text", "text": "Secret plan."}]},
        {"type": "message", "status": "completed", "role": "assistant", "content": [said]},
        {"type": "function_call", "status": "completed", "call_id": "c1", "name": "read", "arguments": '{"a": 1}'},
    ]
    assert response["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": 17,
    }


@pytest.mark.parametrize(
    ("fields", "place", "sealed"),
    [
        ({"include": ["reasoning.encrypted_content"]}, "summary", True),
        ({"store": False}, "summary", True),
        ({"given": {"may_store": False}}, "summary", True),
        ({"given": {"raw_thinking": True}}, "content", False),
        ({"given": {"raw_thinking": True}, "reasoning": {"summary": "auto"}}, "summary", False),
    ],
)
def test_a_response_shows_its_thinking_where_the_client_looks_and_seals_it_if_needed(fields, place, sealed):
    result = reply("responses", usual_steps(), **fields)
    assert result.final["output"][0][place][0]["text"] == "Secret plan."
    assert list(map(SEAL.decrypt, result.sealed)) == ["Secret plan."] * sealed


@both_apis
@both_modes
def test_hidden_thinking_is_only_sealed(api, stream):
    result = reply(api, usual_steps(), stream, **HIDDEN[api])
    assert "Secret" not in result.raw and result.split == ("", "So.")
    assert (list(map(SEAL.decrypt, result.sealed)), result.reasoning_tokens) == (["Secret plan."], 3)


@both_apis
@pytest.mark.parametrize("hidden", [True, False])
def test_heartbeats_between_any_steps_change_nothing(api, hidden):
    fields = HIDDEN[api] if hidden else {}
    beating = reply(api, [each for step in usual_steps() for each in (BEAT, step)], **fields)
    assert beating.choices == reply(api, usual_steps(), **fields).choices


def test_heartbeats_are_events_that_reset_each_agents_idle_timer():
    steps = [BEAT, BEGIN, Writer().think("Hm"), BEAT, [Failed(LOST)]]
    messages, responses = (reply(api, steps, **HIDDEN[api]) for api in ("messages", "responses"))
    assert kinds(messages) == ["message_start", "ping", "content_block_start", "thinking_delta", "error"]
    assert kinds(responses)[-4:-2] == ["response.output_item.added", "response.in_progress"]


@both_apis
@both_modes
def test_calls_without_ids_or_arguments_get_them(api, stream):
    writer = Writer()
    result = reply(api, [BEGIN, writer.call(0, "list"), writer.call(1, "list"), writer.end(), END], stream)
    assert (result.calls, result.finish) == ([["list", "{}"], ["list", "{}"]], "tool_calls")


@both_modes
def test_calls_go_back_to_the_client_as_the_kind_of_tool_that_it_defined(stream):
    tools = [{"type": "namespace", "name": "agents", "tools": [{"type": "function", "name": "spawn"}]}]
    writer, custom = Writer(), {"type": "custom", "name": "patch"}
    pieces = [(0, "agents__spawn", "{}"), (1, "patch", '{"input": "a\\'), (1, "", 'n"}'), (2, "patch", "no JSON")]
    steps = [BEGIN, *(writer.call(*piece) for piece in pieces), writer.call(3, "unknown", "{}"), writer.end(), END]
    output = reply("responses", steps, stream, tools=[*tools, custom]).final["output"]
    assert [(item["type"], item["name"], item.get("namespace"), item.get("input")) for item in output] == [
        ("function_call", "spawn", "agents", None),
        ("custom_tool_call", "patch", None, "a\n"),
        ("custom_tool_call", "patch", None, "no JSON"),
        ("function_call", "unknown", None, None),
    ]


@both_modes
def test_a_response_has_the_logprobs_of_its_answer_alone(stream):
    writer, thought, said = Writer(), {"token": "Hm", "logprob": -1.0}, {"token": "é", "logprob": -0.5, "bytes": None}
    steps = [BEGIN, writer.think("Hm", [thought]), writer.say("é", [{**said, "top_logprobs": [said]}]), writer.end()]
    response, filled = reply("responses", [*steps, END], stream).final, {**said, "bytes": [195, 169]}
    assert response["output"][1]["content"][0]["logprobs"] == [{**filled, "top_logprobs": [filled]}]


@both_apis
@both_modes
def test_a_reply_that_the_limit_cuts_says_so_and_keeps_what_it_has(api, stream):
    writer = Writer()
    steps = [BEGIN, writer.think("Hm"), writer.call(0, "read", '{"a": '), writer.end(FinishReason.LENGTH), END]
    result = reply(api, steps, stream)
    assert (result.finish, result.thinking, result.calls) == ("length", "Hm", [["read", '{"a": ']])
    assert [item["status"] for item in result.final.get("output", ())] in ([], ["completed", "incomplete"])


@both_modes
def test_a_message_names_the_stop_string_that_ended_it(stream):
    writer = Writer()
    message = reply("messages", [BEGIN, writer.say("So"), writer.end(stop_string="END"), END], stream).final
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@both_apis
def test_a_failure_does_not_complete_the_open_call(api):
    result = reply(api, [*usual_steps()[:5], [Failed(LOST)]])
    assert (result.error["code"], result.calls) == ("engine_lost", [["read", '{"a"']])
    assert sum(kind in ("content_block_stop", "response.output_item.done") for kind in kinds(result)) == 2


@pytest.mark.parametrize(
    ("error", "code", "kind"),
    [
        (LOST, "server_error", "overloaded_error"),
        (ApiError(500, "internal_error", "Oops."), "server_error", "api_error"),
        (ApiError(429, "engine_error", "Busy."), "rate_limit_exceeded", "rate_limit_error"),
        (ApiError(400, "engine_error", "Bad."), "invalid_prompt", "invalid_request_error"),
        (ContextFull(400, "engine_error", "Full."), "context_length_exceeded", "invalid_request_error"),
    ],
)
def test_a_failure_in_a_stream_has_each_apis_own_words(error, code, kind):
    responses, messages = (reply(api, [BEGIN, [Failed(error)]]) for api in ("responses", "messages"))
    assert (responses.final["error"]["code"], messages.error["type"]) == (code, kind)
    assert responses.events[-2]["message"] == responses.events[-2]["error"]["message"]


@both_apis
def test_a_stencil_writes_what_the_encoder_would(api):
    writer, fast, slow = Writer(), encoder_for(api), encoder_for(api)
    for encoder in (fast, slow):  # they must agree on the time at which the reply began
        encoder.restore(fast.checkpoint())
    for write in (writer.think, writer.say):
        first, more = write("A"), write("100%d") + write('"')
        assert fast.encode(first) == slow.encode(first)
        stencil = fast.stencil([PartDelta(more[0].part, GAP), StepEnd(0)])
        assert stencil.fill([b"100%d", b'\\"']) + fast.heartbeat(0) == slow.encode(more) + slow.heartbeat(0)
        fast.absorb(more)
    ending = writer.end()
    assert fast.encode(ending) == slow.encode(ending)


@both_apis
def test_another_encoder_can_go_on_after_any_step(api):
    expected = reply(api, usual_steps())
    for done in range(1, len(usual_steps())):
        steps, first, second = usual_steps(), encoder_for(api), encoder_for(api)
        sent = b"".join(map(first.encode, steps[:done])) + first.heartbeat(0)
        second.absorb([event for step in steps[:done] for event in step])
        second.restore(first.checkpoint())
        result = read(api, sent + b"".join(map(second.encode, [BEGIN, *steps[done:]])))
        assert (result.choices, result.sealed) == (expected.choices, expected.sealed)
