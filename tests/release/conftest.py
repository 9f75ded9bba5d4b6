import pytest

pytest.register_assert_rewrite("tests.release.versions")

from tests.release.versions import RELEASES, install  # noqa: E402


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    return install(request.param, tmp_path_factory.mktemp("release"))
