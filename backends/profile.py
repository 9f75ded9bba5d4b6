"""What probing has learned about one model on one backend."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from backends.dialects import grammars
from backends.dialects.base import Dialect
from backends.samples import PLAIN
from backends.stream.chunks import Strings
from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable, StateName
from middleware.request.history import HistoryField
from middleware.request.switches import ANY_EFFORT, Efforts, Switch
from middleware.split.token_text import Run
from middleware.steps import Evidence
from middleware.types import Json


@dataclass(frozen=True, slots=True)
class ModelCard:
    """A model as /v1/models has it."""

    name: str
    dialect: Dialect | None
    context: int | None


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What the engine's stream was seen to offer."""

    dialect: Dialect
    asks_for_ids: bool = True  # the engine accepts the dialect's flags
    keeps_special: bool = True  # it accepts `skip_special_tokens: false`
    has_ids: bool = False
    has_counts: bool = False
    has_final_ids: bool = False
    details_prompt: bool = False  # usage tells of cached tokens
    splits: bool = False  # its reasoning parser cannot be bypassed
    parses_thinking: bool = False  # it has a reasoning parser, so a grammar waits for the end of the thinking
    parses_tools: bool | None = None  # it has a tool parser; None if it does not say
    drops_ids: bool = False  # its stream leaves out the ids of the tokens that its parser swallows
    drops_markers: bool = False  # its text never holds the markers, and its stream has no ids to show them
    delays_markers: bool = False  # its tool parser misplaces special markers unless their text is asked for
    takes_bias: bool = True  # it accepts `logit_bias`
    ids_on_completions: bool = True  # /v1/completions continues from token ids
    uncounted_prompt: int = 0  # tokens of each prompt that its usage leaves out
    guided_fields: bool = False  # it reads `guided_regex` and the like, not `structured_outputs`

    @property
    def joins(self) -> bool:
        """Whether thinking and answer arrive as one text, with nothing that shows where they meet."""
        return self.drops_markers and not self.parses_thinking

    def own_grammar(self, body: Json) -> Json:
        """Returns a copy of a request, with its constraint in the fields that this engine reads."""
        body = self.dialect.own_grammar(body)
        return grammars.as_guided(body) if self.guided_fields else body

    @property
    def evidence(self) -> Evidence:
        if self.splits:
            return Evidence.ENGINE
        return Evidence.IDS if self.has_ids else Evidence.COUNTS if self.has_counts else Evidence.TEXT


@dataclass
class Profile:
    model: str
    capabilities: Capabilities
    format: Format | None
    context: int | None = None
    default_limit: int | None = None  # the engine's own limit on the output of a request that sets none
    hard_limit: int | None = None  # and its limit on the output of any request
    refuses_chat: bool = False  # the engine refuses even the plainest chat, as it does for an embedding model
    doubtful: bool = False  # a capability was found missing by a failure that may pass
    unsplit: bool = False  # the operator turned splitting off
    tokenizes: bool = False  # the engine has /tokenize and /detokenize
    renders: bool = False  # and /tokenize takes messages
    token_ids: dict[str, int] = field(default_factory=dict)  # of the format's tags that are single tokens
    special: frozenset[str] | None = None  # special tokens, where the engine can tell
    grounds: str = ""  # why this format
    alternatives: tuple[str, ...] = ()  # formats that the probes cannot tell from it
    suspect: str | None = None  # a format that the probes point to, though it is not in use
    default_state: StateName | None = None  # where a plain request's prompt leaves the model
    switched_state: StateName | None = None  # the same with the switch in its other position
    switch: Switch | None = None
    efforts: Efforts = ANY_EFFORT
    off_by_default: bool = False
    history_field: HistoryField | None = None
    closing: tuple[str, str] = ("", "")  # the newlines that the template writes before and after its closer
    cue: tuple[int, ...] = ()
    fingerprint: str = ""  # of the tokenizer: ids move only between backends that share it
    cues_after_tool: bool = False
    lead: tuple[tuple[int, ...], str] = ((), "")
    ids_on_chat: bool = True  # the chat route continues from token ids

    # Learned while serving.
    garbles_calls: bool = False  # its tool parser loses parts of a streamed call when tokens share a step
    born: float = field(default_factory=time.monotonic)
    token_text: dict[Run, str] = field(default_factory=dict)
    printed: dict[bool, set[int]] = field(default_factory=lambda: {False: set(), True: set()})

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else "none"

    @property
    def provisional(self) -> bool:
        """Whether a route failed while it was probed, so that another probe may learn more."""
        return self.doubtful or not (self.tokenizes if self.unsplit else self.renders)

    def output_limit(self, prompt_tokens: int, max_tokens: int | None) -> int | None:
        """Returns the most tokens that a choice may have, or None if no limit is known."""
        limits = [max_tokens or self.default_limit, self.hard_limit]
        if self.context and prompt_tokens:
            limits.append(self.context - prompt_tokens - self.capabilities.uncounted_prompt - 1)
        return min((limit for limit in limits if limit is not None), default=None)

    def thinking_on(self) -> Json:
        """Returns the sample question, with thinking turned on."""
        return self.switch.set(PLAIN, True) if self.switch and self.switch.off is not None else PLAIN

    def state_for(self, body: Json) -> StateName | None:
        """Returns the likeliest starting state for a request whose prompt cannot be seen."""
        on = self.switch.given(body) if self.switch else None
        turned_over = on is not None and on == self.off_by_default
        return self.switched_state if turned_over else self.default_state

    def engine_splits(self, *, tools: bool) -> bool:
        """Whether the engine's parser is, or is best left, in charge of the text."""
        if self.capabilities.splits:
            return True
        format = self.format
        # SGLang's tool parser for header-routed formats would swallow raw thinking.
        return self.capabilities.parses_thinking and (format is None or format.engine_only or (format.routed and tools))

    def chat_loses_thinking(self, *, tools: bool) -> bool:
        """Whether the chat route would drop the thinking, or join it to the answer."""
        if self.capabilities.joins:
            return True
        routed = self.format is not None and self.format.routed
        return tools and routed and bool(self.capabilities.parses_tools) and not self.capabilities.parses_thinking

    @property
    def evidence(self) -> Evidence:
        return Evidence.ENGINE if self.engine_splits(tools=False) else self.capabilities.evidence

    @cached_property
    def table(self) -> MarkerTable:
        return MarkerTable(self.format, self.token_ids)

    @cached_property
    def text_table(self) -> MarkerTable:
        return MarkerTable(self.format, {})

    @cached_property
    def hides_markers(self) -> bool:
        """Whether the text would lack markers unless we ask for special tokens."""
        if self.format is None:
            return False
        return self.special is None or not self.special.isdisjoint(self.format.tags)

    @cached_property
    def other_special(self) -> Strings | None:
        others = (self.special or frozenset()) - set(self.format.tags if self.format else ())
        return Strings(others) if others else None
