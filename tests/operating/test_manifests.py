"""The Kubernetes manifests, against the API's schemas, each other and the proxy. No cluster runs them."""

from urllib.parse import urlsplit

import kubernetes_validate
import pytest

from proxy import budget, routes
from proxy.config import sources
from proxy.http.app import create_app
from tests.support.manifests import (
    CONFIG,
    FOLDER,
    KUSTOMIZATION,
    RESOURCES,
    arguments_of,
    container_of,
    environment_of,
    pod_of,
    spec_of,
)

OLDEST = "1.30"  # the first release in which a `preStop` hook can sleep by default


@pytest.fixture
def settings():
    return sources.load({}, environment_of("thinkproxy"), str(CONFIG))


def served_paths(settings):
    return {route.resource.canonical for route in create_app(settings).router.routes()}


@pytest.mark.slow
@pytest.mark.parametrize("release", [OLDEST, kubernetes_validate.latest_version()])
def test_every_resource_fits_its_schema(release):
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, release, strict=True)
    mistyped = {**RESOURCES[0], "spec": {**RESOURCES[0]["spec"], "replica": 2}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(mistyped, release, strict=True)


def test_every_manifest_is_applied_and_the_proxy_reads_the_example():
    assert {path.name for path in FOLDER.glob("*.yaml")} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}
    (generated,), (volume,) = KUSTOMIZATION["configMapGenerator"], pod_of("thinkproxy")["volumes"]
    (mount,) = container_of("thinkproxy")["volumeMounts"]
    assert (generated["name"], generated["files"]) == (volume["configMap"]["name"], [CONFIG.name])
    assert mount["name"] == volume["name"]
    assert arguments_of("thinkproxy") == ["serve", "--config", f"{mount['mountPath']}/{CONFIG.name}"]


def test_every_selector_finds_one_deployment_and_every_service_its_port():
    templates = [each["spec"]["template"] for each in RESOURCES if each["kind"] == "Deployment"]
    for resource in RESOURCES:
        spec = resource["spec"]
        if selector := spec.get("selector") or spec.get("podSelector"):
            labels = selector.get("matchLabels", selector)
            (pod,) = (each["spec"] for each in templates if labels.items() <= each["metadata"]["labels"].items())
            names = {port["name"] for port in pod["containers"][0]["ports"]}
            assert {port["targetPort"] for port in spec.get("ports", ())} <= names


def test_the_example_names_the_headless_service_and_redis_with_their_secrets(settings):
    (backend,), redis = settings.backends, urlsplit(settings.redis)
    engine_port = container_of("engine")["ports"][0]["containerPort"]  # a headless Service maps no port
    assert backend.url == f"dns+http://engines.{KUSTOMIZATION['namespace']}.svc.cluster.local.:{engine_port}"
    assert spec_of("Service", "engines")["clusterIP"] == "None"
    assert backend.key == environment_of("engine")["VLLM_API_KEY"]
    assert list(settings.seal_key) == [environment_of("thinkproxy")["THINKPROXY_SEAL_KEY"]]
    assert {alias.model for alias in settings.aliases} == {arguments_of("engine")[0]}
    assert redis.port == spec_of("Service", redis.hostname)["ports"][0]["port"]
    assert arguments_of("redis")[:2] == ["--requirepass", redis.password]


def test_the_probes_ask_routes_that_need_no_key(settings):
    container = container_of("thinkproxy")
    paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/health", "/health", "/ready"]
    assert set(paths) <= served_paths(settings) & set(routes.OPEN)
    assert container["ports"][0]["containerPort"] == settings.port


def test_a_replica_has_drained_before_it_is_killed(settings):
    sleep = container_of("thinkproxy")["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert sleep + settings.shutdown_grace + 5 <= pod_of("thinkproxy")["terminationGracePeriodSeconds"]


def test_a_disruption_leaves_a_replica():
    scaler = spec_of("HorizontalPodAutoscaler", "thinkproxy")
    assert scaler["minReplicas"] > spec_of("PodDisruptionBudget", "thinkproxy")["maxUnavailable"] > 0
    assert "replicas" not in spec_of(
        "Deployment", scaler["scaleTargetRef"]["name"]
    )  # each apply would undo the scaling
    assert scaler["metrics"][0]["resource"]["name"] in container_of("thinkproxy")["resources"]["requests"]


def test_the_memory_budget_is_within_what_the_proxy_would_choose_for_the_limit(settings, tmp_path, monkeypatch):
    limit = int(container_of("thinkproxy")["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(limit)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(budget, "_physical_memory", lambda: 64 << 30)
    assert 0.9 < settings.memory_mb * budget.MIB / budget.default_limit(settings.workers, tmp_path) <= 1


def test_every_route_is_published_except_those_for_operators(settings):
    (rule,) = spec_of("Ingress", "thinkproxy")["rules"]

    def is_published(path):
        return any(
            path == each["path"] or (each["pathType"] == "Prefix" and path.startswith(each["path"].rstrip("/") + "/"))
            for each in rule["http"]["paths"]
        )

    assert {path for path in served_paths(settings) if not is_published(path.rstrip("/"))} == {
        path + end for path in routes.OPEN for end in ("", "/")
    }
    assert all("type" not in each["spec"] for each in RESOURCES if each["kind"] == "Service")
