"""Real engines. pytest groups the tests that share one."""

import pytest

from tests.engines import rig
from tests.support.harness import proxy_before


@pytest.fixture(scope="session", params=["vllm", "vllm+parser", "sglang", "sglang+parser"])
def puppet(request):
    """The puppet as Qwen3, with the engine's tool parser, and with or without its reasoning parser."""
    name, _, parser = request.param.partition("+")
    with rig.serve_puppet(name, "qwen3", reasoning_parser=bool(parser)) as running:
        yield running


@pytest.fixture(scope="session", params=["vllm", "vllm+parser", "sglang"])
def engine(request):
    """The trained model, which is slow to start. It is for tests that need real logits or sampling.

    SGLang's parser is left out, since the proxy bypasses it.
    """
    name, _, parser = request.param.partition("+")
    with rig.serve(name, flags=rig.TOOL_PARSER[name] + (rig.REASONING_PARSER[name] if parser else [])) as running:
        running.parser = bool(parser)
        yield running


@pytest.fixture
async def client(engine):
    async with proxy_before(engine) as client:
        yield client


@pytest.fixture
async def puppet_client(puppet):
    async with proxy_before(puppet) as client:
        yield client
