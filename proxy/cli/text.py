"""Lays out the reports of `thinkproxy check` and `thinkproxy config` for a terminal."""

import json
from collections.abc import Iterable

from middleware.types import Json

_LABEL = 15  # the least width of a row's label


def rows(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Returns an indented line for each label and value, with the values in a column."""
    pairs = list(pairs)
    width = max((_LABEL, *(len(label) for label, _ in pairs)))
    return [f"    {label:{width}} {value}" for label, value in pairs]


def values(table: Json) -> list[str]:
    """Returns a row for each of a table's values."""
    return rows((name, value(each)) for name, each in table.items())


def value(setting: object) -> str:
    """Returns a setting's value as text. A string is quoted only if its ends would not show otherwise."""
    if isinstance(setting, str) and setting.isprintable() and setting and " " not in setting:
        return setting
    return "unset" if setting is None else json.dumps(setting, ensure_ascii=False)


def findings(label: str, found: list[Json]) -> list[str]:
    """Returns two lines for each finding: what was found, and how to fix it."""
    return rows(pair for each in found for pair in ((label, each["what"]), ("", each["fix"])))


def verdict(report: Json, remarks: list[Json]) -> str:
    """Returns a report's last line. `remarks` are its limits and warnings."""
    if not report["ok"]:
        return "There are problems."
    return "No problems, but read the limits or warnings above." if remarks else "No problems."
