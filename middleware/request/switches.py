"""Describes the ways in which chat templates turn thinking on and off, and set its effort."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from middleware.packed import unpacked
from middleware.types import Json

EFFORT = "reasoning_effort"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, slots=True)
class Switch:
    """One way to turn a model's thinking on or off.

    With a `name`, it is a template variable, and `on` and `off` are its values. Without one, they are words that are
    added to a message, such as `/no_think`.
    """

    name: str | None
    on: Any
    off: Any  # None if thinking cannot be turned off
    aliases: tuple[str, ...] = ()  # other names of the variable; an engine's parser may read only one of them
    top_level: bool = False  # `name` is a field of the request, which the engine hands to the template
    implied: bool | None = None  # the server's default, if requests must state it for /tokenize to see it too
    in_system: bool = False  # the words go in the system message, not in the user's

    @property
    def read_by_engine(self) -> bool:
        """Whether an engine's own parsers know this way of turning thinking off."""
        return self.off is False or (self.top_level and self.off is not None)

    def given(self, body: Json) -> bool | None:
        """Returns whether a request has the switch on, or None if it does not set it."""
        values = [variables_of(body).get(name or "") for name in (self.name, *self.aliases)]
        values.append(body.get(EFFORT) if self.name == EFFORT else None)
        return next((value != self.off for value in values if value is not None), None)

    def set(self, body: Json, on: bool) -> Json:
        """Returns a copy of the request with the switch turned on or off."""
        value = self.on if on else self.off
        if self.name and self.top_level:
            return {**body, self.name: value}
        if self.name:
            return with_variables(body, dict.fromkeys((self.name, *self.aliases), value))
        messages = list(unpacked(body["messages"]))
        if self.in_system and messages[0].get("role") != "system":
            return {**body, "messages": [{"role": "system", "content": value}, *messages]}
        for at in reversed(range(len(messages))):
            if messages[at].get("role") == ("system" if self.in_system else "user"):
                content = messages[at].get("content") or ""
                if isinstance(content, list):
                    messages[at] = {**messages[at], "content": [*content, {"type": "text", "text": value}]}
                elif isinstance(content, str):  # anything else is the engine's to refuse
                    messages[at] = {**messages[at], "content": f"{content} {value}"}
                break
        return {**body, "messages": messages}


@dataclass(frozen=True, slots=True)
class Efforts:
    """The effort levels that a model takes, and where a request gives each of them."""

    as_field: tuple[str, ...] = ()  # the levels that go in the request's `reasoning_effort`
    as_variable: tuple[str, ...] = ()  # the levels that go in `chat_template_kwargs`
    distinct: bool = False  # the template renders different prompts for different levels

    @property
    def levels(self) -> list[str]:
        return [level for level in EFFORTS if level in self.as_field or level in self.as_variable]

    def set(self, body: Json, effort: str) -> Json:
        """Returns the request with the level nearest to `effort`, or unchanged if the model takes none."""
        level = nearest(self.levels, effort)
        body = with_variables(body, {EFFORT: level}) if level in self.as_variable else body
        return {**body, EFFORT: level} if level in self.as_field else body


# This passes every level on in the request's field. It applies until a probe has learned better.
ANY_EFFORT = Efforts(as_field=EFFORTS[1:])


def nearest(levels: Iterable[str], effort: str) -> str | None:
    """Returns the level that is closest to `effort`. Of two that are equally close, it is the higher."""
    wanted = EFFORTS.index(effort)
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - wanted), -EFFORTS.index(level)), default=None)


def variables_of(body: Json) -> Json:
    """Returns the template variables that a request sets."""
    return body.get("chat_template_kwargs") or {}


def with_variables(body: Json, variables: Json) -> Json:
    """Returns a copy of the request with these template variables added or replaced."""
    return {**body, "chat_template_kwargs": {**variables_of(body), **variables}}


# The probe tries these switches in this order.
KNOWN = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("reasoning", True, False),
    Switch("enable_reasoning", True, False),
    Switch("think", True, False),
    Switch("disable_reasoning", False, True),
    Switch("thinking_mode", "enabled", "disabled"),
    Switch("reasoning_type", "enabled", "disabled"),
    Switch("thinking_budget", -1, 0),
    Switch(EFFORT, "high", "none", top_level=True),
    Switch(EFFORT, "high", "no_think"),
    Switch(EFFORT, "high", "none"),
    Switch(None, "/think", "/no_think"),
    Switch(None, "/think", "/nothink"),
)
# No template reacts to this switch, so only a reply can show that a model obeys it.
IN_SYSTEM_PROMPT = Switch(None, "detailed thinking on", "detailed thinking off", in_system=True)
SWITCH_VARIABLES = frozenset({EFFORT, *(name for switch in KNOWN for name in (switch.name, *switch.aliases) if name)})
