"""Implements `thinkproxy config`, which reports what applies to each model, alias and caller without any engine."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from backends.probe.findings import finding
from middleware.types import Json
from proxy.cli import text
from proxy.config import review
from proxy.config.aliases import Alias
from proxy.config.settings import ModelRule, Settings
from proxy.config.shown import shown
from proxy.config.sources import OPTIONS


def report_on(settings: Settings, names: Sequence[str] = ()) -> Json:
    """Returns the report on some names, or else on every entry, as `--json` prints it.

    A name is looked up as a caller's and as an alias. If it is neither, it is taken for a model's.
    """
    callers = [caller for caller in settings.callers if not names or caller.name in names]
    if names:
        taken = {caller.name for caller in callers}
        aliases = [_alias(settings, alias, name) for name in names if (alias := settings.alias_for(name))]
        taken.update(alias["name"] for alias in aliases)
        models = [{"name": name, **applied_to(settings, name)} for name in names if name not in taken]
    else:
        aliases = [_alias(settings, alias, alias.name) for alias in settings.aliases]
        models = [{"name": rule.match, **_applied(settings, rule)} for rule in settings.models]
        if not any(rule.match == "*" for rule in settings.models):
            models.append({"name": "*", **_applied(settings, ModelRule(match="*"))})
    problems, warnings, general = list(review.problems(settings)), list(review.warnings(settings)), shown(settings)
    if not settings.backends:
        warnings.append(finding("There is no backend, so `serve` would not start.", "Set `backend`, or --backend."))
    return {
        "ok": not problems,
        "settings": {name: value for name, value in general.items() if name in OPTIONS and name != "backend"},
        "backends": general.get("backends", []),
        "models": models,
        "aliases": aliases,
        "callers": [
            {**dict.fromkeys(("name", "max_streams", "max_budget", "models")), **shown(each)} for each in callers
        ],
        "problems": problems,
        "warnings": warnings,
    }


def applied_to(settings: Settings, model: str) -> Json:
    """Returns what applies to a model that an engine lists, with the later entries that match it and are not used."""
    matching = [n for n, rule in enumerate(settings.models, 1) if fnmatchcase(model, rule.match)]
    unused = {"unused_entries": [f"models[{n}]" for n in matching[1:]]} if matching[1:] else {}
    return {**_applied(settings, settings.rule_for(model)), **unused}


def _applied(settings: Settings, rule: ModelRule) -> Json:
    """Returns an entry's values, with the general settings where it has none, and its budgets after the cap."""
    entry = next((f"models[{n}]" for n, each in enumerate(settings.models, 1) if each is rule), None)
    general = {name: getattr(settings, name) for name in ModelRule.model_fields if name in OPTIONS}
    values = {"entry": entry, "budget": None, "max_budget": None, **general, **shown(rule)}
    del values["match"]
    if (cap := rule.max_budget) is not None:
        values["budget"] = cap if rule.budget is None else min(rule.budget, cap)
        if rule.effort_budgets:
            values["effort_budgets"] = {level: min(tokens, cap) for level, tokens in rule.effort_budgets.items()}
    if rule.tool_syntax is None and not settings.parse_tool_calls:
        values["tool_syntax"] = "none"
    return values


def _alias(settings: Settings, alias: Alias, name: str) -> Json:
    """Returns an alias as a request for `name` meets it, with what applies to its model."""
    entry = f"aliases[{settings.aliases.index(alias) + 1}]"
    return {"entry": entry, **shown(alias), "name": name, "policy": applied_to(settings, alias.model)}


def describe(report: Json) -> str:
    """Returns a report as text for a terminal."""
    sections = [("Settings that differ from their defaults", report["settings"])] if report["settings"] else []
    for label, key in (("Backend", "backends"), ("Model", "models"), ("Alias", "aliases"), ("Caller", "callers")):
        for entry in report[key]:
            values = {name: value for name, value in entry.items() if name not in ("name", "url", "policy")}
            values.update({f"model's {name}": value for name, value in entry.get("policy", {}).items()})
            sections.append((f"{label} {entry.get('name') or entry['url']}", values))
    lines = [line for heading, values in sections for line in (heading, *text.values(values), "")]
    if found := text.findings("warning", report["warnings"]) + text.findings("PROBLEM", report["problems"]):
        lines += ["Findings", *found, ""]
    return "\n".join([*lines, text.verdict(report, report["warnings"])])
