"""Makes a flag of each setting, and lays the flags out in groups for `--help`."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from proxy.config import hints, sources
from proxy.config.settings import ModelRule

F = TypeVar("F", bound=Callable[..., Any])

# The first setting of each group. Any other is in the group of the one before it in `Settings`.
_HEADINGS = {
    "backend": "Backends and listening",
    "api_key": "Access and routes",
    "reasoning_field": "Replies",
    "wrap_up": "Thinking and tools (budgets are set under [[models]] in the config file)",
    "redis": "Stored state",
    "retries": "Failover and resuming",
    "engine_timeout": "Limits and timeouts",
    "log_level": "Logging",
}
# The word for a flag's value, by the last word of its name.
_METAVARS = {
    "backend": "URL",
    "redis": "URL",
    "mb": "MIB",
    "reserve": "TOKENS",
    **{word: word.upper() for word in ("key", "file", "host", "port", "origin", "route", "api", "field", "header")},
}


class SettingsCommand(click.Command):
    """A command whose help lists the flags of its settings in groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups.setdefault(_GROUPS.get(parameter.name or "", "Options"), []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parses the flags. One that is really a key of [[models]] gets a pointer there, and not to a similar flag."""
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name.lstrip("-").replace("-", "_")
            if name not in sources.OPTIONS and name in (*ModelRule.model_fields, "thinking_budget"):
                raise click.UsageError(f"{error.option_name}: no such flag; {hints.for_unknown([name])}", ctx) from None
            raise


def options(*names: str, hidden: bool = False) -> Callable[[F], F]:
    """Returns a decorator that gives a command `--config` and a flag for each of the named settings.

    The flags have no defaults of their own, since a flag's value overrides the variables and the file.
    """

    def decorate(command: F) -> F:
        for name in reversed(names):
            field, flag, repeats = sources.OPTIONS[name], sources.flag(name), sources.repeats(name)
            text = f"{field.description}{' Repeatable.' if repeats else ''}"
            if field.default not in (None, (), ""):
                text += f"  [default: {str(field.default).lower()}]"
            if field.annotation is bool:
                option = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text, hidden=hidden)
            else:
                option = click.option(flag, multiple=repeats, metavar=_metavar(name), help=text, hidden=hidden)
            command = option(command)
        return click.option("--config", "path", metavar="FILE", help="The config file, in TOML.")(command)

    return decorate


def _metavar(name: str) -> str:
    """Returns the word that stands for a setting's value: its choices, its unit, or else its type."""
    field = sources.OPTIONS[name]
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    if str(field.description).startswith("Seconds"):
        return "SECONDS"
    by_type: dict[object, str] = {int: "N", float: "NUMBER"}
    return _METAVARS.get(name.rpartition("_")[2]) or by_type.get(field.annotation, "TEXT")


def _groups() -> dict[str, str]:
    """Returns the heading under which each setting is listed."""
    groups, heading = {}, "Options"
    for name in sources.OPTIONS:
        groups[name] = heading = _HEADINGS.get(name, heading)
    return groups


_GROUPS = _groups()
