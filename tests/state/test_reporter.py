"""Tests that the background tasks of `state` outlive a bug, and that it costs only the report that met it."""

import asyncio

import pytest

from state.local.store import LocalStore
from state.redis import connection
from state.reporter import Reporter
from state.store import COUNTS, Limits, Miss, Report, Unavailable
from tests.support.harness import until

ONES = dict.fromkeys(COUNTS, 1)


class FaultyStore(LocalStore):
    """Raises `faults[id]` on reaching the report with that id, after it has written those before it."""

    def __init__(self, **faults):
        super().__init__(Limits(), 1 << 30)
        self.faults = faults
        self.tried = []

    async def write(self, scope, writer, reports):
        for report in reports:
            self.tried.append(report.id)
            if report.id in self.faults:
                raise self.faults[report.id]("SECRET")
            await super().write(scope, writer, [report])


def end(reporter, name, scope="a", thought="x"):
    reporter.end(scope, None, Report(name, "s", ONES, ended=True, thoughts={name: thought}))


async def flush(reporter):
    """Flushes, and fails where it would otherwise hang."""
    async with asyncio.timeout(30):
        await reporter.flush(live=True)


def take_bugs(log):
    """Returns the error types of the `internal_error` lines, and removes them so that the `log` fixture passes."""
    bugs = [line for line in log if line["event"] == "internal_error"]
    assert "SECRET" not in str(log)
    log[:] = [line for line in log if line not in bugs]
    return [line["error_type"] for line in bugs]


@pytest.mark.parametrize("fault", [ValueError, TimeoutError, asyncio.CancelledError])
async def test_a_report_that_cannot_be_written_costs_no_other(fault, log):
    reporter = Reporter(store := FaultyStore(bad=fault))
    for name in ("before", "bad", "after"):
        end(reporter, name)
    end(reporter, "elsewhere", scope="b")
    await flush(reporter)
    assert await store.recall("a", ["before", "bad", "after"]) == ["x", Miss.ABSENT, "x"]
    assert await store.recall("b", ["elsewhere"]) == ["x"]

    store.tried.clear()
    end(reporter, "later")
    await flush(reporter)
    assert store.tried == ["later"]
    assert (await store.session("a", "s")).usage["requests"] == 3
    assert take_bugs(log) == [fault.__name__]
    await reporter.close()


async def test_a_thought_that_is_not_unicode_costs_no_other(log):
    reporter = Reporter(store := FaultyStore())
    end(reporter, "bad", thought="SECRET \ud800")
    end(reporter, "good")
    await flush(reporter)
    assert await store.recall("a", ["bad", "good"]) == [Miss.ABSENT, "x"]
    assert take_bugs(log) == ["UnicodeEncodeError"]
    await reporter.close()


@pytest.mark.parametrize("scope", ["a", "b"])
async def test_an_outage_keeps_the_good_reports_and_not_the_bad_one(scope, log):
    reporter = Reporter(store := FaultyStore(bad=ValueError, good=Unavailable))
    end(reporter, "bad")
    end(reporter, "good", scope)
    await flush(reporter)
    del store.faults["good"]
    store.tried.clear()
    await flush(reporter)
    assert store.tried == ["good"]
    assert await store.recall(scope, ["good"]) == ["x"]
    assert take_bugs(log) == ["ValueError"]
    await reporter.close()


@pytest.mark.parametrize("failing", ["look", "write"])
async def test_a_running_request_that_cannot_be_reported_costs_no_other(failing, log):
    def bad():
        if failing == "look":
            raise KeyError("SECRET")
        return Report("bad", "s", ONES)

    reporter = Reporter(store := FaultyStore(bad=KeyError))
    reporter.watch("a", bad)
    reporter.watch("a", lambda: Report("good", "s", ONES))
    for _ in range(3):
        await flush(reporter)
        assert (await store.session("a", "s")).streams == [ONES]

    del store.faults["bad"]
    reporter.end("a", bad, Report("bad", "s", ONES, ended=True))
    await flush(reporter)
    assert (await store.session("a", "s")).usage["requests"] == 1
    assert take_bugs(log) == ["KeyError"]
    await reporter.close()


async def test_a_bug_outside_any_write_costs_no_report(log):
    class Unsure(FaultyStore):
        asked = 0

        @property
        def available(self):
            self.asked += 1
            if self.asked == 2:  # `flush` asks first, and then the reporter's task
                raise RuntimeError("SECRET")
            return True

    reporter = Reporter(store := Unsure())
    end(reporter, "good")
    await flush(reporter)
    await flush(reporter)
    assert await store.recall("a", ["good"]) == ["x"]
    assert take_bugs(log) == ["RuntimeError"]
    await reporter.close()


async def test_flush_returns_once_the_reporter_is_closed():
    reporter = Reporter(store := FaultyStore())
    await reporter.close()
    end(reporter, "late")
    for _ in range(2):  # first while its task is being cancelled, and then after that
        await flush(reporter)
    assert store.tried == []


async def test_reconnecting_outlives_a_bug(redis, monkeypatch, log):
    faults, client_for = [OSError, KeyError, KeyError], connection.client_for

    def faulty(url):
        if faults:
            raise faults.pop(0)("SECRET")
        return client_for(url)

    monkeypatch.setattr(connection, "client_for", faulty)
    kept = connection.Connection(redis.url, 5, lambda: None)
    await kept.start()
    await until(lambda: kept.available, 30)
    await kept.close()
    assert take_bugs(log) == ["KeyError"]
