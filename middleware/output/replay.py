"""Replays a journal, which brings an output to the state that it had in another proxy."""

from collections import deque
from dataclasses import replace

from middleware.events import Event, FinishReason, ThinkingEnd
from middleware.formats.schema import Format
from middleware.formats.syntax import Syntax
from middleware.formats.table import MarkerTable, Reading, StateName
from middleware.output.gate import Cause
from middleware.output.journal import own_calls
from middleware.output.output import Output
from middleware.split.readers import StreamTraits
from middleware.split.splitter import Splitter
from middleware.split.token_text import TokenText
from middleware.steps import CallFragment, Evidence, Step
from middleware.types import Json


class Replay:
    """Applies a journal's entries to an output, and gathers the events that the client has already been sent."""

    def __init__(self, entries: list[Json], output: Output, format: Format | None, token_text: TokenText) -> None:
        self._entries = deque(entries)
        self._output = output
        self._format = format
        self._token_text = token_text
        self._events: list[Event] = []
        self._notes_applied = False
        self._syntaxes: dict[int, Syntax | None] = {}  # for each choice, the tool syntax of its streams

    def run(self) -> list[Event]:
        """Returns the events of all the entries. If this raises `NeedsText`, the next call goes on from there."""
        while self._entries:
            entry = self._entries[0]
            if "syntax" in entry:
                self._syntaxes[entry["choice"]] = entry["syntax"] and Syntax.model_validate(entry["syntax"])
            elif "begin" in entry:
                self._begin(entry["choice"], entry["begin"])
            else:
                self._apply(entry)
            self._entries.popleft()
            self._notes_applied = False
        self._output.take_journal()  # the replay has written the same entries again, and the store has them
        return self._events

    def _begin(self, index: int, given: Json) -> None:
        traits, table = self._stream(index, given)
        # The client has what the rules of the journal's writer gave, so those rules stay in force.
        rules = given.get("reading")
        reading = Reading(tools=rules["tools"], legacy=rules["legacy"]) if rules else Reading(legacy=True)
        start = Splitter.new(table, StateName(given["state"]), reading)
        header = table.mark(given["header"])
        start = replace(start, after_marker=given["after_marker"], opener=given["opener"], header=header)
        self._output.begin(index, start, traits)

    def _apply(self, entry: Json) -> None:
        choice = self._output.choices[entry["choice"]]
        if not self._notes_applied:
            self._notes_applied = True
            for cause in entry.get("causes", ()):
                choice.note_cause(Cause(cause))
            if "closing" in entry:
                choice.note_closing(ThinkingEnd(entry["closing"]))
            choice.expect_repeats(entry.get("repeats", 0))
        if "read" in entry:
            choice.read(_step(entry["read"], entry))
        elif given := entry.get("attach"):
            choice.attach(*self._stream(choice.index, given), given["state"] and StateName(given["state"]))
        elif given := entry.get("stop"):
            choice.end_at_stop(_step(given["step"], entry), given["discard"])
        else:
            choice.learn_ids(entry["ids"])
        events = self._output.collect(choice)
        for call, call_id in zip(own_calls(events), entry.get("calls", ()), strict=False):
            call.call_id = call_id
        self._events += events

    def _stream(self, index: int, given: Json) -> tuple[StreamTraits, MarkerTable]:
        traits = StreamTraits(
            Evidence(given["evidence"]),
            self._token_text,
            has_ids=given["has_ids"],
            lagging=given["lagging"],
            unwanted=given["unwanted"],
            printed=set(given["printed"]),
            vocabulary=given["vocabulary"],
        )
        return traits, MarkerTable(self._format, given["atoms"], self._syntaxes.get(index))


def _step(given: Json, entry: Json) -> Step:
    return Step(
        text=given.get("text", ""),
        tokens=given.get("tokens", 0),
        ids=given.get("ids"),
        thinking=given.get("thinking", ""),
        tool_calls=[CallFragment.from_fields(fields) for fields in given.get("tool_calls", ())] or None,
        logprobs=given.get("logprobs"),
        finish=FinishReason(given["finish"]) if "finish" in given else None,
        end_of_turn=given.get("end_of_turn", False),
        stop_token=given.get("stop_token"),
        stop_string=entry.get("stop_string"),
        cut=entry.get("cut", False),
        inserted=entry.get("inserted", False),
        choice_fields=given.get("choice_fields", {}),
        delta_fields=given.get("delta_fields", {}),
    )
