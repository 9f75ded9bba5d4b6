"""Decides what the proxy writes to close a choice's thinking. It writes what the model's template would."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from middleware.output.choice import Choice
from middleware.request.model import Request
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Step, logprob_entry


class Closing(NamedTuple):
    """Holds the marked text that ends the thinking."""

    before: str  # newlines, which are tokens of the thinking
    marker: str
    after: str

    def last_words(self, wrap_up: str) -> str:
        """Returns the operator's phrase, ended as the template ends thinking."""
        return wrap_up + self.before if wrap_up and not wrap_up.endswith("\n") else wrap_up


class ClosingSizes(NamedTuple):
    """Counts the tokens that a cut adds, for which a budget and a reserve must leave room."""

    markers: int = 0  # the opener, the closer, and what follows the closer
    wrap_up: int = 0  # the operator's phrase
    newlines: int = 0  # what the template writes before its closer


class Insertion(NamedTuple):
    """Holds one piece of marked text that the proxy adds to a choice's output."""

    text: str
    optional: bool = False  # it is left out if it would end the choice
    cut: bool = False  # it is a closer that the model did not write


def closing_for(splitter: Splitter, newlines: tuple[str, str], *, tools: bool = False) -> Closing:
    """Returns the closing from the splitter's state. With `tools`, it lets the model go on to a call.

    `newlines` are those that the template writes around its closer. A format's own `handover` overrides them.
    """
    marker, format = splitter.handover(tools=tools), splitter.table.format
    if not (format and format.handover):
        return Closing(newlines[0], marker, newlines[1])
    rest = marker.lstrip("\n")
    return Closing(marker.removesuffix(rest), rest, "")


def empty_thinking(splitter: Splitter) -> str:
    """Returns the marked text of a block with no thinking in it."""
    table = splitter.table
    assert table.format is not None
    return table.mark(table.in_use(table.format.start)[0]) + splitter.handover()


def offers_call(choice: Choice, request: Request, *, calls_need_header: bool) -> bool:
    """Whether the closing should let the model choose between a call and an answer.

    Such a closing also allows more thinking, so the model is offered it only once.
    """
    forced_in_header = request.forces_tool and calls_need_header
    is_free = choice.gate.rules.awaits_call or not request.constrained
    return request.has_tools and (forced_in_header or is_free) and not choice.cuts


def insertions(choice: Choice, closing: Closing, wrap_up: str, *, over: bool) -> list[Insertion]:
    """Returns what to write, in order. `over` says that the thinking has passed its limit."""
    rules, first = choice.gate.rules, []
    spare = sys.maxsize if rules.limit is None else rules.limit - choice.thinking_tokens
    if over and 0 < rules.wrap_up <= spare:
        first = [Insertion(closing.last_words(wrap_up))]
    elif spare == rules.newlines or (spare > rules.newlines and not choice.reader.said.endswith(b"\n")):
        first = [Insertion(closing.before, optional=True)]
    return [*first, Insertion(closing.marker, cut=True), Insertion(closing.after, optional=True)]


def stop_within(request: Request, text: str, ids: Sequence[int]) -> str | int | None:
    """Returns a stop string or stop token at which the engine would have ended, had the model written this text."""
    stop_string = next((stop for stop in request.stops if stop in text), None)
    return stop_string or next((token for token in ids if token in request.stop_tokens), None)


def inserted_step(ids: Sequence[int], text: str, token_text: TokenText, *, logprobs: bool, cut: bool) -> Step:
    """Returns the step for tokens that the proxy writes. Their logprobs are zero, since they were certain."""
    step = Step(text=text, tokens=len(ids), ids=ids, cut=cut, inserted=True)
    if logprobs:
        texts = token_text.of(*([token] for token in ids))
        step.logprobs = [{**logprob_entry(token, 0.0), "top_logprobs": []} for token in texts]
    return step
