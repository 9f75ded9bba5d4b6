"""A model: a chat template, a tokenizer and a scripted reply."""

import functools
import itertools
import json
from datetime import datetime

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .constraints import unconstrained
from .tiny import TINY_TEMPLATE, tiny_reply
from .tokenizer import Tokenizer

MEDIA = {"image_url": "<image>", "image": "<image>", "video_url": "<video>", "input_audio": "<audio>"}
_CUT = "THE_FINAL_MESSAGE_ENDS_HERE"


class Refusal(Exception):
    """A request that the engine answers with an error."""

    def __init__(self, message, status=400, param=None, kind="BadRequestError"):
        super().__init__(message)
        self.status, self.param, self.kind = status, param, kind


def _raise_exception(message):
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(template):
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals["raise_exception"] = _raise_exception
    jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return jinja.from_string(template)


def _render(template, variables):
    """Renders a template. Results are kept unless they may hold the time, as every new proxy asks for the same ones."""
    if "strftime_now" in template:
        return _compile(template).render(variables)
    return _render_once(template, json.dumps(variables))


@functools.lru_cache(maxsize=1024)
def _render_once(template, variables):
    return _compile(template).render(json.loads(variables))


def has_media(messages):
    parts = (part for m in messages if isinstance(m.get("content"), list) for part in m["content"])
    return any(part.get("type") in MEDIA for part in parts)


def _for_template(message):
    message = json.loads(json.dumps(message))
    content = message.get("content") or ""
    if isinstance(content, list) and all(part.get("type") in ("text", *MEDIA) for part in content):
        content = "\n".join(MEDIA.get(part["type"]) or part["text"] for part in content)
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return {**message, "content": content}


class Model:
    """`reply` is the raw output: a string, a list with one per choice, or a function.

    The function takes the prompt's text and the request, and gives a string or an iterator of strings.
    It sees a constraint in the request only while that binds, so behind an engine's grammar gate it is
    called twice: for the thinking, then for the answer.
    `eos` may be several names, of which the first is appended. `defaults` are template variables.
    """

    def __init__(self, template=TINY_TEMPLATE, tokenizer=None, eos="<|im_end|>", reply=tiny_reply, bos="", defaults=()):
        self.template, self.reply, self.bos, self.defaults = template, reply, bos, dict(defaults)
        self.tokenizer = tokenizer or Tokenizer()
        self.eos, *others = [eos] if isinstance(eos, str) else eos
        others += {"<|call|>", "<|return|>"} & set(self.tokenizer.ids)
        self.eos_ids = [self.tokenizer.add(name, special=True) for name in (self.eos, *others)]
        self.bos_ids = [self.tokenizer.add(bos, special=True)] if bos else []

    def render(self, messages, tools=None, add_generation_prompt=True, continued=False, variables=()):
        """With `continued`, the prompt stops where the last message's content does."""
        try:
            messages = [_for_template(message) for message in messages]
            if continued:
                messages[-1]["content"] += _CUT + " "
            given = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
            tokens = {"bos_token": self.bos, "eos_token": self.eos}
            text = _render(self.template, {**tokens, **self.defaults, **dict(variables), **given})
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise Refusal(str(error)) from error
        if not continued:
            return text
        text, found, rest = text.rpartition(_CUT)
        if not found:
            raise Refusal("continue_final_message is set, but the template drops the final message")
        return text if rest.startswith(" ") else text.rstrip()

    def generate(self, prompt_ids, body, index=0, gate=()):
        """Yield ids without end. A constraint in `body` binds once the ids in `gate` have come."""
        reply = self.reply[index % len(self.reply)] if isinstance(self.reply, list) else self.reply
        said = []
        if gate and callable(reply) and (free := unconstrained(body)) != body:
            for token in self._say(reply, prompt_ids, free):
                yield token
                said.append(token)
                if said[-len(gate) :] == gate:
                    yield from self._say(reply, prompt_ids + said, body)
                    break
        else:
            yield from self._say(reply, prompt_ids, body)
        yield self.eos_ids[0]
        yield from itertools.cycle(self.tokenizer.encode(" and so on"))

    def _say(self, reply, prompt_ids, body):
        if callable(reply):
            reply = reply(self.tokenizer.decode(prompt_ids, errors="surrogateescape"), body)
        for text in [reply] if isinstance(reply, str) else reply:
            yield from self.tokenizer.script(text)
