"""The ways in which chat templates turn thinking on and off."""

from dataclasses import dataclass
from typing import Any

from middleware.events import Json


@dataclass(frozen=True, slots=True)
class Switch:
    """A template variable or, with no name, a word in the last user message."""

    name: str | None
    on: Any
    off: Any  # None if thinking cannot be turned off
    levels: tuple[str, ...] = ()  # of an effort switch: those that the template takes
    in_system: bool = False  # the words go in the system message

    def given(self, body: Json) -> bool | None:
        """How the caller's own `chat_template_kwargs` set it, if they do."""
        value = (body.get("chat_template_kwargs") or {}).get(self.name)
        return None if value is None else value != self.off

    def nearest(self, effort: str) -> Any:
        return min(self.levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=self.on)

    def set(self, body: Json, on: bool) -> Json:
        return self.put(body, self.on if on else self.off)

    def put(self, body: Json, value: Any) -> Json:
        if self.name:
            return {**body, "chat_template_kwargs": {**(body.get("chat_template_kwargs") or {}), self.name: value}}
        messages = list(body["messages"])
        if self.in_system and messages[0].get("role") != "system":
            return {**body, "messages": [{"role": "system", "content": value}, *messages]}
        for at in reversed(range(len(messages))):
            if messages[at].get("role") == ("system" if self.in_system else "user"):
                content = messages[at].get("content") or ""
                word = [{"type": "text", "text": value}] if isinstance(content, list) else f" {value}"
                messages[at] = {**messages[at], "content": content + word}  # type: ignore[operator]
                break
        return {**body, "messages": messages}


EFFORT = "reasoning_effort"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# In the order in which they are tried.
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
    Switch(EFFORT, "high", "no_think"),
    Switch(EFFORT, "high", "none"),
    Switch(None, "/think", "/no_think"),
    Switch(None, "/think", "/nothink"),
)
# No template shows this one, so only a reply can.
IN_SYSTEM_PROMPT = Switch(None, "detailed thinking on", "detailed thinking off", in_system=True)
