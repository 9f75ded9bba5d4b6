"""Installs the other gateways and Redis into a cache, each once and at a pinned version."""

import shutil
import subprocess
import sys
from pathlib import Path

from bench.process import Failed

CACHE = Path("~/.cache/thinkproxy/bench").expanduser()
FROM_PYPI = {"smg": "smg==1.13.0", "vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.22"}
FROM_CONDA = {"nginx": "nginx==1.31.1", "redis-server": "redis-server==8.8.0"}


def program(name: str) -> Path:
    """Returns the path of a program's pinned build, and installs that build if it is missing.

    Without micromamba, the system's own nginx or Redis is used instead.
    """
    pin = (FROM_PYPI | FROM_CONDA)[name]
    folder = CACHE / name
    stamp = folder / ".pin"
    if not (stamp.exists() and stamp.read_text() == pin):
        if name in FROM_CONDA and not shutil.which("micromamba"):
            if found := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
                return Path(found)
            raise Failed(f"{name} is missing: install it, or micromamba")
        print(f"installing {pin} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        if name in FROM_CONDA:
            _run("micromamba", "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge", pin)
        else:
            _run(sys.executable, "-m", "venv", folder)
            _run(folder / "bin/python", "-m", "pip", "install", "-q", "uv")
            _run(folder / "bin/uv", "pip", "install", "-q", "--python", folder / "bin/python", pin)
        stamp.write_text(pin)
    return folder / "bin" / name


def redis_server() -> Path:
    """Returns the Redis that is on the path or that scripts/setup installed. Failing both, it installs one."""
    found = shutil.which("redis-server") or shutil.which("redis-server", path=CACHE.parent / "redis/bin")
    return Path(found) if found else program("redis-server")


def _run(*command: str | Path) -> None:
    """Runs an installer. It runs in the cache, so that the project's own uv settings do not apply."""
    done = subprocess.run(command, cwd=CACHE, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"could not be installed: {done.stderr.strip()[-300:]}")
