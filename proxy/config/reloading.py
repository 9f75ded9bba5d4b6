"""Works out what a reload changes in a running proxy, and which changes must wait for a restart."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.config.catalogue import Catalogue
from proxy.config.settings import Settings, SettingsError

RELOADED = frozenset(
    {
        *("backend", "backends", "backend_key"),
        *("api_key", "api_key_file", "callers", "metrics_key"),
        *("aliases", "models", "formats", "tool_syntaxes"),
        *("wrap_up", "answer_reserve", "stop_loops", "schema_after_thinking"),
    }
)


class GeneratedKey(str):
    """A secret that the proxy made for itself. The settings never had it, so its absence from them is no change."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Reload:
    """Holds the settings to go on with after a reload, which have been checked in full."""

    settings: Settings
    catalogue: Catalogue
    changed: list[str]  # the names of the settings that take a new value
    needs_restart: list[str]  # the names of those that differ from the running values, and keep them


def reload(running: Settings, load: Callable[[], Settings]) -> Reload:
    """Reads the settings again, and returns what to apply. It raises `SettingsError` if nothing may be applied."""
    new = load()
    if running.has_keys and not new.has_keys:
        raise SettingsError("api_key, callers: removing every key would open the proxy, which needs a restart")
    configured = running.model_copy(
        update={"seal_key": tuple(key for key in running.seal_key if not isinstance(key, GeneratedKey))}
    )
    differing = [name for name in Settings.model_fields if getattr(configured, name) != getattr(new, name)]
    changed = [name for name in differing if name in RELOADED]
    settings = running.model_copy(update={name: getattr(new, name) for name in changed})
    return Reload(settings, Catalogue(settings), changed, [name for name in differing if name not in RELOADED])
