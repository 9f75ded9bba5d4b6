"""Writes a packed request body to an engine's socket."""

from aiohttp.abc import AbstractStreamWriter
from aiohttp.payload import Payload

from middleware.packed import Packed


class PackedPayload(Payload):
    """Sends a body block by block as the engine takes it, so that no request holds a copy of the whole."""

    _value: Packed
    _autoclose = True

    def __init__(self, body: Packed) -> None:
        super().__init__(body, content_type="application/json")
        self._size = body.size

    async def write(self, writer: AbstractStreamWriter) -> None:
        for block in self._value.blocks():
            await writer.write(block)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value.pieces).decode(encoding, errors)
