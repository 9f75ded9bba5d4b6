"""Hidden thinking comes back to the model through its client, whichever replica or worker gets the next request."""

import os
from unittest import mock

import pytest

from proxy.cli import workers
from proxy.config import sources
from tests.faults import KEY
from tests.support.harness import SUM, SUM_THOUGHT, bearer, proxy_before, user
from tests.support.replicas import shared
from tests.support.scripted import Engine

OLD, NEW = "old-secret-" * 3, "new-secret-" * 3
HIDING = {
    "responses": {"store": False, "include_reasoning": False},
    "messages": {"thinking": {"type": "adaptive", "display": "omitted"}},
}


@pytest.fixture
async def engine():
    async with Engine("vllm", step=8) as running:
        yield running


async def next_requests(client):
    """Asks in each API with the thinking hidden, and returns the request that its agent would send next."""
    requests = {}
    for client.api, fields in HIDING.items():
        result = await client.chat(stream=True, headers=KEY, **fields)
        assert "Start" not in result.raw
        if client.api == "messages":
            turn = [{"role": "assistant", "content": result.final["content"]}]
        else:  # opencode sends no ids
            turn = [{**item, "id": None} for item in result.final["output"]]
        name = "messages" if client.api == "messages" else "input"
        requests[client.api] = {**client.body(max_tokens=1), name: [user(SUM), *turn, user("Why?")]}
    return requests


async def restores(client, requests, key=KEY):
    """Returns whether the thinking reaches the prompt. The APIs must agree, and neither may refuse its request."""
    found = set()
    for client.api, body in requests.items():
        assert (await client.send(body, key)).status == 200
        found.add(SUM_THOUGHT in client.engine.generations[-1].prompt)
    [restored] = found
    return restored


async def test_replicas_agree_on_a_secret_through_redis(engine, redis):
    settings = {"remember": False, **shared(redis)}
    async with proxy_before(engine, **settings) as one, proxy_before(engine, **settings) as other:
        requests = await next_requests(one)
        assert await restores(other, requests) and not await restores(other, requests, bearer("bob"))
        assert await restores(one, await next_requests(other))


async def test_replicas_with_a_seal_key_need_no_redis_and_can_change_it(engine, log):
    async with (
        proxy_before(engine, remember=False, seal_key=OLD) as old,
        proxy_before(engine, remember=False, seal_key=[NEW, OLD]) as rotated,
    ):
        assert await restores(rotated, await next_requests(old))
        assert not await restores(old, await next_requests(rotated))
    assert "secret" not in repr(log)


def settings_for_workers(**given):
    """Starts a proxy as far as its workers, which are costly to spawn, and returns the settings that they would get."""
    settings = sources.load({"workers": 2, "port": 0, **given}, {})
    with (
        mock.patch.object(workers, "_Supervisor") as supervisor,
        mock.patch.object(workers.logs, "configure"),
        mock.patch.dict(os.environ),
    ):
        workers.run(settings, lambda: settings)
    return supervisor.call_args.args[0]


async def test_workers_without_redis_are_given_one_secret(engine, log):
    [secret] = settings_for_workers(backend=engine.url).seal_key
    settings = {"workers": 2, "seal_key": secret}
    async with proxy_before(engine, **settings) as one, proxy_before(engine, **settings) as other:
        assert await restores(other, await next_requests(one))
    assert secret not in repr(log) and secret not in settings_for_workers(backend=engine.url).seal_key
    assert settings_for_workers(backend=engine.url, seal_key=OLD).seal_key == (OLD,)
