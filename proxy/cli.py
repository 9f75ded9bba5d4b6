"""The `thinkproxy` command."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from proxy import config, logs, server
from proxy.demo.show import show
from proxy.settings import Settings, SettingsError

F = TypeVar("F", bound=Callable[..., Any])


class _BadSetting(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise _BadSetting(str(error)) from None


def _options(*names: str) -> Callable[[F], F]:
    """Flags for settings. They have no defaults of their own, or they would beat the variables."""

    def decorate(command: F) -> F:
        for name in reversed(names):
            field, flag = config.OPTIONS[name], config.flag(name)
            text = f"{field.description}{' Repeatable.' if config.repeats(name) else ''}"
            if field.default not in (None, ()):
                text += f"  [default: {str(field.default).lower()}]"
            if field.annotation is bool:
                option = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text)
            else:
                choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
                metavar = "|".join(choices) or name.rpartition("_")[2].upper()
                option = click.option(flag, multiple=config.repeats(name), metavar=metavar, help=text)
            command = option(command)
        return click.option("--config", "path", metavar="FILE", help="A TOML file of settings.")(command)

    return decorate


def _settings(flags: dict[str, Any], path: str | None) -> Settings:
    settings = config.load(flags, os.environ, path)
    if not settings.backends:
        raise SettingsError("--backend: give an engine's URL, such as --backend http://127.0.0.1:8000")
    return settings


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="thinkproxy")
def main() -> None:
    """Separate, count and control a model's thinking, in front of vLLM and SGLang."""


@main.command()
@_options(*config.OPTIONS)
def serve(path: str | None, **flags: Any) -> None:
    """Run the proxy. Each flag is also a THINKPROXY_* variable and a key in the file."""
    settings = _settings(flags, path)
    logs.configure(settings.log_level, settings.log_format)
    server.run(server.serve(settings))


@main.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The proxy's port.  [default: a free one]")
def demo(port: int) -> None:
    """See the proxy at work before a replay engine. Needs no GPU, model or Redis."""
    server.run(show(port))
