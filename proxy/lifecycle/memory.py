"""One request's dealings with the store: thinking put back, thinking kept, and its session's counts."""

import secrets
import time
from collections import Counter, defaultdict

from backends.model import ModelClient
from backends.requests.rendering import rendering_for
from middleware.errors import ApiError
from middleware.request import turns
from middleware.request.history import with_thinking
from middleware.request.model import Request
from middleware.request.naming import Name, Question, Turn, questions_of
from middleware.request.turns import Answer, Position
from middleware.steps import Delta
from middleware.types import Json
from proxy.caller import Caller
from proxy.lifecycle.generation import Generation
from proxy.lifecycle.recall import recall
from proxy.service import Service
from proxy.telemetry.logs import Record
from state.store import COUNTS, Miss, Report, Unavailable

_PHASES = ("thinking", "answer", "tool_call")
# With `echo`, vLLM gives the prompt's logprobs too.
_SHOW_PROMPT = (
    "return_token_ids",
    "return_prompt_token_ids",
    "return_prompt_text",
    "return_input_ids_in_sglext",
    "prompt_logprobs",
    "echo",
)


class Memory:
    def __init__(self, service: Service, caller: Caller, record: Record) -> None:
        self.id = secrets.token_hex(16)
        self.owner: str | None = None
        self.handed_over = False  # another proxy will finish the request, and report it
        self._service = service
        self._caller = caller
        self._record = record
        self._began = time.monotonic()
        self._positions: frozenset[Position] = frozenset()  # at which its reply would be rendered with its thinking
        self._model = ""
        self._question = Question([], {})
        # Callers with no key share their turns, so they must know the whole question to get one.
        self._trusted = not caller.anonymous
        self._answers: defaultdict[int, Answer] = defaultdict(Answer)
        self._generation: Generation | None = None

    @property
    def writes(self) -> bool:
        return bool(self._positions or self._caller.session)

    async def restore(self, request: Request, link: ModelClient) -> Request:
        """Returns the same object if nothing was put back."""
        if not self._service.settings.remember:
            return request
        try:
            self._model, rendering = link.profile.model, await rendering_for(link, request)
        except ApiError:  # the request itself may well succeed
            return request
        questions = questions_of(request.messages)
        if not request.continued:  # or what is generated is only the end of a turn
            self._positions, self._question = rendering.positions, questions[-1]
            if not (request.has_tools or any(message.get("role") == "tool" for message in request.messages)):
                self._positions -= {Position.TEXT_CALL}  # or every answer would be stored
        if self._caller.anonymous and _shows_prompt(request.body):  # it could read another caller's thinking
            return request
        messages = list(request.messages)
        wanted = turns.rendered_turns(messages[:-1] if request.continued else messages, rendering)
        if not wanted:
            return request
        outcomes: Counter[str] = Counter()
        earlier = [Turn(self._model, questions[at], messages[at]) for at in wanted]
        try:
            found = await recall(self._service.store, self._caller.scope, earlier, trusted=self._trusted)
        except Unavailable:
            self._record.restore = {"unavailable": len(wanted)}
            return request
        for at, thought in zip(wanted, found, strict=True):
            if isinstance(thought, Miss):
                outcomes["client" if messages[at].get("reasoning_content") else thought.value] += 1
            elif turns.lacks(messages[at], thought):
                messages[at] = with_thinking("reasoning_content", messages[at], rendering.fit(thought))
                outcomes["restored"] += 1
            else:
                outcomes["client"] += 1
        self._record.restore = dict(outcomes)
        return request.with_body({**request.body, "messages": messages}) if outcomes["restored"] else request

    def follow(self, generation: Generation) -> None:
        self._generation = generation
        self._answers.clear()
        if self._caller.session:
            self._service.reporter.watch(self._caller.scope, self._look)

    def hear(self, delta: Delta) -> None:
        if self._positions and not (delta.thinking and not delta.tool_calls):
            self._answers[delta.index].add(delta)

    def end(self) -> bool:
        """Hands over the last report, once. Returns whether there was one."""
        report = None if self.handed_over else self._look()
        if report:
            report.ended = True
            self._add_thoughts(report)
        worth_it = bool(report and (report.session or report.thoughts or report.thoughtless))
        self._service.reporter.end(self._caller.scope, self._look, report if worth_it else None)
        self._generation = None
        return worth_it

    def _look(self) -> Report | None:
        """Nothing is stored for a request that no engine has accepted."""
        generation = self._generation
        if generation is None or not generation.has_tokens:
            return None
        choices = generation.choices
        phases = [choice.phase for choice in choices if not choice.finish] or [choices[0].phase]
        status: Json = {
            "request_id": self._record.request_id,
            "model": self._record.model,
            "phase": min(phases, key=_PHASES.index),
        }
        status.update(zip(COUNTS, generation.counts(), strict=True))
        return Report(self.id, self._caller.session_name, status, owner=self.owner, began=self._began)

    def _add_thoughts(self, report: Report) -> None:
        assert self._generation is not None
        seen: defaultdict[Name, set[str]] = defaultdict(set)
        for choice in self._generation.choices:
            if not (choice.finish and choice.index in self._answers):
                continue
            message, thought = self._answers[choice.index].message(), choice.thought.decode()
            kinds = self._positions & turns.CALLS if message["tool_calls"] else self._positions - turns.CALLS
            if kinds and (message["tool_calls"] or message["content"]):
                for name in Turn(self._model, self._question, message).names_to_store(trusted=self._trusted):
                    seen[name].add(thought if thought.strip() else "")
        for name, thoughts in seen.items():
            if thoughts == {""}:
                report.thoughtless.append(name.key)
            else:  # an empty thought marks choices that gave one answer for different reasons
                report.thoughts[name.key] = name.record(thoughts.pop()) if len(thoughts) == 1 else ""


def _shows_prompt(body: Json) -> bool:
    """By identity, since `prompt_logprobs: 0` does show it."""
    return any(body.get(name) is not None and body[name] is not False for name in _SHOW_PROMPT)
