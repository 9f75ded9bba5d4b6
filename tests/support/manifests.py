"""Reads the Kubernetes manifests, and gives their containers what a cluster would."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/kubernetes"
CONFIG = FOLDER / "thinkproxy.toml"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = [each for name in KUSTOMIZATION["resources"] for each in yaml.safe_load_all((FOLDER / name).read_text())]
# The manual's command creates these keys. Each one's value is made from its name.
SECRET = {
    key: f"secret-{key}-".ljust(32, "0")
    for key in re.findall(r"--from-literal=([\w-]+)=", (ROOT / "docs/guides/kubernetes.md").read_text())
}


def spec_of(kind, name):
    (found,) = (each["spec"] for each in RESOURCES if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found


def pod_of(deployment):
    return spec_of("Deployment", deployment)["template"]["spec"]


def container_of(deployment):
    (container,) = pod_of(deployment)["containers"]
    return container


def environment_of(deployment):
    """Returns a container's variables. As in a cluster, `$(NAME)` can refer only to an earlier one."""
    variables = {}
    for each in container_of(deployment)["env"]:
        secret = each.get("valueFrom", {}).get("secretKeyRef")
        variables[each["name"]] = SECRET[secret["key"]] if secret else _expanded(each["value"], variables)
    return variables


def arguments_of(deployment):
    return [_expanded(argument, environment_of(deployment)) for argument in container_of(deployment)["args"]]


def _expanded(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)
