"""Gathers the formats that a proxy knows: the built-in ones, those of installed packages, and those of the file."""

import difflib
import functools
import tomllib
from collections.abc import Mapping
from importlib import metadata, resources
from typing import Any

from pydantic import ValidationError

from backends.probe.run import Pin
from middleware.formats.schema import Format
from proxy.config.settings import ModelRule, Settings, SettingsError
from proxy.config.sources import explain

ENTRY_POINT = "thinkproxy.formats"
NONE = "none"  # a rule names this to pin no format at all


class Catalogue:
    """Holds every known format, and the formats that the settings pin to models.

    Making one checks them all, and raises `SettingsError` if any is wrong.
    """

    def __init__(self, settings: Settings) -> None:
        # A later format replaces an earlier one of its name. New ones come last, so they win no tie in detection.
        by_name = {each.name: each for each in (*built_in(), *_installed(), *_parse(settings.formats, "config"))}
        self.formats = list(by_name.values())
        self._by_name = {alias: by_name[each.name] for each in (*built_in(), *self.formats) for alias in each.aliases}
        self._by_name.update(by_name)
        self._settings = settings
        self._pins = {id(rule): self._pin(rule, f"models[{n}]") for n, rule in enumerate(settings.models, 1)}

    def pin_for(self, model: str) -> Pin | None:
        """Returns the format that the settings pin to a model, or None if its format is to be detected."""
        return self._pins.get(id(self._settings.rule_for(model)))

    def _pin(self, rule: ModelRule, where: str) -> Pin | None:
        """Returns the pin that a rule makes, by markers or by a format's name. `where` names the rule in errors."""
        if rule.start:
            table = {"start": rule.start, "end": rule.end, "tool_start": self._by_name["think"].tool_start}
            return Pin(_parse({"custom": table}, where)[0])
        if rule.format is None:
            return None
        if rule.format != NONE and rule.format not in self._by_name:
            close = difflib.get_close_matches(rule.format, self._by_name, 1)
            hint = f"did you mean {close[0]}?" if close else "`thinkproxy formats` lists them"
            raise SettingsError(f"{where}.format: there is no format {rule.format!r}; {hint}")
        return Pin(self._by_name.get(rule.format))


@functools.cache
def built_in() -> list[Format]:
    """Returns the formats that come with the proxy."""
    text = resources.files("middleware.formats").joinpath("builtin.toml").read_text("utf-8")
    return _parse(tomllib.loads(text)["formats"], "builtin.toml")


def _installed() -> list[Format]:
    """Returns the formats that installed packages offer through the entry point."""
    found = []
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT), key=lambda entry: entry.name):
        source = f"entry point {entry.name} ({entry.value})"
        try:
            tables = entry.load()
        except Exception as error:
            raise SettingsError(f"{source}: cannot be loaded: {error!r}") from None
        found += _parse(tables, source)
    return found


def _parse(tables: Any, source: str) -> list[Format]:
    """Returns the formats in a mapping from names to tables. `source` names the mapping in errors."""
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise SettingsError(f"{source}: formats must be a mapping from names to tables")
    formats = []
    for name, table in tables.items():
        where = f"{source}: formats.{name}"
        if name == NONE:
            raise SettingsError(f"{where}: that name means no format")
        try:
            formats.append(Format.model_validate({**table, "name": name}))
        except ValidationError as error:
            raise SettingsError(explain(error, {"": where, **{key: f"{where}.{key}" for key in table}})) from None
    return formats
