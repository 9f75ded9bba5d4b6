"""Defines what an API must supply. The lifecycle knows an API only through these types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from middleware.apis.seal import NO_SEAL, Seal
from middleware.errors import ApiError
from middleware.events import Event
from middleware.request.model import ReasoningField, Request
from middleware.request.preset import Preset
from middleware.types import Json

GAP = "\ue000"  # stands for the text in the sample from which a stencil is made
ID_GAP = -(1 << 62)  # stands for the ids there
LOGPROB_GAP: Json = {"\ue001": None}  # and this for the logprobs


@dataclass(frozen=True, slots=True)
class Options:
    """Holds all that an API needs to decode a request, apart from its body."""

    default_field: ReasoningField = "reasoning_content"
    asked_field: ReasoningField | None = None  # the client named this one in a header
    exact_text: bool = False
    always_usage: bool = False
    reply_id: str = ""  # 32 random hex digits, which also name the reply in the store
    seal: Seal = NO_SEAL
    may_store: bool = False  # the reply can be stored, if the request wants that
    raw_thinking: bool = False  # a Responses client that asks for no summary gets the thinking as `content`
    history: Sequence[Json] = ()  # the items of the stored response from which the request goes on
    restore: bool = True  # a header can say that no remembered thinking is to be put back
    preset: Preset | None = None  # the request names an alias


class Stencil:
    """Holds the fixed bytes that surround a part's next text, so that the fast lane can send text with no encoder."""

    def __init__(self, head: bytes, tail: bytes) -> None:
        self._head = head
        self._tail = tail
        self._between = tail + head

    def fill(self, texts: list[bytes]) -> bytes:
        """Returns the client's bytes for some texts, each of which is already escaped for a JSON string."""
        return self._head + self._between.join(texts) + self._tail if self._head else b""

    def fill_one(self, text: bytes) -> bytes:
        """Returns what `fill` would for a single text."""
        return self._head + text + self._tail if self._head else b""

    def fill_with_tokens(self, text: bytes, logprobs: bytes, ids: bytes) -> bytes:
        """Returns the client's bytes for a step whose text may be empty, with whatever the sample had of the rest.

        The logprobs are a JSON array, and the ids are the inside of one. This kind of stencil shows neither.
        """
        return self.fill_one(text) if text else b""


NOTHING_TO_SEND = Stencil(b"", b"")


class Encoder(Protocol):
    """Turns the events of one reply into the bytes of one API."""

    def encode(self, events: Sequence[Event]) -> bytes:
        """Returns what the client is to get now, as whole SSE events.

        For a reply that is not streamed, that is nothing until `Ended`, and then the whole body.
        """

    def absorb(self, events: Sequence[Event]) -> None:
        """Takes note of events that the fast lane, or another proxy, has already dealt with."""

    def stencil(self, sample: Sequence[Event]) -> Stencil | None:
        """Returns a stencil for steps like `sample`, whose one text is `GAP`. Without one, the fast lane stays shut.

        If the steps have ids or logprobs for the client, the sample has `ID_GAP` or `LOGPROB_GAP`.
        """

    def heartbeat(self, choice: int) -> bytes:
        """Returns bytes that keep a quiet stream open and change nothing. `choice` has not ended yet."""

    def checkpoint(self) -> Json:
        """Returns the state that another proxy could not work out from the events alone."""

    def restore(self, checkpoint: Json) -> None: ...


@dataclass(frozen=True, slots=True)
class Api:
    """Bundles all that is particular to one API."""

    name: str  # resumable streams store it, so it must not change
    route: str
    decode: Callable[[Json, Options], Request]  # raises a 400 for a bad body, which it does not change
    encoder: Callable[[Request, str], Encoder]  # takes the request and its id
    error_body: Callable[[ApiError], Json]  # for an error that has an HTTP status of its own
    stream_error: Callable[[ApiError], bytes]  # ends a stream whose encoder is not at hand
    seals_thinking: bool = False  # `Options.seal` must have keys
    # This takes the headers and the body, and gives each value by which some client may have named its conversation.
    conversation_ids: Callable[[Mapping[str, str], Json], Sequence[object]] = lambda _headers, _body: ()
    # This names a field that asks for something that only the engine's own route for this API can do.
    engine_only: Callable[[Json], str | None] = lambda _body: None
    statuses: Mapping[int, int] = field(default_factory=dict)  # replaces those that its clients would misread
