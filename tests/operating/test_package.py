"""The package works outside the checkout, as a wheel built from what git holds."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
START = """
import asyncio, proxy
from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app

async def start():
    async with server.listening(create_app(sources.load({"backend": "http://127.0.0.1:1"}, {})), "127.0.0.1", 0):
        print(proxy.__file__)

asyncio.run(start())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_no_module_that_is_compiled_has_a_cached_property():
    """mypyc accepts one, and then computes it on every use."""
    hook = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]
    for pattern in hook["mypyc"]["include"]:
        files = [file for file in ROOT.glob(pattern[1:] + "**/*" * pattern.endswith("/")) if file.suffix == ".py"]
        assert files, pattern
        assert not [file for file in files if "cached_property" in file.read_text()]


@pytest.mark.slow
def test_install_from_a_git_url(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", site, f"git+{ROOT.as_uri()}")
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    assert "serve" in run(site / "bin/thinkproxy", "--help", **outside)
    assert run(sys.executable, "-c", START, **outside).startswith(str(site))
    assert not (site / "tests").exists()
