"""Runs the matrix, or a part of it, with one vLLM and one SGLang side by side."""

import argparse
import multiprocessing
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

from tests.engines.matrix import report
from tests.engines.matrix.run import CHECK_NAMES, run_set_up
from tests.engines.matrix.setups import ALL, ENGINES, SELECTION


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.engines.matrix", description=__doc__, epilog="Names may have wildcards, as in 'tool_*'."
    )
    parser.add_argument("set_ups", nargs="*", metavar="SET_UP", help="such as glm-4.7+vllm or glm-4.7+sglang+parser")
    parser.add_argument("--family", nargs="+", default=["*"])
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--check", nargs="+", default=["*"], help=f"any of: {', '.join(CHECK_NAMES)}")
    parser.add_argument("--selection", action="store_true", help="only the set-ups that CI runs")
    parser.add_argument("--results", type=Path, default=Path(".matrix"), help="the folder in which runs are merged")
    parser.add_argument("--report", action="store_true", help="run nothing, and print the stored results")
    parser.add_argument("--excused", action="store_true", help="print the details of excused checks too")
    arguments = parser.parse_args()

    def matching(patterns, names):
        for pattern in patterns:
            if not any(fnmatch(name, pattern) for name in names):
                parser.error(f"{pattern!r} is none of {', '.join(names)}")
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    families = matching(arguments.family, list(dict.fromkeys(set_up.family for set_up in ALL.values())))
    named = [ALL[name] for name in matching(arguments.set_ups or ["*"], SELECTION if arguments.selection else ALL)]
    arguments.set_ups = [each for each in named if each.family in families and each.engine in arguments.engine]
    if not arguments.set_ups:
        parser.error("no set-up fits all of these")
    arguments.check = matching(arguments.check, CHECK_NAMES)
    arguments.shown = (report.FAILED, report.EXCUSED) if arguments.excused else (report.FAILED,)
    return arguments


def run_engine(engine, arguments):
    """Runs one engine's set-ups, one after another, and exits with 1 if any check failed."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the engine is killed when this process ends
    failed = False
    for set_up in (set_up for set_up in arguments.set_ups if set_up.engine == engine):
        outcome = run_set_up(set_up, arguments.check)
        report.save(outcome, arguments.results)
        print(report.describe(outcome, arguments.shown), flush=True)
        failed |= bool(outcome.having(report.FAILED))
    sys.exit(failed)


def run(arguments):
    """Gives whether every check passed or was excused."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped too
    workers = [multiprocessing.Process(target=run_engine, args=(name, arguments), daemon=True) for name in ENGINES]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return not any(worker.exitcode for worker in workers)


def main():
    arguments = parse_arguments()
    succeeded = arguments.report or run(arguments)
    outcomes = report.load(arguments.results, arguments.set_ups)
    if arguments.report:
        print(*(report.describe(outcome, arguments.shown) for outcome in outcomes), sep="\n")
        succeeded = outcomes and not any(outcome.having(report.FAILED) for outcome in outcomes)
    print(f"\n{report.markdown(outcomes)}")
    sys.exit(not succeeded)


if __name__ == "__main__":
    main()
