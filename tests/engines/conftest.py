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


@pytest.fixture(scope="session", params=["vllm", "sglang", "sglang+parser"])
def harmony(request):
    """The harmony model. vLLM's own harmony parser needs the real architecture, so it cannot run here."""
    name, _, parser = request.param.partition("+")
    flags = ["--reasoning-parser", "gpt-oss", "--tool-call-parser", "gpt-oss"] if parser else []
    # vLLM refuses `tools` without some tool parser. This one finds nothing in harmony, and passes it on.
    with rig.serve(name, "harmony", rig.TOOL_PARSER[name] if name == "vllm" else flags) as running:
        running.parser = bool(parser)
        yield running
