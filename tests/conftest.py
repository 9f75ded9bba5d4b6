import os

import pytest
import structlog
from hypothesis import settings

pytest.register_assert_rewrite("tests.harness")

collect_ignore = [] if os.environ.get("TEST_TEMPLATES") else ["test_templates.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["vllm", "sglang"])
def dialect(request):
    return request.param


@pytest.fixture(autouse=True)
def log():
    """The log of a proxy in this process. No test may make it fail unexpectedly."""
    with structlog.testing.capture_logs() as lines:
        yield lines
    structlog.reset_defaults()
    assert [line for line in lines if line["event"] == "internal_error"] == []
