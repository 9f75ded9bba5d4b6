"""What is in Redis, the ways to reach it, and its faults."""

import asyncio
import contextlib
import subprocess

import pytest

from state.local.store import LocalStore
from state.redis.clients import client_for
from state.redis.connection import Connection
from state.reporter import Reporter
from state.store import Limits, Miss, Report, Unavailable
from tests.support.harness import SUM, SUM_ANSWER, SUM_THOUGHT, assistant, bearer, scripted, until, user
from tests.support.redis_servers import free_port, load_stored, program, redis_server, wait_for

KEY = bearer("SECRET-KEY")
IN_SESSION = {**KEY, "X-Session-Id": "s"}
LATER = [user(SUM), assistant(SUM_ANSWER), user("Why?")]


def events(log):
    return [line["event"] for line in log if line["event"].startswith("redis")]


async def remembers(client):
    await client.chat(headers=IN_SESSION)
    await client.chat(messages=LATER, headers=KEY)
    return SUM_THOUGHT in client.engine.generations[-1].prompt


async def test_every_key_expires_and_has_a_version_and_no_credential(redis):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
        assert await remembers(client)
        await client.session.delete(client.url + "/v1/sessions/other", headers=KEY)
    redis.client.config_set("rdbcompression", "no")
    for key in redis.client.keys("*"):
        assert key.startswith(b"thinkproxy:v1:") and redis.client.ttl(key) > 0
        assert b"SECRET" not in key + redis.client.dump(key)


async def test_records_of_format_1_still_open(redis):
    load_stored(redis, "sessions-v1.json")
    async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
        await client.chat(messages=LATER, headers=KEY)
        assert SUM_THOUGHT in client.engine.generations[-1].prompt
        session = await (await client.get("/v1/sessions/s", KEY)).json()
        await client.session.delete(client.url + "/v1/sessions/s", headers=KEY)
        assert not redis.client.keys("*}:turn:0c44*")
    # One request had ended. The other's proxy died, and it counts with what it had.
    assert session["usage"] == {"requests": 2, "prompt_tokens": 32, "completion_tokens": 40, "reasoning_tokens": 29}


@pytest.mark.parametrize("fault", ["stalled", "killed"])
async def test_requests_go_on_without_redis(fault, log):
    with redis_server() as redis:
        async with scripted(settings={"redis": redis.url}) as client:
            await client.chat()
            with redis.stalled() if fault == "stalled" else contextlib.nullcontext(redis.kill()):
                replies = await asyncio.gather(*(client.chat(messages=LATER, headers=IN_SESSION) for _ in range(5)))
                assert [reply.status for reply in replies] == [200] * 5
                assert (await client.get("/v1/sessions/s", KEY)).status == 503
                assert events(log)[-1:] == ["redis_unavailable"] and len(events(log)) % 2 == 1
            if fault == "killed":
                redis.start()
            await until(lambda: events(log)[-1] == "redis_recovered")
            assert (await (await client.get("/v1/sessions/s", KEY)).json())["usage"]["requests"] == 5
            assert await remembers(client)


async def test_the_proxy_may_start_before_redis(log):
    with redis_server() as redis:
        redis.kill()
        async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
            assert not await remembers(client)
            redis.start()
            await until(lambda: events(log) == ["redis_unavailable", "redis_recovered"])
            assert await remembers(client)


async def test_tls_and_a_password(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    lines = [f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
    with redis_server(*lines, password="p@ss"):
        url = f"rediss://:p%40ss@127.0.0.1:{port}/2?ssl_ca_certs={certificate}"
        async with scripted(settings={"redis": url, "redis_timeout": 5}) as client:
            assert await remembers(client)


async def test_sentinel_and_its_failover(log):
    with (
        redis_server("repl-diskless-sync-delay 0") as first,
        redis_server(f"replicaof 127.0.0.1 {first.port}") as second,
    ):
        wait_for(lambda: second.client.info("replication")["master_link_status"] == "up")
        watch = f"sentinel monitor main 127.0.0.1 {first.port} 1", "sentinel down-after-milliseconds main 300"
        with redis_server(*watch, sentinel=True) as sentinel:
            url = f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
            async with scripted(settings={"redis": url, "redis_timeout": 1}) as client:
                assert await remembers(client)
                wait_for(lambda: second.client.keys("*:turn:*") and sentinel.client.sentinel_slaves("main"))
                first.kill()
                await client.get("/v1/sessions/s", KEY)
                await until(lambda: "redis_recovered" in events(log), 30)
                await client.chat(messages=LATER, headers=KEY)
                assert SUM_THOUGHT in client.engine.generations[-1].prompt


async def test_the_local_store_is_bounded_over_all_scopes():
    store = LocalStore(Limits(), total_bytes=3000)
    for scope in map(str, range(10)):
        await store.write(scope, "w", [Report("r", None, {}, ended=True, thoughts={"t": "x" * 700})])
    assert [(await store.recall(str(scope), ["t"]))[0] is Miss.ABSENT for scope in range(10)] == [True] * 7 + [
        False
    ] * 3


@pytest.mark.parametrize("damaged", ["session:*", "turn:*", "sizes:turn", "expiry:session", "owners:turn"])
async def test_a_key_of_the_wrong_type_is_no_outage(redis, damaged, log):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
        await client.chat(headers=IN_SESSION)
        keys = redis.client.keys("*}:" + damaged)
        assert redis.client.delete(*keys)
        for key in keys:
            redis.client.rpush(key, "junk")
        assert await remembers(client)
        assert (await client.get("/v1/sessions/s", KEY)).status == (503 if damaged == "session:*" else 200)
        assert (await client.session.delete(client.url + "/v1/sessions/s", headers=KEY)).status == 200
        await client.chat(headers=IN_SESSION)
        assert (await (await client.get("/v1/sessions/s", KEY)).json())["usage"]["requests"] == 1
    assert events(log) == []


async def test_fields_that_do_not_parse_are_skipped(redis, log):
    async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
        await client.chat(headers=IN_SESSION)
        junk = {
            "live:a": "junk",
            "live:b": "1 []",
            "live:c": '1 {"prompt_tokens":""}',
            "prompt_tokens": "x",
            b"\xff": 1,
        }
        redis.client.hset(redis.client.keys("*}:session:*")[0], mapping=junk)
        await client.chat(headers=IN_SESSION)
        session = await (await client.get("/v1/sessions/s", KEY)).json()
    assert (session["usage"]["requests"], session["streams"], events(log)) == (2, [], [])


@pytest.mark.parametrize("refusal", ["ACL SETUSER default -@scripting", "ACL SETUSER default -set"])
async def test_a_server_that_refuses_the_work_is_down_and_stays_down(refusal, log):
    with redis_server() as redis:
        async with scripted(settings={"redis": redis.url, "redis_timeout": 5}) as client:
            redis.client.execute_command(*refusal.split())
            await client.chat(headers=IN_SESSION)
            before = redis.client.info()["total_connections_received"]
            await until(lambda: redis.client.info()["total_connections_received"] > before + 1)
            assert events(log) == ["redis_unavailable"]


async def test_the_check_has_no_more_time_than_real_work(redis, monkeypatch):
    async def slow(*_):
        await asyncio.sleep(0.2)

    monkeypatch.setattr("state.redis.connection.evaluate", slow)
    connection = Connection(redis.url, 0.01, lambda: None)
    await connection.start()
    assert not connection.available
    await connection.close()


async def test_a_backlog_is_written_in_small_batches():
    class Narrow(LocalStore):
        async def write(self, scope, writer, reports):
            if len(reports) > 1 and sum(len(report.thoughts.get(report.id, "")) for report in reports) > 1 << 20:
                raise Unavailable
            await super().write(scope, writer, reports)

    store = Narrow(Limits(), 1 << 30)
    reporter, thoughts = Reporter(store), {str(n): "x" * (2 << 20 if n == 3 else 300_000) for n in range(10)}
    for name, thought in thoughts.items():
        reporter.end("a", None, Report(name, None, {}, True, {name: thought}))
    await reporter.close()
    assert Miss.ABSENT not in await store.recall("a", list(thoughts))


@pytest.mark.parametrize("url", ["redis://127.0.0.1", "redis+sentinel://127.0.0.1/main"])
def test_decoding_is_refused(url):
    with pytest.raises(ValueError, match="decode_responses"):
        client_for(url + "?decode_responses=true")
