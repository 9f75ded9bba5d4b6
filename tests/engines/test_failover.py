"""A real engine is killed or frozen in mid-thought, and its twin finishes the reply."""

import asyncio
import contextlib

import pytest

from tests.engines import rig
from tests.support.harness import CHAT, chat_body, proxy_before, read_reply

TOKENS, EVENTS_BEFORE_KILL = 120, 12
FOREVER = "script:forever"


@pytest.fixture(params=["vllm", "sglang"])
def twins(request):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(rig.serve_puppet(request.param, step_seconds=0.02)) for _ in range(2)]


async def test_an_engine_is_killed_in_mid_thought(twins, log):
    from_ids = twins[0].name == "vllm"
    fields = {"max_tokens": TOKENS, "return_token_ids" if from_ids else "logprobs": True}
    async with proxy_before(*twins) as client:
        unbroken = await client.chat(FOREVER, stream=True, **fields)
        victim, survivor = sorted(twins, key=lambda engine: engine.url != log[-1]["backend"])
        body = chat_body(FOREVER, stream=True, stream_options={"include_usage": True}, **fields)
        async with client.post(CHAT, body) as response:
            seen = b"".join([await response.content.readuntil(b"\n\n") for _ in range(EVENTS_BEFORE_KILL)])
            victim.kill()
            reply = read_reply(response.status, response.headers, (seen + await response.content.read()).decode())

        assert (log[-1]["backend"], log[-1]["legs"], log[-1]["leg_causes"]) == (survivor.url, 2, "failover")
        assert (reply.error, reply.estimated, log[-1]["estimated"]) == (None, not from_ids, not from_ids)
        if from_ids:
            assert (reply.choices, reply.usage) == (unbroken.choices, unbroken.usage)
        else:
            # Tokenized again, the text may take a few tokens more or fewer, and so reach the limit elsewhere.
            shorter, longer = sorted((reply.thinking, unbroken.thinking), key=len)
            assert longer.startswith(shorter) and len(shorter) > 0.9 * len(longer)
            assert reply.usage["prompt_tokens"] == unbroken.usage["prompt_tokens"]
        assert (await client.chat()).content and "failovers" not in log[-1]


async def test_an_engine_hangs_and_recovers(twins, log):
    def events(name):
        return [line["backend"] for line in log if line["event"] == name]

    async with proxy_before(*twins, hang_timeout=4, eject_seconds=0.5, health_interval=1) as client:
        unbroken = await client.chat(FOREVER, max_tokens=TOKENS)
        victim = next(engine for engine in twins if engine.url == log[-1]["backend"])
        for front_end in (False, True):
            async with client.post(CHAT, chat_body(FOREVER, stream=True, max_tokens=TOKENS)) as response:
                seen = b"".join([await response.content.readuntil(b"\n\n") for _ in range(EVENTS_BEFORE_KILL)])
                with victim.frozen(front_end=front_end):
                    waiting = await client.chat(FOREVER, max_tokens=5)
                    text = (seen + await response.content.read()).decode()
            reply = read_reply(response.status, response.headers, text)
            assert (reply.error, waiting.error) == (None, None)
            assert reply.thinking.startswith(unbroken.thinking[: len(unbroken.thinking) * 9 // 10])
            assert events("backend_ejected") == [victim.url] * (1 + front_end)
            async with asyncio.timeout(30):
                while len(events("backend_returned")) <= front_end:
                    assert (await client.chat(max_tokens=1)).status == 200
            await asyncio.sleep(0.5)  # its share of the conversations has then grown back
