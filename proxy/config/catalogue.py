"""Gathers the formats and tool syntaxes that a proxy knows: built-in ones, installed ones, and those of the file."""

import difflib
import functools
import tomllib
from collections.abc import Mapping
from importlib import metadata, resources
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from backends.probe.calls import Syntaxes
from backends.probe.run import Pin
from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from proxy.config.settings import ModelRule, Settings, SettingsError
from proxy.config.sources import explain

ENTRY_POINT = "thinkproxy.formats"
NONE = "none"  # a rule names this to pin no format, or no syntax, at all

Entry = TypeVar("Entry", bound=BaseModel)


class Catalogue:
    """Holds every known format and tool syntax, and those that the settings pin to models.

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

        # The operator's syntaxes come first, so that one which refines a built-in syntax is the one that is detected.
        own = _parse_as(Syntax, settings.tool_syntaxes, "config", "tool_syntaxes")
        self.syntaxes = [*own, *(each for each in built_in_syntaxes() if each.name not in settings.tool_syntaxes)]
        self._syntax_by_name = {name: each for each in reversed(self.syntaxes) for name in (*each.aliases, each.name)}
        for n, rule in enumerate(settings.models, 1):
            listed = f"the known ones are {', '.join(each.name for each in self.syntaxes)}"
            _check_name(
                rule.tool_syntax, self._syntax_by_name, f"models[{n}].tool_syntax: there is no tool syntax", listed
            )

    def syntaxes_for(self, model: str) -> Syntaxes:
        """Returns where a model's tool syntax is to come from. A rule for the model wins over the general setting."""
        name = self._settings.rule_for(model).tool_syntax
        off = name == NONE if name else not self._settings.parse_tool_calls
        return Syntaxes(self.syntaxes, self._syntax_by_name.get(name or NONE), off)

    def pin_for(self, model: str) -> Pin | None:
        """Returns the format that the settings pin to a model, or None if its format is to be detected."""
        return self._pins.get(id(self._settings.rule_for(model)))

    def differs_for(self, model: str, other: "Catalogue") -> bool:
        """Whether a probe of the model could find something else with the other catalogue."""
        own, others = ((each.formats, each.pin_for(model), each.syntaxes_for(model)) for each in (self, other))
        return own != others

    def _pin(self, rule: ModelRule, where: str) -> Pin | None:
        """Returns the pin that a rule makes, by markers or by a format's name. `where` names the rule in errors."""
        if rule.start:
            table = {"start": rule.start, "end": rule.end, "tool_start": self._by_name["think"].tool_start}
            return Pin(_parse({"custom": table}, where)[0])
        if rule.format is None:
            return None
        _check_name(
            rule.format, self._by_name, f"{where}.format: there is no format", "`thinkproxy formats` lists them"
        )
        return Pin(self._by_name.get(rule.format))


def _check_name(name: str | None, known: Mapping[str, object], problem: str, advice: str) -> None:
    """Raises for an unknown name. The message has the known names that are close, and the `advice`.

    All the names that begin with the unknown one are given, since a family's generations can differ in format.
    """
    if name is not None and name != NONE and name not in known:
        longer = sorted(each for each in known if name and each.startswith(name.lower()))
        close = longer or difflib.get_close_matches(name.lower(), known, 3)
        hint = f"did you mean {' or '.join(close)}? If not, " if close else ""
        raise SettingsError(f"{problem} {name!r}; {hint}{advice}")


@functools.cache
def built_in_syntaxes() -> list[Syntax]:
    """Returns the tool syntaxes that come with the proxy."""
    text = resources.files("middleware.formats").joinpath("syntaxes.toml").read_text("utf-8")
    return _parse_as(Syntax, tomllib.loads(text)["tool_syntaxes"], "syntaxes.toml", "tool_syntaxes")


@functools.cache
def built_in() -> list[Format]:
    """Returns the formats that come with the proxy."""
    text = resources.files("middleware.formats").joinpath("builtin.toml").read_text("utf-8")
    return _parse(tomllib.loads(text)["formats"], "builtin.toml")


@functools.cache
def _installed() -> list[Format]:
    """Returns the formats that installed packages offer through the entry point.

    They are read once, since a scan of every package at each reload would stall the open streams.
    """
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
    return _parse_as(Format, tables, source, "formats")


def _parse_as(kind: type[Entry], tables: Any, source: str, section: str) -> list[Entry]:
    """Returns the entries in a mapping from names to tables. `source` and `section` name the mapping in errors."""
    if not isinstance(tables, Mapping) or not all(isinstance(table, Mapping) for table in tables.values()):
        raise SettingsError(f"{source}: {section} must be a mapping from names to tables")
    entries = []
    for name, table in tables.items():
        where = f"{source}: {section}.{name}"
        if name == NONE:
            raise SettingsError(
                f"{where}: choose another name, because that one stands for having no {kind.__name__.lower()}"
            )
        try:
            entries.append(kind.model_validate({**table, "name": name}))
        except ValidationError as error:
            names = {key: f"{where}.{key}" for key in (*table, *kind.model_fields)}
            raise SettingsError(explain(error, {"": where, **names})) from None
    return entries
