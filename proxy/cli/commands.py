"""Defines the `thinkproxy` command and its subcommands, whose docstrings are their `--help` texts."""

import functools
import json
import os
import sys
from typing import Any

import click

from proxy.cli import config as config_report
from proxy.cli import workers
from proxy.cli.check import describe, examine
from proxy.cli.demo.show import show
from proxy.cli.flags import SettingsCommand, options
from proxy.config import sources
from proxy.config.catalogue import Catalogue
from proxy.config.settings import Settings, SettingsError
from proxy.http import server
from proxy.telemetry import logs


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


def _settings(flags: dict[str, Any], path: str | None) -> Settings:
    """Loads the settings for a command that needs at least one backend."""
    settings = sources.load(flags, os.environ, path)
    if not settings.backends:
        raise SettingsError("--backend: give an engine's URL, such as --backend http://127.0.0.1:8000")
    return settings


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="thinkproxy")
def main() -> None:
    """A proxy in front of vLLM and SGLang that separates, counts and limits a model's thinking.

    Start with one of these:

    \b
        thinkproxy demo
        thinkproxy serve --backend http://127.0.0.1:8000
    """


@main.command(cls=SettingsCommand)
@options(*sources.OPTIONS)
def serve(path: str | None, **flags: Any) -> None:
    """Run the proxy.

    Only --backend is needed. Each flag can also be given as an environment variable or in the config file, so
    --log-level is also THINKPROXY_LOG_LEVEL and the key log_level. Thinking budgets, [[aliases]] and [[callers]] have
    no flags. This config file gives every model a thinking budget of 4,096 tokens:

    \b
        [[models]]
        match = "*"
        budget = 4096
    """
    settings = _settings(flags, path)
    Catalogue(settings)  # a wrong format then stops start-up here, and not in each worker
    workers.run(settings, functools.partial(_settings, flags, path))


@main.command()
@options("backend", "backend_key", "redis")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(path: str | None, as_json: bool, **flags: Any) -> None:
    """Try the engines, Redis and the config, and report problems.

    For each model, this shows what the proxy detects and which settings apply. It then sends a question, a request
    with a thinking budget and a request with a tool. The exit status is 1 if it finds a problem.
    """
    logs.configure("error", "auto")
    settings = _settings(flags, path)
    Catalogue(settings)
    report = server.run(examine(settings))
    click.echo(json.dumps(report, indent=2, ensure_ascii=False) if as_json else describe(report))
    sys.exit(0 if report["ok"] else 1)


@main.command(cls=SettingsCommand)
@options(*sources.OPTIONS, hidden=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.argument("names", nargs=-1, metavar="[NAME]...")
def config(path: str | None, as_json: bool, names: tuple[str, ...], **flags: Any) -> None:
    """Validate the settings and show what applies, without an engine.

    Each NAME is a model, an alias or a caller to show. With no NAME, every entry of the config file is shown. Secrets
    are hidden. The command takes all the flags and variables of `serve`. The exit status is 2 if a setting is wrong,
    and 1 if an entry can never apply.
    """
    settings = sources.load(flags, os.environ, path)
    Catalogue(settings)
    report = config_report.report_on(settings, names)
    click.echo(json.dumps(report, indent=2, ensure_ascii=False) if as_json else config_report.describe(report))
    sys.exit(0 if report["ok"] else 1)


@main.command()
@options()
@click.option("--json", "as_json", is_flag=True, help="Print each format in the schema of the config file.")
def formats(path: str | None, as_json: bool) -> None:
    """List the formats in which models mark their thinking.

    The list has the built-in formats, those of installed packages, and those of the config file.
    """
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
    """Try the proxy in front of a mock engine.

    The demo needs no GPU, model or Redis. It shows the thinking apart from the answer, a thinking budget, a tool call
    and the three APIs. It then keeps running, so that you can send requests of your own.
    """
    server.run(show(port))
