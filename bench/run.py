"""Runs the cases in rounds, so that a slow minute on the machine does not affect only one gateway."""

import asyncio
import contextlib
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import uvloop

from bench.gateways.commands import Engine, Gateway
from bench.gateways.start import Target, paced_engine, started
from bench.load.client import control
from bench.measures import Figures
from bench.process import Failed
from bench.scenarios import Case

_MEASUREMENT_SECONDS = 120  # A measurement that takes longer has failed.


@dataclass
class Result:
    """The figures of one case, for one gateway and one dialect."""

    scenario: str
    title: str
    dialect: str
    gateway: str
    row: str = ""  # This tells apart the cases that share a table.
    rounds: list[Figures] = field(default_factory=list)
    failure: str | None = None  # If any round fails, the result has no figures.

    @property
    def figures(self) -> Figures:
        """Returns the median of each figure over the rounds."""
        if self.failure or not self.rounds:
            return {}
        return {name: statistics.median(each[name] for each in self.rounds) for name in self.rounds[0]}


_Jobs = list[tuple[Case, Result]]


def run(cases: list[Case], gateways: list[Gateway], repeat: int) -> list[Result]:
    """Measures each case on each gateway that it applies to, once in each of `repeat` rounds."""
    results = []
    # Cases share an engine, and a gateway's process, where they can, because LiteLLM is slow to start.
    work: dict[tuple[str, str, str], dict[tuple[Gateway, bool, str], _Jobs]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for dialect in case.dialects:
            for gateway in (each for kind in case.kinds for each in gateways if each.kind == kind):
                results.append(result := Result(case.scenario, case.title, dialect, gateway.name, case.row))
                processes = work[dialect, case.format, case.parsers]
                processes[gateway, case.redis, case.title if case.fresh else ""].append((case, result))
    for _ in range(repeat):
        for settings, processes in work.items():
            with paced_engine(*settings) as engine:
                for (gateway, redis, _), jobs in processes.items():
                    _run_on(gateway, engine, redis, [(case, result) for case, result in jobs if not result.failure])
    return results


def _run_on(gateway: Gateway, engine: Engine, redis: bool, jobs: _Jobs) -> None:
    """Measures the cases on one process of a gateway. After a failure, the remaining cases get a new process."""
    with contextlib.ExitStack() as stack:
        target = None
        for case, result in jobs:
            print(f"{gateway.name}, {engine.dialect}: {case.row or case.title}", file=sys.stderr)
            try:
                target = target or stack.enter_context(started(gateway, engine, redis))
                result.rounds.append(uvloop.run(_measure(case, target)))
            except (Failed, OSError, ValueError) as error:
                result.failure = " ".join(str(error).split()) or type(error).__name__
                print(f"  failed: {result.failure}", file=sys.stderr)
                stack.close()
                target = None


async def _measure(case: Case, target: Target) -> Figures:
    """Takes one measurement, and checks that the gateway kept to loopback and did not probe again."""
    await control(target.engine.port, "notes")  # This drops any notes that a failed measurement left.
    figures = await asyncio.wait_for(case.measure(target), _MEASUREMENT_SECONDS)
    if target.process:
        target.process.check_loopback()
    target.check_profile()
    return figures
