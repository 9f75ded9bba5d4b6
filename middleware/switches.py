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

    def set(self, body: Json, on: bool) -> Json:
        value = self.on if on else self.off
        if self.name:
            return {**body, "chat_template_kwargs": {**(body.get("chat_template_kwargs") or {}), self.name: value}}
        messages = list(body["messages"])
        for at in reversed(range(len(messages))):
            if messages[at].get("role") == "user":
                content = messages[at].get("content") or ""
                word = [{"type": "text", "text": value}] if isinstance(content, list) else f" {value}"
                messages[at] = {**messages[at], "content": content + word}  # type: ignore[operator]
                break
        return {**body, "messages": messages}


EFFORT = "reasoning_effort"

# In the order in which they are tried.
KNOWN = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("reasoning", True, False),
    Switch("enable_reasoning", True, False),
    Switch("think", True, False),
    Switch("thinking_mode", "enabled", "disabled"),
    Switch("reasoning_type", "enabled", "disabled"),
    Switch("thinking_budget", -1, 0),
    Switch(EFFORT, "high", "no_think"),
    Switch(EFFORT, "high", "none"),
    Switch(None, "/think", "/no_think"),
    Switch(None, "/think", "/nothink"),
)
