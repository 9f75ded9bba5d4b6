"""Probes a model whose prompts cannot be rendered, as with old releases or behind a gateway, by its replies alone."""

from collections.abc import Awaitable, Callable

from backends.profile import Profile
from backends.samples import PLAIN
from middleware.formats.schema import Format
from middleware.formats.table import StateName
from middleware.request.switches import KNOWN
from middleware.types import Json

# This generates a whole reply. It returns the raw text, and whether the engine's parser found thinking in it.
Ask = Callable[[Json], Awaitable[tuple[str, bool]]]

_SWITCHES = KNOWN[:2]  # each costs a whole reply, so only the two common ones are tried


async def find_switch(profile: Profile, format: Format, default: tuple[str, bool], ask: Ask) -> None:
    """Finds the state in which replies begin by default, and a switch that changes whether the model thinks.

    Both are written to the profile. `default` is what `ask` returned for the plain sample question.
    """
    profile.default_state, thinks = _read_reply(format, *default)
    profile.off_by_default = not thinks
    for switch in () if format.routed else _SWITCHES:
        reply = await ask(switch.set(PLAIN, not thinks))
        state, thinks_now = _read_reply(format, *reply)
        if any(reply) and thinks_now != thinks:
            profile.switch, profile.switched_state = switch, state
            return


def _read_reply(format: Format, text: str, parsed_thinking: bool) -> tuple[StateName | None, bool]:
    """Returns the state in which a reply began, and whether it has thinking."""
    opened, closed = (any(marker in text for marker in markers) for markers in (format.start, format.end))
    thinks = parsed_thinking or opened or closed or (format.routed and bool(text))
    return StateName.OPENED if closed and not opened else None, thinks
