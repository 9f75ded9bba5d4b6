"""Switches, budgets, reserves, schemas and stop strings, and the legs that they run on."""

import itertools
import json

import pytest
from aiohttp import web

from tests.support.harness import (
    CHINESE,
    FOREVER,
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
    until,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Model, Tokenizer, thinker
from tests.support.scripted.harmony import ANALYSIS, CALL, NEXT, harmony_model

ENGINES = {
    "plain": {},
    "batched": {"step": 5},
    "parser": {"reasoning_parser": True},
    "parser-batched": {"reasoning_parser": True, "step": 3},
    "special": {},
}
NO_SWITCH = TINY_TEMPLATE.replace("enable_thinking is defined and", "false and")
FORCED_CHOICES = ["required", {"type": "function", "function": {"name": "get_weather"}}]
PARROT = "A parrot 🦜 says 你好, 鹦鹉🦜"
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, {"type": "text", "text": JSON_SUM}]


@pytest.fixture(params=ENGINES)
async def client(request, dialect):
    model = Model(tokenizer=Tokenizer(**SPECIAL)) if request.param == "special" else None
    async with scripted(dialect, model, tool_parser=True, **ENGINES[request.param]) as client:
        await client.chat()
        client.engine.generations.clear()
        yield client


def rule(**fields):
    return {"models": [{"match": "tiny-*", **fields}]}


SWITCHES = [
    ({}, False, 0),
    ({"reasoning_effort": "high"}, True, 25),
    ({"reasoning": {"enabled": True}}, True, 25),
    ({"reasoning": {"effort": "low"}}, True, 25),
    ({"reasoning": {"max_tokens": 4}}, True, 4),
    ({"thinking": {"type": "enabled", "budget_tokens": 4}}, True, 4),
    ({"enable_thinking": True, "thinking_budget": 4}, True, 4),
    ({"enable_thinking": True, "thinking_token_budget": -1}, True, 25),
    ({"thinking_token_budget": 4}, True, 4),
    ({"reasoning_effort": "none"}, False, 0),
    ({"thinking": {"type": "disabled"}}, False, 0),
    ({"thinking_budget": 0}, False, 0),
    ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}}, False, 0),
    ({"enable_thinking": False, "chat_template_kwargs": {"thinking": True}}, True, 25),
]


@pytest.mark.every_api
async def test_every_spelling_reaches_the_models_own_switch(dialect, subtests):
    template = TINY_TEMPLATE.replace("enable_thinking is defined and enable_thinking is false", "not thinking")
    ours = {"reasoning", "thinking", "enable_thinking", "thinking_token_budget"}
    async with scripted(dialect, Model(template)) as client:
        for fields, on, count in SWITCHES:
            with subtests.test(fields=fields):
                reply = await client.both(**fields)
                assert (bool(reply.thinking), reply.reasoning_tokens, reply.content) == (on, count, SUM_ANSWER)
                assert not sent(client.engine).keys() & ours


@pytest.mark.every_api
async def test_effort_goes_to_the_nearest_level_that_the_template_takes(dialect):
    template = "{% if reasoning_effort in ['low', 'high'] %}{{ reasoning_effort }}"
    template += "{% else %}{% set enable_thinking = false %}{% endif %}"
    async with scripted(dialect, Model(template + TINY_TEMPLATE)) as client:
        for asked, level in [("minimal", "low"), ("max", "high"), ("none", "<|im")]:
            await client.chat(reasoning_effort=asked)
            assert client.engine.generations[-1].prompt.startswith(level)


BAD_VALUES = [
    ({"reasoning_effort": "lots"}, "reasoning_effort"),
    ({"thinking_budget": -2}, "thinking_budget"),
    ({"thinking_budget": 1.5}, "thinking_budget"),
    ({"thinking": "lots"}, "thinking"),
    ({"reasoning": {"max_tokens": "nine"}}, "reasoning.max_tokens"),
    ({"answer_reserve": -1}, "answer_reserve"),
    ({"enable_thinking": True, "reasoning_effort": "none"}, "reasoning_effort"),
    ({"enable_thinking": False, "thinking_budget": 9}, "thinking_budget"),
    ({"thinking_budget": 8, "thinking_token_budget": 9}, "thinking_token_budget"),
    ({"include_reasoning": True, "reasoning": {"exclude": True}}, "reasoning.exclude"),
    ({"stop": [1]}, "stop"),
]


@pytest.mark.every_api
async def test_bad_values_and_contradictions(subtests):
    async with scripted() as client:
        for fields, param in BAD_VALUES:
            with subtests.test(fields=fields):
                reply = await client.send({**client.body(), **fields})
                assert (reply.status, reply.error["param"]) == (400, param)


@pytest.mark.every_api
@pytest.mark.parametrize("options", [{}, OPENED], ids=["generated", "opened"])
async def test_budget(client, options, log, api):
    unbroken = await client.chat(**options)
    thought = thinking_ids(client.engine.generations[0].tokens, opened=True)
    decode = client.engine.model.tokenizer.decode
    for budget in (1, 2, 9, len(thought) - 1):
        reply = await client.both(thinking_budget=budget, logprobs=True, **options)
        own = max(budget - 1, 1)  # the last token is the newline that the template writes before its closer
        assert reply.split == (decode(thought[:own]).strip("\n"), SUM_ANSWER)
        assert (reply.reasoning_tokens, reply.estimated, reply.finish) == (budget, False, "stop")
        last = client.engine.generations[-1]
        assert reply.usage["prompt_tokens"] == unbroken.usage["prompt_tokens"]
        assert reply.usage["total_tokens"] == len(last.prompt_ids) + len(last.tokens)
        output = decode((last.prompt_ids + last.tokens[:-1])[unbroken.usage["prompt_tokens"] :])
        with_logprobs = {"chat": output, "responses": SUM_ANSWER, "messages": ""}[api]
        assert "".join(reply.logprobs).removesuffix("<|im_end|>") == with_logprobs
        assert (log[-1]["legs"], log[-1]["leg_causes"]) == (2, "budget")


@pytest.mark.every_api(quick=False)
async def test_a_request_under_its_budget_costs_one_generation(client):
    exact = client.engine.step == 1 or client.engine.dialect == "vllm"  # counts cannot see inside a step
    reply = await client.chat(thinking_budget=25 if exact else 30, stream=True)
    assert (reply.split, len(client.engine.generations)) == ((SUM_THOUGHT, SUM_ANSWER), 1)


@pytest.mark.every_api(quick=False)
@pytest.mark.slow
async def test_a_cut_at_every_position_of_the_emoji_reply(client):
    messages = [{"role": "system", "content": "SECRET"}, user(CHINESE)]
    for budget in range(1, 27):
        reply = await client.chat(messages=messages, thinking_budget=budget, stream=True)
        assert PARROT.startswith(reply.thinking) and reply.content == "🦜 你好，世界! 🎉", budget
        assert budget - 3 <= reply.reasoning_tokens <= budget or reply.thinking == PARROT
        assert "SECRET" not in reply.raw and "\ufffd" not in client.engine.generations[-1].prompt


@pytest.mark.every_api(quick=False)
async def test_a_cut_stops_the_engine(client):
    client.engine.delay = 0.001
    reply = await client.chat(FOREVER, thinking_budget=12)
    assert (reply.reasoning_tokens, reply.content) == (12, "I have thought enough.")
    await until(lambda: client.engine.generations[0].done)


@pytest.mark.every_api(quick=False)
async def test_a_spelled_closer_stays_spelled_on_the_next_leg(dialect):
    async with scripted(dialect) as client:
        reply = await client.chat(SPELLED, thinking_budget=9)
        assert reply.thinking == "The tag is </think> spelled"
        assert client.engine.generations[-1].prompt_ids.count(4) == 1


@pytest.mark.every_api(quick=False)
async def test_wrap_up_phrase_fits_inside_the_budget(dialect):
    async with scripted(dialect, settings=rule(wrap_up=" Time is up.")) as client:
        reply = await client.both(thinking_budget=9)
        assert (reply.split, reply.reasoning_tokens) == (("Start at  Time is up.", SUM_ANSWER), 9)
        assert (await client.both(thinking_budget=25)).thinking == SUM_THOUGHT
        assert (await client.both(thinking_budget=3)).reasoning_tokens == 3


@pytest.mark.every_api(quick=False)
async def test_the_operators_budgets(dialect):
    async with scripted(dialect, settings=rule(budget=5, max_budget=9, effort_budgets={"low": 3})) as client:
        asked = [
            {},
            {"reasoning_effort": "low"},
            {"thinking_budget": 7},
            {"thinking_budget": 99},
            {"thinking_budget": -1},
        ]
        assert [(await client.chat(**fields)).reasoning_tokens for fields in asked] == [5, 3, 7, 9, 9]


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("fields", [{"thinking_budget": 0}, {"reasoning_effort": "none"}])
@pytest.mark.parametrize("options", [{}, OPENED])
async def test_no_thinking_without_a_switch(dialect, fields, options):
    async with scripted(dialect, Model(NO_SWITCH)) as client:
        reply = await client.both(**fields, **options)
        assert (reply.split, reply.reasoning_tokens) == (("", SUM_ANSWER), 0)


@pytest.mark.every_api(quick=False)
async def test_max_tokens_holds_in_total(client, subtests):
    for limit in (6, 7, 8, 10):
        with subtests.test(limit=limit):
            reply = await client.both(thinking_budget=5, max_completion_tokens=limit, min_tokens=6)
            assert (reply.usage["completion_tokens"], reply.finish) == (limit, "length")


@pytest.mark.every_api(quick=False)
async def test_a_tool_call_is_never_cut(dialect):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
    async with scripted(dialect, Model(reply="<think>a b" + call), tool_parser=True) as client:
        assert (await client.both(tools=TOOLS, thinking_budget=3)).calls == [["get_weather", '{"city": "Paris"}']]


async def test_each_choice_has_its_own_budget(client):
    replies = itertools.cycle([thinker("a", "b"), thinker("c d e f g h i", "j")])
    chosen = {}
    client.engine.model.reply = lambda prompt, body: chosen.setdefault(body["seed"], next(replies))(prompt, body)
    reply = await client.chat(n=2, seed=7, thinking_budget=4, stream=True)
    assert sorted((said.thinking, said.content) for said in reply.choices.values()) == [("a", "b"), ("c d", "j")]
    assert (reply.reasoning_tokens, sorted(chosen)) == (7, [7, 8])


async def test_each_choice_has_its_own_seed_at_the_ends_of_the_range():
    async with scripted() as client:
        for seed, least, most in [(-(2**63), -(2**63), 0), (2**63 - 1, 0, 2**63 - 1), (2**64 - 1, 0, 2**64 - 1)]:
            assert (await client.chat(n=2, seed=seed, thinking_budget=4)).reasoning_tokens == 8
            seeds = {generation.body["seed"] for generation in client.engine.generations[-4:]}
            assert len(seeds) == 2 and seed in seeds and least <= min(seeds) and max(seeds) <= most


async def test_a_seed_that_asks_for_a_random_one_does_so_for_every_choice():
    async with scripted() as client:
        await client.chat(n=2, seed=-1, thinking_budget=4)
        assert [generation.body["seed"] for generation in client.engine.generations[-4:]] == [-1] * 4


async def test_the_largest_integers_fail_no_request_that_has_several_legs(dialect, subtests):
    names = ["max_tokens", "max_completion_tokens", "min_tokens", "thinking_budget", "answer_reserve", "top_logprobs"]
    async with scripted(dialect) as client:
        for name, value in itertools.product(names, [-(2**63), 2**64 - 1]):
            with subtests.test(name, value=value):
                reply = await client.chat(**{"n": 2, "thinking_budget": 4, name: value})
                assert reply.status in (200, 400)


async def test_ids_add_up_across_legs(client):
    reply = await client.chat(thinking_budget=5, return_token_ids=True)
    last = client.engine.generations[-1]
    assert reply.ids == (last.prompt_ids + last.tokens)[reply.usage["prompt_tokens"] :]


@pytest.mark.every_api(quick=False)
async def test_hidden_thinking_with_a_budget(client, api):
    reply = await client.both(reasoning={"max_tokens": 9, "exclude": True}, logprobs=True)
    assert (reply.split, reply.reasoning_tokens) == (("", SUM_ANSWER), 9)
    if api != "messages":  # which has no logprobs
        assert "".join(reply.logprobs).removesuffix("<|im_end|>").strip() == SUM_ANSWER


@pytest.mark.every_api
async def test_reserve_keeps_room_for_the_answer(client):
    reply = await client.both(FOREVER, max_tokens=30, answer_reserve=10)
    assert (reply.content, reply.finish, reply.reasoning_tokens) == ("I have thought enough.", "stop", 17)


@pytest.mark.every_api(quick=False)
async def test_reserve_without_max_tokens_uses_the_context(dialect):
    async with scripted(dialect, context=60, settings={"answer_reserve": 10}) as client:
        assert (await client.both(FOREVER)).content == "I have thought enough."


@pytest.mark.every_api(quick=False)
async def test_reserve_continues_a_model_that_ends_its_turn_while_thinking(client, log):
    client.engine.model.reply = lambda prompt, _: "c" if "</think>" in prompt else "<think>a b"
    reply = await client.both(answer_reserve=10)
    assert (reply.split, reply.reasoning_tokens, reply.usage["completion_tokens"]) == (("a b", "c"), 3, 8)
    assert log[-1]["leg_causes"] == "no_answer"


@pytest.mark.every_api
async def test_schema_after_the_thinking(client, subtests):
    for options, budget in itertools.product([{}, OPENED], [None, 9]):
        with subtests.test(options=options, budget=budget):
            reply = await client.both(JSON_SUM, response_format=SCHEMA, thinking_budget=budget, **options)
            assert SUM_THOUGHT.startswith(reply.thinking) and json.loads(reply.content) == {"answer": 5}
            assert reply.reasoning_tokens == (budget or 25 - bool(options))


@pytest.mark.every_api
async def test_forced_tool_after_the_thinking(client, subtests):
    for choice, budget in itertools.product(FORCED_CHOICES, [None, 9]):
        with subtests.test(choice=choice, budget=budget):
            reply = await client.both(tools=TOOLS, tool_choice=choice, thinking_budget=budget)
            assert reply.thinking and (reply.content, reply.calls[0][0]) == ("", "get_weather")


@pytest.mark.every_api(quick=False)
async def test_a_model_that_skips_its_thinking_still_gets_the_schema(dialect):
    async with scripted(dialect) as client:
        await client.chat()
        client.engine.model.reply = lambda _, body: '{"answer": 1}' if body.get("response_format") else "Free text."
        reply = await client.both(response_format=SCHEMA)
        assert (reply.split, reply.usage["completion_tokens"]) == (("", '{"answer": 1}'), 7)


@pytest.mark.every_api(quick=False)
async def test_a_schema_is_left_to_the_engine_if_it_gates_or_thinking_is_off(client):
    fields = {"response_format": SCHEMA, **({} if client.engine.reasoning_parser else OFF)}
    await client.chat(JSON_SUM, **fields)  # the first schema makes the proxy try the engine's gate
    client.engine.generations.clear()
    await client.chat(JSON_SUM, **fields)
    assert len(client.engine.generations) == 1


@pytest.mark.every_api(quick=False)
async def test_sglangs_gate_does_not_drop_the_schema():
    said = assistant(f"<think>\n{SUM_THOUGHT}\n</think>\n\n")
    for template in (TINY_TEMPLATE, NO_SWITCH):
        async with scripted("sglang", Model(template), reasoning_parser=True) as client:
            cut = await client.both(response_format=SCHEMA, thinking_budget=5)
            continued = await client.both(
                messages=[user(SUM), said], continue_final_message=True, response_format=SCHEMA
            )
            assert [json.loads(reply.content) for reply in (cut, continued)] == [{"answer": 5}] * 2


@pytest.mark.every_api(quick=False)
async def test_a_bad_schema_costs_no_thinking_and_a_good_one_is_checked_once(dialect):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "no-such-type"}}}
    async with scripted(dialect) as client:
        await client.chat()
        generations = client.engine.generations
        generations.clear()
        assert (await client.chat(response_format=bad, stream=True)).status == 400
        await client.both(response_format=SCHEMA)
        assert [generation.body.get("max_tokens") for generation in generations] == [1, 1, *[None] * 4]


@pytest.mark.every_api
async def test_a_schema_is_not_marked_as_loose_unless_its_client_says_so():
    async with scripted("sglang") as client:
        await client.chat(JSON_SUM, response_format=SCHEMA)
        assert "strict" not in sent(client.engine)["response_format"]["json_schema"]


STOPS = [
    (["the sum"], SUM_ANSWER, 35),
    (" is", "The answer", 31),
    (["5.!", "swer i"], "The an", 31),
    (["5."], "The answer is ", 34),
]


@pytest.mark.every_api
async def test_stop_strings_match_the_answer_only(client, subtests, api):
    for stop, content, tokens in STOPS:
        with subtests.test(stop=stop):
            reply = await client.both(stop=stop, logprobs=True)
            assert reply.split == (SUM_THOUGHT, content)
            assert (reply.finish, reply.usage["completion_tokens"]) == ("stop", tokens)
            if api == "chat":  # no other has logprobs for the thinking
                assert len([token for token in reply.logprobs if token != "<|im_end|>"]) == min(tokens, 34)


@pytest.mark.every_api
async def test_a_stop_string_leaves_the_parts_of_one_step_in_order(dialect):
    settings = {**rule(format="think_reopen"), "exact_text": True}
    async with scripted(dialect, settings=settings) as client:
        await client.chat()
        client.engine.model.reply = "<think>a</think>First z<think>b</think>\nSecond"
        parts = [("thinking", "a"), ("text", "First z"), ("thinking", "b"), ("text", "\nSecond")]
        for client.engine.step in (1, 50):
            assert (await client.both(stop=["zzz"])).parts == parts


@pytest.mark.every_api(quick=False)
async def test_a_stop_string_stops_the_engine(client):
    client.engine.model.reply = lambda *_: itertools.chain(["<think>a</think>b STOP"], itertools.repeat(" more"))
    assert (await client.both(stop="STOP", include_stop_str_in_output=True)).content == "b STOP"
    await until(lambda: all(generation.done for generation in client.engine.generations))


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("budget", [None, 5])
async def test_a_stop_string_with_a_marker_keeps_its_plain_meaning(dialect, budget):
    async with scripted(dialect) as client:
        reply = await client.both(stop=["</think>"], thinking_budget=budget)
        assert (reply.content, reply.finish, reply.reasoning_tokens) == ("", "stop", budget or 25)


@pytest.mark.every_api(quick=False)
async def test_an_engine_that_ignores_the_ids_is_noticed(dialect):
    async with scripted(dialect, tool_parser=True) as client:
        await client.chat()
        client.engine.ids_on_chat = False  # after the probe, which would have noticed
        reply = await client.both(thinking_budget=6, logprobs=True, top_logprobs=1)
        assert reply.split == ("Start at 2", SUM_ANSWER)
        assert client.engine.generations[-1].body["max_tokens"] > 16
        assert (await client.chat(WEATHER, tools=TOOLS, thinking_token_budget=2)).error["code"] == "unsupported_control"


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(
    "options", [{}, {"ids": False}, {"ids": False, "counts": False}], ids=["admin-key", "counts", "text"]
)
async def test_without_ids_a_cut_goes_on_from_the_text(options):
    async def locked(request, _):
        return web.Response(status=401) if request.path == "/abort_request" else None

    async with scripted("sglang", intercept=locked, delay=0.001, **options) as client:
        reply = await client.both(FOREVER, thinking_budget=8)
        assert reply.split == ("Wait, let me check again", "I have thought enough.")
        assert (reply.reasoning_tokens, reply.estimated) == (8, True)


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("fields", [{"thinking_budget": 5}, {"response_format": SCHEMA}])
async def test_images_are_kept_on_every_leg(dialect, fields):
    async with scripted(dialect) as client:
        reply = await client.both(IMAGE, **fields)
        assert reply.thinking and json.loads(reply.content) == {"answer": 5}
        assert ["<image>" in generation.prompt for generation in client.engine.generations[-4:]] == [True] * 4


@pytest.mark.every_api
async def test_what_cannot_be_honoured_is_refused_but_a_default_is_skipped(log, api):
    template = TINY_TEMPLATE.replace("{{- m.content or '' }}", "{{- m.content.split('</think>')[-1] }}")
    async with scripted("vllm", Model(template), settings=rule(budget=3)) as client:
        refused = await client.chat(IMAGE, thinking_token_budget=5)
        assert (refused.status, refused.error["param"]) == (400, "thinking_token_budget") and "images" in refused.raw
        assert ((await client.chat(IMAGE)).thinking, log[-1]["skipped"]) == (SUM_THOUGHT, "budget")
        if api == "messages":  # its clients cannot turn thinking on without naming a budget
            served = await client.chat(IMAGE, thinking={"type": "enabled", "budget_tokens": 5})
            assert (served.thinking, log[-1]["skipped"]) == (SUM_THOUGHT, "budget")


@pytest.mark.every_api
async def test_a_cap_ends_a_choice_whose_images_allow_no_second_leg():
    template = TINY_TEMPLATE.replace("{{- m.content or '' }}", "{{- m.content.split('</think>')[-1] }}")
    async with scripted("vllm", Model(template), settings=rule(max_budget=3)) as client:
        reply = await client.both(IMAGE, max_tokens=1000)
        assert (reply.reasoning_tokens, reply.content, reply.finish) == (3, "", "length")
    async with scripted("vllm", Model(template), settings=rule(max_budget=300)) as client:
        assert (await client.both(IMAGE, max_tokens=1000)).content


@pytest.mark.every_api(quick=False)
async def test_a_model_that_does_not_reason(api):
    async with scripted("vllm", Model("{{ messages[0].content }}", reply="Hi")) as client:
        for fields in ({"reasoning_effort": "high"}, {"thinking_budget": 5}, {"enable_thinking": False}):
            assert (await client.chat(**fields)).content == "Hi"
        asked = await client.chat(enable_thinking=True)
        if api == "messages":  # whose agents ask every model to think
            assert asked.content == "Hi"
        else:
            assert asked.error["code"] == "unsupported_control"


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize(("dialect", "parser"), [("vllm", "harmony"), ("vllm", False), ("sglang", False)])
@pytest.mark.parametrize("step", [1, 4])
async def test_harmony(dialect, parser, step):
    async with scripted(dialect, harmony_model(), reasoning_parser=parser, tool_parser=True, step=step) as client:
        for budget, thinking in [(0, ""), (4, "Start at 2")]:
            reply = await client.both(thinking_budget=budget, top_p=0.5)
            assert (reply.split, reply.reasoning_tokens) == ((thinking, SUM_ANSWER), budget)
        last = client.engine.generations[-1].body
        assert ("prompt" in last, last["top_p"]) == (bool(parser), 0.5)
        reply = await client.both(response_format=SCHEMA, thinking_budget=4 if parser else None)
        assert reply.thinking and json.loads(reply.content) == {"answer": 5}

        client.engine.model.reply = lambda prompt, _: (
            CALL if prompt.endswith("b" + NEXT) else f"{ANALYSIS}a b c d e f g h"
        )
        assert (await client.both(tools=TOOLS, thinking_budget=2)).calls == [["get_weather", '{"city": "Paris"}']]


@pytest.mark.every_api(quick=False)
async def test_a_model_that_keeps_reopening_is_not_given_legs_for_ever(dialect):
    async with scripted(dialect, Model(reply="<think>a b c</think>d"), settings=rule(format="think_reopen")) as client:
        reply = await client.both(thinking_budget=2)
        assert (reply.split, reply.finish) == (("a", ""), "length")
        assert sent(client.engine)["logit_bias"] == {"3": -100}


@pytest.mark.every_api(quick=False)
async def test_a_budget_holds_while_text_lags():
    async with scripted("vllm") as client:
        reply = await client.both(thinking_budget=4, stop=["</think>" + "z" * 30])
        assert (reply.split, reply.reasoning_tokens) == (("Start at", SUM_ANSWER), 4)


@pytest.mark.every_api(quick=False)
async def test_min_tokens_does_not_keep_the_thinking_from_ending(dialect):
    async with scripted(dialect) as client:
        await client.chat(response_format=SCHEMA, min_tokens=30)
        assert [generation.body.get("min_tokens") for generation in client.engine.generations[-2:]] == [None, 3]


@pytest.mark.every_api(quick=False)
async def test_a_reply_in_one_piece_escapes_neither_the_cap_nor_its_stop_strings():
    async with scripted("vllm", settings=rule(max_budget=3)) as client:
        assert (await client.chat(prompt_logprobs=0)).error["param"] == "max_tokens"
        assert (await client.chat(prompt_logprobs=0, max_tokens=3)).reasoning_tokens == 2
        assert (await client.chat(prompt_logprobs=0, max_tokens=3, stop="is")).error["param"] == "stop"


@pytest.mark.every_api(quick=False)
async def test_the_operators_reserve_leaves_half_for_thinking():
    async with scripted(settings={"answer_reserve": 1000}) as client:
        assert (await client.chat(FOREVER, max_tokens=40)).reasoning_tokens == 17
