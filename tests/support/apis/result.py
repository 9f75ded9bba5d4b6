"""What a reply said, in one form for every API."""

import json
from dataclasses import dataclass, field


@dataclass
class Said:
    """One choice of a reply, with its chunks joined.

    `parts` shows the order of a stream, as a list of (kind, text). The kinds are "thinking", "text" and "call", and a
    call's text is its name followed by its arguments. Neighbours of one kind are joined, but each call begins a part.
    Comparisons leave `parts` out, because a whole reply has no order.
    """

    thinking: str = ""
    content: str = ""
    finish: str = None
    calls: list = field(default_factory=list)  # [name, arguments]
    call_ids: list = field(default_factory=list, compare=False)
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # the tokens
    parts: list = field(default_factory=list, compare=False)
    sealed: list = field(default_factory=list, compare=False)  # each `signature` or `encrypted_content`

    def add_text(self, kind, text):
        """Adds a piece of the thinking or of the answer."""
        if kind == "thinking":
            self.thinking += text
        else:
            self.content += text
        self._add_part(kind, text)

    def begin_call(self, call_id):
        self.calls.append(["", ""])
        self.call_ids.append(call_id)
        self.parts.append(("call", ""))

    def add_to_call(self, name, arguments, index=-1):
        self.calls[index][0] += name
        self.calls[index][1] += arguments
        self._add_part("call", name + arguments)

    def _add_part(self, kind, text):
        if not text:
            return
        if self.parts and self.parts[-1][0] == kind:
            text = self.parts.pop()[1] + text
        self.parts.append((kind, text))


@dataclass
class Result:
    """A reply of any API. `usage` and each finish reason are in Chat's words, and `events` are in the API's own."""

    status: int
    headers: object
    raw: str
    events: list = field(default_factory=list)
    choices: dict = field(default_factory=dict)
    usage: dict = None
    error: dict = None
    final: dict = None  # the response or message, whether it came whole or as events

    def __getattr__(self, name):
        assert self.choices, f"no choices: {self.status} {self.raw}"
        return getattr(self.choices[0], name)

    @property
    def reasoning_tokens(self):
        assert self.usage, f"no usage: {self.status} {self.raw[-500:]}"
        return self.usage["completion_tokens_details"]["reasoning_tokens"]

    @property
    def estimated(self):
        return self.usage["completion_tokens_details"].get("reasoning_tokens_estimated", False)

    @property
    def split(self):
        assert self.error is None, self.error
        return self.thinking, self.content


def chat_usage(prompt, cached, completion, reasoning, estimated):
    """Returns another API's counts in Chat's shape."""
    assert all(type(count) is int for count in (prompt, cached, completion, reasoning))
    assert 0 <= cached <= prompt and 0 <= reasoning <= completion
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning}
        | ({"reasoning_tokens_estimated": True} if estimated else {}),
    }


def data_lines(result):
    """Returns the lines of each SSE event, without the id that those of a resumable stream may have."""
    *frames, rest = result.raw.split("\n\n")
    assert rest == "", "a stream ends with a whole event"
    each = [frame.split("\n") for frame in frames]
    resumable = "X-Stream-Id" in result.headers
    return [lines[1:] if resumable and lines[0].startswith("id: ") else lines for lines in each]


def named_event(lines):
    """Returns the data of an SSE event, whose name must be its type."""
    assert len(lines) == 2 and lines[1].startswith("data: "), lines
    event = json.loads(lines[1][6:])
    assert lines[0] == f"event: {event['type']}"
    return event
