"""Answers a plan's questions about one model on one backend."""

from backends.model import ModelClient
from backends.requests import binding, continuation
from middleware.request.abilities import ToolGrammar
from middleware.request.model import Request
from middleware.split.splitter import Splitter

_FROM_FINAL_IDS = ("return_token_ids", "return_prompt_token_ids")  # the proxy can give these from a stream's final ids


class ModelAbilities:
    """Implements `Abilities`, where each member is described."""

    def __init__(self, model: ModelClient) -> None:
        profile, capabilities = model.profile, model.profile.capabilities
        self._model = model
        self._profile = profile
        self.format = profile.format
        self.switch = profile.switch
        self.efforts = profile.efforts
        self.off_by_default = profile.off_by_default
        self.refuses_chat = profile.refuses_chat
        self.may_think_unseen = profile.unsplit or capabilities.splits
        self.parses_thinking = capabilities.parses_thinking
        self.waits_for_closer = capabilities.parses_thinking and model.dialect.parser_reads_prompt
        routes = profile.format.routes if profile.format else ()
        finds_calls = profile.own_calls.syntax is not None or any(route.to == "tool" for route in routes)
        self.shows_calls = capabilities.parses_tools is not False or finds_calls
        self.joins = capabilities.joins
        self.has_final_ids = capabilities.has_final_ids
        self.appends_continuation = model.dialect.appends_continuation

    def output_limit(self, request: Request) -> int | None:
        return self._profile.output_limit(0, request.max_tokens)

    def loses_thinking(self, request: Request) -> bool:
        return self._profile.chat_loses_thinking(tools=request.has_tools)

    def loses_calls(self, request: Request) -> bool:
        return self._profile.chat_loses_calls(request)

    def describes_turn(self, request: Request) -> bool:
        return self._profile.describes_turn(request)

    def would_drop_grammar(self, request: Request) -> bool:
        return continuation.would_drop_grammar(self._model, request)

    def option_in_one_piece(self, request: Request) -> str | None:
        options = () if request.stream else self._model.dialect.unstreamable(request.body)
        return next((name for name in options if name not in _FROM_FINAL_IDS or not self.has_final_ids), None)

    def why_no_later_leg(self, request: Request) -> str | None:
        return continuation.why_no_later_leg(self._model, request)

    async def can_answer_in_later_leg(self, request: Request) -> bool:
        if self.format is None:  # nothing is kept of the first leg, so the request is simply sent again
            return not (self.may_think_unseen or self.option_in_one_piece(request) or request.has_structural_tag)
        if self.why_no_cut(request):
            return False
        if request.has_media:
            return not await self.why_no_leg_with_media(request, start_from_ids=False)
        return not self.why_no_later_leg(continuation.without_tools(request))

    def why_no_cut(self, request: Request) -> str | None:
        profile = self._profile
        if not (profile.tokenizes and profile.renders):
            return "the engine's /tokenize route is missing, or cannot render a chat"
        if not profile.table.recountable or (profile.format and profile.format.engine_only):
            return "the proxy cannot find this model's thinking markers among its tokens"
        if option := self.option_in_one_piece(request):
            return f"`{option}` needs a non-streaming request to the engine, which the proxy cannot interrupt"
        if request.has_structural_tag:
            return "a request with a structural tag cannot go on after its thinking is cut"
        return None

    async def why_no_leg_with_media(self, request: Request, *, start_from_ids: bool) -> str | None:
        if start_from_ids or not await continuation.continues_by_message(self._model, request):
            return "with this model, a request that has images cannot go on after its thinking is cut"
        return None

    async def expected_start(self, request: Request) -> Splitter:
        return await self._model.expected_start(request, self._profile.table)

    async def tool_grammar(self, request: Request) -> ToolGrammar:
        return await binding.tool_grammar_for(self._model, request)

    async def prompt_states_schema(self) -> bool:
        return await binding.prompt_states_schema(self._model)

    async def schema_waits(self) -> bool:
        return await binding.schema_waits(self._model)
