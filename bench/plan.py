"""How a request tells the engine what to do: in its last message, which every gateway passes on."""

from dataclasses import dataclass
from typing import Any, Self

import orjson

from bench import text

Json = dict[str, Any]
MODEL = "bench"
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}
_MARK = "#plan "


@dataclass(frozen=True, slots=True)
class Plan:
    tokens: int
    rate: float = 1e9  # tokens a second
    burst: int = 1  # tokens a write
    prompt: int = 1000  # tokens
    seed: int = 0
    call: bool = False  # ends in a tool call
    hold: int = 0  # waits after this many tokens, until it is released
    cut: int = 0  # drops the connection after this many tokens
    tag: str = ""  # the engine keeps notes on a request under this name

    def script(self, format: str) -> text.Script:
        return text.script(format, self.tokens, self.seed, self.call)

    def content(self, tokens: int | None = None) -> str:
        return f"{_MARK}{orjson.dumps(self).decode()}\n{text.prose(tokens or self.prompt, self.seed)}"

    def body(self, messages: list[Json] | None = None, stream: bool = True) -> Json:
        body: Json = {"model": MODEL, "messages": messages or [{"role": "user", "content": self.content()}]}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | ({"tools": [TOOL]} if self.call else {})

    @classmethod
    def of(cls, body: Json) -> Self | None:
        content = body["messages"][-1].get("content")
        if not (isinstance(content, str) and content.startswith(_MARK)):
            return None
        return cls(**orjson.loads(content[len(_MARK) : content.index("\n")]))
