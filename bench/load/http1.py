"""Implements the little of HTTP/1.1 that the engine and the client need.

A library would use more CPU than the gateway that is being measured.
"""

import re
from collections.abc import Iterator

LAST_CHUNK = b"0\r\n\r\n"
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.I)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.I)


def chunk(data: bytes) -> bytes:
    """Frames the data as one HTTP chunk."""
    return b"%x\r\n%s\r\n" % (len(data), data)


class Message:
    """Collects the bytes of a request or a response. While they arrive, it only looks for their end."""

    __slots__ = ("_length", "_start", "data")

    def __init__(self) -> None:
        self.data = bytearray()
        self._start = 0  # This is the body's offset, or 0 until the headers have ended.
        self._length: int | None = None  # It stays None for a chunked body.

    def feed(self, data: bytes) -> bool:
        """Adds the bytes of one read, and returns whether the message is complete."""
        self.data += data
        if not self._start:
            if (end := self.data.find(b"\r\n\r\n")) < 0:
                return False
            self._start = end + 4
            if not _CHUNKED.search(self.data, 0, end):
                self._length = int(found[1]) if (found := _LENGTH.search(self.data, 0, end)) else 0
        if self._length is None:
            # No body here holds an unescaped carriage return, so only the last chunk can match.
            return self.data.endswith(b"\r\n0\r\n\r\n")
        return len(self.data) >= self._start + self._length

    def first_line(self) -> list[str]:
        """Returns the three fields of the request line or the status line."""
        return self.data[: self.data.find(b"\r\n")].decode().split(" ", 2)

    def parts(self) -> Iterator[tuple[int, bytearray]]:
        """Yields the pieces of the body, each with its offset in `data`."""
        at = self._start
        if self._length is not None:
            yield at, self.data[at:]
            return
        while (end := self.data.find(b"\r\n", at)) > 0 and (size := int(self.data[at:end], 16)):
            yield end + 2, self.data[end + 2 : end + 2 + size]
            at = end + size + 4

    def body(self) -> bytes:
        return b"".join(part for _, part in self.parts())
