"""Implements the `./scripts/bench` command."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import orjson

from bench import process, run, scenarios
from bench.gateways.commands import COMMANDS, DIRECT, THINKPROXY, Gateway
from bench.report import plot, record, tables

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_Command = Callable[..., None]


def _some_of(flag: str, known: Iterable[str]) -> Callable[[_Command], _Command]:
    """Returns an option that takes some of the known names, separated by commas. Its default is all of them."""
    names = list(dict.fromkeys(known))

    def parse(context: click.Context, option: click.Parameter, value: str) -> list[str]:
        return [click.Choice(names).convert(name, option, context) for name in value.split(",")]

    return click.option(flag, default=",".join(names), callback=parse, metavar="A,B", help=f"Of {', '.join(names)}.")


def _baselines(context: click.Context, option: click.Parameter, folders: tuple[Path, ...]) -> list[Gateway]:
    """Returns a gateway for the thinkproxy in each folder, named after that folder."""
    for folder in folders:
        if not (folder / "proxy/__init__.py").is_file():
            raise click.BadParameter(f"{folder} is not a checkout of thinkproxy.")
    if len({folder.name for folder in folders}) < len(folders):
        raise click.BadParameter("The folders need different names, since the report tells them apart by name.")
    return [Gateway(f"{THINKPROXY}@{folder.name}", THINKPROXY, folder) for folder in folders]


@click.command()
@_some_of("--gateways", COMMANDS)
@_some_of("--only", (case.scenario for case in scenarios.cases(quick=True)))
@click.option(
    "--baseline",
    "baselines",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    callback=_baselines,
    help="Also measure the thinkproxy in another checkout, with this one's libraries. May be repeated.",
)
@click.option("--repeat", default=1, type=click.IntRange(1), help="Rounds to take the median of.")
@click.option("--quick", is_flag=True, help="Tiny sizes: shows that it works, and measures nothing.")
@click.option("--out", type=_FILE, help="Write every figure, the versions and the hardware as JSON.")
@click.option("--plot", "picture", type=_FILE, help="Write CPU per chunk as SVG.")
def main(
    gateways: list[str],
    only: list[str],
    baselines: list[Gateway],
    repeat: int,
    quick: bool,
    out: Path | None,
    picture: Path | None,
) -> None:
    """Measures thinkproxy beside other gateways, on loopback.

    Exits with 1 if thinkproxy, a baseline, bare or a direct run fails.
    """
    process.prepare()
    if process.LOAD_CORE == process.GATEWAY_CORE:
        print("There is only one core, so the gateway shares it with the load.", file=sys.stderr)
    cases = [case for case in scenarios.cases(quick) if case.scenario in only]
    chosen = [*(Gateway(kind, kind) for kind in dict.fromkeys([DIRECT, *gateways])), *baselines]
    results = run.run(cases, chosen, repeat)
    print(tables.markdown(results))
    if out:
        data = record.record(results, {"repeat": repeat, "quick": quick}, baselines)
        out.write_bytes(orjson.dumps(data, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    if picture:
        picture.write_text(plot.svg(results))
    ours = {gateway.name for gateway in chosen if not gateway.third_party}
    sys.exit(any(result.failure for result in results if result.gateway in ours))


main(prog_name="./scripts/bench")
