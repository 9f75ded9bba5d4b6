"""A failing log, a full folder, errors in background tasks, and signals during start-up."""

import asyncio
import contextlib
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from proxy import chores
from proxy.telemetry.log_writer import LogWriter
from proxy.telemetry.tables import Table
from tests.operating.test_operating import raw, samples, total
from tests.support.harness import COMMAND, SUM_ANSWER, bearer, connected, proxy_process, read_reply, until
from tests.support.scripted import Engine

WORKERS = pytest.mark.parametrize("workers", ["1", "2"])


@contextlib.asynccontextmanager
async def spawned(*flags, before=(), **options):
    """A proxy that may not listen yet, and whose log nobody reads."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = await asyncio.create_subprocess_exec(*before, COMMAND, "serve", "--port", str(port), *flags, **options)
    try:
        async with connected(f"http://127.0.0.1:{port}") as client:
            client.process = process
            yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def listening(client):
    async with asyncio.timeout(30):
        while client.process.returncode is None:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                return await (await client.get("/health")).read()
            await asyncio.sleep(0.02)
    raise AssertionError(f"exit code {client.process.returncode}")


async def serves(client):
    assert (await client.both()).content == SUM_ANSWER
    reader, writer = await raw(client, b"GET / HTTP/1.1\r\nbroken\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()


async def stops(client):
    client.process.terminate()
    assert await asyncio.wait_for(client.process.wait(), 20) == 0


async def drops(client):
    async with asyncio.timeout(10):
        while not total(await samples(client), "log_lines_dropped_total"):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def small_pipe():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    return os.fdopen(reading, "rb", 0), os.fdopen(writing, "wb", 0)


@pytest.mark.slow
@WORKERS
@pytest.mark.parametrize("fault", ["stalled", "stalled and non-blocking", "closed", "full"])
async def test_a_failing_log_costs_no_request_and_no_shutdown(fault, workers):
    reading, writing = small_pipe()
    os.set_blocking(writing.fileno(), "non-blocking" not in fault)
    with reading, writing, open("/dev/full", "wb") as full:  # noqa: ASYNC230
        stderr = full if fault == "full" else writing
        async with (
            Engine("vllm") as engine,
            spawned("--backend", engine.url, "--workers", workers, stderr=stderr) as client,
        ):
            await listening(client)
            if fault == "closed":
                reading.close()
            for _ in range(20):
                await serves(client)
            if "stalled" not in fault:
                await drops(client)
            await stops(client)


@pytest.mark.slow
@WORKERS
async def test_the_proxy_runs_with_no_standard_streams(workers):
    closing = "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"
    async with (
        Engine("vllm") as engine,
        spawned("--backend", engine.url, "--workers", workers, before=closing) as client,
    ):
        await listening(client)
        await serves(client)
        await stops(client)


@pytest.mark.slow
async def test_a_log_file_that_can_grow_again_says_what_it_lost(tmp_path):
    with (path := tmp_path / "log").open("ab") as file:
        async with Engine("vllm") as engine, spawned("--backend", engine.url, stderr=file) as client:
            await until(lambda: path.read_bytes().endswith(b"\n"), 30)
            limit, unlimited = resource.RLIMIT_FSIZE, resource.RLIM_INFINITY
            resource.prlimit(client.process.pid, limit, (path.stat().st_size + 10, unlimited))
            await serves(client)
            await drops(client)
            resource.prlimit(client.process.pid, limit, (unlimited, unlimited))
            await until(lambda: b'"log_lines_dropped"' in path.read_bytes())
            await stops(client)
    first, cut, *others = path.read_bytes().splitlines()
    assert len(cut) == 10 and {"listening", "draining"} <= {json.loads(line)["event"] for line in (first, *others)}


def test_every_line_for_a_stalled_log_is_written_or_counted():
    reading, writing = small_pipe()
    dropped = []
    with reading, writing, open(reading.fileno(), "rb", closefd=False) as lines:
        writer = LogWriter(writing.fileno(), dropped.append, lambda count: b"lost %d\n" % count)
        writer.start()
        for _ in range(2000):
            writer.put(b"x" * 3999 + b"\n")
        written = told = 0
        while written + told < 2000:
            line = lines.readline()
            told += int(line[5:]) if line.startswith(b"lost") else 0
            written += len(line) == 4000
    assert told == sum(dropped) == 2000 - written and 0 < written * 4000 < 5 << 20


@pytest.mark.slow
def test_processes_that_share_a_pipe_write_whole_lines():
    script = """
import logging
from proxy.telemetry import logs
logs.configure("info", "json")
for size in range(0, 9000, 45):
    logs.log.info("long", text="é" * size, items=["a"] * size)
    logging.getLogger("library").warning("a message")
logs._output.writer.flush(30)
"""
    reading, writing = small_pipe()
    with writing:
        processes = [subprocess.Popen([sys.executable, "-c", script], stderr=writing) for _ in range(3)]
    with reading:
        lines = [json.loads(line) for line in reading.readall().splitlines()]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(lines) == 1200 and any(line.get("shortened") for line in lines)


@pytest.mark.slow
async def test_workers_need_no_folder_and_end_with_their_supervisor(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--workers", "2", env=env) as client:
        await serves(client)
        assert total(await samples(client), "duration_seconds_bucket", le="+Inf") == 2
        client.process.kill()
    # Leaving the block has waited for the log's pipe to close, which it does when the last worker ends.
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
async def test_workers_serve_where_no_file_can_grow():
    limited = "sh", "-c", 'ulimit -f 0; exec "$@"', "sh"
    async with (
        Engine("vllm") as engine,
        spawned("--backend", engine.url, "--workers", "2", before=limited, stderr=subprocess.PIPE) as client,
    ):
        await listening(client)
        await serves(client)
        assert total(await samples(client), "store_up") == 0
        await stops(client)
        assert b"metrics_not_shared" in await client.process.stderr.read()


@pytest.mark.slow
async def test_a_replacement_carries_on_the_counts_but_not_the_gauges():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url, "--workers", "2") as client:

        def started():
            return [line["pid"] for line in client.lines if line["event"] == "listening"]

        await until(lambda: len(started()) == 2, 30)
        await client.chat()
        engine.fail_after = (4, "hang")
        response = await client.post(client.path, client.body(stream=True))
        async with asyncio.timeout(10):
            while not total(await samples(client), "open_requests"):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        for pid in started():
            os.kill(pid, signal.SIGKILL)
        await until(lambda: len(started()) == 4, 30)
        response.close()
        async with connected(client.url) as fresh:
            assert total(await samples(fresh), "open_requests") == 0
        engine.fail_after = None
        for count in range(2, 8):
            async with connected(client.url) as fresh:
                await fresh.chat()
                found = await samples(fresh)
            assert total(found, "choices_total") == total(found, "duration_seconds_count") == count


def test_a_full_table_keeps_what_it_has():
    memory = memoryview(bytearray(64))
    table = Table(memory)
    table.numbers[table.place_of(b"first")] = 5
    table.numbers[table.place_of(b"second")] = 6
    assert table.place_of(b"third") is None
    table.clear(lambda key: key == b"second")
    assert list(Table(memory).items()) == [(b"first", 5)]


@pytest.mark.parametrize("error", [ValueError("SECRET"), asyncio.CancelledError()])
async def test_a_background_task_goes_on_after_an_error(error, log, monkeypatch):
    monkeypatch.setattr(chores, "_RESTART_SECONDS", 0)
    runs = []

    async def work():
        runs.append(1)
        if len(runs) < 3:
            raise error
        await asyncio.Event().wait()

    task = chores.start("name", work)
    await until(lambda: len(runs) == 3)
    task.cancel()
    await until(task.cancelled)
    assert [(line["event"], line["task"]) for line in log] == [("internal_error", "name")] * 2
    assert "SECRET" not in repr(log)
    log.clear()


def is_guarded(pid):
    """Whether a process has got past the interpreter's own start, and catches SIGTERM."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.slow
@WORKERS
async def test_reloads_from_start_to_end_do_no_harm(workers, tmp_path):
    (keys := tmp_path / "keys").write_text("k")
    flags = "--workers", workers, "--api-key-file", str(keys), "--log-level", "error"
    options = {"stderr": subprocess.PIPE, "start_new_session": True}
    async with Engine("vllm") as engine, spawned("--backend", engine.url, *flags, **options) as client:
        await until(lambda: is_guarded(client.process.pid))

        async def keep_reloading():
            with contextlib.suppress(ProcessLookupError):
                while client.process.returncode is None:
                    os.killpg(client.process.pid, signal.SIGHUP)
                    await asyncio.sleep(0.02)

        reloading = asyncio.create_task(keep_reloading())
        await listening(client)
        assert (await client.chat(headers=bearer("k"))).content == SUM_ANSWER
        await stops(client)
        await reloading
        assert await client.process.stderr.read() == b""


@pytest.mark.slow
@WORKERS
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("moment", ["importing", "bound"])
async def test_a_stop_during_start_up_is_clean(workers, number, moment):
    options = {"stderr": subprocess.PIPE, "start_new_session": True}
    async with Engine("vllm") as engine, spawned("--backend", engine.url, "--workers", workers, **options) as client:
        await until(lambda: is_guarded(client.process.pid))

        def is_bound():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(client.url.rpartition(":")[2]))) == 0

        await until(lambda: moment == "importing" or is_bound(), 30)
        os.killpg(client.process.pid, number)
        assert await asyncio.wait_for(client.process.wait(), 30) == 0
        assert all(json.loads(line)["level"] != "error" for line in (await client.process.stderr.read()).splitlines())


@pytest.mark.slow
async def test_the_soft_limit_on_descriptors_is_raised():
    lowered = "sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"
    async with Engine("vllm") as engine, spawned("--backend", engine.url, before=lowered) as client:
        await listening(client)
        soft, hard = resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE)
        assert soft == hard > 64


@pytest.mark.slow
@pytest.mark.parametrize(("with_redis", "host"), [(False, "127.0.0.1"), (True, "127.0.0.1"), (False, "localhost")])
async def test_running_out_of_descriptors_costs_only_clear_refusals(with_redis, host, redis):
    flags = ("--redis", redis.url, "--redis-timeout", "5") if with_redis else ()
    flags += ("--health-interval", "0.1")
    async with Engine("vllm") as engine, proxy_process("--backend", f"http://{host}:{engine.port}", *flags) as client:
        await client.chat()
        resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        engine.fail_after = (4, "hang")
        sessions = [{**bearer("k"), "X-Session-Id": f"s{number}"} for number in range(300)]
        responses = await asyncio.gather(*(client.post(client.path, client.body(stream=True), s) for s in sessions))
        for path in ("/health", "/ready", "/metrics"):
            async with connected(client.url) as fresh:
                assert (await fresh.get(path)).status == 200
        engine.fail_after = None
        replies = [read_reply(each.status, each.headers, await each.text()) for each in responses]
        assert {reply.error["code"] if reply.error else reply.content for reply in replies} == {
            "out_of_descriptors",
            SUM_ANSWER,
        }
        await recovers(client)
    events = [line["event"] for line in client.lines if line["event"] not in ("request", "listening", "model_probed")]
    assert [event for event in events if not event.startswith("redis_")] == ["out_of_descriptors"]


async def recovers(client):
    async with asyncio.timeout(20):
        while True:
            async with connected(client.url) as fresh:
                if (await fresh.chat()).status == 200 and total(await samples(fresh), "store_up"):
                    return
            await asyncio.sleep(0.1)


@pytest.mark.slow
async def test_idle_connections_give_up_their_descriptors():
    async with Engine("vllm") as engine, proxy_process("--backend", engine.url) as client:
        resource.prlimit(client.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        idle = [await raw(client, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" * (number % 2)) for number in range(100)]
        await recovers(client)
        for _, writer in idle:
            writer.close()
