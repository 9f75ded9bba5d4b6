"""What the two dialects share: reading a request, and starting its generations."""

import itertools
import json
import time

from .constraints import constraint
from .model import Refusal


def is_ids(value):
    return isinstance(value, list) and all(type(token) is int for token in value)


class Exchange:
    """One request. A dialect adds `chunks`, `closing` and `whole`, which give the reply's objects."""

    def __init__(self, engine, body, chat=True):
        self.engine, self.body, self.chat = engine, body, chat
        self.model, self.tokenizer = engine.model, engine.model.tokenizer
        self.stream, self.options = bool(body.get("stream")), body.get("stream_options") or {}
        self.created, self.generations = int(time.time()), []
        self.bad_schema = "no-such-type" in json.dumps(constraint(self.honoured()))
        self.logprobs = bool(body.get("logprobs")) if chat else body.get("logprobs") is not None

    def messages(self):
        messages = self.body.get("messages")
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
            raise Refusal("1 validation error: messages must be a list", param="body.messages", kind="Bad Request")
        return [dict(message) for message in messages]

    def text_ids(self, prompt):
        if not isinstance(prompt, str):
            raise Refusal("1 validation error: bad prompt", param="body.prompt", kind="Bad Request")
        bos = self.model.bos_ids if self.body.get("add_special_tokens", True) else []
        return bos + self.tokenizer.encode(prompt)

    def start(self, kind, *, gate, skip_special, keep_stop):
        body, context = self.body, self.engine.context or 131_072
        names = ("max_completion_tokens", "max_tokens") if self.chat else ("max_tokens",)
        limit = next((body[name] for name in names if body.get(name) is not None), None if self.chat else 16)
        for name, value, least in (("max_tokens", limit, 1), ("n", body.get("n"), 1)):
            if value is not None and (type(value) is not int or value < least):
                raise self.invalid(name, f"{name} must be an integer of at least {least}")
        if not isinstance(temperature := body.get("temperature") or 0, int | float) or temperature < 0:
            raise self.invalid("temperature", "temperature must not be negative")
        room = context - len(self.prompt_ids)
        if (limit or 0) > context:
            raise Refusal(f"max_tokens={limit} is above max_model_len={context}", param="max_tokens")
        if (limit or 1) > room:
            message = f"maximum context length is {context} tokens; the prompt has {len(self.prompt_ids)}"
            raise Refusal(message, param="input_tokens")
        if (body.get("min_tokens") or 0) > (limit or room):
            raise Refusal("min_tokens must not be above max_tokens", param="min_tokens")
        for index in range(body.get("n") or 1):
            source = self.tokens(index, gate)
            rules = {"limit": limit or room, "skip_special": skip_special, "keep_stop": keep_stop}
            self.generations.append(
                kind(self.model, body, self.prompt_ids, source, index=index, sizes=self.sizes(), **rules)
            )

    def tokens(self, index, gate):
        return self.model.generate(self.prompt_ids, self.honoured(), index, gate)

    def sizes(self):
        """Tokens per step: a list repeats in each generation, and an iterator is shared by all."""
        step = self.engine.step
        if isinstance(step, int):
            return itertools.repeat(step)
        return step if iter(step) is step else itertools.cycle(step)

    def envelope(self, choices, **more):
        kind = "text_completion" if not self.chat else "chat.completion" + ".chunk" * self.stream
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model_name}
        return {**head, "choices": choices, **more}

    def counts(self, generations):
        prompt, completion = len(self.prompt_ids), sum(len(g.tokens) for g in generations)
        return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}

    def logprobs_of(self, entries):
        """Every token has a logprob of -0.5, and its alternatives are copies of it."""
        if not self.logprobs:
            return None
        if self.chat:
            top = self.body.get("top_logprobs") or 0
            return {"content": [{**entry, "top_logprobs": [entry] * top} for entry in entries]}
        tokens = [entry["token"] for entry in entries]
        return {
            "text_offset": [-1] * len(tokens),
            "token_logprobs": [-0.5] * len(tokens),
            "tokens": tokens,
            "top_logprobs": [{token: -0.5} for token in tokens],
        }
