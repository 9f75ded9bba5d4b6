"""Joins the pieces of one choice's parts."""

from middleware.events import Part, PartDelta, PartKind, PartStart
from middleware.types import Json


class Transcript:
    """Holds each part of a choice with all its text, in the order in which the model wrote them."""

    def __init__(self) -> None:
        self._texts: dict[Part, bytearray] = {}

    def add(self, event: PartStart | PartDelta) -> None:
        text = self._texts.setdefault(event.part, bytearray())
        if isinstance(event, PartDelta):
            text += event.text.encode()

    def parts(self, kind: PartKind) -> list[tuple[Part, str]]:
        return [(part, text.decode()) for part, text in self._texts.items() if part.kind is kind]

    def message(self) -> Json:
        """Returns the answer and the calls as the assistant's message that a later request would hold."""
        calls = [
            {"id": call.call_id, "function": {"name": call.tool, "arguments": arguments}}
            for call, arguments in self.parts(PartKind.TOOL_CALL)
        ]
        return {"content": "".join(text for _, text in self.parts(PartKind.TEXT)), "tool_calls": calls}
