import os

import pytest
import structlog
from hypothesis import settings

from tests.support.redis_servers import redis_cluster, redis_server

pytest.register_assert_rewrite("tests.support.harness", "tests.support.history")

collect_ignore = [] if os.environ.get("TEST_TEMPLATES") else ["contract/test_templates.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
