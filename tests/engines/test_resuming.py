"""A proxy is killed in mid-thought, and another carries its stream on."""

import pytest

from tests.engines import rig
from tests.faults import Reader
from tests.support.harness import chat_body, proxy_process, until

TOKENS = 150
FOREVER, LONG = "script:forever", {"max_tokens": TOKENS}


@pytest.fixture(params=["vllm", "vllm+parser", "sglang"])
def engine(request):
    """The puppet, slow enough to be still thinking when the proxy is killed."""
    name, _, parser = request.param.partition("+")
    with rig.serve_puppet(name, reasoning_parser=bool(parser), step_seconds=0.02) as running:
        yield running


async def test_a_killed_proxy_is_taken_over(engine, redis):
    flags = "--backend", engine.url, "--redis", redis.url, "--redis-timeout", "5"
    async with proxy_process(*flags) as owner, proxy_process(*flags) as heir:
        unbroken = await heir.chat(FOREVER, stream=True, **LONG)
        reader = Reader([owner.url, heir.url], chat_body(FOREVER, **LONG))
        await until(lambda: len(reader.chunks) > 10, 60)
        owner.process.kill()
        result = await reader.result()
        await until(lambda: any(line.get("taken_over") for line in heir.lines))
    assert (result.error, result.finish, result.usage["completion_tokens"]) == (None, "length", TOKENS)
    if engine.name == "vllm":
        assert (result.choices, result.reasoning_tokens) == (unbroken.choices, unbroken.reasoning_tokens)
        assert not result.estimated
    else:
        # Text may tokenize to other ids than the model chose, so the limit may fall elsewhere in the same thought.
        shorter, longer = sorted([result.thinking, unbroken.thinking], key=len)
        assert longer.startswith(shorter) and len(shorter) > 0.9 * len(longer)
        assert result.estimated
