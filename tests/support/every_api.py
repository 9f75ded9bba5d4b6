"""A pytest plugin that runs a test once for each API, if the test is marked with `every_api`.

The harness's clients then speak that API, and the `api` fixture names it. Chat gets every combination of the test's
parameters. To keep the quick tier short, each other API gets only one, unless `--every-api` is given.

The marker takes two optional arguments. `unless` is a function of some of the test's parameters, which may include
`api`, and says which combinations only Chat can express. With `quick=False`, the other APIs need `--every-api`.
That is for a test which is costly, or which has little to do with the API.
"""

import inspect
import zlib
from collections import defaultdict

import pytest

from tests.support.apis import APIS
from tests.support.harness import Client


def pytest_addoption(parser):
    parser.addoption("--every-api", action="store_true", help="give every API all combinations of a test's parameters")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_api(unless, quick): run the test once for each API")


@pytest.fixture(autouse=True)
def api(request, monkeypatch):
    monkeypatch.setattr(Client, "api", getattr(request, "param", "chat"))
    return Client.api


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("every_api"):
        metafunc.parametrize("api", APIS, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Drops the runs that are not wanted. It comes before `-k`, so that a selection does not change the choice."""
    runs, dropped = defaultdict(list), set()
    for item in items:
        if (marker := item.get_closest_marker("every_api")) and (name := item.callspec.params["api"]) != "chat":
            dropped.add(item)
            wanted = marker.kwargs.get("quick", True) or config.getoption("every_api")
            if wanted and not _is_for_chat_only(item, marker.kwargs.get("unless")):
                runs[item.function, name].append(item)
    for (function, name), each in runs.items():
        dropped -= set(each) if config.getoption("every_api") else {_one_of(each, function.__name__, name)}
    items[:] = [item for item in items if item not in dropped]


def _is_for_chat_only(item, unless):
    return unless and unless(**{name: item.callspec.params[name] for name in inspect.signature(unless).parameters})


def _one_of(runs, test, api):
    """Chooses a run by the names of its test and API, so that every worker agrees. The two APIs differ in dialect."""
    dialect = ("vllm", "sglang")[(zlib.crc32(test.encode()) + list(APIS).index(api)) % 2]
    runs = [run for run in runs if run.callspec.params.get("dialect") == dialect] or runs
    return runs[zlib.crc32(f"{test} {api}".encode()) % len(runs)]
