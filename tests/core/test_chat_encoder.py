"""The bytes that the Chat encoder makes of events, by itself and through its stencil."""

import orjson
import pytest

from middleware.apis.base import GAP
from middleware.apis.chat.encode import ChatEncoder
from middleware.apis.chat.fold import Fold
from middleware.errors import ApiError
from middleware.events import (
    ChoiceEnd,
    Ended,
    EngineFields,
    Failed,
    FinishReason,
    Part,
    PartDelta,
    PartEnd,
    PartKind,
    PartStart,
    Started,
    StepEnd,
    Tokens,
    Usage,
)
from middleware.request.model import View

THOUGHT, ANSWER = Part(0, 0, PartKind.THINKING), Part(0, 1, PartKind.TEXT)
CALL = Part(0, 2, PartKind.TOOL_CALL, 0, "call_1", "f")
END, STOP = StepEnd(0), ChoiceEnd(0, FinishReason.STOP)
REPLY = [
    [Started(7, may_think=True), PartStart(THOUGHT), PartDelta(THOUGHT, "a"), END],
    [PartDelta(THOUGHT, " b"), END],
    [PartEnd(THOUGHT), PartStart(ANSWER), PartDelta(ANSWER, 'é"\n'), END],
    [PartEnd(ANSWER), STOP, END],
    [Ended(Usage(7, 6, 2))],
]

HEAD = 'data: {"id":"ours","object":"chat.completion.chunk","created":1,"model":"m","choices":'
USAGE = '{"prompt_tokens":7,"completion_tokens":6,"total_tokens":13,"completion_tokens_details":{"reasoning_tokens":2}}'
DONE = b"data: [DONE]\n\n"
any_field = pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "inline"])


def chunk(delta, finish="null", *, index=0, logprobs="null", in_choice="", after=""):
    """Returns a chunk's bytes, given its parts as JSON text."""
    choice = f'{{"index":{index},"delta":{delta},"logprobs":{logprobs},"finish_reason":{finish}{in_choice}}}'
    return f"{HEAD}[{choice}]{after}}}\n\n".encode()


ROLE = chunk('{"role":"assistant","content":""}')


def encoder_for(fold=None, id="ours", **view):
    return ChatEncoder(View(**view), {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m"}, fold)


def begun(**view):
    """Returns an encoder that has sent the role."""
    encoder = encoder_for(**view)
    encoder.encode([END])
    return encoder


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_each_step_is_one_chunk_after_the_role(field):
    assert list(map(encoder_for(field=field, usage=True).encode, REPLY)) == [
        ROLE + chunk(f'{{"{field}":"a"}}'),
        chunk(f'{{"{field}":" b"}}'),
        chunk(r'{"content":"é\"\n"}'),
        chunk("{}", '"stop"'),
        f'{HEAD}[],"usage":{USAGE}}}\n\n'.encode() + DONE,
    ]


@pytest.mark.parametrize(
    ("exact_text", "opener", "closer"), [(False, r"<think>\n", r"\n</think>\n\n"), (True, "<think>", "</think>")]
)
def test_inline_thinking_is_content_between_tags(exact_text, opener, closer):
    assert list(map(encoder_for(field="inline", exact_text=exact_text).encode, REPLY)) == [
        ROLE + chunk(f'{{"content":"{opener}a"}}'),
        chunk('{"content":" b"}'),
        chunk(rf'{{"content":"{closer}é\"\n"}}'),
        chunk("{}", '"stop"'),
        DONE,
    ]


def test_inline_thinking_is_closed_even_if_no_answer_follows():
    events = [PartDelta(THOUGHT, "a"), ChoiceEnd(0, FinishReason.LENGTH), END]
    assert begun(field="inline").encode(events) == chunk(r'{"content":"<think>\na\n</think>"}', '"length"')


def test_a_step_with_thinking_and_an_answer_is_two_chunks_each_with_its_own_tokens():
    thinking = [PartDelta(THOUGHT, "a"), PartDelta(THOUGHT, "b"), Tokens(0, [1], [{"t": 1}]), Tokens(0, [2], [])]
    answer = [PartDelta(ANSWER, "c"), Tokens(0, [3], []), ChoiceEnd(0, FinishReason.STOP, "x", {"stop_reason": "x"})]
    assert begun().encode([*thinking, *answer, StepEnd(0, delta_extra={"audio": 1})]) == (
        chunk('{"reasoning_content":"ab"}', logprobs='{"content":[{"t":1}]}', in_choice=',"token_ids":[1,2]')
        + chunk('{"audio":1,"content":"c"}', '"stop"', in_choice=',"stop_reason":"x","token_ids":[3]')
    )


def test_a_step_that_has_nothing_to_say_makes_no_chunk():
    assert begun().encode([StepEnd(0, {"stop_reason": None}, {"refusal": None})]) == b""
    assert begun().encode([]) == b""


def test_a_call_gives_its_id_and_name_once():
    encoder = begun()
    assert encoder.encode([PartStart(CALL), PartDelta(CALL, "["), END]) == chunk(
        '{"tool_calls":[{"index":0,"id":"call_1","type":"function","function":{"name":"f","arguments":"["}}]}'
    )
    assert encoder.encode([PartDelta(CALL, "]"), END]) == chunk(
        '{"tool_calls":[{"index":0,"function":{"arguments":"]"}}]}'
    )


def test_a_call_that_the_engine_parsed_is_sent_as_it_came():
    call = Part(0, 0, PartKind.TOOL_CALL, 0, "x", "f", parsed_by_engine=True)
    events = [PartStart(call), PartDelta(call, "{}", {"id": "x", "novelty": 1}), END]
    assert begun().encode(events) == chunk('{"tool_calls":[{"id":"x","novelty":1}]}')


def test_the_first_chunk_fixes_the_identity_and_an_engines_other_fields_are_sent_once():
    encoder = encoder_for(id="unused")
    fields = EngineFields({"id": "ours", "object": "text_completion", "model": None, "system_fingerprint": "s"})
    role = chunk('{"role":"assistant","content":""}', after=',"system_fingerprint":"s"')
    assert encoder.encode([fields, PartDelta(ANSWER, "a"), END]) == role + chunk('{"content":"a"}')
    assert encoder.encode([EngineFields({"id": "next-leg"}), PartDelta(ANSWER, "b"), END]) == chunk('{"content":"b"}')


@pytest.mark.parametrize(
    ("fields", "last"), [({"system_fingerprint": "s"}, ""), ({"metrics": 1}, HEAD + '[],"metrics":1}\n\n')]
)
def test_fields_that_are_left_at_the_end_get_a_chunk_unless_they_are_only_a_fingerprint(fields, last):
    assert begun().encode([EngineFields(fields), Ended(Usage())]) == last.encode() + DONE


def test_the_proxys_counts_are_laid_over_the_engines_usage():
    extra = {"total_tokens": 99, "reasoning_tokens": 0, "completion_tokens_details": {"audio_tokens": 1}}
    sent = begun().encode([PartDelta(ANSWER, "a"), StepEnd(0, usage=Usage(7, 6, 2, estimated=True, extra=extra))])
    details = {"audio_tokens": 1, "reasoning_tokens": 2, "reasoning_tokens_estimated": True}
    counts = {"prompt_tokens": 7, "completion_tokens": 6, "total_tokens": 13, "reasoning_tokens": 2}
    assert orjson.loads(sent.removeprefix(b"data: "))["usage"] == {**counts, "completion_tokens_details": details}


def test_a_failure_ends_the_stream_with_an_error_event():
    error = b'data: {"error":{"message":"Gone.","type":"server_error","param":null,"code":"lost"}}\n\n'
    events = [PartDelta(ANSWER, "a"), END, Failed(ApiError(502, "lost", "Gone."))]
    assert begun().encode(events) == chunk('{"content":"a"}') + error + DONE


def test_a_heartbeat_is_the_role_of_a_choice_and_then_an_empty_delta():
    encoder = encoder_for()
    assert [encoder.heartbeat(0), encoder.heartbeat(0)] == [ROLE, chunk("{}")]
    assert encoder.heartbeat(1) == chunk('{"role":"assistant","content":""}', index=1)
    assert encoder.encode([EngineFields({"id": "late"}), PartDelta(ANSWER, "a"), END]) == chunk('{"content":"a"}')


def test_a_whole_reply_is_one_body_at_the_end():
    body = (
        '{"id":"ours","object":"chat.completion","created":1,"model":"m","choices":[{"index":0,'
        r'"message":{"role":"assistant","content":"é\"\n","reasoning_content":"a b"},'
        f'"logprobs":null,"finish_reason":"stop"}}],"usage":{USAGE}}}'
    )
    assert list(map(encoder_for(Fold(), usage=True).encode, REPLY)) == [b"", b"", b"", b"", body.encode()]


@pytest.mark.parametrize(
    ("may_think", "view", "thinking"),
    [(True, {}, {"reasoning_content": None}), (False, {}, {}), (True, {"hide_thinking": True}, {})],
)
def test_a_whole_reply_joins_a_call_and_says_when_there_was_no_thinking(may_think, view, thinking):
    steps = [PartStart(CALL), PartDelta(CALL, "["), END, PartDelta(CALL, "]"), STOP, END]
    body = encoder_for(Fold(), **view).encode([Started(7, may_think), *steps, Ended(Usage())])
    calls = [{"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "[]"}}]
    message = {"role": "assistant", "content": None, "tool_calls": calls, **thinking}
    assert orjson.loads(body)["choices"][0]["message"] == message


def test_the_stored_keys_of_a_checkpoint_do_not_change():
    encoder = encoder_for()
    encoder.encode([StepEnd(1), StepEnd(0)])
    identity = {"id": "ours", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    assert encoder.checkpoint() == {"identity": identity, "begun": [0, 1]}


@any_field
@pytest.mark.parametrize("sent", range(len(REPLY)))
def test_another_encoder_goes_on_with_the_same_bytes(field, sent):
    first, second = encoder_for(field=field, usage=True), encoder_for(id="another", field=field, usage=True)
    first.heartbeat(0)  # no event tells of this
    for events in REPLY[:sent]:
        first.encode(events)
    second.absorb([event for events in REPLY[:sent] for event in events])
    second.restore(orjson.loads(orjson.dumps(first.checkpoint())))
    assert list(map(second.encode, REPLY[sent:])) == list(map(first.encode, REPLY[sent:]))


@any_field
@pytest.mark.parametrize(("part", "sent"), [(THOUGHT, 1), (ANSWER, 3)], ids=["thinking", "answer"])
def test_a_stencil_gives_the_bytes_that_the_encoder_would(field, part, sent):
    def step(text):
        return [EngineFields({"id": "x", "tier": "a"}), PartDelta(part, text), StepEnd(0, {"b": None}, {"c": None})]

    fast, general = encoder_for(field=field), encoder_for(field=field)
    for events in REPLY[:sent]:
        assert fast.encode(events) == general.encode(events)
    texts, escaped = ["a", ' "🦜"\n', "\\"], [b"a", r" \"🦜\"\n".encode(), rb"\\"]
    stencil = fast.stencil(step(GAP))
    assert stencil.fill(escaped) == b"".join(general.encode(step(text)) for text in texts)

    fast.absorb([PartDelta(part, "".join(texts)), END])
    assert list(map(fast.encode, REPLY[sent:])) == list(map(general.encode, REPLY[sent:]))


def test_making_a_stencil_does_not_change_the_encoder():
    encoder = encoder_for(field="inline")
    encoder.stencil([PartDelta(THOUGHT, GAP), END])
    assert encoder.encode([PartDelta(ANSWER, "a"), END]) == ROLE + chunk('{"content":"a"}')


def test_there_is_no_stencil_if_an_engines_field_looks_like_the_gap():
    assert begun().stencil([EngineFields({"note": GAP}), PartDelta(ANSWER, GAP), END]) is None


def test_the_stencil_of_a_whole_reply_sends_nothing_and_the_absorbed_text_is_in_the_body():
    encoder = encoder_for(Fold())
    assert encoder.stencil([PartDelta(ANSWER, GAP), END]).fill([b"a", b"b"]) == b""
    encoder.absorb([PartDelta(ANSWER, "ab"), END])
    assert orjson.loads(encoder.encode([STOP, END, Ended(Usage())]))["choices"][0]["message"]["content"] == "ab"
