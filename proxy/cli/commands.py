"""Defines the `thinkproxy` command and its subcommands, whose docstrings are their `--help` texts."""

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from proxy.cli import workers
from proxy.cli.check import describe, examine
from proxy.cli.demo.show import show
from proxy.config import sources
from proxy.config.catalogue import Catalogue
from proxy.config.settings import Settings, SettingsError
from proxy.http import server
from proxy.telemetry import logs

F = TypeVar("F", bound=Callable[..., Any])


class _BadSetting(click.ClickException):
    """Makes click print a wrong setting's message, and exit as it does for a wrong flag."""

    exit_code = 2


class _Commands(click.Group):
    """Runs a subcommand, and shows a `SettingsError` as a message with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise _BadSetting(str(error)) from None


def _options(*names: str) -> Callable[[F], F]:
    """Returns a decorator that gives a command `--config` and a flag for each of the named settings.

    The flags have no defaults of their own, since a flag's value overrides the variables and the file.
    """

    def decorate(command: F) -> F:
        for name in reversed(names):
            field, flag = sources.OPTIONS[name], sources.flag(name)
            text = f"{field.description}{' Repeatable.' if sources.repeats(name) else ''}"
            if field.default not in (None, ()):
                text += f"  [default: {str(field.default).lower()}]"
            if field.annotation is bool:
                option = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text)
            else:
                choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
                metavar = "|".join(choices) or name.rpartition("_")[2].upper()
                option = click.option(flag, multiple=sources.repeats(name), metavar=metavar, help=text)
            command = option(command)
        return click.option("--config", "path", metavar="FILE", help="A TOML file of settings.")(command)

    return decorate


def _settings(flags: dict[str, Any], path: str | None) -> Settings:
    """Loads the settings for a command that needs at least one backend."""
    settings = sources.load(flags, os.environ, path)
    if not settings.backends:
        raise SettingsError("--backend: give an engine's URL, such as --backend http://127.0.0.1:8000")
    return settings


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="thinkproxy")
def main() -> None:
    """Separate, count and control a model's thinking, in front of vLLM and SGLang."""


@main.command()
@_options(*sources.OPTIONS)
def serve(path: str | None, **flags: Any) -> None:
    """Run the proxy. Each flag is also a THINKPROXY_* variable and a key in the file."""
    settings = _settings(flags, path)
    Catalogue(settings)  # a wrong format then stops start-up here, and not in each worker
    workers.run(settings, functools.partial(_settings, flags, path))


@main.command()
@_options("backend", "backend_key")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(path: str | None, as_json: bool, **flags: Any) -> None:
    """Show what the proxy finds on each model, and try a budget and a tool call. Exits with 1 on a problem."""
    logs.configure("error", "auto")
    report = server.run(examine(_settings(flags, path)))
    click.echo(json.dumps(report, indent=2, ensure_ascii=False) if as_json else describe(report))
    sys.exit(0 if report["ok"] else 1)


@main.command()
@_options()
@click.option("--json", "as_json", is_flag=True, help="Print each format in the schema of the config file.")
def formats(path: str | None, as_json: bool) -> None:
    """List the reasoning formats: built in, from installed packages, and from the file."""
    known = Catalogue(sources.load({}, os.environ, path)).formats
    if as_json:
        tables = {each.name: each.model_dump(mode="json", exclude_defaults=True, exclude={"name"}) for each in known}
        click.echo(json.dumps(tables, indent=2, ensure_ascii=False))
        return
    for each in known:
        first, last = (each.header_end, each.message_end) if each.routed else (each.start, each.end)
        click.echo(f"{each.name:16} {'HEADER ' if each.routed else ''}{first[0]!r} ... {last[0]!r}")
        if each.aliases:
            click.echo(click.wrap_text(f"also: {', '.join(each.aliases)}", 100, " " * 17, " " * 23))


@main.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The proxy's port.  [default: a free one]")
def demo(port: int) -> None:
    """See the proxy at work before a mock engine. Needs no GPU, model or Redis."""
    server.run(show(port))
