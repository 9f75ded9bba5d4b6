"""Decides which of a finished reply's thoughts are stored, and under which names."""

from collections import defaultdict
from dataclasses import dataclass

from middleware.output.output import Output
from middleware.request.model import Request
from middleware.request.naming import Name, Turn, questions_of
from middleware.request.turns import CALLS, Position


@dataclass(frozen=True, slots=True)
class NextTurn:
    """Describes the turn that a reply will become, when its client sends it back."""

    model: str
    request: Request
    positions: frozenset[Position]  # where the template would render its thinking
    trusted: bool  # the caller has a key, so the turn may have names that need less of the question

    def records_for(self, output: Output) -> tuple[dict[str, str], list[str]]:
        """Returns the records to store by their keys, and the keys of the turns that had no thinking.

        An empty record marks choices that gave the same answer for different reasons.
        """
        records, thoughtless = {}, []
        for name, thoughts in self._thoughts_by_name(output).items():
            if thoughts == {""}:
                thoughtless.append(name.key)
            else:
                records[name.key] = name.record(thoughts.pop()) if len(thoughts) == 1 else ""
        return records, thoughtless

    def _thoughts_by_name(self, output: Output) -> dict[Name, set[str]]:
        seen: defaultdict[Name, set[str]] = defaultdict(set)
        question = questions_of(self.request.messages)[-1]
        for index, transcript in sorted(output.transcripts.items()):
            choice, message = output.choices[index], transcript.message()
            positions = self.positions & CALLS if message["tool_calls"] else self.positions - CALLS
            if choice.finish and positions and (message["tool_calls"] or message["content"]):
                thought = choice.thought.decode()
                for name in Turn(self.model, question, message).names_to_store(trusted=self.trusted):
                    seen[name].add(thought if thought.strip() else "")
        return seen
