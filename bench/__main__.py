"""The benchmark's command."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import orjson

from bench import plot, process, report, run, scenarios
from bench.gateways import COMMANDS, DIRECT

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def _some_of(flag: str, known: Iterable[str]) -> Callable:
    names = list(dict.fromkeys(known))

    def parse(context: click.Context, option: click.Parameter, value: str) -> list[str]:
        return [click.Choice(names).convert(name, option, context) for name in value.split(",")]

    return click.option(flag, default=",".join(names), callback=parse, metavar="A,B", help=f"Of {', '.join(names)}.")


@click.command()
@_some_of("--gateways", COMMANDS)
@_some_of("--only", (case.scenario for case in scenarios.cases(quick=True)))
@click.option("--repeat", default=1, type=click.IntRange(1), help="Rounds to take the median of.")
@click.option("--quick", is_flag=True, help="Tiny sizes: shows that it works, and measures nothing.")
@click.option("--out", type=_FILE, help="Write every figure, the versions and the hardware as JSON.")
@click.option("--plot", "picture", type=_FILE, help="Write CPU per chunk as SVG.")
def main(
    gateways: list[str], only: list[str], repeat: int, quick: bool, out: Path | None, picture: Path | None
) -> None:
    """Measures thinkproxy beside other gateways, on loopback. Exits with 1 if thinkproxy or a direct run fails."""
    process.prepare()
    if process.LOAD_CORE == process.GATEWAY_CORE:
        print("There is only one core, so the gateway shares it with the load.", file=sys.stderr)
    cases = [case for case in scenarios.cases(quick) if case.scenario in only]
    results = run.run(cases, gateways, repeat)
    print(report.markdown(results))
    if out:
        record = report.record(results, {"repeat": repeat, "quick": quick})
        out.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if picture:
        picture.write_text(plot.svg(results))
    sys.exit(any(result.failure for result in results if result.gateway in ("thinkproxy", DIRECT)))


main(prog_name="./scripts/bench")
