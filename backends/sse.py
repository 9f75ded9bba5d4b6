"""Server-sent events, from bytes cut anywhere to the data of each event."""

from backends import errors

MAX_EVENT = 64 << 20


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()  # unfinished
        self._data = bytearray()  # not a list, in which short lines would take many times their size

    def feed(self, received: bytes) -> list[bytes]:
        lines = received.split(b"\n")
        rest = lines.pop()
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:].strip()
                self._data += b"\n"
            elif self._data and line in (b"", b"\r"):
                if data := bytes(self._data[:-1]):
                    events.append(data)
                self._data.clear()
        if len(self._data) + len(self._line) > MAX_EVENT:
            raise errors.malformed(f"an event of more than {MAX_EVENT >> 20} MiB")
        return events
