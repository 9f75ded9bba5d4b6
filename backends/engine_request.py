"""Defines one request to an engine, together with all that is needed to read its reply."""

from dataclasses import dataclass
from typing import Self

from backends.stream.chunks import ChunkReader
from middleware.formats.table import MarkerTable, StateName
from middleware.packed import Packed, Packer
from middleware.split.readers import StreamTraits
from middleware.types import Json


@dataclass(slots=True)
class EngineRequest:
    """Holds what one leg sends, and how its reply is to be read."""

    path: str
    body: Json
    chunks: ChunkReader
    traits: StreamTraits
    table: MarkerTable
    may_echo: bool = False  # the prompt must be checked before any text is believed
    prompt_length: int | None = None  # this is set if the prompt is given as ids
    forced_state: StateName | None = None  # the splitter starts the leg here, whatever came before
    could_stream: bool = False  # it is not streamed only to spare the engine, and its reply lacks the prompt's ids
    abortable: bool = False  # it is not streamed, and has an id of the proxy's by which it can be aborted

    @property
    def streamed(self) -> bool:
        return bool(self.body["stream"])

    @property
    def is_coarse(self) -> bool:
        """Whether the proxy has asked for many tokens at a time, and could have asked for single ones."""
        return self.could_stream or self.traits.coarse

    @property
    def has_plain_chunks(self) -> bool:
        """Whether the stream's chunks will all be for one choice."""
        return self.streamed and self.body.get("n") in (None, 1)

    @property
    def has_messages(self) -> bool:
        """Whether the engine could make its prompt from messages, instead of the ids that it was given."""
        return "messages" in self.body

    def forget_ids(self) -> None:
        """Empties the body's arrays and objects, which hold any ids. It cannot be sent again after this."""
        self.body = {name: None if isinstance(v, list | dict | Packed) else v for name, v in self.body.items()}

    def packed(self, packer: Packer | None) -> Self:
        """Packs each large field, so that the legs of one request share it. Returns this same request."""
        if packer:
            self.body = packer.pack_large(self.body)
        return self
