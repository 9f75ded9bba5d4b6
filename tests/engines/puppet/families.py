"""The model families that the puppet can play. Their values are in families.toml."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from .calls import WEATHER_CALL, CallForm


@dataclass(frozen=True)
class Family:
    """How one family's models write a turn: `opener`, the thought, `pad`, `closer`, `lead`, the answer, `ends[0]`."""

    name: str
    template: str  # a file in $TEST_TEMPLATES, without its .jinja

    # The tokenizer.
    ends: list  # the tokens that end a turn
    special: list = field(default_factory=list)  # added tokens that an engine leaves out of its text by default
    plain: list = field(default_factory=list)  # the other added tokens
    bos: str = None
    eos: str = None  # the tokenizer's own end token, if that is not `ends[0]`
    vocabulary: str = "small"  # or "harmony" or "tekken", which bring their own special tokens
    tekken_version: str = None  # if set, vLLM also gets a tekken.json, for mistral-common

    # When it thinks.
    reasons: bool = True  # whether it ever does
    cue: str = ""  # a regex for what comes just before a turn, with ~~ for each edge of an added token
    thinks: str = ""  # a regex; if the prompt matches it and leaves the choice open, the model thinks
    switch_on: dict = field(default_factory=dict)  # the request fields that turn thinking on at the engine alone
    switch_off: dict = field(default_factory=dict)
    interrupts: bool = False  # whether it may think again in the middle of an answer

    # What it writes.
    opener: str = "<think>"
    pad: str = ""
    closer: str = "</think>"
    lead: str = ""
    other_leads: list = field(default_factory=list)  # for a grammar that forbids `lead`
    next_message: str = ""  # where thinking and answer are messages: what begins any but the first
    calls: dict = None  # the fields of its `CallForm`
    shows_calls: bool = True  # whether the proxy can learn that form, from the template or its markers
    other_calls: list = field(default_factory=list)  # for a grammar that forbids `call`
    call_leads: list = field(default_factory=list)  # what comes between the closer and a call of $name, if not `lead`
    call_end: str = None  # what ends the turn after a call, if not `ends[0]`
    tool_opener: str = "<tool_call>"

    # For each engine that serves it: `tool_parser`, `reasoning_parser`, and any `flags`, changes to `config`,
    # and `packages` that the engine's environment lacks.
    vllm: dict = None
    sglang: dict = None

    @property
    def call_form(self):
        return CallForm(**self.calls)

    @property
    def call(self):
        """A call of get_weather for Paris."""
        return self.call_form.write([WEATHER_CALL])

    def on(self, engine):
        """Gives the settings for an engine, or None if that engine does not serve this family."""
        return getattr(self, engine) or None


def _load():
    tables = tomllib.loads(Path(__file__).with_name("families.toml").read_text(encoding="utf-8"))
    families = {}
    for name, table in tables.items():
        inherited = vars(families[table.pop("like")]) if "like" in table else {}
        families[name] = Family(**inherited | table | {"name": name})
    return families


FAMILIES = _load()
