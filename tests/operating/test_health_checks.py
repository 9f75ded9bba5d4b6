"""The periodic checks of the backends' health."""

from backends.backend import Backend
from tests.support.harness import scripted, until


async def test_the_checks_go_on_after_an_unexpected_error(log, monkeypatch):
    check, faults = Backend.check, []

    async def faulty_check(backend):
        if faults:
            raise faults.pop()
        return await check(backend)

    def lines(event):
        return [line for line in log if line["event"] == event]

    monkeypatch.setattr(Backend, "check", faulty_check)
    async with scripted(settings={"health_interval": 0.01}) as client:
        faults.append(ValueError("a user's text"))
        await until(lambda: not faults)
        await client.engine.stop()
        await until(lambda: lines("backend_down"))

    assert lines("internal_error") == [{"event": "internal_error", "log_level": "error", "error_type": "ValueError"}]
    log.remove(lines("internal_error")[0])  # the fixture fails a test that leaves such a line
