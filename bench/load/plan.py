"""Lets a request tell the engine what to reply, and how fast.

The plan travels in the request's last message, because every gateway passes that on.
"""

from dataclasses import dataclass
from typing import Any, Self

import orjson

from bench.load import text

Json = dict[str, Any]
MODEL = "bench"
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object", "properties": {}}}}
_MARK = "#plan "
_ASKED = {"logprobs": "logprobs", "ids": "return_token_ids", "final_ids": "return_output_ids_in_sglext"}


@dataclass(frozen=True, slots=True)
class Plan:
    """What the engine is to do with one request."""

    tokens: int  # The reply has this many tokens.
    rate: float = 1e9  # The engine writes this many tokens a second.
    burst: int = 1  # Each write holds this many tokens.
    prompt: int = 1000  # The prompt has this many tokens.
    seed: int = 0  # This chooses the words of the prompt and of the reply.
    call: bool = False  # The reply ends in a tool call.
    hold: int = 0  # After this many tokens, the engine waits until it is told to release the stream.
    cut: int = 0  # After this many tokens, the engine drops the connection.
    tag: str = ""  # The engine keeps notes on the request under this name.
    kind: str = "prose"  # The reply is "prose", "chinese" or "code". Code needs `call`.
    api: str = "chat"  # The client uses "chat", "responses" or "messages".
    asks: str = ""  # The client also asks for "logprobs", "ids", "final_ids" or a "resumable" stream.

    def script(self, format: str) -> text.Script:
        """Returns what the model says in this plan's reply."""
        return text.script(format, self.tokens, self.seed, self.call, self.kind)

    def content(self, tokens: int | None = None) -> str:
        """Returns the text of a message: the plan on its first line, and then `tokens` or `prompt` tokens of prose."""
        return f"{_MARK}{orjson.dumps(self).decode()}\n{text.prose(tokens or self.prompt, self.seed)}"

    def body(self, messages: list[Json] | None = None, stream: bool = True) -> Json:
        """Returns a request. By default its one message holds this plan."""
        body: Json = {"model": MODEL, "messages": messages or [{"role": "user", "content": self.content()}]}
        if self.api == "responses":
            return {"model": MODEL, "input": body["messages"], "stream": stream, "store": False}
        if self.api == "messages":
            return body | {"stream": stream, "max_tokens": 2 * self.tokens}
        if self.asks in _ASKED:
            body[_ASKED[self.asks]] = True
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | ({"tools": [TOOL]} if self.call else {})

    @classmethod
    def of(cls, body: Json) -> Self | None:
        """Returns the plan in a request's last message, or None if there is none."""
        content = body["messages"][-1].get("content")
        if not (isinstance(content, str) and content.startswith(_MARK)):
            return None
        return cls(**orjson.loads(content[len(_MARK) : content.index("\n")]))
