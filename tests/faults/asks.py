"""The requests of the fault run: what each one sends, what the model writes for it, and what its client must get."""

import asyncio
import json
import re
import zlib
from dataclasses import dataclass, field

from tests.faults.rambling import LETTERS, RAMBLE, STOP, THOUGHT
from tests.support.apis import APIS
from tests.support.harness import bearer, chat_body
from tests.support.scripted.constraints import tool_call

BUDGET = 60
_LAST_WORDS = "some more words to end on."
_NOTE = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "note", "description": "Keeps a note", "parameters": _NOTE}}]


@dataclass(eq=False)
class Ask:
    """One request. It has a key of its own, and its reply holds its name, so another's text cannot pass for it."""

    name: str
    api: str
    delivery: str  # "resumable", "stream" or "whole"
    n: int = 1
    tools: bool = False
    budget: bool = False
    stop: bool = False
    inline: bool = False
    thought: str = THOUGHT  # the model draws a letter for each question mark
    padding: str = ""  # further text in the prompt
    mark: int = None  # the engine holds the reply once it has this many characters
    held: bool = False
    released: asyncio.Event = field(default_factory=asyncio.Event)

    @classmethod
    def draw(cls, chance, name, delivery):
        ask = cls(name, chance.choice(list(APIS)), delivery, tools=chance.random() < 0.5, budget=chance.random() < 0.3)
        ask.stop = not ask.tools and chance.random() < 0.3
        if ask.api == "chat":
            ask.n, ask.inline = chance.choice([1, 1, 2]), chance.random() < 0.25
        return ask

    def hold_somewhere(self, chance):
        """Sets the mark. It is as likely to be in the thinking as in the answer and the calls."""
        thinking = len(self.thought) // 2 - 10 if self.budget else len(self.thought) + 16
        ending = len(self.ending("")) // (2 if self.stop else 1)
        self.mark = chance.choice([chance.randint(16, thinking), thinking + chance.randint(0, ending)])

    def __str__(self):
        traits = [name for name in ("tools", "budget", "stop", "inline") if getattr(self, name)]
        return " ".join([self.name, self.api, self.delivery, f"n={self.n}", *traits, f"mark={self.mark}"])

    @property
    def headers(self):
        return bearer(f"key-{self.name}") | ({"X-Reasoning-Field": "inline"} if self.inline else {})

    @property
    def body(self):
        streamed = self.delivery != "whole"
        fields = {
            "stream": streamed,
            "stream_options": streamed and {"include_usage": True},
            "n": self.n > 1 and self.n,
            "tools": self.tools and _TOOLS,
            "thinking_budget": self.budget and BUDGET,
            "stop": self.stop and [STOP],
        }
        given = {name: value for name, value in fields.items() if value}
        return APIS[self.api].write(chat_body(f"{RAMBLE} {self.name}.{self.padding}", **given))

    def ending(self, thought):
        """Returns what the model writes after this thought."""
        answer, notes = self.conclusions(thought)
        return "\n".join([f"\n\n{answer}", *(tool_call("note", note) for note in notes)])

    def conclusions(self, thought):
        """Returns the answer and each call's arguments. Their checksum shows any change to the thought."""
        total = zlib.crc32(thought.strip().encode())
        answer = f"For {self.name} it sums to {total}, and that is all,{STOP} {_LAST_WORDS}"
        text = f'of {self.name} says "{total}" 🦜, at such length that it goes out before the model has ended it'
        return answer, [{"text": f"The {which} note {text}."} for which in ("first", "second")] * self.tools

    def has_reached_calls(self, said):
        """Whether a choice has its whole answer. Responses and Messages show a call only once it has arguments."""
        return self.tools and said.content.rstrip().endswith(_LAST_WORDS)

    def check(self, result):
        """Asserts that nothing is repeated or contradicted, and that nothing is missing unless there is an error."""
        for said in result.choices.values():
            thought, answer = said.thinking, said.content
            if self.inline:
                thought, _, answer = answer.removeprefix("<think>\n").partition("\n</think>\n\n")
            shape, (expected, notes) = re.sub(f"[{LETTERS}]", "?", thought), self.conclusions(thought)
            expected = expected.partition(STOP)[0] if self.stop else expected
            answer = answer.rstrip("\n") if self.tools else answer
            calls = [(name, self._canonical(arguments)) for name, arguments in said.calls]
            wanted = [("note", json.dumps(note)) for note in notes]
            assert self.thought.startswith(shape), f"the thinking is {thought[:400]!r}"
            assert expected.startswith(answer), f"the answer is {answer!r}, not {expected!r}"
            assert len(set(said.call_ids)) == len(calls) <= len(wanted), f"the calls are {calls}"
            for call, right in zip(calls, wanted, strict=False):
                assert "".join(right).startswith("".join(call)), f"a call is {call}, not {right}"
            if not result.error:
                assert shape == self.thought or self.budget, f"the thinking ends early: {thought[-400:]!r}"
                assert (answer, calls) == (expected, wanted), f"the reply ends early: {answer!r}, {calls}"
                assert said.finish == ("tool_calls" if self.tools else "stop"), f"it finishes with {said.finish}"
        if not result.error:
            assert len(result.choices) == self.n, f"it has {len(result.choices)} choices"
            spent = result.reasoning_tokens
            assert spent == BUDGET * self.n or not self.budget, f"it thought for {spent} tokens"

    def _canonical(self, arguments):
        """A whole Messages reply has an object where all others have the model's own text."""
        return json.dumps(json.loads(arguments)) if (self.api, self.delivery) == ("messages", "whole") else arguments
