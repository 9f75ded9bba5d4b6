"""Flags, variables, the file, and the deployment files that use them."""

import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from proxy.cli.commands import main
from proxy.config import sources

ROOT = Path(__file__).parents[2]
URL = "http://127.0.0.1:1"


@pytest.fixture
def toml(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.toml").write_bytes(text.encode(encoding))
        return str(tmp_path / "c.toml")

    return write


def test_flags_beat_variables_which_beat_the_file(toml):
    path = toml('port = 1\nhost = "file"\nheartbeat = 3')
    settings = sources.load({"port": "3", "host": None}, {"THINKPROXY_PORT": "2", "THINKPROXY_HOST": "variable"}, path)
    assert (settings.port, settings.host, settings.heartbeat) == (3, "variable", 3)


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
@pytest.mark.parametrize("base", ["http://v1:8000", "https://host/prefix", "http://v1"])
def test_backend_url(base, ending):
    assert sources.load({"backend": base + ending}, {}).backends[0].url == base


def test_a_backend_named_by_a_flag_keeps_its_key_from_the_file(toml):
    path = toml(f'backend_key = "common"\n[[backends]]\nurl = "{URL}/v1"\nkey = "own"')
    assert sources.load({"backend": URL}, {}, path).backends[0].key == "own"
    assert sources.load({"backend": "http://other"}, {}, path).backends[0].key == "common"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(toml, encoding):
    assert sources.load({}, {}, toml("# é\r\nport = 7\r\n", encoding)).port == 7


def test_origins_are_spelled_as_browsers_send_them():
    given = ["https://A.test:443/", "http://[::1]:80", "http://a.test:443"]
    assert sources.load({"cors_origin": given}, {}).cors_origin == ("https://a.test", "http://[::1]", given[2])


def test_variables_that_kubernetes_sets_are_not_ours():
    environ = {"THINKPROXY_PORT": "tcp://127.0.0.1:80", "THINKPROXY_SERVICE_HOST": "x", "THINKPROXY_API_KEY": ""}
    assert sources.load({}, environ) == sources.load({}, {})


@pytest.mark.parametrize(
    ("flags", "environ", "text", "named"),
    [
        ([], {}, "", "--backend"),
        (["--backend", "localhost:8000"], {}, "", "--backend"),
        (["--backend", "http://host:port"], {}, "", "--backend"),
        (["--backend", "http://user:SECRET@host"], {}, "", "--backend"),
        (["--backend", URL, "--port", "70000"], {}, "", "--port"),
        (["--backend", URL, "--api-key", ""], {}, "", "--api-key"),
        (["--backend", URL, "--api-key", "SECRET key"], {}, "", "--api-key"),
        (["--backend", URL, "--api-key-file", "/no/such/file"], {}, "", "--api-key-file"),
        (["--backend", URL, "--disable-route", "chat"], {}, "", "--disable-route"),
        (["--backend", URL, "--forward-header", "Host"], {}, "", "--forward-header"),
        (["--backend", URL, "--cors-origin", "https://*.a.test"], {}, "", "--cors-origin"),
        (["--backend", URL, "--cors-origin", "https://a.test,b.test"], {}, "", "--cors-origin"),
        (["--backend", URL], {"THINKPROXY_HEARTBEAT": "soon"}, "", "THINKPROXY_HEARTBEAT"),
        (["--backend", URL], {"THINKPROXY_API_KEYS": "SECRET"}, "", "did you mean api_key"),
        (["--backend", URL], {}, "prot = 1", "prot: no such setting; did you mean port"),
        (["--backend", URL], {}, "port = ", "line 1"),
        ([], {}, '[[backends]]\nurl = "http://a"\ntoken = "SECRET"', "backends[1].token"),
    ],
)
def test_a_wrong_setting_stops_start_up(toml, flags, environ, text, named):
    result = CliRunner().invoke(main, ["serve", *flags, "--config", toml(text + "\n")], env=environ)
    assert result.exit_code == 2 and named in result.output and "SECRET" not in result.output


def test_compose_and_the_image_use_settings_that_exist():
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["proxy"]
    text = yaml.safe_dump(service) + (ROOT / "Dockerfile").read_text()
    variables = set(re.findall(r"THINKPROXY_(\w+)", text))
    assert "BACKEND" in variables and {name.lower() for name in variables} <= set(sources.OPTIONS)
    flags = set(re.findall(r"--[\w-]+", str(service.get("command", ""))))
    assert flags <= set(map(sources.flag, sources.OPTIONS))
    defaults = {
        name: re.sub(r"\$\{\w+(?::?-(.*))?\}", r"\1", value or "") for name, value in service["environment"].items()
    }
    assert sources.load({}, defaults).backends
