"""Writes the results as Markdown tables."""

import itertools
import statistics

from bench.gateways.commands import DIRECT
from bench.measures import Figures
from bench.run import Result

_COLUMNS = {
    "streams": "Streams",
    "cpu_us": "CPU per chunk, µs",
    "against_plain": "Against plain text",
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
    """Returns a result's figures, with an `added_` figure for each percentile: its own less the direct run's.

    A row of a shared table also has its CPU against the first row's, as the median of that ratio in each round.
    """
    if result.row and result.figures:
        same = (result.title, result.dialect, result.gateway)
        plain = next(each for each in results if (each.title, each.dialect, each.gateway) == same)
        ratios = [own["cpu_us"] / its["cpu_us"] for own, its in zip(result.rounds, plain.rounds, strict=False)]
        return result.figures | ({"against_plain": statistics.median(ratios)} if ratios else {})
    own, key = result.figures, (result.title, result.dialect, DIRECT)
    direct = next((each.figures for each in results if (each.title, each.dialect, each.gateway) == key), {})
    if result.gateway == DIRECT:
        return own
    return own | {f"added_{name}": own[name] - direct[name] for name in own if name in direct and name[-4:-2] == "_p"}


def markdown(results: list[Result]) -> str:
    """Returns one table for each case, followed by the reasons for any failures."""
    lines: list[str] = []
    for title, group in itertools.groupby(results, lambda result: result.title):
        # The direct run is already subtracted from the latencies, so it has no row of its own. The exceptions are
        # a failure, and the worst pause, which cannot be subtracted.
        rows = [(r, figures(r, results)) for r in group if r.gateway != DIRECT or r.failure or "pause_ms" in r.figures]
        names = [name for name in _COLUMNS if any(name in found for _, found in rows)]
        table = [["Gateway", "Engine", *(_COLUMNS[name] for name in names)], ["---", "---", *["--:"] * len(names)]]
        for result, found in rows:
            cells = (_number(found[name]) if name in found else "failed" if result.failure else "–" for name in names)
            table.append([_label(result), result.dialect, *cells])
        lines += f"### {title}", "", *(f"| {' | '.join(row)} |" for row in table), ""
        if failures := [f"- {_label(r)} on {r.dialect} failed: {r.failure}" for r, _ in rows if r.failure]:
            lines += *failures, ""
    return "\n".join(lines)


def _label(result: Result) -> str:
    return f"{result.gateway}: {result.row}" if result.row else result.gateway


def _number(value: float) -> str:
    """Formats a figure with two decimals below 10, one below 100, and none from there on or if it is whole."""
    return f"{value:,.{0 if abs(value) >= 100 or value % 1 == 0 else 1 if abs(value) >= 10 else 2}f}"
