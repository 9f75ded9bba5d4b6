"""The split and the count, over sockets, in both dialects."""

import json

import pytest

from tests.support.harness import (
    CHAT,
    CHINESE,
    JSON_SUM,
    OFF,
    OPENED,
    SCHEMA,
    SPECIAL,
    SPELLED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    TOOLS,
    WEATHER,
    assistant,
    scripted,
    sent,
    thinking_ids,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Model, Tokenizer

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
ENGINES = {
    "plain": {},
    "batched": {"step": 4},
    "parser": {"reasoning_parser": True, "tool_parser": True},
    "parser-batched": {"reasoning_parser": True, "tool_parser": True, "step": 3},
    "tool-parser": {"tool_parser": True},
}


@pytest.fixture(params=[*ENGINES, "special", "special-batched"])
async def client(request, dialect):
    special = request.param.startswith("special")
    model = Model(tokenizer=Tokenizer(**SPECIAL)) if special else None
    options = ENGINES.get(request.param, {"step": 5 if request.param.endswith("batched") else 1})
    async with scripted(dialect, model, **options) as client:
        yield client


def expected_count(client, **options):
    return len(thinking_ids(client.engine.generations[-1].tokens, **options))


@pytest.mark.every_api
async def test_opener(client, subtests):
    for options in ({}, OPENED):
        with subtests.test(options=options):
            reply = await client.both(**options)
            assert reply.split == (SUM_THOUGHT, SUM_ANSWER)
            assert reply.reasoning_tokens == expected_count(client, opened=True) > 0
            assert not reply.estimated


@pytest.mark.every_api
async def test_thinking_off(client):
    reply = await client.both(**OFF)
    assert (reply.split, reply.reasoning_tokens) == (("", SUM_ANSWER), 0)


@pytest.mark.every_api(quick=False)
async def test_no_opener_means_no_thinking(client):
    await client.chat()
    client.engine.model.reply = "Just <think> and </think> go."
    reply = await client.both(skip_special_tokens=False)
    assert (reply.thinking, reply.reasoning_tokens) == ("", 0)
    assert reply.content.startswith("Just ") and reply.content.endswith(" go.")


@pytest.mark.every_api
async def test_characters_split_over_tokens(client):
    reply = await client.both(CHINESE)
    assert reply.split == ("A parrot 🦜 says 你好, 鹦鹉🦜", "🦜 你好，世界! 🎉")
    assert reply.reasoning_tokens == expected_count(client)


@pytest.mark.every_api
async def test_cut_thinking_stays_thinking(client, subtests):
    for limit in (1, 2, 6, 9):
        with subtests.test(limit=limit):
            reply = await client.both(CHINESE, max_tokens=limit)
            assert (reply.content, reply.finish, reply.reasoning_tokens) == ("", "length", limit - 1)


@pytest.mark.every_api(quick=False)
async def test_end_of_turn_inside_the_thinking_is_not_counted(client):
    await client.chat()
    client.engine.model.reply = "<think>One two three"
    reply = await client.both()
    assert (reply.split, reply.finish, reply.reasoning_tokens) == (("One two three", ""), "stop", 3)


BEGINNINGS = [
    ("<think>\nStart at 2 and count:", (" 3, 4, 5. So the sum is 5.", SUM_ANSWER)),
    (f"<think>\n{SUM_THOUGHT}\n</think>\n\nThe", ("", " answer is 5.")),
]


@pytest.mark.every_api
async def test_continued_message(client, subtests, api):
    fields = {**CONTINUE, "enable_thinking": True} if api == "messages" else CONTINUE  # there a prefill turns it off
    for said, split in BEGINNINGS:
        with subtests.test(said=said):
            reply = await client.both(messages=[user(SUM), assistant(said)], **fields)
            assert reply.split == split
            assert reply.reasoning_tokens == expected_count(client, opened=bool(split[0]))


@pytest.mark.every_api(quick=False)
async def test_markers_in_earlier_messages_count_for_nothing(client):
    await client.chat()
    client.engine.model.reply = "Hello."
    assert (await client.both(messages=[user("Hi"), assistant("<think>a"), user("<think>")])).split == ("", "Hello.")


async def test_choices_are_split_apart(client):
    await client.chat()
    client.engine.model.reply = ["<think>a</think>b c d e", "<think>f g h i</think>j", "k"]
    reply = await client.both(n=3)
    said = [(choice.thinking, choice.content) for _, choice in sorted(reply.choices.items())]
    assert (said, reply.reasoning_tokens) == ([("a", "b c d e"), ("f g h i", "j"), ("", "k")], 5)


async def test_logprobs_are_whole(client):
    reply = await client.both(logprobs=True)
    assert "".join(reply.logprobs).startswith(f"<think>\n{SUM_THOUGHT}\n</think>\n\n{SUM_ANSWER}")


@pytest.mark.every_api
async def test_hidden_thinking_is_still_counted(client, api):
    reply = await client.both(include_reasoning=False, logprobs=True)
    assert (reply.split, reply.reasoning_tokens) == (("", SUM_ANSWER), expected_count(client))
    if api != "messages":  # which has no logprobs
        assert "".join(reply.logprobs).removesuffix("<|im_end|>").strip() == SUM_ANSWER
    assert "include_reasoning" not in sent(client.engine)


async def test_hidden_thinking_has_no_ids(client):
    reply = await client.chat(include_reasoning=False, return_token_ids=True)
    tokens = client.engine.generations[-1].tokens
    assert reply.ids == tokens[tokens.index(4) + 1 :]


async def test_hidden_thinking_is_not_in_sglangs_final_ids():
    async with scripted("sglang") as client:
        reply = await client.chat(stream=True, include_reasoning=False, return_output_ids_in_sglext=True)
        tokens = client.engine.generations[-1].tokens
        extensions = [event["sglext"] for event in reply.events if "sglext" in event]
        assert extensions == [{"output_ids": [tokens[tokens.index(4) + 1 :]]}]


@pytest.mark.every_api(quick=False)
async def test_what_we_asked_for_is_removed(client, api):
    await client.chat()
    if not (client.engine.dialect == "vllm" and client.engine.reasoning_parser):  # which keeps them unasked
        client.engine.model.reply = "<think>a<|im_start|></think>b<|endoftext|>c"
    else:
        client.engine.model.reply = "<think>a</think>bc"
    reply = await client.chat(stream=True, stream_options=None)
    assert reply.split == ("a", "bc")
    for word in ("token_ids", "sglext"):
        assert word not in reply.raw
    assert ("usage" in reply.raw) == (api != "chat")  # the others always have it


async def test_running_usage_has_our_count(client):
    reply = await client.chat(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [event["usage"]["completion_tokens_details"]["reasoning_tokens"] for event in reply.events[1:]]
    assert counts[0] < counts[2] < counts[-1] == expected_count(client)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    ("dialect", "options"),
    [("vllm", {"step": step}) for step in (1, 2, 5, 100)] + [("vllm", {"reasoning_parser": True}), ("sglang", {})],
)
@pytest.mark.parametrize("tokenizer", [{}, SPECIAL], ids=["printed", "special"])
@pytest.mark.parametrize("stop", [None, ["</think>\n\nNever said"]], ids=["", "lagging"])
async def test_spelled_closer_is_text(dialect, options, tokenizer, stop):
    async with scripted(dialect, Model(tokenizer=Tokenizer(**tokenizer)), **options) as client:
        if dialect == "sglang" or client.engine.reasoning_parser:
            stop = None  # one gathers the spelled tag into a step, and the other's own parser is fooled
        reply = await client.both(SPELLED, stop=stop)
        assert reply.split == ("The tag is </think> spelled out.", "It is </think>, as plain text.")
        assert reply.reasoning_tokens == expected_count(client)


@pytest.mark.every_api
@pytest.mark.parametrize("closed", ["</think>\n\n", "\n"], ids=["closed", "unclosed"])
@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("parsed", [True, False])
async def test_tool_call_ends_the_thinking(dialect, closed, step, parsed):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    async with scripted(
        dialect, Model(reply=f"<think>I need it{closed}{call}"), tool_parser=parsed, step=step
    ) as client:
        reply = await client.both(WEATHER, **({"tools": TOOLS} if parsed else {}))
        if not parsed and closed == "\n":  # with no tools in the request, the opener ends nothing
            assert reply.split == (f"I need it\n{call}", "")
            return
        assert reply.split == ("I need it", "" if parsed else call)
        assert reply.reasoning_tokens == (4 if closed == "\n" else 3)
        if parsed:
            assert (reply.calls, reply.finish) == ([["get_weather", '{"city": "Paris"}']], "tool_calls")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_engines_own_parser_under_either_name(field, log):
    async with scripted("vllm", reasoning_parser=True, reasoning_field=field) as client:
        reply = await client.both()
        assert reply.split == (SUM_THOUGHT, SUM_ANSWER)
        assert '"reasoning"' not in reply.raw and log[-1]["evidence"] == "engine"


@pytest.mark.every_api(quick=False)
async def test_parser_that_appears_after_the_probe():
    async with scripted("vllm") as client:
        await client.chat()
        client.engine.reasoning_parser = True
        reply = await client.both()
        assert (reply.split, reply.reasoning_tokens) == ((SUM_THOUGHT, SUM_ANSWER), expected_count(client))


@pytest.mark.every_api
@pytest.mark.parametrize("options", [{}, OPENED])
@pytest.mark.parametrize("tokenizer", [{}, SPECIAL], ids=["printed", "special"])
async def test_text_alone_gives_a_marked_estimate(dialect, options, tokenizer, log):
    async with scripted(dialect, Model(tokenizer=Tokenizer(**tokenizer)), ids=False, counts=False, step=3) as client:
        reply = await client.both(**options)
        assert reply.split == (SUM_THOUGHT, SUM_ANSWER)
        assert (reply.reasoning_tokens, reply.estimated) == (expected_count(client, opened=True), True)
        assert (log[-1]["evidence"], log[-1]["estimated"]) == ("text", True)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(("step", "estimated"), [(1, False), (4, True)])
async def test_counts_without_final_ids(dialect, step, estimated, log):
    async with scripted(dialect, ids=False, step=step) as client:
        reply = await client.both()
        assert (reply.reasoning_tokens, reply.estimated) == (expected_count(client), estimated)
        assert log[-1]["evidence"] == "counts"


@pytest.mark.every_api(quick=False)
async def test_schema_from_the_first_token_is_content(dialect):
    async with scripted(dialect, settings={"schema_after_thinking": False}) as client:
        reply = await client.both(JSON_SUM, response_format=SCHEMA, **OPENED)
        assert (reply.thinking, list(json.loads(reply.content)), reply.reasoning_tokens) == ("", ["answer"], 0)


@pytest.mark.every_api(quick=False)
async def test_schema_behind_the_engines_gate(dialect):
    async with scripted(dialect, reasoning_parser=True) as client:
        reply = await client.both(JSON_SUM, response_format=SCHEMA, **OPENED)
        assert (reply.thinking, json.loads(reply.content)) == (SUM_THOUGHT, {"answer": 5})


@pytest.mark.every_api
async def test_images_reach_the_engine_and_no_probe(client):
    parts = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, {"type": "text", "text": SUM}]
    assert (await client.both(parts, **OPENED)).split == (SUM_THOUGHT, SUM_ANSWER)
    assert sent(client.engine)["messages"] == [user(parts)]
    assert not any("AAAA" in str(request.body) for request in client.engine.requests if request.path != CHAT)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("ending", ["\ufffd", "\ufffd\ufffd \n", " \ufffd"])
@pytest.mark.parametrize("as_parts", [False, True])
async def test_broken_character_does_not_echo_the_prompt(ending, as_parts):
    said = "<think>\nA parrot" + ending
    system = {"role": "system", "content": "SECRET"}
    async with scripted("vllm") as client:
        last = assistant([{"type": "text", "text": said}] if as_parts else said)
        reply = await client.both(messages=[system, user(CHINESE), last], **CONTINUE)
        assert "SECRET" not in reply.raw and reply.content == "🦜 你好，世界! 🎉"


@pytest.mark.every_api(quick=False)
async def test_prompt_that_ends_in_special_tokens_is_not_echoed():
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    async with scripted("vllm", Model(template, reply="Hello.")) as client:
        assert (await client.both(messages=[user("SECRET"), user("a\ufffd")])).split == ("", "Hello.")


@pytest.mark.every_api(quick=False)
async def test_prompt_that_cannot_be_mended_is_refused():
    async with scripted("vllm", Model("{% for m in messages %}{{ m.content }}{% endfor %}", reply="Hi")) as client:
        reply = await client.chat(messages=[user("SECRET"), user("a\ufffd")], stream=True)
        assert reply.status == 400 and "SECRET" not in reply.raw and "U+FFFD" in reply.error["message"]


@pytest.mark.every_api(quick=False)
async def test_switch_in_a_message_reaches_the_stand_in():
    template = TINY_TEMPLATE.replace(
        "{%- if enable_thinking is",
        "{%- set open_think = '/no_think' not in messages[0].content %}{%- if enable_thinking is",
    )
    async with scripted("sglang", Model(template, reply="a</think>b")) as client:
        assert (await client.both("Hi")).split == ("a", "b")
        assert (await client.both("Hi /no_think there")).split == ("", "a</think>b")


@pytest.mark.every_api(quick=False)
async def test_warm_requests_ask_the_engine_nothing_else(dialect):
    async with scripted(dialect) as client:
        await client.chat("One")
        before = len(client.engine.requests)
        await client.chat("word " * 5000)
        assert [request.path for request in client.engine.requests[before:]] == [CHAT]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
async def test_history_under_either_name(dialect, name):
    async with scripted(dialect) as client:
        await client.chat(messages=[user("Hi"), assistant("Hello", **{name: "MY PLAN"}), user(SUM)])
        assert client.engine.generations[-1].prompt.count("MY PLAN") == 1


@pytest.mark.parametrize("by_header", [True, False])
async def test_output_field(by_header):
    def chosen(field):
        return ({}, {"X-Reasoning-Field": field}) if by_header else ({"reasoning_field": field}, {})

    settings, headers = chosen("reasoning")
    async with scripted(settings=settings) as client:
        reply = await client.both(headers=headers)
        assert reply.thinking == SUM_THOUGHT and "reasoning_content" not in reply.raw
    settings, headers = chosen("inline")
    async with scripted(settings=settings) as client:
        assert (await client.both(headers=headers)).split == ("", f"<think>\n{SUM_THOUGHT}\n</think>\n\n{SUM_ANSWER}")
        assert (await client.both(headers=headers, max_tokens=3)).content == "<think>\nStart\n</think>"
        assert (await client.both(headers=headers, **OFF)).content == SUM_ANSWER


async def test_a_stream_sends_the_thinking_before_the_answer(dialect):
    async with scripted(dialect, step=100) as client:
        assert (await client.both()).parts == [("thinking", SUM_THOUGHT), ("text", SUM_ANSWER)]
        inline = await client.both(headers={"X-Reasoning-Field": "inline"})
        assert inline.parts == [("text", f"<think>\n{SUM_THOUGHT}\n</think>\n\n{SUM_ANSWER}")]


@pytest.mark.every_api
@pytest.mark.parametrize("parser", [False, True])
async def test_exact_text(dialect, parser):
    async with scripted(dialect, reasoning_parser=parser, settings={"exact_text": True}) as client:
        assert (await client.both()).split == (f"\n{SUM_THOUGHT}\n", f"\n\n{SUM_ANSWER}")


@pytest.mark.every_api
async def test_only_newlines_that_touch_a_marker_are_dropped(dialect):
    async with scripted(dialect, Model(reply="\n<think>\n a\n\nb \n\n</think>\n\n c\n")) as client:
        assert (await client.both()).split == (" a\n\nb ", " c\n")


async def test_usage_for_everyone():
    async with scripted(settings={"always_usage": True}) as client:
        assert (await client.chat(stream=True, stream_options=None)).reasoning_tokens == expected_count(client)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    ("dialect", "option"), [("vllm", {"prompt_logprobs": 0}), ("sglang", {"return_token_ids": True})]
)
async def test_options_that_a_stream_refuses(dialect, option):
    async with scripted(dialect) as client:
        reply = await client.chat(SPELLED, **option, **OPENED)
        assert reply.split == ("The tag is </think> spelled out.", "It is </think>, as plain text.")
        assert (reply.reasoning_tokens, sent(client.engine)["stream"]) == (expected_count(client, opened=True), False)


@pytest.mark.every_api(quick=False)
async def test_sglang_takes_any_model_name_and_vllm_does_not(dialect):
    async with scripted(dialect) as client:
        reply = await client.chat(model="other")
        assert reply.status == (404 if dialect == "vllm" else 200)
        assert (await client.chat(model=None)).thinking == SUM_THOUGHT


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [1]}, "messages"),
        ({"n": 0}, "n"),
        ({"n": "two"}, "n"),
        ({"model": 1}, "model"),
        ({"include_reasoning": "maybe"}, "include_reasoning"),
        ({"stream_options": {"include_usage": 2}}, "stream_options.include_usage"),
        ({"headers": {"X-Reasoning-Field": "thoughts"}}, "X-Reasoning-Field"),
    ],
)
async def test_bad_request_names_its_field(fields, param):
    async with scripted() as client:
        reply = await client.chat(**fields)
        assert (reply.status, reply.error["param"], client.engine.requests) == (400, param, [])


async def test_an_object_as_content_is_refused_where_the_switch_is_a_word_in_the_message():
    variable = "enable_thinking is defined and enable_thinking is false"
    template = TINY_TEMPLATE.replace(variable, "'/no_think' in messages[-1].content")
    async with scripted("vllm", Model(template)) as client:
        await client.chat(enable_thinking=False)
        assert sent(client.engine)["messages"] == [user(f"{SUM} /no_think")]
        reply = await client.chat({"text": SUM}, enable_thinking=False)
        assert (reply.status, reply.error["param"]) == (400, "messages[0].content")


@pytest.mark.every_api(quick=False)
async def test_special_tokens_after_a_broken_character_do_not_echo_the_prompt():
    async with scripted("vllm") as client:
        messages = [user("SECRET"), assistant("Hi \ufffd" + "<|im_end|>" * 40)]
        assert "SECRET" not in (await client.both(messages=messages, **CONTINUE)).raw


async def test_logprobs_that_follow_their_text_stay_hidden():
    async with scripted("sglang", tool_parser=True, step=4) as client:
        reply = await client.both(WEATHER, tools=TOOLS, logprobs=True, include_reasoning=False)
        assert reply.logprobs and not {"I", " need", " tool", "</think>"} & set(reply.logprobs)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("parser", [False, True])
async def test_the_answer_of_a_response_has_no_logprobs_of_the_thinking(dialect, parser):
    async with scripted(dialect, reasoning_parser=parser, tool_parser=True) as client:
        await client.chat()
        client.api, client.engine.model.reply = "responses", "<think>a b c d</think>e f g h i j k l"
        for client.engine.step in (1, 4, 7):
            reply = await client.both(tools=TOOLS, logprobs=True, include_reasoning=False)
            assert reply.logprobs and not {"a", " b", " c", " d"} & set(reply.logprobs), client.engine.step


@pytest.mark.parametrize(
    ("fields", "vllm", "sglang"),
    [
        ({"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"ebnf": "root"}, {"structured_outputs": {"grammar": "root"}}, {"ebnf": "root"}),
        ({"structured_outputs": {"choice": ["a.", "b"]}}, {}, {"regex": r"(a\.|b)"}),
        ({"structured_outputs": {"json_object": True}}, {}, {"response_format": {"type": "json_object"}}),
    ],
)
async def test_each_engine_gets_a_grammar_in_its_own_fields(dialect, fields, vllm, sglang):
    async with scripted(dialect) as client:
        await client.chat(**fields, **OFF)
        assert sent(client.engine).items() >= (vllm or fields if dialect == "vllm" else sglang).items()
