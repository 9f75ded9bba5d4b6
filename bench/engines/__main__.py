"""Prints the CPU time that a token costs a real engine's front end, alone and behind the proxy, and the proxy itself.

The front end is the engine's HTTP process. It has one thread for all requests, so it can limit a fast engine.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from bench.engines import load
from bench.process import GATEWAY_CORE, LOAD_CORE, ROOT, Failed, Process, free_port, running
from middleware.types import Json

_HEADER = """\
| Engine | Its parsers | Reply | Engine alone | Front end behind us | Proxy | Sum | Ratio |
|---|---|---|--:|--:|--:|--:|--:|"""
_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_REPLIES = ("non-streaming", "streaming")
_STEP_SECONDS = 0.006  # a front end that falls behind joins tokens, and so would seem cheaper for each


class Cost(NamedTuple):
    """Microseconds of CPU for each token."""

    front_end: float
    proxy: float


class Setup:
    """One running engine with a proxy in front of it."""

    def __init__(self, engine: Any, proxy: Process, proxy_url: str, sentences: int) -> None:
        self._engine, self._proxy, self._proxy_url = engine, proxy, proxy_url
        self._body = self._request(sentences)
        self._expected = asyncio.run(load.expectation(engine.url, self._body, sentences))
        for url, stream in itertools.product((engine.url, proxy_url), (False, True)):
            asyncio.run(load.send_round(url, self._request(1), stream=stream))  # this warms both up

    def measure(self, *, stream: bool, proxied: bool) -> Cost:
        """Runs one round of requests, and returns its cost."""
        before = self._clocks()
        replies = asyncio.run(
            load.send_round(self._proxy_url if proxied else self._engine.url, self._body, stream=stream)
        )
        spent = [after - start for start, after in zip(before, self._clocks(), strict=True)]
        for reply in replies:
            self._expected.check(reply, proxied=proxied)
        return Cost(*(1e6 * seconds / (self._expected.tokens * len(replies)) for seconds in spent))

    def _request(self, sentences: int) -> Json:
        tag = self._engine.script(thought=load.SENTENCE * sentences, answer=load.ANSWER)
        return {"model": "tiny-think", "messages": [{"role": "user", "content": f"What is 2 + 3? {tag}"}]}

    def _clocks(self) -> tuple[float, float]:
        # This is the id of a process's CPU clock. The engine's children, which run the model, are left out.
        return time.clock_gettime(~self._engine.process.pid << 3 | 2), self._proxy.cpu()


@contextlib.contextmanager
def started(name: str, sentences: int, *, parsers: bool) -> Iterator[Setup]:
    """Runs the engine on one core, and the proxy and the client on another.

    A write that wakes a reader on another core costs more, so the engine must have such a reader in both cases.
    """
    rig = import_module("tests.engines.rig")  # it has no type annotations
    os.sched_setaffinity(0, {LOAD_CORE})
    with rig.serve_puppet(name, tool_parser=parsers, reasoning_parser=parsers, step_seconds=_STEP_SECONDS) as engine:
        os.sched_setaffinity(0, {GATEWAY_CORE})
        port = free_port()
        command = [sys.executable, "-c", "from proxy.cli import main; main()", "serve", "--backend", engine.url]
        with running([*command, "--port", port], port, GATEWAY_CORE, {"PYTHONPATH": str(ROOT)}) as proxy:
            yield Setup(engine, proxy, f"http://127.0.0.1:{port}", sentences)


def figures(setup: Setup, rounds: int, *, stream: bool) -> str:
    """Returns the cells of one row. They are medians of rounds that take turns with and without the proxy."""
    pairs = [[setup.measure(stream=stream, proxied=proxied) for proxied in (False, True)] for _ in range(rounds)]
    alone = statistics.median(direct.front_end for direct, _ in pairs)
    front_end = statistics.median(proxied.front_end for _, proxied in pairs)
    proxy = statistics.median(proxied.proxy for _, proxied in pairs)
    return f"{alone:.1f} | {front_end:.1f} | {proxy:.1f} | {front_end + proxy:.1f} | {(front_end + proxy) / alone:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engines", description=__doc__)
    parser.add_argument("--engine", choices=list(_NAMES), help="measure only this engine")
    parser.add_argument("--parsers", choices=["on", "off"], help="measure only with the engine's parsers on, or off")
    parser.add_argument("--reply", choices=_REPLIES, help="measure only this kind of reply")
    parser.add_argument("--rounds", type=int, default=3, help="rounds for each figure (default: %(default)s)")
    parser.add_argument(
        "--sentences", type=int, default=16, help="sentences of 36 tokens in each thought (default: %(default)s)"
    )
    options = parser.parse_args()
    if min(options.rounds, options.sentences) < 1:
        parser.error("--rounds and --sentences must be at least 1")
    if not os.path.isdir(os.environ.get("TEST_TEMPLATES", "")):
        parser.error("TEST_TEMPLATES must name a folder of public chat templates; see docs/testing.md")
    print(f"Microseconds of CPU for each token, with {load.AT_ONCE} requests at a time.\n\n{_HEADER}", flush=True)
    for name in [options.engine] if options.engine else _NAMES:
        for parsers in [options.parsers] if options.parsers else ("on", "off"):
            try:
                with started(name, options.sentences, parsers=parsers == "on") as setup:
                    for reply in [options.reply] if options.reply else _REPLIES:
                        cells = figures(setup, options.rounds, stream=reply == "streaming")
                        print(f"| {_NAMES[name]} | {parsers} | {reply} | {cells} |", flush=True)
            except Failed as failure:
                sys.exit(f"{_NAMES[name]}, with its parsers {parsers}: the engine or the proxy {failure}")


if __name__ == "__main__":
    main()
