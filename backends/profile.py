"""Holds what probing has learned about one model on one backend."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from backends.dialects.base import Dialect
from backends.dialects.vllm import as_guided
from backends.offer import Offer
from backends.samples import PLAIN
from backends.stream.chunks import Strings
from middleware.calls.tools import Tools
from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from middleware.formats.table import MarkerTable, StateName
from middleware.request.history import HistoryField
from middleware.request.model import Request
from middleware.request.switches import ANY_EFFORT, Efforts, Switch
from middleware.split.splitter import Splitter
from middleware.split.start import starting_state
from middleware.split.token_text import Run, TokenText
from middleware.steps import Evidence
from middleware.types import Json


@dataclass(frozen=True, slots=True)
class ModelCard:
    """Describes a model as /v1/models lists it."""

    name: str
    dialect: Dialect | None
    context: int | None


@dataclass(frozen=True, slots=True)
class Capabilities:
    """Says what an engine was seen to offer. That depends on its release and its flags."""

    dialect: Dialect
    asks_for_ids: bool = True  # the engine accepts the dialect's flags
    keeps_special: bool = True  # it accepts `skip_special_tokens: false`
    has_ids: bool = False
    has_counts: bool = False
    has_final_ids: bool = False
    whole_has_ids: bool = False  # the flags that ask for those work in a reply that is not streamed too
    takes_interval: bool = False  # a request's `stream_interval` sets the size of its steps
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
        return as_guided(body) if self.guided_fields else body

    @property
    def evidence(self) -> Evidence:
        if self.splits:
            return Evidence.ENGINE
        return Evidence.IDS if self.has_ids else Evidence.COUNTS if self.has_counts else Evidence.TEXT


@dataclass(frozen=True, slots=True)
class OwnCalls:
    """Says how the proxy parses a model's tool calls. Without a syntax, it leaves them to the engine."""

    syntax: Syntax | None = None
    grounds: str = ""  # where the syntax comes from, or why there is none
    token_ids: dict[str, int] = field(default_factory=dict)  # for the syntax's tags that are single tokens
    offer: Offer = Offer.AUTO
    renders_tools: bool = True  # the template describes a request's tools to the model


class TagSupport(Enum):
    """Says which of the structural tags for tool calls an engine accepts."""

    FULL = auto()
    NO_SCHEMAS = auto()  # it cannot apply a schema to arguments in this syntax
    NONE = auto()


@dataclass(slots=True)
class Learned:
    """Holds what requests have found out since the probe, and share with the later ones."""

    token_text: dict[Run, str] = field(default_factory=dict)  # the text of short runs of ids
    # The atoms that were seen to have text, in streams that skip special tokens and in those that keep them.
    printed: dict[bool, set[int]] = field(default_factory=lambda: {False: set(), True: set()})
    tags: TagSupport = TagSupport.FULL
    refused_schemas: set[int] = field(default_factory=set)  # hashes of the tools' schemas that make no grammar


@dataclass
class Profile:
    """Describes one model on one backend. The probe fills it in, and only the two `note_` methods change it later."""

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
    token_ids: dict[str, int] = field(default_factory=dict)  # for the format's tags that are single tokens
    special: frozenset[str] | None = None  # special tokens, where the engine can tell
    grounds: str = ""  # why this format was chosen
    alternatives: tuple[str, ...] = ()  # formats that the probes cannot tell from it
    suspect: str | None = None  # a format that the probes point to, though it is not in use
    default_state: StateName | None = None  # where a plain request's prompt leaves the model
    switched_state: StateName | None = None  # the same with the switch in its other position
    switch: Switch | None = None
    efforts: Efforts = ANY_EFFORT
    off_by_default: bool = False
    history_field: HistoryField | None = None
    closing: tuple[str, str] = ("", "")  # the newlines that the template writes before and after its closer
    cue: tuple[int, ...] = ()  # the ids with which the template hands the turn to the model
    fingerprint: str = ""  # this identifies the tokenizer; ids move only between backends that share it
    cues_after_tool: bool = False  # the template writes the cue after a tool's result too
    lead: tuple[tuple[int, ...], str] = ((), "")  # see `Tokenizer.lead`
    ids_on_chat: bool = True  # the chat route continues from token ids
    garbles_calls: bool = False  # its tool parser loses parts of a streamed call when tokens share a step
    own_calls: OwnCalls = field(default_factory=OwnCalls)
    probed_at: float = field(default_factory=time.monotonic)
    learned: Learned = field(default_factory=Learned)

    def note_ids_ignored(self) -> None:
        """Notes that the chat route has ignored a prompt that was given as ids."""
        self.ids_on_chat = False

    def note_garbled_call(self) -> None:
        self.garbles_calls = True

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

    def start_from(
        self, prompt: Sequence[int], request: Request, table: MarkerTable, token_text: TokenText, *, continued: bool
    ) -> Splitter:
        """Returns the state in which a prompt leaves the model. This may raise `NeedsText`."""
        if not (prompt and self.tokenizes):
            return Splitter.new(table, self.state_for(request.body))
        after_tool = request.after_tool and not self.cues_after_tool
        return starting_state(
            table, prompt, self.cue, token_text, continued=continued, after_tool=after_tool, tools=request.has_tools
        )

    def engine_splits(self, *, tools: bool) -> bool:
        """Whether the engine's parser is, or is best left, in charge of the text."""
        if self.capabilities.splits:
            return True
        format = self.format
        # SGLang's tool parser for header-routed formats would swallow raw thinking.
        swallows = tools and self.capabilities.parses_tools is not False
        return self.capabilities.parses_thinking and (
            format is None or format.engine_only or (format.routed and swallows)
        )

    def syntax_for(self, request: Request) -> Syntax | None:
        """Returns the syntax in which the proxy parses this request's calls, or None if the engine is in charge."""
        if self.own_calls.syntax is None or not request.has_tools:
            return None
        if request.forces_tool:
            return None if self.learned.tags is TagSupport.NONE else self.own_calls.syntax
        return self.own_calls.syntax if request.body.get("tool_choice") in (None, "auto") else None

    def describes_turn(self, request: Request) -> bool:
        """Whether the request's calls need a grammar that describes the thinking too, as a routed format's do."""
        syntax = self.syntax_for(request)
        if not (syntax and syntax.format and self.format) or self.learned.tags is TagSupport.NONE:
            return False
        return Tools.of(request.body).need_grammar and not request.has_other_grammar

    def chat_loses_calls(self, request: Request) -> bool:
        """Whether the chat route's reasoning parser would drop a routed format's calls, or misplace their grammar."""
        syntax = self.syntax_for(request)
        if not (syntax and syntax.format) or request.has_other_grammar:
            return False
        return self.capabilities.splits or (self.capabilities.parses_thinking and self.describes_turn(request))

    def table_for(self, request: Request, *, atoms: bool = True) -> MarkerTable:
        """Returns the table with which a request's output is read. Without `atoms`, it matches markers as text."""
        if (syntax := self.syntax_for(request)) and not syntax.format:
            return self._call_tables[atoms]
        return self.table if atoms else self.text_table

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
        """The table that matches markers as text, for a stream that has neither ids nor counts."""
        return MarkerTable(self.format, {})

    @cached_property
    def _call_tables(self) -> dict[bool, MarkerTable]:
        syntax, token_ids = self.own_calls.syntax, {**self.token_ids, **self.own_calls.token_ids}
        return {True: MarkerTable(self.format, token_ids, syntax), False: MarkerTable(self.format, {}, syntax)}

    @cached_property
    def hides_markers(self) -> bool:
        """Whether the text would lack markers unless we ask for special tokens."""
        if self.format is None:
            return False
        return self.special is None or not self.special.isdisjoint(self.format.tags)

    @cached_property
    def other_special(self) -> Strings | None:
        """The special tokens that are no markers, and whose text must be removed if the proxy asked for it."""
        others = (self.special or frozenset()) - set(self.format.tags if self.format else ())
        return Strings(others) if others else None
