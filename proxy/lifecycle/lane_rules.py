"""Decides whether a fast lane may follow a step that the general path has handled, and which chunks it may take.

The lane learns the engine's layout from that step's chunk, and the client's from the encoder's stencil.
"""

from typing import NamedTuple

from backends.stream import splice
from backends.stream.chunks import ChunkReader
from middleware.apis.base import GAP, ID_GAP, LOGPROB_GAP, NOTHING_TO_SEND, Encoder, Stencil
from middleware.calls.parser import Copying, Passage
from middleware.events import EngineFields, Event, PartDelta, PartKind, StepEnd, Tokens
from middleware.formats.table import is_symbol
from middleware.output.choice import Choice
from middleware.output.output import Output
from middleware.steps import CallFragment, Channel, Step
from middleware.types import Json
from proxy.lifecycle.lane import MARGIN, Lane, shows_tokens, with_arguments

_KINDS = {Channel.THINKING: PartKind.THINKING, Channel.ANSWER: PartKind.TEXT, Channel.TOOL: PartKind.TOOL_CALL}
_UNPARSED = Passage(Copying.TEXT, frozenset(), holds_newlines=False)  # for text that no call parser reads


class Sample(NamedTuple):
    """Holds a chunk that has a single step: its bytes, the fields that the proxy only passes on, and that step."""

    data: bytes
    fields: Json
    step: Step


def suits(step: Step, choice: Choice, chunks: ChunkReader) -> bool:
    """Whether more steps like the one that a choice has just read could change nothing but its text and counts."""
    if choice.view.running_usage or not (_is_plain(step) and choice.gate.at_rest and choice.parts.shows_at_once(step)):
        return False
    if not (choice.traits.has_ids or chunks.has_counts) or (choice.stops and choice.stops.held):
        return False
    if step.tool_calls:
        return not choice.calls and choice.reader.only_counts()
    splitter = choice.reader.at_rest()
    if splitter is None or not (splitter.thinking or choice.answered):
        return False
    if choice.calls and not splitter.thinking and choice.calls.passage() is None:
        return False
    return choice.gate.room(choice.reader) > MARGIN


def open_lane(sample: Sample, choice: Choice, output: Output, chunks: ChunkReader, encoder: Encoder) -> Lane | None:
    """Returns a lane for chunks like the sample, if they have a layout. A lane must suit its step and the choice."""
    step = sample.step
    if step.tool_calls:
        text = step.tool_calls[0].arguments
        rules, stencil = _for_engine_call(sample, step.tool_calls[0], choice, encoder)
    else:
        text = step.thinking or step.text
        rules, stencil = _for_text(sample, choice, chunks, encoder)
    if stencil is None or (shape := splice.shape_of(sample.data, text, rules)) is None:
        return None
    return Lane(shape, rules, stencil, step, choice, output, chunks)


class _EscapingStencil(Stencil):
    """Fills another stencil with raw text that becomes a string inside a call's arguments, and so is escaped twice."""

    def __init__(self, inner: Stencil) -> None:
        self._inner = inner

    def fill(self, texts: list[bytes]) -> bytes:
        return self._inner.fill(list(map(_escaped, texts)))

    def fill_one(self, text: bytes) -> bytes:
        return self._inner.fill_one(_escaped(text))

    def fill_with_tokens(self, text: bytes, logprobs: bytes, ids: bytes) -> bytes:
        return self._inner.fill_with_tokens(_escaped(text), logprobs, ids)


def _escaped(text: bytes) -> bytes:
    return text.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def _for_text(
    sample: Sample, choice: Choice, chunks: ChunkReader, encoder: Encoder
) -> tuple[splice.Rules, Stencil | None]:
    """Prepares for more thinking, more of the answer, or more of a string in a call that the proxy parses."""
    splitter = choice.reader.at_rest()
    assert splitter is not None
    thinking, state = splitter.thinking, splitter.state
    # A token's name comes in one chunk. Other markers, and stop strings, can begin at the end of one.
    names = frozenset(choice.table.by_text).union(chunks.unwanted.all if chunks.unwanted else ())
    passage = (choice.calls.passage() if choice.calls and not thinking else None) or _UNPARSED
    firsts = {marker[0] for marker in (*state.moves, *passage.alerts) if not is_symbol(marker[0])}
    firsts.update(choice.stops.firsts if choice.stops and not thinking else ())
    rules = _rules(sample.step, choice, frozenset(firsts), names)._replace(
        newlines_apart=bool(state.moves) or passage.holds_newlines, in_string=passage.copying is Copying.JSON
    )
    if passage.held or (thinking and choice.view.hide_thinking):
        return rules, NOTHING_TO_SEND
    part, kind = choice.parts.open, _KINDS[state.channel] if passage.copying is Copying.TEXT else PartKind.TOOL_CALL
    if part is None or part.kind is not kind:
        return rules, None
    stencil = _stencil(sample, PartDelta(part, GAP), choice, encoder)
    return rules, _EscapingStencil(stencil) if stencil and passage.copying is Copying.ESCAPED else stencil


def _for_engine_call(
    sample: Sample, fragment: CallFragment, choice: Choice, encoder: Encoder
) -> tuple[splice.Rules, Stencil | None]:
    """Prepares for more arguments from the engine's tool parser, in which the proxy looks for nothing."""
    rules = _rules(sample.step, choice, frozenset(), frozenset())._replace(needs_text=True)
    call, fields = choice.parts.engine_call(fragment.index), with_arguments(fragment, GAP).fields
    return rules, _stencil(sample, PartDelta(call, GAP, fields), choice, encoder) if call else None


def _rules(step: Step, choice: Choice, characters: frozenset[str], strings: frozenset[str]) -> splice.Rules:
    # The lane sends the tokens of a step that has no text along with the next text, as the general path mostly does.
    needs_text = shows_tokens(step, choice) and (choice.reader.counts_at_once or not step.ids)
    return splice.Rules(
        choice.traits.has_ids,
        splice.Banned(characters, strings, frozenset(choice.table.by_id)),
        needs_text=needs_text,
        empty_deltas=choice.traits.has_ids and not (needs_text or step.delta_fields),
        has_logprobs=bool(step.logprobs),
    )


def _stencil(sample: Sample, delta: PartDelta, choice: Choice, encoder: Encoder) -> Stencil | None:
    step = sample.step
    events: list[Event] = [EngineFields(sample.fields), delta]
    if shows_tokens(step, choice):
        ids, logprobs = [ID_GAP] if choice.view.ids and step.ids else [], [LOGPROB_GAP] if step.logprobs else []
        events.append(Tokens(choice.index, ids, logprobs, private=choice.reader.thinking))
    return encoder.stencil([*events, StepEnd(choice.index, step.choice_fields, step.delta_fields)])


def _is_plain(step: Step) -> bool:
    """Whether a step has tokens and one kind of text, and nothing else for the client but their ids and logprobs."""
    calls = step.tool_calls or []
    if len(calls) + bool(step.text) + bool(step.thinking) != 1 or step.finish or not step.tokens:
        return False
    if calls and (calls[0].id or calls[0].name or not calls[0].arguments):
        return False
    return all(value is None for value in (*step.choice_fields.values(), *step.delta_fields.values()))
