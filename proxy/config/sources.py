"""Reads the settings from their sources. Flags override THINKPROXY_* variables, which override the TOML file."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from proxy.config import hints
from proxy.config.callers import NamedCaller
from proxy.config.settings import BackendAddress, Settings, SettingsError
from proxy.config.table import Key

PREFIX = "THINKPROXY_"
# These settings each have a flag and a variable. The others are tables in the file.
OPTIONS = {name: field for name, field in Settings.model_fields.items() if field.description}


def repeats(name: str) -> bool:
    """Whether a setting takes several values."""
    return get_origin(OPTIONS[name].annotation) is tuple


def flag(name: str) -> str:
    """Returns the command-line flag of a setting."""
    return "--" + name.replace("_", "-")


def load(flags: Mapping[str, Any], environ: Mapping[str, str], path: str | None = None) -> Settings:
    """Returns the checked settings from all sources. A `SettingsError` says where a wrong value came from."""
    path = path or environ.get(PREFIX + "CONFIG")
    values = _read_file(path) if path else {}
    origins = {name: f"{path}: {name}" for name in values}
    for name, value in _read_variables(environ).items():
        values[name], origins[name] = value, PREFIX + name.upper()
    for name, value in flags.items():
        if value is not None and value != ():
            values[name], origins[name] = value, flag(name)

    settings = _validate(values, origins)
    if settings.api_key_file:
        values["api_key"] = [*settings.api_key, *_read_keys(settings.api_key_file, "--api-key-file")]
        settings = _validate(values, origins)
    if settings.callers:
        where = origins["callers"]
        values["callers"] = [_with_keys(each, f"{where}[{n}]", environ) for n, each in enumerate(settings.callers, 1)]
        settings = _validate(values, origins)
    return settings.model_copy(
        update={"backends": _backends(settings), "remember": settings.remember and not settings.stateless}
    )


def _validate(values: dict[str, Any], origins: dict[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        raise SettingsError(explain(error, origins)) from None


def explain(error: ValidationError, origins: Mapping[str, str]) -> str:
    """Returns a line for each problem, headed by the flag, variable or key that `origins` gives for its field.

    The values themselves are left out, since some of them are API keys.
    """
    lines = []
    for problem in error.errors():
        name, *inner = problem["loc"] or ("",)
        origin = origins.get(str(name), str(name))
        if not origin.startswith(("--", PREFIX)):
            origin += "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in inner)
        message = problem["msg"].removeprefix("Value error, ")
        in_settings = error.title == Settings.__name__
        if problem["type"] == "extra_forbidden":
            hint = in_settings and hints.for_unknown(problem["loc"])
            message = f"no such setting; {hint}" if hint else "no such setting"
        elif in_settings:
            message = hints.for_wrong_shape(problem["loc"], problem["type"]) or message
        lines.append(f"{origin}: {message}")
    return "\n".join(lines)


def _backends(settings: Settings) -> tuple[BackendAddress, ...]:
    """Returns the backends to use, each with its key.

    URLs given in `backend` replace the file's `backends`, but each keeps the key that the file has for it.
    """
    keys = {backend.url: backend.key for backend in settings.backends}
    urls = dict.fromkeys(settings.backend or keys)
    return tuple(BackendAddress(url=url, key=keys.get(url) or settings.backend_key) for url in urls)


def _read_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """Returns the settings in the environment. An unknown variable is an error only if it looks like a typo."""
    values: dict[str, Any] = {}
    for variable, value in environ.items():
        name, value = variable.removeprefix(PREFIX).lower(), value.strip()
        # Kubernetes sets THINKPROXY_PORT=tcp://... and the like for a Service of our name.
        if not variable.startswith(PREFIX) or not value or value.startswith("tcp://"):
            continue
        if name in OPTIONS:
            values[name] = re.split(r"[\s,]+", value.strip(",")) if repeats(name) else value
        elif name in ("budget", "max_budget", "thinking_budget", "effort_budgets", "format", "tool_syntax"):
            raise SettingsError(f"{variable}: no such setting; {hints.for_unknown([name])}")
        elif close := difflib.get_close_matches(name, OPTIONS, 1, 0.8):
            raise SettingsError(f"{variable}: no such setting; did you mean {close[0]}?")
        elif name in Settings.model_fields:
            raise SettingsError(f"{variable}: `{name}` can be set only in the config file")
    return values


def _read_file(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: not valid TOML: {error}") from None


def _with_keys(caller: NamedCaller, origin: str, environ: Mapping[str, str]) -> dict[str, Any]:
    """Returns a caller's table, with the keys of its files and variables added to `key`."""
    keys = [*caller.key, *(key for path in caller.key_file for key in _read_keys(path, f"{origin}.key_file"))]
    for variable in caller.key_env:
        if not (found := re.findall(r"[^\s,]+", environ.get(variable, ""))):
            # The variable's name is left out, since it may be a key in the wrong place.
            raise SettingsError(f"{origin}.key_env: names a variable that is not set, or is empty")
        keys += found
    return {**caller.model_dump(exclude_unset=True), "key": keys}


def _read_keys(path: str, setting: str) -> list[str]:
    """Returns the keys in a file, without its blank lines and comments."""
    lines = (line.strip() for line in _read_text(path, setting).split("\n"))
    keys = {number: line for number, line in enumerate(lines, 1) if line and not line.startswith("#")}
    checker = TypeAdapter(Key)
    for number, key in keys.items():
        try:
            checker.validate_python(key)
        except ValidationError as error:
            advice = "; a comment needs a line of its own" if "#" in key else ""
            raise SettingsError(explain(error, {"": f"{path}: line {number}"}) + advice) from None
    if not keys:  # an emptied file would otherwise open the proxy to everyone
        raise SettingsError(f"{setting}: {path} holds no key")
    return list(keys.values())


def _read_text(path: str, setting: str) -> str:
    """Reads a text file as editors may save it: with a byte order mark, in UTF-16, or with any line ends."""
    try:
        data = Path(path).read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{setting}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{setting}: {path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)
