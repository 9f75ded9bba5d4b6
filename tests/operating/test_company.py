"""Two replicas, started from the example file with the manifests' variables, answer an operator's questions."""

import contextlib
import itertools
import os
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import FOREVER, SUM, SUM_ANSWER, SUM_THOUGHT, assistant, bearer, proxy_process, until, user
from tests.support.manifests import CONFIG, SECRET, arguments_of, environment_of
from tests.support.redis_servers import redis_server
from tests.support.scripted import Engine, Model
from tests.support.scripted.tiny import tiny_reply

pytestmark = pytest.mark.slow

MODEL = arguments_of("engine")[0]
GIVE_UP, SAY_NOTHING = "Give up.", "Say nothing."
KINDS = ("prompt", "completion", "reasoning")


def reply(prompt, body):
    if GIVE_UP in prompt:
        return "<think>\nThis is too hard."
    return "<think>\nThere is nothing to say.\n</think>" if SAY_NOTHING in prompt else tiny_reply(prompt, body)


def key_of(caller):
    return bearer(SECRET[f"{caller}-key"])


@pytest.fixture
async def replicas():
    """Two proxy processes, a Redis with the manifests' flags, and two scripted engines. Only the addresses differ."""
    flags = arguments_of("redis")
    lines = [f'{flag.removeprefix("--")} "{value}"' for flag, value in zip(flags[::2], flags[1::2], strict=True)]
    async with contextlib.AsyncExitStack() as stack:
        redis = stack.enter_context(redis_server(*lines, password=SECRET["redis-password"]))
        options = {"name": MODEL, "api_key": environment_of("engine")["VLLM_API_KEY"]}
        engines = [Engine("vllm", Model(reply=reply), host=host, **options) for host in ("127.0.0.2", "127.0.0.3")]
        for engine in engines:
            await stack.enter_async_context(engine)
        variables = environment_of("thinkproxy")
        variables["THINKPROXY_REDIS"] = variables["THINKPROXY_REDIS"].replace("redis:6379", f"127.0.0.1:{redis.port}")
        # A numeric host goes through the resolver with no query.
        variables["THINKPROXY_BACKEND"] = ",".join(f"dns+{engine.url}" for engine in engines)
        flags = "--config", str(CONFIG), "--redis-timeout", "5"
        yield [await stack.enter_async_context(proxy_process(*flags, env=os.environ | variables)) for _ in range(2)]


def requests_in(replicas):
    return [line for replica in replicas for line in replica.lines if line["event"] == "request"]


async def line_of(replicas, result):
    """Finds a reply's log line by the id that its client was given, as an operator would."""

    def found():
        return [line for line in requests_in(replicas) if line["request_id"] == result.headers["X-Request-Id"]]

    await until(found)
    (line,) = found()
    return line


async def summed(replicas, metric, *labels):
    """Returns what `sum by (labels) (metric)` would."""
    sums = Counter()
    for replica in replicas:
        async with replica.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        for sample in (sample for family in families for sample in family.samples if sample.name == metric):
            sums[tuple(sample.labels[label] for label in labels)] += sample.value
    return +sums


async def test_the_logs_and_the_metrics_say_who_spent_what(replicas):
    asks = [
        ("search", "books", "chat", "qwen-fast", FOREVER),
        ("search", "films", "responses", "qwen-fast", SUM),
        ("agents", "ci", "messages", "claude-sonnet", SUM),
        ("agents", "ci", "chat", MODEL, "What is 4 + 9?"),
        ("support", "help", "chat", "qwen-instant", SUM),
    ]
    told, told_by_tenant = Counter(), Counter()  # what the clients read in their replies
    for (caller, tenant, api, model, question), (stream, replica) in itertools.product(asks, enumerate(replicas)):
        replica.api, headers = api, {**key_of(caller), "X-Tenant": tenant}
        result = await replica.chat(question, model=model, stream=bool(stream), max_tokens=2000, headers=headers)
        assert result.content
        await line_of(replicas, result)
        counts = result.usage["prompt_tokens"], result.usage["completion_tokens"], result.reasoning_tokens
        told.update({(caller, kind): count for kind, count in zip(KINDS, counts, strict=True)})
        told_by_tenant[caller, tenant] += result.usage["completion_tokens"]
    replicas[0].api = "chat"
    refused = await replicas[0].chat(model="qwen-fast", headers=key_of("support"))
    stranger = await replicas[0].chat(model="qwen-fast", headers=bearer("unknown"))
    assert (await line_of(replicas, refused))["caller"] == "support"
    assert (stranger.status, (await line_of(replicas, stranger)).get("caller")) == (401, None)

    logged, logged_by_tenant = Counter(), Counter()
    for line in (line for line in requests_in(replicas) if line["status"] == 200):
        logged.update({(line["caller"], kind): line[f"{kind}_tokens"] for kind in KINDS})
        logged_by_tenant[line["caller"], line["tenant"]] += line["completion_tokens"]
    assert await summed(replicas, "thinkproxy_caller_tokens_total", "caller", "kind") == +logged == +told
    assert logged_by_tenant == told_by_tenant
    assert told["search", "reasoning"] > 2 * 512 > told["agents", "reasoning"] > told["support", "reasoning"] == 0
    served = await summed(replicas, "thinkproxy_caller_requests_total", "caller", "status")
    assert {key: count for key, count in served.items() if key[0]} == {
        ("search", "200"): 4,
        ("agents", "200"): 4,
        ("support", "200"): 2,
        ("support", "403"): 1,
    }
    assert not any(secret in str(replica.lines) for secret in SECRET.values() for replica in replicas)


async def test_the_log_says_why_a_given_reply_was_empty(replicas):
    cases = [
        # The client's own limit was below the alias's budget.
        (FOREVER, 100, {"thinking_end": "length", "finish_reason": "length", "max_tokens": 100, "budget": 512}),
        (GIVE_UP, 100, {"thinking_end": "end_of_turn", "finish_reason": "stop"}),
        (SAY_NOTHING, 100, {"thinking_end": "model", "finish_reason": "stop"}),
    ]
    for (question, limit, expected), replica in itertools.product(cases, replicas):
        result = await replica.chat(question, model="qwen-fast", max_tokens=limit, headers=key_of("search"))
        assert (result.status, result.content) == (200, "")
        expected = {**expected, "caller": "search", "alias": "qwen-fast", "unanswered": 1}
        line = await line_of(replicas, result)
        assert {name: line.get(name) for name in expected} == expected
    answered = await replicas[0].chat(FOREVER, model="qwen-fast", max_tokens=600, headers=key_of("search"))
    line = await line_of(replicas, answered)
    assert answered.content and (line["thinking_end"], line.get("unanswered")) == ("budget", None)
    assert await summed(replicas, "thinkproxy_unanswered_total", "model") == {(MODEL,): 6}


async def test_a_conversation_keeps_its_engine_and_its_thinking_from_one_replica_to_the_other(replicas):
    first = await replicas[0].chat(model="qwen-fast", headers=key_of("search"))
    assert (first.thinking, first.content) == (SUM_THOUGHT, SUM_ANSWER)
    messages = [user(SUM), assistant(SUM_ANSWER), user("What is 1 + 1?")]
    second = await replicas[1].chat(model="qwen-fast", messages=messages, headers=key_of("search"))
    before, after = await line_of(replicas, first), await line_of(replicas, second)
    assert (after["backend"], after["restore"]) == (before["backend"], {"restored": 1})
