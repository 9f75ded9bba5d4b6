import functools
import gc
import os
from importlib import metadata

import pytest
import structlog
import uvloop
from hypothesis import settings

from tests.support.redis_servers import redis_cluster, redis_server

pytest.register_assert_rewrite(
    "tests.support.apis", "tests.support.harness", "tests.support.history", "tests.support.lanes"
)

pytest_plugins = ["tests.support.every_api"]
collect_ignore = (
    [] if os.environ.get("TEST_TEMPLATES") else ["contract/test_templates.py", "core/test_call_templates.py"]
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories():
    """Runs the tests on the event loop that the proxy uses in production."""
    return {"uvloop": uvloop.new_event_loop}


def pytest_configure():
    """Leaves most garbage to be collected between tests."""
    gc.set_threshold(100_000)


def pytest_runtest_logstart():
    """Collects the previous test's garbage, and hides what survives from later collections.

    Only the young generations are searched. A full collection would go through every module and test, which takes a
    good part of a second.
    """
    gc.collect(1)
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def entry_points_read_once():
    """Spares each new proxy a scan of every installed package. A test that adds a package must start a process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metadata, "entry_points", functools.cache(metadata.entry_points))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_tracing_of_the_machine():
    """Keeps the tests' spans from a collector that the machine's own variables name."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        yield


@pytest.fixture(params=["vllm", "sglang"])
def dialect(request):
    return request.param


@pytest.fixture(scope="session")
def shared_redis():
    with redis_server() as server:
        yield server


@pytest.fixture
def redis(shared_redis):
    """A real server, empty."""
    shared_redis.client.flushall()
    return shared_redis


@pytest.fixture(scope="session")
def shared_cluster():
    with redis_cluster() as nodes:
        yield nodes


@pytest.fixture(params=["local", "redis", "cluster"])
def store(request):
    """The settings for each kind of store."""
    if request.param == "cluster":
        for node in (nodes := request.getfixturevalue("shared_cluster")):
            node.client.flushall()
        return {"redis": nodes[0].url, "redis_timeout": 5}
    return {"redis": request.getfixturevalue("redis").url, "redis_timeout": 5} if request.param == "redis" else {}


@pytest.fixture(autouse=True)
def log():
    """The log of a proxy in this process. No test may make it fail unexpectedly."""
    with structlog.testing.capture_logs() as lines:
        yield lines
    structlog.reset_defaults()
    assert [line for line in lines if line["event"] == "internal_error"] == []
