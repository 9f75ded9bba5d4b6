"""gpt-oss's format: raw from SGLang, parsed by vLLM, and counted from the ids on both."""

import pytest

from tests.support.harness import SUM, SUM_ANSWER, SUM_THOUGHT, TOOLS, assistant, scripted, user
from tests.support.scripted.harmony import ANALYSIS, CALL, FINAL, NEXT, harmony_model

CASES = {
    "answer": (f"{ANALYSIS}a b{NEXT}{FINAL}c", "a b", "c", [], 2),
    "no-thinking": (f"{FINAL}c", "", "c", [], 0),
    "repeated-analysis": (f"{ANALYSIS}a{NEXT}{ANALYSIS} b{NEXT}{FINAL}c", "a b", "c", [], 2),
    "commentary": (f"{ANALYSIS}a{NEXT}<|channel|>commentary<|message|>c", "a", "c", [], 1),
    "call": (f"{ANALYSIS}a{NEXT}{CALL}", "a", "", [["get_weather", '{"city": "Paris"}']], 1),
    "recipient-first": (" to=functions.f<|channel|>commentary json<|message|>{}<|call|>", "", "", [["f", "{}"]], 0),
    "call-in-analysis": ("<|channel|>analysis to=python code<|message|>1+1<|call|>", "", "", [["python", "1+1"]], 0),
    "two-calls": (
        f"<|channel|>commentary to=functions.f<|message|>1{NEXT}<|channel|>commentary to=functions.g<|message|>2",
        "", "", [["f", "1"], ["g", "2"]], 0,
    ),
    "stray-word-between-calls": (
        f"<|channel|>commentary to=functions.f<|message|>1<|end|>commentary<|start|>assistant{CALL}",
        "", "", [["f", "1"], ["get_weather", '{"city": "Paris"}']], 0,
    ),
    "stray-word-in-a-calls-header": (
        "<|channel|>commentary to=functions.f<|message|>1<|end|>commentary<|channel|>commentary to=g<|message|>2",
        "", "", [["f", "1"], ["g", "2"]], 0,
    ),
    "interrupted-answer": (f"{FINAL}a\n{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", "b", "a\nc", [], 1),
    "marker-glued-to-name": (
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>{}<|call|>", "", "", [["f", "{}"]], 0,
    ),
    "call-without-body": ("<|channel|>commentary to=functions.f<|call|>", "", "", [["f", ""]], 0),
    "call-without-name": ("<|channel|>commentary to=functions. json<|message|>{}<|call|>", "", "{}", [], 0),
    "unknown-channel": ("<|channel|>aside<|message|>c", "", "c", [], 0),
    "words-in-header": ("<|channel|>final It is<|message|> four", "", "It is four", [], 0),
    "to-the-user": ("<|channel|>final to=user<|message|>c", "", "c", [], 0),
    "any-type": ("<|channel|>commentary to=functions.f text<|message|>1<|call|>", "", "", [["f", "1"]], 0),
    "not-a-channel": ("<|channel|>finally done", "", "finally done", [], 0),
    "type-word-alone": ("json", "", "json", [], 0),
    "no-header-end": ("<|channel|>final It is four.", "", "It is four.", [], 0),
    "no-header": ("It is four.", "", "It is four.", [], 0),
    "endless-header": ("word " * 100, "", "word " * 100, [], 0),
    "no-message-end": (f"{ANALYSIS}a{FINAL}c", "a", "c", [], 1),
    "broken-then-whole": (f"<|channel|>final b c<|start|>assistant{ANALYSIS}a", "a", "b c", [], 1),
    "empty-then-whole": (f"<|channel|>analysis<|start|>assistant{FINAL}c", "", "c", [], 0),
}  # fmt: skip


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("step", [1, 4, 100])
async def test_raw_output(dialect, step, subtests, api):
    async with scripted(dialect, harmony_model(), step=step) as client:
        await client.chat()
        for case, (output, thinking, content, calls, count) in CASES.items():
            with subtests.test(case):
                client.engine.model.reply = output
                if api != "chat":  # clients of the others parse a call's arguments even if there are none
                    calls = [[name, arguments or "{}"] for name, arguments in calls]
                reply = await client.both()
                assert (reply.split, reply.calls, reply.reasoning_tokens) == ((thinking, content), calls, count)
                assert reply.finish == ("tool_calls" if calls else "stop")


@pytest.mark.every_api
async def test_a_stream_keeps_the_order_of_thinking_text_and_calls(dialect):
    async with scripted(dialect, harmony_model()) as client:
        await client.chat()
        call = "<|channel|>commentary to=functions.{}<|message|>{}".format
        text = "<|channel|>commentary<|message|>b"
        client.engine.model.reply = NEXT.join([f"{ANALYSIS}a", call("f", 1), text, call("g", 2), call("h", 3)])
        for client.engine.step in (1, 4, 100):
            parts = (await client.both()).parts
            assert parts == [("thinking", "a"), ("call", "f1"), ("text", "b"), ("call", "g2"), ("call", "h3")]


@pytest.mark.every_api(unless=lambda api: api == "messages", quick=False)
async def test_exact_text_keeps_a_calls_newlines_in_its_arguments():
    async with scripted("sglang", harmony_model(), settings={"exact_text": True}) as client:
        await client.chat()
        for arguments in ('\n{"a":1}', '{"a":1}\n'):
            client.engine.model.reply = f"<|channel|>commentary to=functions.f<|message|>{arguments}<|call|>"
            reply = await client.both(tools=TOOLS)
            assert (reply.calls, reply.content) == ([["f", arguments]], "")


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("step", [1, 4])
async def test_vllm_parses_and_we_count(step, log, subtests):
    async with scripted("vllm", harmony_model(), reasoning_parser="harmony", tool_parser=True, step=step) as client:
        await client.chat()
        for case in ("answer", "no-thinking", "repeated-analysis", "call"):
            with subtests.test(case):
                client.engine.model.reply, thinking, content, calls, count = CASES[case]
                reply = await client.both(tools=TOOLS)
                assert (reply.split, reply.calls) == ((thinking, content), calls)
                assert (reply.reasoning_tokens, reply.estimated, log[-1]["evidence"]) == (count, False, "engine")


@pytest.mark.every_api
@pytest.mark.parametrize("step", [1, 4])
async def test_calls_that_a_vllm_with_no_tool_parser_would_drop(step):
    async with scripted("vllm", harmony_model(), reasoning_parser="harmony", tool_parser=False, step=step) as client:
        await client.chat()
        client.engine.model.reply, thinking, content, calls, count = CASES["call"]
        reply = await client.both(tools=TOOLS)
        assert (reply.split, reply.calls, reply.finish) == ((thinking, content), calls, "tool_calls")
        assert (reply.reasoning_tokens, reply.estimated) == (count, False)


@pytest.mark.every_api(quick=False)
async def test_a_cut_anywhere_leaves_no_header_in_the_text(dialect, subtests):
    async with scripted(dialect, harmony_model()) as client:
        await client.chat()
        client.engine.model.reply = f"{ANALYSIS}a{NEXT}{FINAL}c"
        for limit in range(1, 10):
            with subtests.test(limit=limit):
                reply = await client.both(max_tokens=limit)
                assert (reply.split, reply.finish) == (("a" * (limit > 3), ""), "length")


@pytest.mark.every_api(quick=False)
async def test_earlier_turns_count_for_nothing(dialect):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    turns = [user(SUM), assistant(None, tool_calls=[call], reasoning_content="Hm"), {"role": "tool", "content": "Sun"}]
    async with scripted(dialect, harmony_model()) as client:
        assert (await client.both(messages=turns)).split == (SUM_THOUGHT, SUM_ANSWER)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("messages", [[user(SUM)], [user(SUM), assistant("Hm"), {"role": "tool", "content": "Sun"}]])
async def test_a_template_that_writes_the_header(dialect, messages):
    model = harmony_model()
    model.template, model.reply = model.template + ANALYSIS, f"a{NEXT}{FINAL}b"
    async with scripted(dialect, model) as client:
        assert (await client.both(messages=messages)).split == ("a", "b")


@pytest.mark.every_api(quick=False)
async def test_a_continued_message_is_not_repeated(dialect):
    async with scripted(dialect, harmony_model()) as client:
        await client.chat()
        client.engine.model.reply = "lo"
        options = {"continue_final_message": True, "add_generation_prompt": False}
        assert (await client.both(messages=[user(SUM), assistant("Hel")], **options)).split == ("", "lo")
