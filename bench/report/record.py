"""Gathers the results as JSON, with the hardware and the versions that they were measured on."""

import os
import platform
import re
import subprocess
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from bench.gateways import install
from bench.gateways.commands import Gateway
from bench.load.plan import Json
from bench.process import GATEWAY_CORE, LOAD_CORE, ROOT
from bench.report.tables import figures
from bench.run import Result


def record(results: list[Result], options: Json, baselines: list[Gateway]) -> Json:
    """Returns what `--out` writes. The versions include the commit of each baseline."""
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "date": time.strftime("%Y-%m-%d"),
        "options": options,
        "hardware": {
            "cpu": cpu[1] if cpu else platform.machine(),
            "cores": os.cpu_count(),
            "cores_used": sorted({LOAD_CORE, GATEWAY_CORE}),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
            "system": platform.platform(),
        },
        "versions": _versions(results) | {each.name: _commit(each.checkout) for each in baselines},
        "results": [asdict(result) | {"figures": figures(result, results)} for result in results],
    }


def _versions(results: list[Result]) -> dict[str, str]:
    """Returns the versions of thinkproxy, of the libraries that its speed depends on, and of the programs that ran."""
    ran = {result.gateway for result in results if result.rounds}
    found = {"python": platform.python_version(), "commit": _commit(ROOT)}
    found |= {name: version(name) for name in ("thinkproxy", "aiohttp", "uvloop", "orjson")}
    found |= {name: pin.partition("==")[2] for name, pin in install.FROM_PYPI.items() if name in ran}
    if "nginx" in ran:
        found["nginx"] = _output(install.program("nginx"), "-v").rpartition("/")[2]
    if any(result.scenario in ("redis", "kinds") for result in results):
        found["redis"] = _output(install.redis_server(), "--version").partition(" sha=")[0]
    return found


def _commit(checkout: Path) -> str:
    return _output("git", "-C", checkout, "describe", "--always", "--dirty")


def _output(*command: str | Path) -> str:
    """Returns what a command prints, or "unknown" if it fails."""
    try:
        return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.STDOUT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
