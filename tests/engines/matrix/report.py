"""Stores the results, one file for each set-up, and prints them."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field

from tests.engines.matrix.setups import ALL, SetUp
from tests.engines.puppet.families import FAMILIES

PASSED, EXCUSED, FAILED = "passed", "excused", "failed"
ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
PARSERS = {  # by whether the engine has its reasoning parser and its tool parser
    (False, False): "no parser",
    (False, True): "its tool parser",
    (True, True): "both parsers",
    (True, False): "only its reasoning parser",
}
COLUMNS = [(engine, *parsers) for engine in ENGINE_NAMES for parsers in list(PARSERS)[:3]]
LONGEST_LINE = 900


@dataclass
class Cell:
    """The result of one check on one set-up."""

    check: str
    verdict: str
    reason: str = None  # why it is excused
    ways: list = field(default_factory=list)  # such as "chat streamed" or "messages whole", where it did not pass
    details: list = field(default_factory=list)
    under_load: list = field(default_factory=list)  # the details of a failure that did not recur when it ran alone


@dataclass
class Outcome:
    set_up: str
    cells: list
    start_seconds: float
    check_seconds: float

    def having(self, verdict):
        return [cell for cell in self.cells if cell.verdict == verdict]

    def tally(self):
        counts = Counter(cell.verdict for cell in self.cells)
        return ", ".join(f"{counts[verdict]} {verdict}" for verdict in (PASSED, EXCUSED, FAILED) if counts[verdict])


def save(outcome, folder):
    """Stores an outcome. Earlier results of the checks that it did not run are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{outcome.set_up}.json"
    earlier = [cell for cell in _read(path).cells if cell.check != "start"] if path.exists() else []
    cells = {cell.check: asdict(cell) for cell in earlier + outcome.cells}
    path.write_text(json.dumps(asdict(outcome) | {"cells": list(cells.values())}, indent=1))


def load(folder, set_ups):
    paths = (folder / f"{set_up.name}.json" for set_up in set_ups)
    return [_read(path) for path in paths if path.exists()]


def _read(path):
    stored = json.loads(path.read_text())
    return Outcome(**stored | {"cells": [Cell(**cell) for cell in stored["cells"]]})


def describe(outcome, verdicts=(FAILED,)):
    """Gives a line for the set-up, and the details of its cells that have one of the verdicts."""
    times = f"{outcome.start_seconds} s to start, {outcome.check_seconds} s to check"
    lines = [f"{outcome.set_up}: {outcome.tally()} ({times})"]
    for cell in (cell for cell in outcome.cells if cell.verdict in verdicts):
        notes = "; ".join(filter(None, [", ".join(cell.ways), cell.reason]))
        lines.append(f"  {cell.verdict.upper()} {outcome.set_up} {cell.check}" + (f" ({notes})" if notes else ""))
        lines += [f"    {_shortened(line)}" for detail in cell.details for line in detail.splitlines()]
    for cell in (cell for cell in outcome.cells if cell.under_load):
        lines.append(f"  ONLY UNDER LOAD {outcome.set_up} {cell.check} ({cell.verdict} when run alone)")
        lines += [f"    {_shortened(line)}" for detail in cell.under_load for line in detail.splitlines()]
    return "\n".join(lines)


def _shortened(line):
    half = LONGEST_LINE // 2
    return line if len(line) <= LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}"


def markdown(outcomes):
    """Gives a table with a row for each family, and a second one with the reason for each excused check."""
    tallies = {outcome.set_up: outcome.tally() for outcome in outcomes}
    lines = [
        f"| Family | {' | '.join(_title(SetUp('', *column)) for column in COLUMNS)} |",
        "|---" * (1 + len(COLUMNS)) + "|",
    ]
    for family in FAMILIES:
        names = [SetUp(family, *column).name for column in COLUMNS]
        if any(tallies.keys() & names):
            cells = [tallies.pop(name, "not run" if name in ALL else "–") for name in names]
            lines.append(f"| {family} | {' | '.join(cells)} |")
    if tallies:
        lines += ["", "| Further set-up | Checks |", "|---|---|"]
        lines += [f"| {ALL[name].family} on {_title(ALL[name])} | {tally} |" for name, tally in tallies.items()]
    if excuses := list(_excuse_rows(outcomes)):
        lines += ["", "| Families | Set-ups | Excused checks | Without the proxy too |", "|---|---|---|---|", *excuses]
    return "\n".join(lines)


def _excuse_rows(outcomes):
    """Gives one row for all the families and set-ups that have the same checks excused for the same reason."""
    titles = defaultdict(list)
    for outcome in outcomes:
        set_up, checks = ALL[outcome.set_up], defaultdict(list)
        for cell in outcome.having(EXCUSED):
            checks[cell.reason].append(f"`{cell.check}`")
        for reason, names in checks.items():
            titles[set_up.family, ", ".join(names), reason].append(_title(set_up))
    families = defaultdict(list)
    for (family, names, reason), set_ups in titles.items():
        families[", ".join(set_ups), names, reason].append(family)
    for (set_ups, names, reason), alike in families.items():
        yield f"| {', '.join(alike)} | {set_ups} | {names} | {reason[0].upper()}{reason[1:]} |"


def _title(set_up):
    title = f"{ENGINE_NAMES[set_up.engine]} with {PARSERS[set_up.reasoning_parser, set_up.tool_parser]}"
    return title + (f" at {set_up.stream_interval} tokens a step" if set_up.stream_interval > 1 else "")
