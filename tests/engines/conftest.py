"""Real engines, started one at a time. pytest groups the tests that share one."""

import pytest

from tests.engines import rig
from tests.harness import proxy_before


@pytest.fixture(scope="session", params=["vllm", "vllm+parser", "sglang", "sglang+parser"])
def engine(request):
    """The <think> model, with the engine's tool parser, and with or without its reasoning parser."""
    name, _, parser = request.param.partition("+")
    with rig.serve(name, flags=rig.TOOL_PARSER[name] + (rig.REASONING_PARSER[name] if parser else [])) as running:
        running.parser = bool(parser)
        yield running


@pytest.fixture
async def client(engine):
    async with proxy_before(engine) as client:
        yield client
