"""Writes down all that changes a choice, so that another proxy can replay it and arrive at the same state.

A journal grows by appending, where a snapshot would have to be rewritten whole. It is stored, so its keys are written
out here and in `replay.py` by hand, and must not change. During a rolling upgrade, an earlier release may replay it.
That release fails on an unknown kind of entry, and on an unknown key inside a step, but it passes over an unknown
key beside the entry's kind. New facts therefore go there, unless a replay without them would give other bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from middleware.events import Event, Part, PartKind, PartStart, ThinkingEnd
from middleware.formats.syntax import Syntax
from middleware.formats.table import MarkerTable, StateName
from middleware.output.gate import Cause
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.steps import Step
from middleware.types import Json


@dataclass(slots=True)
class Progress:
    """Holds what another proxy needs to go on with a reply: journal entries, and the few facts that they lack."""

    entries: list[Json] = field(default_factory=list)
    engine_usage: Json = field(default_factory=dict)
    prompt_tokens: int = 0
    estimated: bool = False
    model: str | None = None  # the name that the engine lists, since the request may name none
    encoder: Json = field(default_factory=dict)


class Journal:
    """Collects the entries of one choice until they are taken."""

    def __init__(self, choice: int) -> None:
        self._choice = choice
        self._entries: list[Json] = []
        self._notes: Json = {}  # these go into the next entry, and apply before it
        self._syntax: Syntax | None = None

    def take(self) -> list[Json]:
        entries, self._entries = self._entries, []
        return entries

    def begin(self, start: Splitter, traits: StreamTraits) -> None:
        place = {
            "state": start.state.name.value,
            "after_marker": start.after_marker,
            "opener": start.opener,
            "header": start.header.translate(start.table.names),
            "reading": {"tools": start.reading.tools, "legacy": start.reading.legacy},
        }
        self._note_syntax(start.table)
        self._add({"begin": {**_stream_fields(traits, start.table), **place}})

    def read(self, step: Step, events: Sequence[Event]) -> None:
        beside = {"cut": step.cut, "inserted": step.inserted, "stop_string": step.stop_string}
        self._add({"read": _step_fields(step), **{name: value for name, value in beside.items() if value}}, events)

    def entry_for(self, step: Step) -> Json:
        """Returns the entry for a step that the fast lane has carried, which the choice will read only later."""
        return {"choice": self._choice, "read": _step_fields(step)}

    def attach(
        self, traits: StreamTraits, table: MarkerTable, state: StateName | None, events: Sequence[Event]
    ) -> None:
        self._note_syntax(table)
        self._add({"attach": {**_stream_fields(traits, table), "state": state and state.value}}, events)

    def learn_ids(self, ids: Sequence[int]) -> None:
        self._add({"ids": list(ids)})

    def end_at_stop(self, step: Step, discard: int) -> None:
        self._add({"stop": {"step": _step_fields(step), "discard": discard}, "stop_string": step.stop_string})

    def note_cause(self, cause: Cause) -> None:
        self._notes.setdefault("causes", []).append(cause.value)

    def note_closing(self, end: ThinkingEnd) -> None:
        self._notes["closing"] = end.value

    def note_repeats(self, tokens: int) -> None:
        self._notes["repeats"] = self._notes.get("repeats", 0) + tokens

    def _note_syntax(self, table: MarkerTable) -> None:
        """Writes down the tool syntax of the streams that follow, if it has changed."""
        if table.syntax != self._syntax:
            self._syntax = table.syntax
            fields = table.syntax and table.syntax.model_dump(exclude_defaults=True)
            self._entries.append({"choice": self._choice, "syntax": fields})

    def _add(self, entry: Json, events: Sequence[Event] = ()) -> None:
        if calls := own_calls(events):  # their ids are random, and they name the turn in the store
            entry["calls"] = [call.call_id for call in calls]
        self._entries.append({"choice": self._choice, **entry, **self._notes})
        self._notes = {}


def own_calls(events: Sequence[Event]) -> list[Part]:
    """Returns the calls that begin in these events, and whose ids the proxy made up."""
    parts = (event.part for event in events if isinstance(event, PartStart))
    return [part for part in parts if part.kind is PartKind.TOOL_CALL and not part.parsed_by_engine]


def _stream_fields(traits: StreamTraits, table: MarkerTable) -> Json:
    return {
        "evidence": traits.evidence.value,
        "has_ids": traits.has_ids,
        "lagging": traits.lagging,
        "unwanted": [text for text in table.by_text if text in traits.unwanted],
        "printed": sorted(traits.printed),
        "vocabulary": traits.vocabulary,
        "atoms": {text: atom.id for text, atom in table.by_text.items()},
    }


def _step_fields(step: Step) -> Json:
    fields = {
        "text": step.text,
        "tokens": step.tokens,
        "ids": step.ids,
        "thinking": step.thinking,
        "tool_calls": [fragment.fields for fragment in step.tool_calls or ()],
        "logprobs": step.logprobs,
        "finish": step.finish and step.finish.value,
        "end_of_turn": step.end_of_turn,
        "stop_token": step.stop_token,
        "choice_fields": step.choice_fields,
        "delta_fields": step.delta_fields,
    }
    return {name: value for name, value in fields.items() if value}
