"""Lists what planning needs to know about one model on one backend. The `backends` package supplies the answers."""

from enum import Enum
from typing import Protocol

from middleware.formats.schema import Format
from middleware.request.model import Request
from middleware.request.switches import Efforts, Switch
from middleware.split.splitter import Splitter


class ToolGrammar(Enum):
    """Says whether the grammar that an engine applies for tools lets the model think first."""

    ALLOWS_THINKING = "allows thinking"
    # The other two forbid it. `tool_choice: "none"` takes the grammar away, and on some engines the tools too.
    NONE_KEEPS_TOOLS = "none keeps the tools in the prompt"
    NONE_DROPS_TOOLS = "none drops the tools from the prompt"


class Abilities(Protocol):
    """Answers a plan's questions about one model on one backend.

    The asynchronous methods may have to ask the engine, so a plan uses them only when it needs their answer.
    """

    format: Format | None
    switch: Switch | None
    efforts: Efforts
    off_by_default: bool
    refuses_chat: bool  # the engine refused even the probe
    may_think_unseen: bool  # the model has no format here, but may well think
    parses_thinking: bool  # the engine has a reasoning parser, so its grammars wait for the end of the thinking
    waits_for_closer: bool  # only a closer in the prompt can tell that parser that the thinking is over
    shows_calls: bool  # a call can be told from text, by the engine's tool parser or by the proxy
    joins: bool  # thinking and answer arrive as one text, with nothing that shows where they meet
    has_final_ids: bool  # the engine gives the output's ids at the end of a stream
    appends_continuation: bool  # a continued message follows the usual generation prompt, as text

    def output_limit(self, request: Request) -> int | None:
        """Returns the most tokens that a choice may have, as far as that is known without the prompt."""

    def loses_thinking(self, request: Request) -> bool:
        """Whether the engine's chat route would drop the thinking, or join it to the answer."""

    def loses_calls(self, request: Request) -> bool:
        """Whether the engine's chat route would drop the calls that the proxy parses, or misplace their grammar."""

    def describes_turn(self, request: Request) -> bool:
        """Whether the grammar for the request's calls describes the thinking too, so that it need not wait."""

    def would_drop_grammar(self, request: Request) -> bool:
        """Whether the engine would ignore the grammar if the prompt had closed the thinking already."""

    def option_in_one_piece(self, request: Request) -> str | None:
        """Returns the name of an option with which the engine cannot stream the reply, if the request has one."""

    def why_no_later_leg(self, request: Request) -> str | None:
        """Returns the reason why a leg from token ids cannot serve this request, if there is one."""

    async def can_answer_in_later_leg(self, request: Request) -> bool:
        """Whether a request with tools can run without its grammar, and get it back in a leg for the answer."""

    async def why_no_leg_with_media(self, request: Request, *, start_from_ids: bool) -> str | None:
        """Returns the reason why this request, whose images no ids can carry, can have no later leg."""

    def why_no_cut(self, request: Request) -> str | None:
        """Returns the reason why this request's thinking cannot be cut and closed, if there is one."""

    async def expected_start(self, request: Request) -> Splitter:
        """Returns the state in which the request's prompt will leave the model."""

    async def tool_grammar(self, request: Request) -> ToolGrammar: ...

    async def prompt_states_schema(self) -> bool:
        """Whether the engine writes `response_format` into the prompt, so that a leg without it would tell less."""

    async def schema_waits(self) -> bool:
        """Whether the engine by itself applies a schema only after the thinking."""
