"""Probing, pins, formats from elsewhere, and the `check` and `formats` commands."""

import asyncio
import json

import pytest
from aiohttp import web
from click.testing import CliRunner

from proxy.cli.commands import main
from tests.support.harness import (
    CHAT,
    COMMAND,
    OPENED,
    SUM,
    SUM_ANSWER,
    SUM_THOUGHT,
    assistant,
    checked,
    proxy_process,
    scripted,
    until,
    user,
)
from tests.support.scripted import TINY_TEMPLATE, Engine, Model, Tokenizer, thinker

BARE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"


def probes(log):
    return [line for line in log if line["event"] == "model_probed"]


def renamed(start, end, **tokenizer):
    template = TINY_TEMPLATE.replace("</think>", end).replace("<think>", start)
    return Model(template, Tokenizer(**tokenizer), reply=thinker("a b", "c", start, end))


async def command(*arguments, env=None):
    process = await asyncio.create_subprocess_exec(COMMAND, *arguments, stdout=asyncio.subprocess.PIPE, env=env)
    return (await process.communicate())[0].decode(), process.returncode


async def test_one_probe_however_many_wait(dialect, log):
    async with scripted(dialect, delay=0.001) as client:
        replies = await asyncio.gather(*(client.chat() for _ in range(20)))
        assert {reply.split for reply in replies} == {(SUM_THOUGHT, SUM_ANSWER)}
        assert len(probes(log)) == 1


@pytest.mark.parametrize("path", ["/v1/models", CHAT])
async def test_a_failed_probe_is_not_cached(dialect, path, log):
    async def overloaded(request, _):
        return web.Response(status=503) if request.path == path else None

    async with scripted(dialect, intercept=overloaded) as client:
        assert (await client.chat()).error["code"] == "probe_failed"
        assert any(line["event"] == "probe_failed" for line in log)
        client.engine.intercept = None
        assert (await client.chat()).split == (SUM_THOUGHT, SUM_ANSWER)


async def test_an_engine_that_comes_back_with_another_model_is_probed_again(dialect):
    async with scripted(dialect) as client:
        await client.chat()
        await client.engine.stop()
        assert (await client.chat()).status == 502
        client.engine.model = renamed("<seed:think>", "</seed:think>", added=["<seed:think>", "</seed:think>"])
        await client.engine.start()
        assert (await client.chat()).split == ("a b", "c")


async def test_an_old_profile_is_renewed(log):
    async with scripted(settings={"probe_max_age": 0.01}) as client:
        await client.chat()
        await asyncio.sleep(0.02)
        await client.chat()
        await until(lambda: len(probes(log)) == 2)


@pytest.mark.parametrize(
    ("start", "end", "tokens"),
    [
        ("<thought>", "</thought>", "added"),
        ("<think:v9>", "</think:v9>", "special"),
        ("<reasoning>", "</reasoning>", None),
    ],
)
async def test_tags_that_are_not_in_the_catalogue(dialect, start, end, tokens, log):
    groups = {"added": [], "special": ["<|im_start|>"]}
    groups.get(tokens, []).extend([start, end])
    async with scripted(dialect, renamed(start, end, **groups)) as client:
        for options in ({}, OPENED):
            assert (await client.both(**options)).split == ("a b", "c")
        assert log[-1]["format"] == "inferred"


async def test_a_fine_tune_whose_template_says_nothing(dialect):
    async with scripted(dialect, Model(BARE, Tokenizer(added=[]))) as client:
        assert (await client.both()).split == (SUM_THOUGHT, SUM_ANSWER)


async def test_a_wrapped_answer_is_found_with_thinking_off(dialect, log):
    model = Model(tokenizer=Tokenizer(added=[]), reply=thinker("a b " * 9, "<answer>\0\nc\n\0</answer>"))
    async with scripted(dialect, model) as client:
        assert ((await client.both()).content, log[-1]["format"]) == ("c", "hunyuan_a13b")


async def test_an_engine_with_no_tokenizer_routes(dialect):
    async def missing(request, _):
        return web.Response(status=404) if "tokenize" in request.path else None

    async with scripted(dialect, Model(defaults={"open_think": True}), intercept=missing) as client:
        assert (await client.both()).split == (SUM_THOUGHT, SUM_ANSWER)
        assert not (await checked(client.engine))["ok"]


async def test_thinking_goes_back_where_the_template_reads_it(dialect):
    async with scripted(dialect, Model(TINY_TEMPLATE.replace("reasoning_content", "thinking"))) as client:
        await client.chat(messages=[user("Hi"), assistant("Hello", reasoning="MY PLAN"), user(SUM)])
        assert "MY PLAN" in client.engine.generations[-1].prompt


@pytest.mark.parametrize(
    ("settings", "split"),
    [
        ({"models": [{"match": "other"}, {"match": "tiny-*", "start": "[[", "end": "]]"}]}, ("a", "b[[c]]")),
        (
            {"models": [{"match": "*", "format": "none"}, {"match": "*", "start": "[[", "end": "]]"}]},
            ("", "[[a]]b[[c]]"),
        ),
        ({"formats": {"mine": {"start": "[[", "end": "]]", "reopen": True}}}, ("ac", "b")),
        (
            {
                "formats": {"mine": {"start": "[[", "end": "]]", "aliases": ["m"]}},
                "models": [{"match": "*", "format": "m"}],
            },
            ("a", "b[[c]]"),
        ),
    ],
)
async def test_formats_from_the_config(dialect, settings, split):
    async with scripted(dialect, Model(BARE, reply="[[\0a\0]]\0b[[\0c]]"), settings=settings) as client:
        assert (await client.both()).split == split


async def test_an_engines_parser_name_pins_a_format(log):
    async with scripted(settings={"models": [{"match": "*", "format": "glm45"}]}) as client:
        assert ((await client.chat()).thinking, log[-1]["format"]) == (SUM_THOUGHT, "think_reopen")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            '[[models]]\nmatch = "*"\nformat = "qwen-3"',
            "models[1].format: there is no format 'qwen-3'; did you mean qwen3",
        ),
        ('[[models]]\nmatch = "*"\nstart = "<a>"', "models[1]: give either"),
        ('[formats.mine]\nstart = "<a>"', "formats.mine: a format needs"),
        ('[formats.mine]\nstart = "<a>"\nend = "<b>"\nreopens = true', "formats.mine.reopens: no such setting"),
    ],
)
def test_a_wrong_format_stops_start_up(tmp_path, text, named):
    (tmp_path / "c.toml").write_text(text)
    result = CliRunner().invoke(
        main, ["serve", "--backend", "http://127.0.0.1:1", "--config", str(tmp_path / "c.toml")]
    )
    assert result.exit_code == 2 and named in result.output


async def test_a_package_adds_a_format(tmp_path):
    (tmp_path / "extra.py").write_text('FORMATS = {"brackets": {"start": "[[", "end": "]]"}}')
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1")
    (info / "entry_points.txt").write_text("[thinkproxy.formats]\nextra = extra:FORMATS")
    env = {"PYTHONPATH": str(tmp_path)}
    listing, _ = await command("formats", env=env)
    assert all(word in listing for word in ("brackets", "harmony", "gpt-oss"))
    async with (
        Engine("vllm", Model(BARE, reply="[[\0a\0]]\0b")) as engine,
        proxy_process("--backend", engine.url, env=env) as client,
    ):
        assert (await client.chat()).split == ("a", "b")


@pytest.mark.slow
async def test_check(dialect):
    async with Engine(dialect, api_key="k") as engine:
        flags = ["check", "--backend", engine.url]
        text, status = await command(*flags)
        assert status == 1 and "--backend-key" in text
        text, status = await command(*flags, "--backend-key", "k")
        assert status == 0 and SUM_THOUGHT in text and "think_strict" not in text
        text, _ = await command(*flags, "--backend-key", "k", "--json")
    (model,) = json.loads(text)["backends"][0]["models"]
    assert (model["engine"], model["version"]) == (dialect, {"vllm": "0.35.0", "sglang": "1.0.1"}[dialect])
    assert model["marker_ids"] == {"<think>": 3, "</think>": 4, "<tool_call>": 5}
    assert (model["starting_state"], model["switch"]["name"]) == ("undecided", "enable_thinking")
    assert (model["sample"]["content"], model["sample"]["reasoning_tokens"]) == (SUM_ANSWER, 25)
    assert (await command(*flags))[1] == 1


async def test_check_notices_a_wrong_pin():
    async with Engine("vllm") as engine:
        report = await checked(engine, models=[{"match": "*", "format": "seed_oss"}])
        assert not report["ok"] and "those of think" in str(report)


async def test_one_500_does_not_pass_for_a_refusal(dialect):
    failures = [web.Response(status=500)]

    async def fail_once(request, body):
        asked = request.path == "/tokenize" and body.get("chat_template_kwargs") == {"enable_thinking": False}
        return failures.pop() if asked and failures else None

    async with scripted(dialect, intercept=fail_once) as client:
        assert (await client.chat(enable_thinking=False)).usage["completion_tokens"] == 7


async def test_thinking_that_would_land_in_the_answer_is_not_sent_there():
    parts = "{% for p in m.content %}{{ p.thinking or p.text }}{% endfor %}"
    template = BARE.replace("{{ m.content }}", "<think></think>{{ m.content if m.content is string }}")
    template = template.replace("<|im_end|>", "{% if m.content is not string %}" + parts + "{% endif %}<|im_end|>")
    async with scripted("vllm", Model(template)) as client:
        await client.chat(messages=[user("Hi"), assistant("Hello", reasoning="SECRET"), user(SUM)])
        assert "SECRET" not in client.engine.generations[-1].prompt


@pytest.mark.parametrize(
    ("tail", "reply", "split"),
    [
        ("", "<|think|>\0" + "a " * 20 + "\0<|/think|>\0b", ("a " * 20, "b")),
        ("<|no_think|>", "b", ("", "b")),
        ("<|think|>", "b", ("", "b")),
        ("", "Here is my response: b", ("", "Here is my response: b")),
        ("", "<think>\0" + "a " * 20 + "\0</think>\0<answer>\0b\0</answer>", ("a " * 20, "b")),
    ],
)
async def test_tags_are_believed_only_when_seen_in_use(dialect, tail, reply, split):
    async with scripted(dialect, Model(BARE + tail, Tokenizer(added=[]), reply=reply)) as client:
        assert (await client.both()).split == split


async def test_a_lead_in_after_a_tools_result(dialect):
    async with scripted(dialect, Model(BARE + "<think>\nOkay,", reply=" a</think>b")) as client:
        messages = [user("Hi"), assistant("Hm"), {"role": "tool", "content": "</think>"}]
        assert (await client.both(messages=messages)).split == (" a", "b")


async def test_a_switch_in_the_system_prompt(dialect):
    model = Model(BARE, reply=lambda prompt, _: "<think>a</think>b" if "detailed thinking on" in prompt else "b")
    async with scripted(dialect, model) as client:
        assert [(await client.chat(enable_thinking=on)).split for on in (True, False)] == [("a", "b"), ("", "b")]


async def test_check_judges_its_sample():
    async with Engine("vllm", Model(reply="a " * 20 + "</think>b")) as engine:
        assert "holds the marker </think>" in str(await checked(engine))
