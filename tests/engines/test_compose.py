"""compose.yaml as Compose itself resolves it, and its flags as the engines themselves parse them."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.engines.rig import engine_python, engine_version
from tests.engines.rig.server import environment

COMPOSE_FILE = Path(__file__).parents[2] / "compose.yaml"
# Each profile's engine, and its services with the proxy's backend first.
PROFILES = {
    "vllm": ("vllm", ["vllm"]),
    "sglang": ("sglang", ["sglang"]),
    "sglang-multinode": ("sglang", ["sglang-node0", "sglang-node1"]),
}
IMAGES = {"vllm": "vllm/vllm-openai", "sglang": "lmsysorg/sglang"}
ENTRYPOINTS = {"vllm": ["vllm", "serve"], "sglang": ["python3", "-m", "sglang.launch_server"]}

# Each defines parse(flags), to run in the engine's own environment.
PARSERS = {
    "vllm": """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

command, top = ServeSubcommand(), FlexibleArgumentParser()
command.subparser_init(top.add_subparsers(dest="subparser"))

def parse(flags):
    args = top.parse_args(["serve", *flags])
    command.validate(args)
    return args
""",
    "sglang": """
import argparse
from sglang.srt.server_args import ServerArgs

top = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(top)
parse = top.parse_args
""",
}
PARSE_EACH = """
import json, pathlib, sys

def attempt(flags):
    try:
        return vars(parse(flags))
    except (SystemExit, Exception) as error:
        return {"refused": repr(error)}

results = {name: attempt(flags) for name, flags in json.load(sys.stdin).items()}
pathlib.Path(sys.argv[1]).write_text(json.dumps(results, default=str))
"""


@functools.cache
def compose_command():
    if found := shutil.which("docker-compose"):
        return [found]
    docker = shutil.which("docker")
    if docker and subprocess.run([docker, "compose", "version"], capture_output=True).returncode == 0:
        return [docker, "compose"]
    pytest.fail("Neither `docker-compose` nor `docker compose` is on PATH", pytrace=False)


def services(profile=None, **variables):
    """The services that would start, whatever the developer's own variables and .env hold."""
    command = [*compose_command(), "--file", COMPOSE_FILE, "--env-file", os.devnull]
    command += ["--profile", profile] if profile else []
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    done = subprocess.run([*command, "config", "--format", "json"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    """Each engine service's parsed flags. One process for each engine, because importing one is slow."""
    commands = {engine: {} for engine in PARSERS}
    for profile, (engine, names) in PROFILES.items():
        resolved = services(profile)
        commands[engine] |= {name: resolved[name]["command"] for name in names}
    results = {}
    for engine, flags in commands.items():
        flags[f"{engine} with a bad flag"] = [*flags[engine], "--no-such-flag"]
        flags[f"{engine} with a bad value"] = [*flags[engine], "--port=no-such-port"]
        scratch = tmp_path_factory.mktemp(engine)
        out = scratch / "parsed.json"
        subprocess.run(
            [engine_python(engine), "-c", PARSERS[engine] + PARSE_EACH, out],
            input=json.dumps(flags),
            env=environment(engine, scratch),
            cwd=scratch,
            text=True,
            check=True,
            timeout=600,
        )
        results |= json.loads(out.read_text())
    return results


def test_without_a_profile_no_engine_starts():
    resolved = services(THINKPROXY_BACKEND="http://elsewhere:1234")
    assert set(resolved) == {"proxy", "redis"}
    assert resolved["proxy"]["environment"]["THINKPROXY_BACKEND"] == "http://elsewhere:1234"


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_adds_its_engine_at_the_pinned_version(profile):
    engine, names = PROFILES[profile]
    resolved = services(profile)
    assert set(resolved) == {"proxy", "redis", *names}
    for name in names:
        assert resolved[name]["image"] == f"{IMAGES[engine]}:v{engine_version(engine)}"
        assert resolved[name]["entrypoint"] == ENTRYPOINTS[engine]


@pytest.mark.parametrize("profile", PROFILES)
def test_only_the_proxy_is_published_and_only_on_loopback(profile):
    ports = [
        (name, port["host_ip"], port["target"])
        for name, service in services(profile).items()
        for port in service.get("ports", [])
    ]
    assert ports == [("proxy", "127.0.0.1", 8080)]


@pytest.mark.parametrize("profile", PROFILES)
def test_the_model_and_the_key_reach_the_engine(profile):
    engine, names = PROFILES[profile]
    resolved = services(profile, MODEL="some/model", THINKPROXY_BACKEND_KEY="secret")
    for name in names:
        assert resolved[name]["command"][0].removeprefix("--model-path=") == "some/model"
    assert resolved["proxy"]["environment"]["THINKPROXY_BACKEND_KEY"] == "secret"
    if engine == "vllm":
        assert resolved[names[0]]["environment"]["VLLM_API_KEY"] == "secret"
    else:
        assert "--api-key=secret" in resolved[names[0]]["command"]


@pytest.mark.parametrize("name", [name for _, names in PROFILES.values() for name in names])
def test_the_engine_accepts_its_flags(parsed, name):
    assert parsed[name].get("refused") is None


@pytest.mark.parametrize("name", [name for _, names in PROFILES.values() for name in names])
def test_the_engine_has_no_parser_that_would_have_to_match_the_model(parsed, name):
    assert not parsed[name]["tool_call_parser"] and not parsed[name]["reasoning_parser"]


@pytest.mark.parametrize("engine", PARSERS)
@pytest.mark.parametrize("fault", ["flag", "value"])
def test_the_engine_would_refuse_wrong_flags(parsed, engine, fault):
    assert "refused" in parsed[f"{engine} with a bad {fault}"]


@pytest.mark.parametrize("profile", PROFILES)
def test_the_proxy_points_at_the_one_service_that_serves_the_api(parsed, profile):
    backend = PROFILES[profile][1][0]
    resolved = services(profile)
    aliases = {name: (each["networks"]["default"] or {}).get("aliases") for name, each in resolved.items()}
    assert {name: found for name, found in aliases.items() if found} == {backend: ["engine"]}
    assert parsed[backend]["host"] == "0.0.0.0"
    assert resolved["proxy"]["environment"]["THINKPROXY_BACKEND"] == f"http://engine:{parsed[backend]['port']}"


def test_the_two_nodes_form_one_group(parsed):
    nodes = [parsed[name] for name in PROFILES["sglang-multinode"][1]]
    assert [node["node_rank"] for node in nodes] == [0, 1]
    assert {(node["nnodes"], node["tp_size"], node["dist_init_addr"]) for node in nodes} == {
        (2, 2, "sglang-node0:20000")
    }
