"""All that changes a choice, written down as JSON. Another proxy replays it to arrive at the same state.

A journal grows by appending, where a snapshot would be rewritten whole. It is stored, so a later release must
be able to replay what this one writes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from middleware.formats.schema import Format
from middleware.formats.table import MarkerTable, Reading, StateName
from middleware.output.choice import Choice
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import Delta, Evidence, Step
from middleware.types import Json

_STEP_FIELDS = [each.name for each in fields(Step) if each.name not in ("index", "events", "cut")]


@dataclass(slots=True)
class Journal:
    entries: list[Json] = field(default_factory=list)  # that have not been stored yet


class JournaledChoice(Choice):
    def __init__(self, journal: Journal, index: int, start: Splitter, traits: StreamTraits, *options: Any) -> None:
        super().__init__(index, start, traits, *options)
        self._journal = journal
        header = start.header.translate(start.table.names)
        place = {
            "state": start.state.name,
            "after_marker": start.after_marker,
            "opener": start.opener,
            "header": header,
            "reading": {"tools": start.reading.tools, "legacy": start.reading.legacy},
        }
        self._note("begin", {**_described(traits, start.table), **place})

    def read(self, step: Step) -> list[Delta]:
        deltas = super().read(step)
        self._note("read", _plain(step), deltas)
        if step.cut:  # beside the step, where a replica of an earlier release will pass over it
            self._journal.entries[-1]["cut"] = True
        return deltas

    def attach(self, traits: StreamTraits, table: MarkerTable, state: StateName | None = None) -> list[Delta]:
        deltas = super().attach(traits, table, state)
        self._note("attach", {**_described(traits, table), "state": state}, deltas)
        return deltas

    def learn_ids(self, ids: Sequence[int]) -> None:
        super().learn_ids(ids)
        self._note("ids", list(ids))

    def end_at_stop(self, step: Step, discard: int) -> list[Delta]:
        self._note("stop", {"step": _plain(step), "discard": discard})
        return super().end_at_stop(step, discard)

    def _note(self, kind: str, value: object, deltas: Sequence[Delta] = ()) -> None:
        entry = {"choice": self.index, kind: value}
        if calls := _opened_calls(deltas):  # the ids that we make up are random, and name the turn
            entry["calls"] = [call["id"] for call in calls]
        self._journal.entries.append(entry)


class Replay:
    def __init__(
        self,
        entries: list[Json],
        format: Format | None,
        token_text: TokenText,
        begin: Callable[[int, Splitter, StreamTraits], Choice],
        show: Callable[[Choice, list[Delta]], None],
    ) -> None:
        self._entries = deque(entries)
        self._format = format
        self._token_text = token_text
        self._begin = begin
        self._show = show
        self._choices: dict[int, Choice] = {}

    def run(self) -> None:
        """May raise `NeedsText`, and then goes on from there."""
        while self._entries:
            self._apply(self._entries[0]["choice"], self._entries[0])
            self._entries.popleft()

    def _apply(self, index: int, entry: Json) -> None:
        if given := entry.get("begin"):
            traits, table = self._opened(given)
            # The client has what the rules of the journal's writer gave, so those rules stay in force.
            start = Splitter.new(table, given["state"], Reading(**given.get("reading", {"legacy": True})))
            start.after_marker, start.opener = given["after_marker"], given["opener"]
            start.header = table.mark(given["header"])
            self._choices[index] = self._begin(index, start, traits)
            return
        choice = self._choices[index]
        if "read" in entry:
            deltas = choice.read(Step(**entry["read"], cut=entry.get("cut", False)))
        elif given := entry.get("attach"):
            deltas = choice.attach(*self._opened(given), given["state"])
        elif given := entry.get("stop"):
            deltas = choice.end_at_stop(Step(**given["step"]), given["discard"])
        else:
            choice.learn_ids(entry["ids"])
            return
        for call, sent in zip(_opened_calls(deltas), entry.get("calls", ()), strict=False):
            call["id"] = sent
        self._show(choice, deltas)

    def _opened(self, given: Json) -> tuple[StreamTraits, MarkerTable]:
        known = {name: given[name] for name in ("has_ids", "lagging", "unwanted", "vocabulary")}
        traits = StreamTraits(Evidence(given["evidence"]), self._token_text, printed=set(given["printed"]), **known)
        return traits, MarkerTable(self._format, given["atoms"])


def _described(traits: StreamTraits, table: MarkerTable) -> Json:
    return {
        "evidence": traits.evidence.value,
        "has_ids": traits.has_ids,
        "lagging": traits.lagging,
        "unwanted": [text for text in table.by_text if text in traits.unwanted],
        "printed": sorted(traits.printed),
        "vocabulary": traits.vocabulary,
        "atoms": {text: atom.id for text, atom in table.by_text.items()},
    }


def _opened_calls(deltas: Sequence[Delta]) -> list[Json]:
    return [call for delta in deltas for call in delta.tool_calls if call.get("id")]


def _plain(step: Step) -> Json:
    return {name: value for name in _STEP_FIELDS if (value := getattr(step, name))}
