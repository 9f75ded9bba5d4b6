"""Names an assistant's turn, so that it is recognised when an agent sends it back changed.

No single name survives everything that agents do, so a turn has several. They are listed from the most exact to
the loosest, and the first that the store knows decides.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson

from middleware.request.model import text_of
from middleware.types import Json

# The tags in which agents wrap notes of their own, such as <system-reminder> and <environment_details>.
_NOTE_TAG = re.compile(
    r"<(/?)([a-z_-]{0,24}reminder|environment_(?:details|context)|ide_[a-z_]{1,24}|system[_-]notification|info-msg)>"
)
# Both engines end a call's id with at least this many random hexadecimal digits.
_RANDOM_END = re.compile(r"[0-9a-f]{16}")
_PUNCTUATION = re.compile(r"[\W_]+")
_MAX_LINES = 256
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Name:
    """A key in the store. If it has `lines`, the key says nothing of the question, and its record has them."""

    key: str
    lines: frozenset[str] = frozenset()

    def record(self, thought: str) -> str:
        """Returns what to store under this name."""
        return f"{' '.join(sorted(self.lines))}\n{thought}" if self.lines and thought else thought

    def thought_in(self, record: str) -> str | None:
        """Returns the thinking, unless the record's question differs from ours by more than added or removed lines."""
        if not self.lines:
            return record
        head, _, thought = record.partition("\n")
        stored = frozenset(head.split())
        return thought if stored <= self.lines or self.lines <= stored else None


class Question:
    """The user's messages that a turn responds to. Each digest is computed only if it is needed."""

    def __init__(self, asked: list[Json], own: Json, first: "Question | None" = None) -> None:
        self.first = first  # of the conversation, unless this is the first itself
        self.asked = asked  # the latest user messages that have no turn of the assistant's between them
        self.own = own  # the last user message so far that has more in it than an agent's notes

    @cached_property
    def exact(self) -> str:
        """The digest of the last message."""
        last = self.asked[-1] if self.asked else {}
        return _digest([text_of(last).strip(), _media(last)])

    @cached_property
    def without_notes(self) -> str:
        """The digest of what the user last wrote, with an agent's notes left out."""
        return _digest([_without_notes(text_of(self.own)), _media(self.own)])

    @cached_property
    def lines(self) -> frozenset[str]:
        """A short digest of each line and each image. There are none if the question has too many to store."""
        lines = {
            line.strip()
            for message in self.asked
            for line in _without_notes(text_of(message)).split("\n", _MAX_LINES * 4)
        }
        pieces = [*filter(None, lines), *(part for message in self.asked for part in _media(message))]
        return frozenset(_digest(piece)[:8] for piece in pieces) if len(pieces) <= _MAX_LINES else frozenset()


class Turn:
    """An assistant's message, with what it responds to."""

    def __init__(self, model: str, question: Question, message: Json) -> None:
        self._model = model
        self._question = question
        self._text = text_of(message).strip()
        calls = message.get("tool_calls") or ()
        self._ids = [call.get("id") for call in calls]
        self._calls = [_described(call) for call in calls]
        self._random_ids = [_random_end(each) for each in self._ids]
        self._has_own_ids = bool(calls) and all(self._random_ids)

    def best_name(self) -> Name:
        """Returns the name that finds a turn which the agent has left alone."""
        return self._by_ids() if self._has_own_ids else self._exact()

    def other_names(self, *, trusted: bool) -> list[Name]:
        """Returns the names to try next. Earlier releases stored every turn under its exact name.

        A `trusted` caller has a scope of its own, so a loose match can show it only its own thinking.
        """
        return [*([self._exact()] if self._has_own_ids else []), *self._loose_names(trusted=trusted)]

    def names_to_store(self, *, trusted: bool) -> set[Name]:
        return {self.best_name(), *self._loose_names(trusted=trusted)}

    def _loose_names(self, *, trusted: bool) -> list[Name]:
        question = self._question
        if not self._calls:  # for an answer with no notes, the first of these equals the exact name
            said: list[Any] = [_without_notes(self._text), []]
            by_question = [question.without_notes, *said]
        else:
            # Agents drop or replace the text beside a call, and change the punctuation of its id.
            said = [[_PUNCTUATION.sub("", str(each)).lower() for each in self._ids], self._calls]
            # Some replace the id too. Many conversations have the same call after "continue", so the first question
            # must then match as well. Callers who share a scope must always know the id.
            first = (question.first or question).without_notes
            by_question = [question.without_notes, *([first, self._calls] if trusted else said)]
        names = [Name(_digest([self._model, *by_question]))]
        if trusted and not self._has_own_ids and question.lines:
            names.append(Name(_digest([self._model, "lines", *said]), question.lines))
        return names

    def _by_ids(self) -> Name:
        """Random ids identify a turn whatever has happened to the text around them."""
        return Name(_digest([self._model, "ids", self._random_ids, self._calls]))

    def _exact(self) -> Name:
        """Stored turns depend on this staying as it is. Agents change system prompts and results, so it has neither."""
        calls = [[call_id, *call] for call_id, call in zip(self._ids, self._calls, strict=True)]
        return Name(_digest([self._model, self._question.exact, self._text, calls]))


def questions_of(messages: list[Json]) -> list[Question]:
    """Returns the question that stands before each message, and then the one that the reply will respond to."""
    questions, answered, first = [Question([], {})], True, None
    for message in messages:
        question = questions[-1]
        if message["role"] == "user":
            if answered:
                question, answered = Question([], question.own, first), False
                first = first or question
            question.asked.append(message)
            if not _is_only_notes(message):
                question.own = message
        elif message["role"] == "assistant":
            answered = True
        questions.append(question)
    return questions


def _is_only_notes(message: Json) -> bool:
    text = text_of(message).lstrip()
    return text.startswith("<") and not (_without_notes(text) or _media(message))


def _without_notes(text: str) -> str:
    """Removes closed notes, in one pass however many tags are left open."""
    kept, start, opening = [], 0, None
    for tag in _NOTE_TAG.finditer(text):
        if not tag[1]:
            opening = opening or tag
        elif opening and opening[2] == tag[2]:
            kept.append(text[start : opening.start()].strip())
            start, opening = tag.end(), None
    return "\n".join(filter(None, [*kept, text[start:].strip()]))


def _media(message: Json) -> list[Json]:
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and "text" not in part]


def _random_end(call_id: object) -> str | None:
    """Returns the random end of an engine's id, which survives a change of its prefix, punctuation or case."""
    end = _PUNCTUATION.sub("", call_id).lower()[-16:] if isinstance(call_id, str) else ""
    return end if _RANDOM_END.fullmatch(end) else None


def _described(call: Json) -> list[Any]:
    """Returns a call's name and its parsed arguments, since clients lay JSON out anew."""
    function = given if isinstance(given := call.get("function"), dict) else {}
    arguments = function.get("arguments") or {}
    try:
        arguments = _plain(orjson.loads(arguments) if isinstance(arguments, str) else arguments, _MAX_DEPTH)
    except (orjson.JSONDecodeError, RecursionError):
        arguments = str(arguments).strip()
    return [function.get("name"), arguments]


def _plain(value: Any, depth: int) -> Any:
    """Turns whole floats into integers, since JavaScript writes 1.0 back as 1."""
    if depth == 0:
        raise RecursionError
    if isinstance(value, dict):
        return {name: _plain(each, depth - 1) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth - 1) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
