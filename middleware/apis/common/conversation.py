"""Builds Chat messages from another API's items or blocks.

A conversation that has only grown must give the same messages as before, followed by new ones. The prompt then extends
the last one, and the engine's prefix cache serves it.
"""

from dataclasses import dataclass, field, replace

from middleware.types import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass(slots=True)
class _Message:
    """Holds a message that is not the assistant's."""

    role: str
    parts: list[Json]
    call_id: str | None = None

    def as_messages(self) -> list[Json]:
        """Returns the message with its texts joined, so that a list of one text and a string give the same prompt."""
        parts = [part for part in self.parts if part["type"] != "text" or part["text"]]
        only_text = all(part["type"] == "text" for part in parts)
        message = {"role": self.role, "content": "\n\n".join(part["text"] for part in parts) if only_text else parts}
        return [message if self.call_id is None else {**message, "tool_call_id": self.call_id}]


@dataclass(slots=True)
class _Turn:
    """Holds all that the assistant wrote at one time, and the results of its calls."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[_Message] = field(default_factory=list)
    notes: list[Json] = field(default_factory=list)  # these follow the last result
    places: dict[str | None, int] = field(default_factory=dict)  # the position of each call, by its id

    def as_messages(self) -> list[Json]:
        message: Json = {"role": "assistant", "content": "".join(self.texts)}
        if thinking := "".join(self.thoughts):
            message["reasoning_content"] = thinking
        if self.calls:
            message["tool_calls"] = self.calls
        # The order of the results is all that most templates have to match them to their calls by.
        results = sorted(self.results, key=lambda result: self.places[result.call_id])
        if self.notes:
            results[-1] = replace(results[-1], parts=results[-1].parts + self.notes)
        return [message, *(each for result in results for each in result.as_messages())]


class Conversation:
    """Takes the pieces of a conversation in order. Neighbours with one role become one message."""

    def __init__(self) -> None:
        self._entries: list[_Message | _Turn] = []
        self._turn = _Turn()  # the latest one

    def instruct(self, role: str, parts: list[Json]) -> None:
        """Adds a system or developer message. Those at the start become the one system message."""
        first = self._entries[0] if len(self._entries) == 1 else None
        if not self._entries or (isinstance(first, _Message) and first.role == "system"):
            role = "system"
        if any(part["type"] != "text" or part["text"] for part in parts):
            self._append(role, parts)

    def ask(self, parts: list[Json]) -> None:
        self._append("user", parts)

    def think(self, thinking: str) -> None:
        self._open_turn().thoughts.append(thinking)

    def say(self, text: str) -> None:
        self._open_turn().texts.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        turn = self._open_turn()
        turn.places[call_id] = len(turn.calls)
        turn.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def answer_call(self, call_id: str, parts: list[Json]) -> None:
        """Adds a call's result. It goes straight after its call, even if other messages came between them."""
        result = _Message("tool", parts, call_id)
        (self._turn.results if call_id in self._turn.places else self._entries).append(result)

    def add_note(self, parts: list[Json]) -> None:
        """Adds text that an agent wrote itself to the results before it.

        As a user message it would end the assistant's turn, and most templates would then drop the turn's thinking.
        """
        if self._entries and self._entries[-1] is self._turn and self._turn.results:
            self._turn.notes += parts
        else:
            self.ask(parts)

    def as_fields(self, *, may_prefill: bool) -> Json:
        """Returns the fields of a Chat request. With `may_prefill`, the model goes on from a last assistant's text.

        A last turn that has only thinking is left out. Agents send one when they try again after a broken stream.
        """
        entries, last = self._entries, self._turn
        unanswered = bool(entries) and entries[-1] is last and not last.calls
        if unanswered and not any(last.texts):
            entries, unanswered = entries[:-1], False
        messages = [message for entry in entries for message in entry.as_messages()]
        if unanswered and may_prefill:
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        return {"messages": messages}

    def _append(self, role: str, parts: list[Json]) -> None:
        last = self._entries[-1] if self._entries else None
        if isinstance(last, _Message) and last.role == role:
            last.parts += parts
        else:
            self._entries.append(_Message(role, list(parts)))

    def _open_turn(self) -> _Turn:
        if not self._entries or self._entries[-1] is not self._turn or self._turn.results:
            self._turn = _Turn()
            self._entries.append(self._turn)
        return self._turn
