"""Finds the entries of a valid config that will not do what they say.

A problem is an entry that has no effect at all. A warning is one that has less effect than it seems to have.
"""

import difflib
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

import structlog

from backends.probe.findings import finding
from middleware.types import Json
from proxy.config.globs import covers, is_glob, overlap
from proxy.config.settings import Settings

log = structlog.get_logger()

_FIRST_WINS = "Only the first entry that matches a model counts. Put the narrower one first, with all that it needs."


def problems(settings: Settings) -> Iterator[Json]:
    """Yields a finding for each entry that an earlier one hides, whatever models are served."""
    for n, earlier in _shadowed(settings).items():
        yield finding(f"{_entry(settings, n)} never applies: {_entry(settings, earlier)} shadows it.", _FIRST_WINS)
    globs = [alias.name for alias in settings.aliases if is_glob(alias.name)]  # an exact name always wins
    for n, earlier in _hidden(globs).items():
        what = f'The alias "{globs[n]}" never applies: "{globs[earlier]}" shadows it.'
        yield finding(what, "The first glob that matches a name counts. Put the narrower one first.")


def warnings(settings: Settings) -> Iterator[Json]:
    """Yields a finding for each budget that is lowered or cannot hold, and for each alias that names another."""
    callers_are_capped = any(caller.max_budget is not None for caller in settings.callers)
    for n, rule in enumerate(settings.models):
        if rule.format == "none" and (callers_are_capped or rule.max_budget is not None):
            what = f'{_entry(settings, n)} has format = "none", so no `max_budget` holds for its models.'
            yield finding(what, "If they think, give them a format, or keep them out of capped callers' `models`.")
        budgets = {"budget": rule.budget, **{f"effort_budgets.{k}": v for k, v in rule.effort_budgets.items()}}
        for name, tokens in budgets.items():
            if tokens is not None and rule.max_budget is not None and tokens > rule.max_budget:
                what = f"{_entry(settings, n)} has {name} = {tokens}, but its max_budget of {rule.max_budget} applies."
                yield finding(what, f"Lower `{name}`, or raise `max_budget`.")
    for alias in settings.aliases:
        asked, cap = (
            {**alias.defaults, **alias.overrides}.get("thinking_budget"),
            settings.rule_for(alias.model).max_budget,
        )
        if isinstance(asked, int) and cap is not None and asked > cap:
            what = f'The alias "{alias.name}" has thinking_budget = {asked}, but a max_budget of {cap} applies.'
            yield finding(what, "Lower `thinking_budget`, or raise the model's `max_budget`.")
        if any(other.name == alias.model != other.model for other in settings.aliases):
            what = f'The alias "{alias.name}" names the alias "{alias.model}", which is not looked up in turn.'
            yield finding(what, "Give the name that an engine lists.")


def unmatched(settings: Settings, served: Collection[str]) -> Iterator[Json]:
    """Yields a problem for each entry that names none of the models that the backends serve."""
    for n, rule in enumerate(settings.models):
        if not _matching(rule.match, served):
            yield finding(f"{_entry(settings, n)} matches no model.", _advice(rule.match, served))
    for alias in settings.aliases:
        if alias.model not in served:
            what = f'The alias "{alias.name}" names the model "{alias.model}", which no backend lists.'
            yield finding(what, _advice(alias.model, served))
    names = [*served, *(alias.name for alias in settings.aliases)]
    for caller in settings.callers:
        for pattern in caller.models or ():
            if not (_matching(pattern, names) or any(overlap(pattern, alias.name) for alias in settings.aliases)):
                what = f'The caller "{caller.name}" has "{pattern}" in its `models`, which matches no model or alias.'
                yield finding(what, _advice(pattern, names))


def outranked(settings: Settings, served: Collection[str]) -> Iterator[Json]:
    """Yields a warning for each served model that an alias hides, and each entry that loses all its models."""
    for name in served:
        if (alias := settings.alias_for(name)) and alias.model != name:
            what = f'Requests for the served model "{name}" go to "{alias.model}", by the alias "{alias.name}".'
            yield finding(
                what, "If that is not meant, narrow the alias, or add one with that name for the model itself."
            )
    shadowed = _shadowed(settings)
    for n, rule in enumerate(settings.models):
        names = _matching(rule.match, served)
        if names and n not in shadowed and all(settings.rule_for(name) is not rule for name in names):
            what = f"{_entry(settings, n)} applies to no served model: earlier entries take {', '.join(names)}."
            yield finding(what, _FIRST_WINS)


def log_findings(settings: Settings) -> None:
    """Logs what is wrong with the config, at start-up and after a reload."""
    for found in (*problems(settings), *warnings(settings)):
        log.warning("config_warning", **found)
    if routes := settings.routes_without_cap:
        fix = "turn them off with --disable-route, or serve them with --no-relay-fallback and no --relay-api"
        what = "`max_budget` holds for ordinary requests, but not for those that these routes only relay to the engine"
        log.warning("cap_escapable", routes=routes, reason=f"{what}; {fix}")


def _shadowed(settings: Settings) -> dict[int, int]:
    return _hidden([rule.match for rule in settings.models])


def _hidden(patterns: list[str]) -> dict[int, int]:
    """Returns the index of each glob that can never be the first to match, with that of the one which hides it."""
    hiding = {n: [m for m in range(n) if covers(patterns[m], pattern)] for n, pattern in enumerate(patterns)}
    return {n: earlier[0] for n, earlier in hiding.items() if earlier}


def _entry(settings: Settings, index: int) -> str:
    return f'models[{index + 1}] ("{settings.models[index].match}")'


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    return [name for name in names if fnmatchcase(name, pattern)]


def _advice(pattern: str, names: Collection[str]) -> str:
    """Returns advice for a name or glob that matches nothing, with the names that are closest to it."""
    close = difflib.get_close_matches(pattern, names, 5, 0)
    return f"Correct it or remove it. It must match a whole name, in the same case, such as {', '.join(close)}."
