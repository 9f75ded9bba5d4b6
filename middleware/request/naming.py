"""Computes the keys ("names") under which the thinking of an assistant's turn is stored and found again.

Agents change a turn before they send it back, and no single name survives everything that they do. So a turn has
several. They are listed from the most exact to the loosest, and the first that the store knows decides.
"""

import hashlib
import re
import zlib
from typing import Any, NamedTuple

import orjson

from middleware.request.model import text_of
from middleware.types import Json

# This matches the tags in which agents wrap notes of their own, such as <system-reminder> and <environment_details>.
_NOTE_TAG = re.compile(
    r"<(/?)([a-z_-]{0,24}reminder|environment_(?:details|context)|ide_[a-z_]{1,24}|system[_-]notification|info-msg)>"
)
# Both engines end a call's id with at least this many random hexadecimal digits.
_RANDOM_END = re.compile(r"[0-9a-f]{16}")
_PUNCTUATION = re.compile(r"[\W_]+")
_MAX_LINES = 256
_MAX_DEPTH = 64


class Name(NamedTuple):
    """One key under which a turn's thinking is stored.

    If it has `lines`, the key does not depend on the question. The record then holds the checksums of the question's
    lines, and a look-up compares them with its own.
    """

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
        self.first = first  # the conversation's first question, or None if this is the first
        self.asked = asked  # the latest user messages that have no turn of the assistant's between them
        self.own = own  # the last user message so far that has more in it than an agent's notes
        self._exact = ""
        self._without_notes = ""
        self._lines: frozenset[str] | None = None

    @property
    def exact(self) -> str:
        """The digest of the last user message, with nothing left out but the whitespace around it."""
        if not self._exact:
            last = self.asked[-1] if self.asked else {}
            self._exact = _digest([text_of(last).strip(), _media(last)])
        return self._exact

    @property
    def without_notes(self) -> str:
        """The digest of what the user last wrote, with an agent's notes left out."""
        if not self._without_notes:
            self._without_notes = self._digest_without_notes()
        return self._without_notes

    @property
    def lines(self) -> frozenset[str]:
        """The checksums of the question's lines and images. The set is empty if there are too many to store."""
        if self._lines is None:
            self._lines = self._checksums()
        return self._lines

    def _digest_without_notes(self) -> str:
        text = text_of(self.own)
        if self.asked and self.own is self.asked[-1] and not _may_have_notes(text):
            return self.exact  # hashing a long question is a good part of a short request's cost
        return _digest([_without_notes(text), _media(self.own)])

    def _checksums(self) -> frozenset[str]:
        checksums: set[int] = set()
        for message in self.asked:
            lines = _without_notes(text_of(message)).encode().split(b"\n", _MAX_LINES * 4)
            lines += [_digest(part).encode() for part in _media(message)]
            checksums.update(map(zlib.crc32, filter(None, map(bytes.strip, lines))))
        return frozenset(map(str, checksums) if len(checksums) <= _MAX_LINES else ())


class Turn:
    """An assistant's message and the question that it responds to, from which its names are computed."""

    def __init__(self, model: str, question: Question, message: Json) -> None:
        self._model = model
        self._question = question
        self._text = text_of(message).strip()
        calls = message.get("tool_calls") or ()
        self._ids = [call.get("id") for call in calls]
        self._calls = [_name_and_arguments(call) for call in calls]
        self._random_ids = [_random_end(each) for each in self._ids]
        self._has_random_ids = bool(calls) and all(self._random_ids)

    def best_name(self) -> Name:
        """Returns the name to look up first, which finds a turn that the agent has not changed."""
        return self._name_by_ids() if self._has_random_ids else self._exact_name()

    def other_names(self, *, trusted: bool) -> list[Name]:
        """Returns the names to look up if the best name finds nothing.

        The exact name is among them even for a turn with random ids, since earlier releases stored every turn under it.
        A `trusted` caller gets looser names. It has a scope of its own, so a loose match can show it only its own
        thinking.
        """
        return [*([self._exact_name()] if self._has_random_ids else []), *self._loose_names(trusted=trusted)]

    def names_to_store(self, *, trusted: bool) -> set[Name]:
        return {self.best_name(), *self._loose_names(trusted=trusted)}

    def _loose_names(self, *, trusted: bool) -> list[Name]:
        """Returns the names that still match after an agent has added notes or rewritten parts of the turn."""
        question = self._question
        if not self._calls:  # for an answer with no notes, the first of these equals the exact name
            reply: list[Any] = [_without_notes(self._text), []]
            by_question = [question.without_notes, *reply]
        else:
            # Agents drop or replace the text beside a call, and change the punctuation of its id.
            reply = [[_PUNCTUATION.sub("", str(each)).lower() for each in self._ids], self._calls]
            # Some replace the id too. Many conversations have the same call after "continue", so the first question
            # must then match as well. Callers who share a scope must always know the id.
            first = (question.first or question).without_notes
            by_question = [question.without_notes, *([first, self._calls] if trusted else reply)]
        names = [Name(_digest([self._model, *by_question]))]
        if trusted and not self._has_random_ids and question.lines:
            names.append(Name(_digest([self._model, "lines", *reply]), question.lines))
        return names

    def _name_by_ids(self) -> Name:
        """Returns the name made from the tool calls and their random ids.

        Such ids identify a turn whatever has happened to the text around them.
        """
        return Name(_digest([self._model, "ids", self._random_ids, self._calls]))

    def _exact_name(self) -> Name:
        """Returns the name made from the last user message and the turn's text and tool calls.

        It leaves out system prompts and tool results, because agents change them. Stored turns are found by this name,
        so the way in which it is computed must not change.
        """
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
    """Whether a user message holds nothing but an agent's notes."""
    text = text_of(message).lstrip()
    return text.startswith("<") and not (_without_notes(text) or _media(message))


def _may_have_notes(text: str) -> bool:
    return "/" in text and "</" in text  # one character is found much faster than two


def _without_notes(text: str) -> str:
    """Returns the text without the notes whose tags are closed. It takes one pass, however many tags are left open."""
    if not _may_have_notes(text):
        return text.strip()
    kept, start, opening = [], 0, None
    for tag in _NOTE_TAG.finditer(text):
        if not tag[1]:
            opening = opening or tag
        elif opening and opening[2] == tag[2]:
            kept.append(text[start : opening.start()].strip())
            start, opening = tag.end(), None
    return "\n".join(filter(None, [*kept, text[start:].strip()]))


def _media(message: Json) -> list[Json]:
    """Returns the parts of a message's content that are not text, such as images."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and "text" not in part]


def _random_end(call_id: object) -> str | None:
    """Returns the random end of an engine's id, which survives a change of its prefix, punctuation or case."""
    if not isinstance(call_id, str):
        return None
    if _RANDOM_END.fullmatch(call_id[-16:]):  # it is as the engine made it
        return call_id[-16:]
    end = _PUNCTUATION.sub("", call_id).lower()[-16:]
    return end if _RANDOM_END.fullmatch(end) else None


def _name_and_arguments(call: Json) -> list[Any]:
    """Returns a tool call's name and arguments. The arguments are parsed, since clients reformat their JSON."""
    function = given if isinstance(given := call.get("function"), dict) else {}
    arguments = function.get("arguments") or {}
    try:
        arguments = _with_whole_numbers(
            orjson.loads(arguments) if isinstance(arguments, str) else arguments, _MAX_DEPTH
        )
    except (orjson.JSONDecodeError, RecursionError):
        arguments = str(arguments).strip()
    return [function.get("name"), arguments]


def _with_whole_numbers(value: Any, depth: int) -> Any:
    """Returns a JSON value with its whole floats turned into integers, since JavaScript writes 1.0 back as 1."""
    if depth == 0:
        raise RecursionError
    if isinstance(value, dict):
        return {name: _with_whole_numbers(each, depth - 1) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(each, depth - 1) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
