"""Injects seeded random faults under running requests, and checks every reply."""

import argparse
import asyncio
import statistics
import sys
import time
from collections import Counter

from tests.faults.round import WEIGHTS
from tests.faults.run import draw, run

TAKEOVER_LIMIT = 10


def print_wrongs(played):
    if played.wrongs:
        print(f"Round {played.number}, {' + '.join(played.faults)}, on {played.deployment.description}:")
        print(*(f"  {line}" for line in [*played.wrongs, *played.warnings[:12]]), sep="\n", flush=True)


def print_table(rounds):
    """Prints how the requests ended, by what they met."""
    struck = Counter(fault for played in rounds for fault in played.faults)
    outcomes = [outcome for played in rounds for outcome in played.outcomes]
    rows = {name: Counter() for name in [*WEIGHTS, "two faults", "no fault", "the neighbours"]}
    for outcome in outcomes:
        met = "two faults" if len(outcome.faults) > 1 else "".join(outcome.faults) or "no fault"
        ending = "wrong" if outcome.wrong else "excused" if outcome.error else "whole"
        rows["the neighbours" if outcome.is_neighbour else met][ending] += 1
    print(f"{'':20}{'faults':>8}{'whole':>8}{'excused':>8}{'wrong':>8}")
    for name, row in rows.items():
        print(f"{name:20}{struck[name] or '':8}{row['whole']:8}{row['excused']:8}{row['wrong']:8}")
    for (excuse, error), count in sorted(Counter((o.excuse, o.error) for o in outcomes if o.excuse).items()):
        print(f"{count:6} ended in {error}: {excuse}")
    idle = sum(not any(fault in o.faults for o in played.outcomes) for played in rounds for fault in played.faults)
    print(f"{len(outcomes)} requests under {struck.total()} faults, of which {idle} met no request")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many faults to inject")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deployments", type=int, default=12, help="how many run side by side")
    parser.add_argument("--only", action="append", choices=WEIGHTS, metavar="FAULT", help="such as 'engine hung'")
    arguments = parser.parse_args()
    faults = draw(arguments.count, arguments.seed, dict.fromkeys(arguments.only or (), 1) or WEIGHTS)
    began = time.monotonic()
    rounds = asyncio.run(run(faults, arguments.seed, arguments.deployments, print_wrongs))
    print_table(rounds)
    times = [outcome.takeover for played in rounds for outcome in played.outcomes if outcome.takeover]
    if times:
        print(f"{len(times)} takeovers: median {statistics.median(times):.1f} s, worst {max(times):.1f} s")
    print(f"It took {time.monotonic() - began:.0f} s")
    if failed := sum(bool(played.wrongs) for played in rounds):
        sys.exit(f"{failed} rounds went wrong")
    if max(times, default=0) > TAKEOVER_LIMIT:
        sys.exit(f"A takeover took more than {TAKEOVER_LIMIT} s")


if __name__ == "__main__":
    main()
