"""Reads the settings from their sources. Flags override THINKPROXY_* variables, which override the TOML file."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError

from proxy.config.callers import NamedCaller
from proxy.config.settings import BackendAddress, Settings, SettingsError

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
        origins["api_key"] = f"{settings.api_key_file}: key"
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
        if problem["type"] == "extra_forbidden":
            message = "no such setting" + (
                _suggestion(str(name), 0.6) if error.title == "Settings" and not inner else ""
            )
        lines.append(f"{origin}: {message}")
    return "\n".join(lines)


def _suggestion(name: str, cutoff: float) -> str:
    """Returns a hint that names the setting closest to `name`, or an empty string if none is close enough."""
    close = difflib.get_close_matches(name, [n for n in Settings.model_fields if n != name], 1, cutoff)
    return f"; did you mean {close[0]}?" if close else ""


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
        elif suggestion := _suggestion(name, 0.8):
            raise SettingsError(f"{variable}: no such setting{suggestion}")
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
    lines = (line.strip() for line in _read_text(path, setting).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:  # an emptied file would otherwise open the proxy to everyone
        raise SettingsError(f"{setting}: {path} holds no key")
    return keys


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
