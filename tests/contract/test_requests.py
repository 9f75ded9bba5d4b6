"""Requests as clients really write them give the same result as clean ones."""

import codecs
import json

import pytest
from aiohttp import web

from middleware.apis.base import Options
from middleware.apis.chat.decode import decode
from middleware.errors import ApiError
from middleware.request.controls import Controls, read_controls
from middleware.request.returned import gathered
from tests.support.harness import (
    CHAT,
    JSON_SUM,
    SCHEMA,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    assistant,
    chat_body,
    scripted,
    sent,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Model

INLINE = {"X-Reasoning-Field": "inline"}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "Sun"}


def parsed(**fields):
    return decode(chat_body(**fields), Options())


def system(content, role="system"):
    return {"role": role, "content": content}


def text(content):
    return {"type": "text", "text": content}


@pytest.mark.parametrize(
    ("loose", "clean"),
    [
        ({"max_tokens": 100.0, "n": "2", "seed": "7"}, {"max_tokens": 100, "n": 2, "seed": 7}),
        ({"stream": "false", "logprobs": 1, "echo": "No"}, {"stream": False, "logprobs": True, "echo": False}),
        (
            {"stream": 1, "stream_options": {"include_usage": "true", "continuous_usage_stats": None}},
            {"stream": True, "stream_options": {"include_usage": True}},
        ),
        ({"stop_token_ids": ["4", 5.0], "min_tokens": "1"}, {"stop_token_ids": [4, 5], "min_tokens": 1}),
        ({"continue_final_message": "0"}, {"continue_final_message": False}),
        (dict.fromkeys(["n", "stream", "stop", "tools", "min_tokens", "chat_template_kwargs", "thinking"]), {}),
        ({"stop": "", "reasoning_effort": "", "reasoning": {}, "thinking": []}, {}),
        ({"stop": ["", "END"]}, {"stop": ["END"]}),
        ({"messages": [system("Hi", "System")]}, {"messages": [system("Hi")]}),
    ],
)
def test_loose_values_are_read_as_the_engines_read_them(loose, clean):
    assert repr(parsed(**loose)) == repr(parsed(**clean))  # unlike ==, this tells 1 from 1.0 and True
    assert parsed(**clean).body == chat_body(**clean)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"seed": "9" * 30}, "seed"),
        ({"stop_token_ids": [[1]]}, "stop_token_ids"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"thinking": "lots"}, "thinking"),
        ({"reasoning_effort": "nan"}, "reasoning_effort"),
        ({"thinking": False, "enable_thinking": True}, "thinking"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user("Hi"), user({"text": "Hi"})]}, "messages[1].content"),
        ({"messages": [user([None])]}, "messages[0].content"),
        ({"messages": [assistant("", tool_calls="f")]}, "messages[0].tool_calls"),
    ],
)
def test_a_value_with_no_meaning_is_refused_by_name(fields, param):
    with pytest.raises(ApiError) as refusal:
        parsed(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


SPELLINGS = [
    ({"on": True}, [{"thinking": True}, {"think": "true"}, {"reasoning": {"enable": 1}}, {"thinking": {"type": "on"}}]),
    (
        {"on": False, "budget": None, "effort": None},
        [
            {"think": False}, {"reasoning": 0}, {"thinking": "Disabled"}, {"disable_reasoning": True},
            {"thinking": {"type": "disabled", "budget_tokens": 1024}, "output_config": {"effort": "high"}},
        ],
    ),
    ({"on": False, "effort": "none"}, [{"reasoning_effort": "off"}, {"reasoning": "none"}]),
    (
        {"on": True, "effort": "high"},
        [
            {"reasoning": "high"}, {"think": "HIGH"}, {"reasoning_effort": 0.6}, {"output_config": {"effort": "high"}},
            {"reasoning": {"reasoning_effort": "0.6"}}, {"google": {"thinking_config": {"thinking_level": "high"}}},
        ],
    ),
    ({"on": True, "effort": "max"}, [{"reasoning_effort": "ultra"}, {"reasoning_effort": 0.99}]),
    (
        {"on": True, "budget": 64},
        [
            {"thinking_budget_tokens": "64"}, {"reasoning_budget": 64.0}, {"thinking": 64},
            {"custom_params": {"thinking_budget": 64}}, {"nvext": {"max_thinking_tokens": 64}},
            {"extra_body": {"google": {"thinking_config": {"thinking_budget": 64}}}},
        ],
    ),
    ({"hide": True}, [{"reasoning_format": "hidden"}, {"include_reasoning": 0}, {"thinking": {"display": "omitted"}}]),
    (
        {"keep": True},
        [
            {"preserve_thinking": True}, {"thinking": {"clear_thinking": False}}, {"thinking": {"keep": "all"}},
            {"reasoning_history": "preserved"},
        ],
    ),
    ({"keep": False}, [{"clear_thinking": True}, {"preserve_thinking": "false"}]),
]  # fmt: skip


@pytest.mark.parametrize(("meaning", "bodies"), SPELLINGS)
def test_every_spelling_has_its_meaning(meaning, bodies):
    for body in bodies:
        assert {name: getattr(read_controls(body), name) for name in meaning} == meaning, body


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        ({"reasoning_effort": "high"}, {"output_config": {"effort": "medium"}}),
        ({"thinking_budget": 50}, {"reasoning_budget": -1}),
        ({"enable_thinking": False}, {"think": True}),
        ({}, {"think": "lots"}),
        ({}, {"google": {"thinking_config": {"thinking_level": "THINKING_LEVEL_UNSPECIFIED"}}}),
    ],
)
def test_a_rare_spelling_yields_to_a_common_one_and_is_never_refused(common, rare):
    assert parsed(**common, **rare).controls == parsed(**common).controls


def test_any_field_that_hides_the_thinking_wins():
    assert parsed(include_reasoning=True, reasoning_format="hidden").view.hide_thinking


def test_a_budget_is_applied_by_the_proxy_or_by_the_callers_processor_but_not_both():
    params = {"thinking_budget": 8, "other": 1}
    assert parsed(custom_params=params).body["custom_params"] == {"other": 1}
    request = parsed(custom_params=params, custom_logit_processor="code")
    assert (request.body["custom_params"], request.controls) == (params, Controls())


async def test_a_byte_order_mark_a_trailing_slash_and_guarded_defaults(log):
    body = json.dumps(chat_body(priority=0, vllm_xargs={})).encode()
    async with scripted() as client:
        for path in (CHAT, "/tokenize"):
            response = await client.session.post(f"{client.url}{path}/", data=codecs.BOM_UTF8 + body)
            assert (response.status, response.history, log[-1]["route"]) == (200, (), path)
            assert not sent(client.engine, path).keys() & {"priority", "vllm_xargs"}
        assert [(await client.get(path)).status for path in ("/health/", "/v1/models/")] == [200, 200]


@pytest.mark.parametrize("fields", [{"separate_reasoning": False}, {"reasoning_format": "raw"}, {"headers": INLINE}])
async def test_inline_thinking_gives_way_to_a_schema(fields):
    async with scripted("sglang") as client:
        assert (await client.both(**fields)).split == ("", f"<think>\n{SUM_THOUGHT}\n</think>\n\n{SUM_ANSWER}")
        reply = await client.both(JSON_SUM, response_format=SCHEMA, **fields)
        assert (reply.thinking, json.loads(reply.content)) == (SUM_THOUGHT, {"answer": 5})


SHAPES = [
    {"reasoning_details": [{"type": "reasoning.text", "text": "MY "}, {"type": "reasoning.text", "text": "PLAN"}]},
    {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}, {"summary": "MY PLAN"}]},
    {"thinking_blocks": [{"type": "thinking", "thinking": "MY PLAN", "signature": "s"}]},
    {"thinking": "MY PLAN"},
    {"reasoning_content": "PLAN", "reasoning": "MY PLAN"},
    {"content": [{"type": "thinking", "thinking": [text("MY PLAN")]}, text("Hello")]},
    {"content": [{"type": "reasoning", "text": "MY PLAN"}, {"type": "redacted_thinking", "data": "x"}, text("Hello")]},
    {"content": "<think>\nMY PLAN\n</think>\n\nHello"},
    {"content": [text("<think>MY PLAN</think>"), text("Hello")]},
    {
        "reasoning_content": "PLAN",
        "thinking_blocks": [{"thinking": "MY PLAN"}],
        "content": "<think>MY PLAN</think>Hello",
    },
]


async def test_earlier_thinking_reaches_the_prompt_once_in_any_shape(dialect):
    async with scripted(dialect) as client:
        prompts = []
        for shape in [{"reasoning_content": "MY PLAN"}, *SHAPES]:
            await client.chat(messages=[user("Hi"), {**assistant("Hello"), **shape}, user(SUM)], max_tokens=1)
            prompts.append(client.engine.generations[-1].prompt)
        assert prompts[0].count("MY PLAN") == 1 and prompts[1:] == prompts[:1] * len(SHAPES)


@pytest.mark.parametrize(
    ("content", "thinking", "answer"),
    [
        ("<think>\nIt is </think> here.\n</think>\n\nIt is </think>.", "It is </think> here.", "It is </think>."),
        ("<think>\nCut short\n</think>", "Cut short", ""),
        ("Write <think>a</think>.", None, "Write <think>a</think>."),
        ("<think> is a tag.", None, "<think> is a tag."),
    ],
)
def test_only_a_closed_block_at_the_start_is_thinking(content, thinking, answer):
    message = gathered(assistant(content), parts=True, tags=True)
    assert (message.get("reasoning"), message["content"]) == (thinking, answer)


async def test_an_inline_turn_matches_its_remembered_twin(log):
    async with scripted(settings={"exact_text": True}) as client:
        reply = await client.chat(headers=INLINE)
        for content, outcome in ((reply.content, "client"), (f"<think></think>{SUM_ANSWER}", "restored")):
            await client.chat(messages=[user(SUM), assistant(content), user("Why?")], max_tokens=1)
            assert client.engine.generations[-1].prompt.count(SUM_THOUGHT) == 1
            assert log[-1]["restore"] == {outcome: 1}


def only_first_system(otherwise):
    """The tiny template, for which a developer message or a later system message is `otherwise`."""
    misplaced = "m.role == 'developer' or (m.role == 'system' and m != messages[0])"
    if otherwise == "dropped":
        return TINY_TEMPLATE.replace("for m in messages", f"for m in messages if not ({misplaced})")
    return f"{{% for m in messages if {misplaced} %}}{{{{ raise_exception('No') }}}}{{% endfor %}}{TINY_TEMPLATE}"


INSTRUCTED = [
    system("A", "developer"), system([text("B")]), user(WEATHER), system("C"),
    assistant("", tool_calls=[CALL]), RESULT, system("D", "developer"),
    assistant("Sunny."), system("E"), user(SUM), assistant("5"), system("F"),
]  # fmt: skip


@pytest.mark.every_api
@pytest.mark.parametrize("otherwise", ["refused", "dropped"])
async def test_instructions_keep_their_place_on_a_strict_template(otherwise):
    async with scripted("sglang", Model(only_first_system(otherwise)), tool_parser=True) as client:
        assert (await client.chat(messages=INSTRUCTED, tools=TOOLS, max_tokens=1)).status == 200
        assert [(message["role"], message["content"]) for message in sent(client.engine)["messages"]] == [
            ("system", "A\n\nB"), ("user", f"{WEATHER}\n\nC"), ("assistant", ""), ("tool", "Sun\n\nD"),
            ("assistant", "Sunny."), ("user", f"E\n\n{SUM}"), ("assistant", "5"), ("user", "F"),
        ]  # fmt: skip
        before = len(client.engine.requests)
        await client.chat(messages=INSTRUCTED, tools=TOOLS, max_tokens=1)
        assert len(client.engine.requests) == before + 1


async def test_instructions_are_left_alone_on_a_template_that_takes_them():
    async with scripted("sglang") as client:
        await client.chat(messages=INSTRUCTED, max_tokens=1)
        assert sent(client.engine)["messages"] == INSTRUCTED


@pytest.mark.every_api(quick=False)
async def test_a_failure_to_learn_leaves_the_request_as_it_was_sent():
    async def busy(request, _):
        return web.json_response({}, status=503) if request.path == "/tokenize" else None

    async with scripted("vllm", Model(only_first_system("dropped"))) as client:
        await client.chat()
        client.engine.intercept, messages = busy, [user(SUM), system("Be brief.")]
        assert (await client.chat(messages=messages, preserve_thinking=True)).content == SUM_ANSWER
        assert sent(client.engine)["messages"] == messages
        client.engine.intercept = None
        await client.chat(messages=messages)
        assert "Be brief." in client.engine.generations[-1].prompt
