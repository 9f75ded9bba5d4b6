"""Backends that are DNS names. The engines are on several loopback addresses, and no DNS server is asked."""

import asyncio
import contextlib
import socket

import pytest
from prometheus_client import Gauge
from prometheus_client.parser import text_string_to_metric_families

from backends import discovery
from proxy.cli.check import describe, examine
from proxy.config import sources
from proxy.config.catalogue import Catalogue
from proxy.config.settings import SettingsError
from proxy.http import server
from proxy.http.app import create_app
from proxy.service import SERVICE
from proxy.telemetry import registry
from proxy.telemetry.tables import Tables
from tests.support.harness import FOREVER, SUM_ANSWER, SUM_THOUGHT, bearer, connected, until
from tests.support.scripted import Engine

SYSTEM_RESOLVER = discovery.resolve
NO_SUCH_NAME = socket.gaierror(socket.EAI_NONAME, "Name or service not known")


class Zone(dict):
    """Stands in for the resolver. A name's entry is its addresses, an error to raise, or a future of its addresses."""

    lookups = 0

    async def resolve(self, host):
        self.lookups += 1
        answer = self.get(host, NO_SUCH_NAME)
        if isinstance(answer, Exception):
            raise answer
        return await answer if asyncio.isfuture(answer) else answer

    async def asked_again(self):
        wanted = self.lookups + 3
        await until(lambda: self.lookups >= wanted)


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    zone = Zone()
    monkeypatch.setattr(discovery, "resolve", zone.resolve)
    return zone


@pytest.fixture
async def pods():
    """Three engines on one port, as the pods behind a Service are."""
    async with (
        Engine("vllm", host="127.0.0.2") as first,
        Engine("vllm", host="127.0.0.3", port=first.port) as second,
        Engine("vllm", host="127.0.0.4", port=first.port) as third,
    ):
        yield first, second, third


def name_of(pod, host="engines"):
    return f"dns+http://{host}:{pod.port}"


def hosts(*pods):
    return [pod.host for pod in pods]


def events(log, event):
    return [line for line in log if line["event"] == event]


@contextlib.asynccontextmanager
async def replica(backend, path=None, **settings):
    app = create_app(sources.load({"backend": backend, "health_interval": 0.02, **settings}, {}, path))
    async with server.listening(app, "127.0.0.1", 0) as url, connected(url) as client:
        client.service = app[SERVICE]
        yield client


def urls(client):
    return [backend.url for backend in client.service.pool.backends]


async def spread(client, log):
    """Returns the backend that serves each of some conversations."""
    served = []
    for number in range(30):
        assert (await client.chat(max_tokens=1, headers={"X-Session-Id": str(number)})).status == 200
        served.append(events(log, "request")[-1]["backend"])
    return served


async def backend_series(client):
    async with client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return {(s.name, s.labels["backend"]): s.value for f in families for s in f.samples if "backend" in s.labels}


async def test_replicas_agree_on_affinity_and_a_new_pod_takes_only_its_own_share(pods, zone, log):
    zone.update(engines=hosts(*pods[:2]), shuffled=hosts(pods[1], pods[0], pods[1]))
    async with replica(name_of(pods[0])) as one, replica(name_of(pods[0], "shuffled")) as other:
        before = await spread(one, log)
        assert set(before) == {pod.url for pod in pods[:2]}
        assert await spread(other, log) == before
        zone["engines"] = hosts(*pods)
        await until(lambda: len(urls(one)) == 3)
        after = await spread(one, log)
        assert {new for old, new in zip(before, after, strict=True) if old != new} == {pods[2].url}
        assert events(log, "backends_found")[-1]["added"] == [pods[2].url]


@pytest.mark.parametrize("fate", ["finishes", "dies"])
async def test_a_reply_on_a_departed_pod_drains_or_moves_to_a_pod_that_came_later(pods, zone, log, fate):
    old, new, _ = pods
    zone["engines"] = hosts(old)
    async with replica(name_of(old)) as client:
        await client.chat()
        old.generations.clear()
        old.fail_after = (6, "hang")
        reply = asyncio.create_task(client.chat(stream=True))
        await until(lambda: any(len(generation.tokens) == 6 for generation in old.generations))
        zone["engines"] = hosts(new)
        await until(lambda: urls(client) == [new.url])
        assert set(await spread(client, log)) == {new.url}
        assert not reply.done()
        if fate == "dies":
            await old.stop()
        old.fail_after = None
        result = await reply
        assert (result.error, result.thinking, result.content) == (None, SUM_THOUGHT, SUM_ANSWER)
        assert [line["successor"] for line in events(log, "failover")] == [new.url] * (fate == "dies")


async def test_a_client_that_leaves_aborts_its_generation_on_a_departed_pod(pods, zone):
    old, new, _ = pods
    zone["engines"] = hosts(old)
    async with replica(name_of(old)) as client:
        await client.chat()
        old.delay = 0.01
        async with client.post(client.path, client.body(FOREVER, stream=True)) as response:
            await response.content.readline()
            zone["engines"] = hosts(new)
            await until(lambda: urls(client) == [new.url])
            response.close()
        await until(lambda: old.generations[-1].aborted)


async def test_one_sick_pod_is_ejected_and_stays_so_through_later_lookups(pods, zone, log):
    zone["engines"] = hosts(*pods[:2])
    async with replica(name_of(pods[0]), eject_seconds=600) as client:
        await spread(client, log)
        pods[0].fail_after = (0, "error")
        await spread(client, log)
        await until(lambda: events(log, "backend_ejected"))
        zone["engines"] = hosts(*pods)
        await until(lambda: len(urls(client)) == 3)
        pods[0].fail_after = None
        assert set(await spread(client, log)) == {pods[1].url, pods[2].url}


@pytest.mark.parametrize("answer", [[], NO_SUCH_NAME, UnicodeError("label too long")], ids=["empty", "error", "bad"])
async def test_a_failed_lookup_keeps_the_addresses_and_is_logged_once(pods, zone, log, answer):
    zone["engines"] = hosts(pods[0])
    async with replica(name_of(pods[0])) as client:
        zone["engines"] = answer
        await zone.asked_again()
        assert (await client.chat()).content == SUM_ANSWER
        assert [(line["backend"], line["kept"]) for line in events(log, "lookup_failed")] == [(name_of(pods[0]), 1)]
        zone["engines"] = hosts(pods[0])
        await until(lambda: len(events(log, "backends_found")) == 2)


async def test_a_resolver_that_hangs_is_asked_once_and_its_late_answer_counts(pods, zone, log, monkeypatch):
    monkeypatch.setattr(discovery, "_LOOKUP_SECONDS", 0.01)
    zone["engines"] = late = asyncio.get_running_loop().create_future()
    async with replica(name_of(pods[0])) as client:
        await client.service.pool.discovery.refresh()
        assert (zone.lookups, len(events(log, "lookup_failed"))) == (1, 1)
        late.set_result(hosts(pods[0]))
        await until(lambda: urls(client) == [pods[0].url])


async def test_a_proxy_with_no_address_starts_and_says_why_it_is_not_ready(pods, zone):
    async with replica(name_of(pods[0])) as client:
        async with client.get("/health") as response:
            assert response.status == 200
        asks = client.get("/ready"), client.get("/v1/models"), client.post("/tokenize", {"prompt": "Hi"})
        for ask in (*asks, client.post(client.path, client.body())):
            async with ask as response:
                error = (await response.json())["error"]
                assert (response.status, error["code"]) == (503, "not_ready")
                assert "DNS name" in error["message"]
        zone["engines"] = hosts(pods[0])
        await until(lambda: urls(client))
        assert (await client.chat()).content == SUM_ANSWER
        async with client.get("/ready") as response:
            assert response.status == 200


async def test_an_ipv6_address_is_a_backend(zone, log):
    async with contextlib.AsyncExitStack() as stack:
        try:
            pod = await stack.enter_async_context(Engine("sglang", host="::1"))
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
        zone["engines"] = ["0:0:0:0:0:0:0:1"]
        client = await stack.enter_async_context(replica(name_of(pod)))
        assert (await client.chat()).content == SUM_ANSWER
        assert events(log, "request")[-1]["backend"] == f"http://[::1]:{pod.port}"


@pytest.mark.parametrize("address", ["127.0.0.2", "::1"])
async def test_the_system_resolver_gives_plain_addresses(address):
    assert await SYSTEM_RESOLVER(address) == [address]  # a numeric host needs no query


async def test_a_names_key_goes_to_each_address_that_has_no_entry_of_its_own(pods, zone, log, tmp_path):
    zone["engines"] = hosts(*pods)
    pods[0].api_key, pods[1].api_key, pods[2].api_key = "shared", "shared", "own"
    path = tmp_path / "config.toml"
    entries = {name_of(pods[0]) + "/v1/": "shared", pods[2].url: "own"}
    path.write_text("".join(f'[[backends]]\nurl = "{url}"\nkey = "{key}"\n' for url, key in entries.items()))
    async with replica(None, str(path), api_key="caller") as client:
        client.session.headers.update(bearer("caller"))
        assert set(await spread(client, log)) == {pod.url for pod in pods}
    report = await examine(sources.load({}, {}, str(path)))
    assert [(each["url"], each["problems"]) for each in report["backends"]] == [(pod.url, []) for pod in pods]


async def test_check_reports_a_name_with_no_address():
    report = await examine(sources.load({"backend": "dns+http://engines:8000"}, {}))
    assert not report["ok"]
    assert "The name has no address: Name or service not known." in describe(report)


async def test_a_reload_to_another_name_leaves_no_gap(pods, zone):
    zone.update(engines=hosts(pods[0]), green=(late := asyncio.get_running_loop().create_future()))
    async with replica(name_of(pods[0]), health_interval=3600) as client:
        settings = sources.load({"backend": name_of(pods[0], "green")}, {})
        client.service.reload(settings, Catalogue(settings))
        assert (await client.chat()).content == SUM_ANSWER
        late.set_result(hosts(pods[1]))
        await until(lambda: urls(client) == [pods[1].url])


@pytest.mark.parametrize("url", ["dns+https://engines:8000", "dns+http://", "dns+http://engines:x", "dns://engines"])
def test_a_name_that_cannot_work_is_refused(url):
    with pytest.raises(SettingsError, match="--backend: "):
        sources.load({"backend": url}, {})


async def test_only_the_last_departed_pods_keep_their_series(pods, zone):
    async with replica(name_of(pods[0]), health_interval=3600) as client:
        others = await backend_series(client)  # earlier tests' proxies share the registry
        for number in range(10, 50):
            zone["engines"] = [f"127.0.0.{number}"]
            await client.service.pool.discovery.refresh()
            series = {key: value for key, value in (await backend_series(client)).items() if key not in others}
        assert sorted(value for (name, _), value in series.items() if name.endswith("_up")) == [-1] * 16 + [1]
        assert len(series) == 2 * 17


async def test_a_pods_warnings_are_forgotten_with_it(pods, zone, log):
    pods[0].ids_on_chat = False
    zone["engines"] = hosts(pods[0])
    async with replica(name_of(pods[0]), health_interval=3600) as client:
        for pod in (pods[0], pods[1], pods[0]):  # a later pod gets the address of the first
            zone["engines"] = hosts(pod)
            await client.service.pool.discovery.refresh()
            assert (await client.chat()).content == SUM_ANSWER
    assert [line["backend"] for line in events(log, "model_limited")] == [pods[0].url] * 2


def test_a_series_is_scraped_until_every_worker_has_dropped_it(monkeypatch):
    tables, workers = Tables.create(2), []
    for number in range(2):
        monkeypatch.setattr(registry, "REGISTRY", worker := registry.Registry())
        worker._tables, worker.own = tables.all, tables.all[number]
        gauge = Gauge("up", "Up.", ["backend"], registry=worker, multiprocess_mode="livemin")
        gauge.labels("pod").set(-1)
        workers.append((worker, gauge))

    def scrape(worker):
        monkeypatch.setattr(registry, "REGISTRY", worker)
        return [sample.value for family in worker.collect() for sample in family.samples]

    for (worker, gauge), left in zip(workers, ([-1], []), strict=True):
        assert scrape(worker) == [-1]
        worker.drop(gauge, "pod")
        assert [scrape(each) for each, _ in workers] == [left, left]
