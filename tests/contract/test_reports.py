"""The log, and on request the reply, say which limits applied and what became of the thinking."""

import pytest

from tests.support.harness import (
    CHINESE,
    FOREVER,
    JSON_SUM,
    OFF,
    OPENED,
    SCHEMA,
    SPELLED,
    SUM,
    SUM_ANSWER,
    TOOLS,
    WEATHER,
    assistant,
    bearer,
    chat_body,
    scripted,
    until,
    user,
)
from tests.support.pools import pair
from tests.support.reports import ASK, LOGPROBS, TOKENS, check_positions, reports_in
from tests.support.scripted import TINY_TEMPLATE, Model
from tests.support.scripted.harmony import harmony_model

ENGINES = {"plain": {}, "batched": {"step": 5}, "parser": {"reasoning_parser": True, "step": 3}}
NO_RESTORING = {"X-Restore-Thinking": "false"}


async def line_of(log, reply):
    def lines():
        return [each for each in log if each["event"] == "request" and each["request_id"] == request_id]

    request_id = reply.headers["X-Request-Id"]
    await until(lines)
    return lines()[0]


def asking(dialect, *, stream):
    return {"stream": stream, **(LOGPROBS if stream and dialect == "sglang" else TOKENS)}


def gives_up(prompt, _):
    """Ends its turn inside its thinking, and answers only if that is closed for it."""
    return "Five." if "</think>" in prompt else "<think>\nI give up."


ENDS = [
    (SUM, {}, {"thinking_end": "model", "budget": None, "unanswered": None, "effort": None}),
    (SUM, {"thinking_budget": 100}, {"thinking_end": "model", "budget": 100}),
    (SUM, {"thinking_budget": 6}, {"thinking_end": "budget", "budget": 6}),
    (FOREVER, {"thinking_budget": 5000}, {"thinking_end": "budget", "budget": 120}),
    (FOREVER, {"answer_reserve": 20, "max_tokens": 40}, {"thinking_end": "reserve", "budget": 17, "max_tokens": 40}),
    (FOREVER, {"answer_reserve": 20, "max_tokens": 40, "thinking_budget": 5}, {"thinking_end": "budget", "budget": 5}),
    (FOREVER, {"max_tokens": 9}, {"thinking_end": "length", "max_tokens": 9, "unanswered": 1}),
    (SUM, {"stop": ["The"]}, {"thinking_end": "model", "unanswered": 1, "stopped": 1, "first_answer_ms": None}),
    (SUM, {"stop": [" is"]}, {"thinking_end": "model", "unanswered": None, "stopped": 1}),
    (JSON_SUM, {"response_format": SCHEMA}, {"thinking_end": "model"}),
    (SUM, {"reasoning_effort": "none"}, {"thinking_end": None, "effort": "none"}),
    (SUM, {"reasoning_effort": "high"}, {"thinking_end": "model", "effort": "high"}),
]


@pytest.mark.parametrize("engine", ENGINES)
async def test_the_log_says_what_applied_and_why_the_thinking_ended(dialect, engine, log, subtests):
    capped = {"models": [{"match": "*", "max_budget": 120}]}
    async with scripted(dialect, **ENGINES[engine]) as free, scripted(dialect, settings=capped) as limited:
        for question, fields, expected in ENDS:
            with subtests.test(fields=fields):
                client = limited if fields.get("thinking_budget") == 5000 else free
                line = await line_of(log, await client.chat(question, stream=True, **fields))
                assert {name: line.get(name) for name in expected} == expected


async def test_the_log_tells_the_two_silent_endings_apart(dialect, log):
    async with scripted(dialect, Model(reply=gives_up)) as client:
        alone = await line_of(log, await client.chat())
        helped = await line_of(log, reply := await client.chat(answer_reserve=20, max_tokens=60))
        bound = await line_of(log, await client.chat(response_format=SCHEMA))
    async with scripted(dialect, Model(reply="<think>\nDone.\n</think>")) as client:
        silent = await line_of(log, await client.chat())
    assert (alone["thinking_end"], alone["unanswered"]) == ("end_of_turn", 1)
    assert (helped["thinking_end"], helped.get("unanswered"), reply.content) == ("end_of_turn", None, "Five.")
    assert bound["thinking_end"] == "end_of_turn"
    assert (silent["thinking_end"], silent["unanswered"], silent.get("stopped")) == ("model", 1, None)


async def test_a_loop_is_named_whoever_finds_it(log):
    detection = {"repetition_detection": {"max_pattern_size": 20, "min_pattern_size": 1, "min_count": 3}}
    async with scripted("vllm") as client:
        left = await line_of(log, await client.chat(FOREVER, **detection))
        for fields in (detection, {}):
            reply = await client.chat(FOREVER, stop_loops=True, **fields, **TOKENS)
            (report,) = check_positions(reply)
            assert report["thinking_end"] == (await line_of(log, reply))["thinking_end"] == "loop"
            assert reply.content and report["inserted"]
    assert (left["thinking_end"], left["unanswered"], left.get("stopped")) == ("loop", 1, None)


async def test_the_log_has_the_effort_that_the_template_got(log):
    template = "{% if reasoning_effort in ['low', 'high'] %}{{ reasoning_effort }}{% endif %}"
    async with scripted("vllm", Model(template + TINY_TEMPLATE)) as client:
        nearest = await line_of(log, await client.chat(reasoning_effort="max"))
        own = await line_of(log, await client.chat(chat_template_kwargs={"reasoning_effort": "SECRET"}))
    assert nearest["effort"] == "high" and "effort" not in own


async def test_the_line_of_a_404_has_only_known_words_of_its_path(log):
    paths = {
        "/v1/v1/chat/completions": "/v1/v1/chat/completions",
        "/secret/api/tags?key=secret": "/*/api/tags",
        "/v1" * 50: "/v1" * 7 + "/*",
    }
    async with scripted() as client:
        for path, logged in paths.items():
            async with client.get(path) as response:
                line = await line_of(log, response)
            assert (line["status"], line["path"]) == (404, logged)


@pytest.mark.every_api
async def test_a_reply_has_a_report_only_on_request(dialect):
    async with scripted(dialect) as client:
        for stream in (False, True):
            reply = await client.chat(stream=stream, thinking_budget=6, **ASK)
            assert not any(ASK.keys() & request.body.keys() for request in client.engine.requests if request.body)
            # The tokens are the opener, five of the model's, and our newline, closer and blank line.
            expected = {"index": 0, "thinking_end": "budget", "budget": 6, "thinking_tokens": 6, "answer_start": 8}
            assert reports_in(reply) == [{**expected, "inserted": [6, 7, 8], "estimated": False}]
            assert (reply.content, reply.reasoning_tokens) == (SUM_ANSWER, 6)
            assert "thinking_report" not in (await client.chat(stream=stream, thinking_budget=6)).raw
        refused = await client.chat(return_thinking_report="perhaps")
    assert refused.status == 400 and "return_thinking_report" in refused.raw


CASES = [
    (SUM, {}),
    (SUM, OPENED),
    (SUM, OFF),
    (SUM, {"max_tokens": 5}),
    (SUM, {"stop": [" is"], "thinking_budget": 4}),
    (SUM, {"thinking_budget": 7, "n": 2}),
    (SPELLED, {}),
    (CHINESE, {"thinking_budget": 6}),
    (JSON_SUM, {"response_format": SCHEMA}),
    (WEATHER, {"tools": TOOLS, "thinking_budget": 3}),
]


@pytest.mark.parametrize("engine", ["plain", "batched"])
async def test_positions_line_up_with_ids_and_logprobs(dialect, engine, subtests):
    settings = {"models": [{"match": "*", "wrap_up": "So."}]}
    async with scripted(dialect, settings=settings, **ENGINES[engine]) as client:
        for question, fields in CASES:
            with subtests.test(question=question, fields=fields):
                reply = await client.chat(question, **fields, **asking(dialect, stream=engine == "plain"))
                reports = check_positions(reply, opened=fields is OPENED)
                assert len(reports) == fields.get("n", 1)
                assert all(each["inserted"] for each in reports) or "thinking_budget" not in fields


async def test_each_choice_has_its_own_report(dialect, log):
    async with scripted(dialect, Model(reply=["<think>a b</think>c", "<think>a b c d e f g h i", "c"])) as client:
        reply = await client.chat(n=3, max_tokens=7, **TOKENS)
    seen = [(each["thinking_end"], each["thinking_tokens"], each["answer_start"]) for each in check_positions(reply)]
    assert seen == [("model", 2, 4), ("length", 6, None), (None, 0, 0)]
    assert (await line_of(log, reply))["thinking_end"] == "length,model"


async def test_positions_leave_hidden_tokens_out(dialect):
    async with scripted(dialect) as client:
        reply = await client.chat(thinking_budget=6, include_reasoning=False, **TOKENS)
    (report,) = reports_in(reply)
    assert (report["answer_start"], report["inserted"], report["estimated"]) == (0, [0], False)
    assert reply.logprobs[:2] == ["\n\n", "The"] and report["thinking_tokens"] == 6


async def test_the_answer_of_a_routed_format_starts_after_its_header(dialect):
    async with scripted(dialect, harmony_model()) as client:
        reply = await client.chat(thinking_budget=2, **TOKENS)
    (report,) = reports_in(reply)
    assert "".join(reply.logprobs[report["answer_start"] :]).startswith(reply.content) and not report["estimated"]
    assert "".join(reply.logprobs[at] for at in report["inserted"]).endswith("final<|message|>")


async def test_a_report_is_exact_or_says_that_it_is_not_behind_an_engines_parser(dialect):
    async with scripted(dialect, reasoning_parser=True, tool_parser=True) as client:
        for question, fields in CASES:
            reply = await client.chat(question, **fields, **asking(dialect, stream=True))
            if sum(len(said.logprobs) for said in reply.choices.values()) == reply.usage["completion_tokens"]:
                check_positions(reply, opened=fields is OPENED)
            else:
                assert all(report["estimated"] for report in reports_in(reply))


@pytest.mark.slow
@pytest.mark.parametrize("successor", ["vllm", "sglang"])
async def test_a_report_is_the_same_after_a_failover(dialect, successor, log):
    async with pair([dialect, successor]) as client:
        fields = {"thinking_budget": 8, **asking(dialect, stream=True)}
        expected = check_positions(await client.chat(**fields))
        for tokens in range(1, 9):
            client.engine.fail_after = tokens, "error"
            reply = await client.chat(**fields)
            assert (await line_of(log, reply))["failovers"] == 1
            if dialect == "vllm":
                assert check_positions(reply) == expected
            else:  # its stream has no ids, so the successor goes on from text
                assert reports_in(reply) == [{**expected[0], "estimated": True}]


async def test_positions_after_a_lost_logprob_are_marked_as_estimates():
    async with scripted("sglang") as client:
        reply = await client.chat(CHINESE, stream=True, **LOGPROBS)
        (without,) = reports_in(await client.chat(CHINESE, stream=True, **ASK))
    assert reply.logprobs.index("</think>") + 1 < without["answer_start"] and not without["estimated"]
    assert reports_in(reply) == [{**without, "estimated": True}]


async def test_positions_from_text_are_marked_as_estimates():
    async with pair(["sglang", "sglang"]) as client:
        (expected,) = reports_in(await client.chat(stream=True, **ASK))
        client.engine.fail_after = 5, "error"
        assert reports_in(await client.chat(stream=True, **ASK)) == [{**expected, "estimated": True}]
    assert not expected["estimated"]


@pytest.mark.every_api
async def test_a_header_turns_restoring_off_for_one_request(dialect, log):
    later = {"messages": [user(SUM), assistant(SUM_ANSWER), user("What is 1 + 2?")]}
    async with scripted(dialect) as client:
        key = bearer("key")
        before = await client.chat(headers=key, **later)
        await client.chat(headers=key | NO_RESTORING)  # its own thinking is still stored
        without = await client.chat(headers=key | NO_RESTORING, **later)
        restored = await client.chat(headers=key, **later)
        refused = await client.chat(headers={"X-Restore-Thinking": "never"})
    assert before.usage["prompt_tokens"] == without.usage["prompt_tokens"] < restored.usage["prompt_tokens"]
    assert (await line_of(log, without))["restore"] == {"off": 1}
    assert refused.status == 400 and "X-Restore-Thinking" in refused.raw


async def test_a_page_may_send_that_header():
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-restore-thinking"}
    async with (
        scripted(settings={"cors_origin": ["https://app.example"]}) as client,
        client.session.options(client.url + client.path, headers={"Origin": "https://app.example", **asks}) as reply,
    ):
        assert reply.headers["Access-Control-Allow-Headers"] == "x-restore-thinking"


async def test_inline_thinking_that_comes_back_is_logged_as_the_clients(log):
    inline = {"X-Reasoning-Field": "inline"}
    async with scripted(tool_parser=True) as client:
        first = await client.send(chat_body(WEATHER, tools=TOOLS), inline)
        turn = first.events[0]["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": first.call_ids[0], "content": "Sunny"}
        second = await client.chat(messages=[user(WEATHER), turn, result], tools=TOOLS, headers=inline)
    assert turn["content"].startswith("<think>") and (await line_of(log, second))["restore"] == {"client": 1}
