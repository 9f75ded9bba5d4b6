"""The results as Markdown, and as JSON with what they were measured on."""

import itertools
import os
import platform
import re
import subprocess
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from bench import install
from bench.gateways import DIRECT
from bench.measures import Figures
from bench.plan import Json
from bench.process import GATEWAY_CORE, LOAD_CORE, ROOT
from bench.run import Result

_COLUMNS = {
    "streams": "Streams",
    "cpu_us": "CPU per chunk, µs",
    "whole_us": "With set-up, µs",
    "added_token_p50": "Added per token, p50, ms",
    "added_token_p99": "p99, ms",
    "added_first_p50": "Added to first token, p50, ms",
    "added_first_p99": "p99, ms",
    "short_us": "Short: CPU per token, µs",
    "long_us": "Long, µs",
    "ratio": "Long / short",
    "per_second": "Requests/s",
    "request_us": "CPU per request, µs",
    "busy": "Core used, %",
    "stream_kib": "KiB per stream",
    "rss_mib": "In all, MiB",
    "restored": "Turns restored",
    "turns": "Of",
    "usual_ms": "CPU per request, ms",
    "tenfold_ms": "At ten times, ms",
    "growth": "Growth",
    "pause_ms": "Worst pause, ms",
    "own_ms": "Its own first token, ms",
}


def figures(result: Result, results: list[Result]) -> Figures:
    """With each percentile of latency also less that of the direct run."""
    own, key = result.figures, (result.title, result.dialect, DIRECT)
    direct = next((each.figures for each in results if (each.title, each.dialect, each.gateway) == key), {})
    if result.gateway == DIRECT:
        return own
    return own | {f"added_{name}": own[name] - direct[name] for name in own if name in direct and name[-4:-2] == "_p"}


def markdown(results: list[Result]) -> str:
    lines = []
    for title, group in itertools.groupby(results, lambda result: result.title):
        # The direct run is already taken off the latencies. A worst pause cannot be subtracted, so there it has a row.
        rows = [(r, figures(r, results)) for r in group if r.gateway != DIRECT or r.failure or "pause_ms" in r.figures]
        names = [name for name in _COLUMNS if any(name in found for _, found in rows)]
        table = [["Gateway", "Engine", *(_COLUMNS[name] for name in names)], ["---", "---", *["--:"] * len(names)]]
        for result, found in rows:
            cells = (_number(found[name]) if name in found else "failed" if result.failure else "–" for name in names)
            table.append([result.gateway, result.dialect, *cells])
        lines += f"### {title}", "", *(f"| {' | '.join(row)} |" for row in table), ""
        if failures := [f"- {r.gateway} on {r.dialect} failed: {r.failure}" for r, _ in rows if r.failure]:
            lines += *failures, ""
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 or value % 1 == 0 else 1 if abs(value) >= 10 else 2}f}"


def record(results: list[Result], options: Json) -> Json:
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
        "versions": _versions(results),
        "results": [asdict(result) | {"figures": figures(result, results)} for result in results],
    }


def _versions(results: list[Result]) -> dict[str, str]:
    ran = {result.gateway for result in results if result.rounds}
    found = {"python": platform.python_version(), "commit": _output("git", "describe", "--always", "--dirty")}
    found |= {name: version(name) for name in ("thinkproxy", "aiohttp", "uvloop", "orjson")}
    found |= {name: pin.partition("==")[2] for name, pin in install.FROM_PYPI.items() if name in ran}
    if "nginx" in ran:
        found["nginx"] = _output(install.program("nginx"), "-v").rpartition("/")[2]
    if any(result.scenario == "redis" for result in results):
        found["redis"] = _output(install.redis_server(), "--version").partition(" sha=")[0]
    return found


def _output(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, stderr=subprocess.STDOUT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
