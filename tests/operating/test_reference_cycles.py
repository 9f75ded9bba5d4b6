"""A request's prompt and output are freed when it ends. Full collections are rare, so a cycle would keep them long."""

import gc

import pytest

from middleware.apis.chat.fold import Fold
from middleware.output.choice import Choice
from middleware.request.model import Request
from tests.support.harness import scripted, until

REQUESTS = {
    "plain": {},
    "session": {"headers": {"X-Session-Id": "s"}},
    "two cut choices": {"thinking_budget": 3, "n": 2},
    "stop": {"stop": ["answer"]},
    "refused": {"max_tokens": 10**9},
}


def alive():
    return [each for each in gc.get_objects() if type(each) in (Request, Choice, Fold)]


@pytest.fixture
async def client(dialect):
    async with scripted(dialect) as client:
        await client.chat()
        gc.collect()
        gc.freeze()  # hides what other tests hold
        gc.disable()
        try:
            yield client
        finally:
            gc.enable()
            gc.unfreeze()


@pytest.mark.every_api(unless=lambda kind: "n" in REQUESTS[kind])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", REQUESTS)
async def test_after_a_reply(client, kind, stream):
    await client.chat(stream=stream, **REQUESTS[kind])
    await until(lambda: not alive())


@pytest.mark.every_api(quick=False)
async def test_after_a_resumable_stream(client):
    await client.chat(stream=True, headers={"X-Resumable": "true"})
    await until(lambda: not alive())


@pytest.mark.every_api(quick=False)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["error", "cut"])
async def test_after_an_engine_fails(client, how, stream):
    client.engine.fail_after = (5, how)
    assert (await client.chat(stream=stream)).error
    await until(lambda: not alive())


@pytest.mark.every_api(quick=False)
async def test_after_a_client_leaves(client):
    client.engine.fail_after = (5, "hang")
    async with client.post(client.path, client.body(stream=True)) as response:
        await response.content.readany()
        assert alive()
        response.close()
    await until(lambda: not alive())
