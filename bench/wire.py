"""The little of HTTP/1.1 that the engine and the client need. A library would cost more than a gateway does."""

import re
from collections.abc import Iterator

LAST_CHUNK = b"0\r\n\r\n"
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.I)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding: *chunked", re.I)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


class Message:
    """Collects a request or a response, and does no more than notice its end."""

    __slots__ = ("_length", "_start", "data")

    def __init__(self) -> None:
        self.data = bytearray()
        self._start = 0
        self._length: int | None = None  # None if chunked

    def feed(self, data: bytes) -> bool:
        """Whether it is now complete."""
        self.data += data
        if not self._start:
            if (end := self.data.find(b"\r\n\r\n")) < 0:
                return False
            self._start = end + 4
            if not _CHUNKED.search(self.data, 0, end):
                self._length = int(found[1]) if (found := _LENGTH.search(self.data, 0, end)) else 0
        if self._length is None:
            return self.data.endswith(b"\r\n0\r\n\r\n")  # no body here holds a bare carriage return
        return len(self.data) >= self._start + self._length

    def first_line(self) -> list[str]:
        return self.data[: self.data.find(b"\r\n")].decode().split(" ", 2)

    def parts(self) -> Iterator[tuple[int, bytearray]]:
        """The pieces of the body, each with its offset in the data."""
        at = self._start
        if self._length is not None:
            yield at, self.data[at:]
            return
        while (end := self.data.find(b"\r\n", at)) > 0 and (size := int(self.data[at:end], 16)):
            yield end + 2, self.data[end + 2 : end + 2 + size]
            at = end + size + 4

    def body(self) -> bytes:
        return b"".join(part for _, part in self.parts())
