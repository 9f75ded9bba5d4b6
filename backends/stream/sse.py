"""Parses a stream of server-sent events (SSE)."""

from backends import errors

MAX_EVENT = 64 << 20
EVENT_END = b"\n\n"  # as both engines write it
LAST_DATA = b"[DONE]"  # an engine's stream ends with an SSE event that has only this


def first_event_end(data: bytes) -> int:
    """Returns where the first SSE event in some bytes ends, or 0 if it does not."""
    # A search for one byte is many times quicker than one for two, which matters for a line with a prompt's ids.
    end = data.find(EVENT_END, start) if (start := data.find(b"\n")) >= 0 else -1
    return end + len(EVENT_END) if end >= 0 else 0


class SseReader:
    """Extracts the data of each SSE event from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._line = bytearray()  # the line whose end has not arrived yet
        self._data = bytearray()  # the current SSE event's data; in a list, short lines would take far more memory

    def feed(self, received: bytes) -> list[bytes]:
        """Takes the next bytes, and returns the data of the SSE events that they complete.

        It copies as little as it can. One SSE event can hold megabytes of ids, and other streams wait while it is
        copied.
        """
        is_one_line = received.find(b"\n") == len(received) - 2 and not (self._line or self._data)
        if is_one_line and received.startswith(b"data: {") and received.endswith(b"}\n\n"):  # this is the usual read
            return [received[6:-2]]
        lines: list[bytes | bytearray] = [*received.split(b"\n")] if b"\n" in received else [received]
        rest = lines.pop()
        if lines and self._line:
            self._line += lines[0]
            lines[0], self._line = self._line, bytearray()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                if self._data:
                    self._data += b"\n"
                self._data += memoryview(line)[6 if line[5:6] == b" " else 5 : -1 if line.endswith(b"\r") else None]
            elif self._data and line in (b"", b"\r"):
                if data := bytes(self._data).strip():
                    events.append(data)
                self._data.clear()
        if len(self._data) + len(self._line) > MAX_EVENT:
            raise errors.Malformed(f"an event of more than {MAX_EVENT >> 20} MiB")
        return events
