"""Decides the next token from the ids so far, as a model does. So a reply goes on properly in a second request."""

import functools
import json
import re
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from .families import Family
from .scripts import FENCE, ScriptFolder, text_of
from .tokenizer import read_tokenizer
from .turns import Turns

STRIDE_TAG = re.compile(r"stride:(\d+)")
# Some templates leave their own indentation around the markers that they write.
STRAY_INDENTATION = re.compile(rb"(^|\xff)\s* \s*(?=\xff|$)")
LONGEST_PIECE = 64


class Puppet:
    """What all requests to one model share."""

    def __init__(self, folder):
        settings = json.loads(Path(folder, "puppet.json").read_text())
        self.family, self.step_seconds = Family(**settings["family"]), settings["step_seconds"]
        self.scripts = ScriptFolder(folder)
        self.tokenizer, self.pieces = read_tokenizer(Path(folder, "tokenizer.json"))
        self.ids = {piece: token for token, piece in self.pieces.items()}
        self.end_ids = [self.tokenizer.token_to_id(end) for end in self.family.ends]
        self.cue = re.compile(self.family.cue.encode().replace(b"~~", FENCE), re.DOTALL)
        self.encode = functools.lru_cache(maxsize=4096)(self._encode)

    def _encode(self, text):
        parts = (self.tokenizer.encode(part, add_special_tokens=False) for part in text.split("¦"))
        return [token for part in parts for token in part.ids]

    def as_bytes(self, text):
        return b"".join(self.pieces[token] for token in self.encode(text))

    def pause(self):
        time.sleep(self.step_seconds)


@dataclass
class Plan:
    """One way for the turn to go."""

    whole: bytes
    tokens: dict  # by the offset in `whole` at which each begins

    def goes_on_from(self, written):
        return len(self.whole) > len(written) and self.whole.startswith(written)

    def variants(self, written):
        """Gives this plan and, for a grammar that forbids the whitespace which comes next, one without that."""
        rest = self.whole[len(written) :]
        return [self, Plan(written + rest.lstrip(), {})] if rest[:1].isspace() and rest.strip() else [self]


class Reply:
    """One request. What follows the prompt's last cue is the turn so far, whoever wrote it."""

    def __init__(self, puppet, prompt_ids):
        self.puppet = puppet
        pieces = [puppet.pieces[token] for token in prompt_ids]
        fenced, prompt = b"".join(pieces), text_of(pieces)
        start = max((match.end() for match in puppet.cue.finditer(fenced)), default=len(fenced))
        self.written = STRAY_INDENTATION.sub(rb"\1", fenced[start:])
        self.stride = int(["1", *STRIDE_TAG.findall(prompt)][-1])  # tokens a step, on vLLM
        name, script = puppet.scripts.pick(prompt)
        wants_to_think = bool(re.search(puppet.family.thinks, prompt, re.DOTALL))
        self._turns = Turns(puppet.family, script, wants_to_think, puppet.as_bytes)
        self._plans, self._wanted, self._seconds_per_token = [], None, script.seconds_per_token
        self._record = functools.partial(puppet.scripts.record, name, uuid.uuid4().hex)
        self._record(prompt_ids=list(prompt_ids), prompt_pieces=pieces, turn_start=fenced[start:])

    def choices(self):
        """Gives the tokens that may come next, best first. The last resort is to end the turn."""
        if self._seconds_per_token:
            time.sleep(self._seconds_per_token)
        self._plans = [plan for plan in self._plans if plan.goes_on_from(self.written)]
        if not self._plans:
            plans = (self._plan(head, text) for head, text in self._turns.after(self.written))
            self._plans = [plan for plan in plans if plan.goes_on_from(self.written)]
        self._plans = [variant for plan in self._plans for variant in plan.variants(self.written)]
        tokens = list(dict.fromkeys([*map(self._next_token, self._plans), *self.puppet.end_ids]))
        self._wanted = tokens[0]
        if self._wanted in self.puppet.end_ids:
            self._record(wants_to_end=True)
        return tokens

    def add(self, token):
        """Takes note of the token that was chosen."""
        piece = self.puppet.pieces[token]
        self.written += piece
        self._record(id=token, piece=piece, overruled=token != self._wanted)

    def _plan(self, head, text):
        tokens, offset = {}, len(head)
        for token in self.puppet.encode(text):
            tokens[offset] = token
            offset += len(self.puppet.pieces[token])
        return Plan(head + self.puppet.as_bytes(text), tokens)

    def _next_token(self, plan):
        offset = len(self.written)
        if offset in plan.tokens:
            return plan.tokens[offset]
        # The plan has no token that begins here, so take the longest token that fits.
        beginnings = (plan.whole[offset : offset + size] for size in range(LONGEST_PIECE, 0, -1))
        return next(self.puppet.ids[piece] for piece in beginnings if piece in self.puppet.ids)
