"""The engines' own reasoning and tool parsers."""

import codecs
import re
from dataclasses import dataclass, field

from .generation import overlap

OPENER, CLOSER = "<think>", "</think>"


@dataclass
class Call:
    """A piece of a tool call: its name, or more of its arguments."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)

    def whole_calls(self):
        names = {call.index: call.name for call in self.calls if call.name}
        return [
            Call(index, name, "".join(call.arguments for call in self.calls if call.index == index))
            for index, name in names.items()
        ]


class Think:
    """Splits at the first closer in the text or, given a tokenizer, at the one whose id has come."""

    def __init__(self, thinking, tokenizer=None):
        self.thinking, self._tokenizer = thinking, tokenizer
        self._text, self._fresh, self._closing = "", True, False

    def feed(self, step, final):
        self._text += step.text
        by_ids = self._tokenizer is not None
        self._closing |= by_ids and self._tokenizer.ids.get(CLOSER) in step.ids
        if self._fresh:
            if OPENER.startswith(self._text) and self._text != OPENER and not final:
                return Parsed()
            self._fresh = False
            if self._text.startswith(OPENER) and (self.thinking or not by_ids):
                self.thinking, self._text = True, self._text.removeprefix(OPENER)
        text, self._text = self._text, ""
        if not self.thinking:
            return Parsed(content=text)
        if CLOSER in text and (self._closing or not by_ids):
            self.thinking = False
            return Parsed(*text.split(CLOSER, 1))
        cut = len(text) if final else 0 if self._closing else len(text) - overlap(text, CLOSER)
        self._text = text[cut:]
        return Parsed(text[:cut])


class TrimmingThink(Think):
    """Holds back whitespace in the thinking until more thinking follows, so it is lost before a closer."""

    _blank = ""

    def feed(self, step, final):
        parsed = super().feed(step, final)
        text = self._blank + parsed.reasoning
        parsed.reasoning = text.rstrip()
        self._blank = text[len(parsed.reasoning) :]
        return parsed


class Hermes:
    """Takes `<tool_call>{"name": ..., "arguments": ...}</tool_call>` out of the content."""

    def __init__(self):
        self.count, self._text, self._inside, self._sent = 0, "", False, None

    def feed(self, parsed, final):
        self._text += parsed.content
        parsed.content = ""
        while True:
            marker = "</tool_call>" if self._inside else "<tool_call>"
            text, found, rest = self._text.partition(marker)
            if self._inside:
                parsed.calls += self._call(text)
            else:
                cut = len(text) - (0 if found or final else overlap(text, marker))
                parsed.content += text[:cut] if text.strip() or not self.count else ""
                self._text = text[cut:]
            if not found:
                return parsed
            self._text, self._inside, self._sent = rest, not self._inside, None

    def _call(self, text):
        if self._sent is None and (name := re.search(r'"name":\s*"([^"]+)"', text)):
            self.count, self._sent = self.count + 1, 0
            yield Call(self.count - 1, name[1])
        if self._sent is not None and (found := re.search(r'"arguments":\s*(.+)', text, re.S)):
            arguments, depth = found[1].lstrip(), 0
            for mark in re.finditer(r'"(?:\\.|[^"\\])*"?|[{}]', arguments):
                depth += {"{": 1, "}": -1}.get(mark[0], 0)
                if not depth:
                    arguments = arguments[: mark.end()]
                    break
            if new := arguments[self._sent :]:
                self._sent = len(arguments)
                yield Call(self.count - 1, arguments=new)


class Harmony:
    """gpt-oss messages, read from the ids. It always starts in a header, whatever the prompt says."""

    def __init__(self, tokenizer, tools):
        self.count = self.reasoning_tokens = 0
        self._tokenizer, self._tools, self._header, self._to = tokenizer, tools, "", None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, step, final):
        parsed = Parsed()
        for token in step.ids:
            name, text = self._tokenizer.names.get(token), self._decoder.decode(self._tokenizer.piece(token))
            if name in ("<|end|>", "<|call|>", "<|return|>"):
                self._header, self._to = "", None
            elif self._to is None and name != "<|message|>":
                self._header += text
            elif self._to is None:
                self._to = "reasoning" if "<|channel|>analysis" in self._header else "content"
                if function := re.search(r"to=functions\.([\w.-]+)", self._header):
                    self._to = "call" if self._tools else "nowhere"
                    if self._tools:
                        parsed.calls.append(Call(self.count, function[1]))
                        self.count += 1
            elif self._to == "reasoning":
                parsed.reasoning += text
                self.reasoning_tokens += 1
            elif self._to == "content":
                parsed.content += text
            elif self._to == "call" and text:
                parsed.calls.append(Call(self.count - 1, arguments=text))
        return parsed
