"""Runs the cases in rounds, so that a slow minute on the machine does not fall on one gateway alone."""

import asyncio
import contextlib
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import uvloop

from bench.client import control
from bench.gateways import DIRECT, Engine, Target, gateway, paced_engine
from bench.measures import Figures
from bench.process import Failed
from bench.scenarios import Case

_PATIENCE = 120  # seconds for one measurement


@dataclass
class Result:
    scenario: str
    title: str
    dialect: str
    gateway: str
    rounds: list[Figures] = field(default_factory=list)
    failure: str | None = None  # one failed round voids the others

    @property
    def figures(self) -> Figures:
        if self.failure or not self.rounds:
            return {}
        return {name: statistics.median(each[name] for each in self.rounds) for name in self.rounds[0]}


def run(cases: list[Case], gateways: list[str], repeat: int) -> list[Result]:
    results = []
    # Cases share an engine, and a gateway's process, where they can: LiteLLM is slow to start.
    work = defaultdict(lambda: defaultdict(list))
    for case in cases:
        for dialect in case.dialects:
            for name in (name for name in case.gateways if name in (DIRECT, *gateways)):
                results.append(result := Result(case.scenario, case.title, dialect, name))
                work[dialect, case.format][name, case.redis, case.fresh and case.title].append((case, result))
    for _ in range(repeat):
        for kind, processes in work.items():
            with paced_engine(*kind) as engine:
                for (name, redis, _), jobs in processes.items():
                    _run_on(name, engine, redis, [(case, result) for case, result in jobs if not result.failure])
    return results


def _run_on(name: str, engine: Engine, redis: bool, jobs: list[tuple[Case, Result]]) -> None:
    """After a failure, the other cases get a new process."""
    with contextlib.ExitStack() as stack:
        target = None
        for case, result in jobs:
            print(f"{name}, {engine.dialect}: {case.title}", file=sys.stderr)
            try:
                target = target or stack.enter_context(gateway(name, engine, redis))
                result.rounds.append(uvloop.run(_measure(case, target)))
            except (Failed, OSError, ValueError) as error:
                result.failure = " ".join(str(error).split()) or type(error).__name__
                print(f"  failed: {result.failure}", file=sys.stderr)
                stack.close()
                target = None


async def _measure(case: Case, target: Target) -> Figures:
    await control(target.engine.port, "notes")  # drops any that a failed run left
    figures = await asyncio.wait_for(case.measure(target), _PATIENCE)
    if target.process:
        target.process.check_loopback()
    return figures
