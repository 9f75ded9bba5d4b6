"""Today's code keeps the release's commands, flags, report keys, log keys and metrics. It may have more of each."""

import contextlib
import json
import re

import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families

from tests.faults import KEY, Reader
from tests.release.versions import TODAY, request_line
from tests.support.harness import FOREVER, SUM, SUM_ANSWER, answering, assistant, chat_body, until, user
from tests.support.scripted import Engine, Model

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

SUBCOMMANDS = ["check", "demo", "formats", "serve"]

REQUEST_LINE_KEYS = {
    *("event", "level", "timestamp"),
    *("request_id", "method", "route", "model", "stream", "session_id", "traceparent"),
    *("status", "error", "backend", "format", "evidence"),
    *("legs", "leg_causes", "skipped", "restore", "failovers", "taken_over", "unanswered", "finish_reason"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens", "estimated"),
    *("first_token_ms", "first_answer_ms", "duration_ms"),
}

METRICS = {
    "requests_total": {"route", "model", "status", "error"},
    "tokens_total": {"model", "kind"},
    "choices_total": {"model"},
    "unanswered_total": {"model"},
    "budget_cuts_total": {"model"},
    "failovers_total": {"model"},
    "takeovers_total": {"model"},
    "restores_total": {"model", "outcome"},
    "redis_errors_total": set(),
    "first_token_seconds_bucket": {"model", "le"},
    "first_answer_seconds_bucket": {"model", "le"},
    "duration_seconds_bucket": {"model", "le"},
    "open_requests": set(),
    "tasks": set(),
    "store_up": set(),
    "backend_up": {"backend"},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def outputs(release):
    """The exit status and output of each command, from the release and from today's code."""
    plain = Model("{% for m in messages %}{{ m.content }}{% endfor %}", reply="<think>a</think>b")  # it has limits
    async with (
        Engine("vllm") as vllm,
        Engine("sglang", reasoning_parser=True) as sglang,
        Engine("vllm", plain) as limited,
    ):
        backends = [word for engine in (vllm, sglang, limited) for word in ("--backend", engine.url)]
        commands = {name: [name, "--help"] for name in SUBCOMMANDS} | {
            "help": ["--help"],
            "formats --json": ["formats", "--json"],
            "check --json": ["check", "--json", *backends],
            "check --json, failing": ["check", "--json", "--backend", vllm.url + "/absent"],
        }
        return [dict(zip(commands, await each.run(*commands.values()), strict=True)) for each in (release, TODAY)]


def options(text):
    """Returns the flags in a help text, each with whether it takes a value."""
    found = re.findall(r"^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)( \S+)?", text, re.M)
    return {(flag, bool(value)) for flags, value in found for flag in re.split(", | / ", flags)}


def paths(value, path=""):
    """Yields the path of every key in a JSON value. The members of a list share one path."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from paths(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from paths(member, f"{path}[]")


async def test_every_subcommand_and_flag_remains(outputs):
    old, new = outputs
    assert re.findall(r"^  ([a-z]+)  ", old["help"][1].partition("Commands:")[2], re.M) == SUBCOMMANDS
    assert {("--backend", True), ("--no-remember", False), ("-h", False)} <= options(old["serve"][1])
    for name in ["help", *SUBCOMMANDS]:
        assert (old[name][0], new[name][0]) == (0, 0)
        assert options(old[name][1]) - options(new[name][1]) == set(), name


@pytest.mark.parametrize("command", ["check --json", "check --json, failing", "formats --json"])
async def test_a_report_keeps_its_keys_and_exit_status(outputs, command):
    (old_status, old), (new_status, new) = (each[command] for each in outputs)
    assert old_status == new_status == command.endswith("failing")
    assert set(paths(json.loads(old))) - set(paths(json.loads(new))) == set()


async def test_the_request_line_and_the_metrics_keep_their_names(redis):
    async with contextlib.AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine("vllm")) for _ in "ab"]
        flags = ["--redis", redis.url, "--redis-timeout", "10", "--answer-reserve", "5"]
        client = await stack.enter_async_context(TODAY.serve(*flags, *(f"--backend={each.url}" for each in engines)))
        await give_every_key_a_value(client, engines, redis)
        async with client.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
    keys = {key for line in client.lines if line["event"] == "request" for key in line}
    assert REQUEST_LINE_KEYS - keys == set()
    samples = [sample for family in families for sample in family.samples]
    labels = {sample.name: set(sample.labels) for sample in samples}
    assert {name: labels.get(f"thinkproxy_{name}") for name in METRICS} == METRICS
    counted = {sample.name.removeprefix("thinkproxy_") for sample in samples if sample.value}
    assert {name for name in METRICS if name.endswith(("_total", "_bucket"))} - counted == {"redis_errors_total"}
    kinds = {sample.labels["kind"] for sample in samples if sample.name == "thinkproxy_tokens_total" and sample.value}
    assert kinds == {"prompt", "cached", "completion", "reasoning"}


async def give_every_key_a_value(client, engines, redis):
    """Sends requests that between them need every key of the request line."""
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    await client.chat(headers={**KEY, "X-Session-Id": "s", "traceparent": trace})
    await client.chat(messages=[user(SUM), assistant(SUM_ANSWER), user("Why?")], headers=KEY)  # restore
    await client.chat(FOREVER, thinking_budget=3)  # leg_causes
    await client.chat(max_tokens=3, prompt_logprobs=1)  # skipped, unanswered
    await client.chat(thinking_budget="many")  # error

    for engine in engines:
        engine.fail_after = 20, "error"
    await client.chat()  # failovers

    for engine in engines:
        engine.fail_after = 10, "hang"
    reader = Reader([client.url], chat_body())
    await until(lambda: reader.chunks)
    (stream,) = redis.client.keys("*}:stream:*")
    redis.client.hset(stream, mapping={"owner": "a proxy that died", "lease": 0})
    for engine in engines:
        engine.fail_after = None
    await reader.result()
    await until(lambda: any("taken_over" in line for line in client.lines))

    choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop", "token_ids": [1000]}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 4}}
    for engine in engines:
        answering(engine, {"choices": [choice]}, {"choices": [], "usage": usage}, b"data: [DONE]\n\n")
    await request_line(client, (await client.chat()).headers["X-Request-Id"])  # cached_tokens
