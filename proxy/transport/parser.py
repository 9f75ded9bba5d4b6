"""Parses a connection's requests with aiohttp's parser, and accepts the repeated headers that the engines accept."""

from collections.abc import Callable
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import BadHttpMessage, HttpProcessingError
from aiohttp.http_parser import SINGLETON_HEADERS, HttpRequestParserPy, RawRequestMessage

MAX_HEAD = 64 << 10  # the bytes of a request's line and headers
MAX_HEADERS = 256
# Two servers could disagree on where a request with two of the others ends, or whom it is for.
_REPEATABLE = {name.encode() for name in SINGLETON_HEADERS - {"content-length", "host", "transfer-encoding"}}
_NOTHING = (), False, b""


class HeadTooLarge(BadHttpMessage):
    """A request's line and headers are over the limit."""


class TolerantParser(HttpRequestParserPy):
    """Keeps the first of a repeated header. It is slow, so it reads one request and has the connection closed."""

    def parse_message(self, lines: list[bytes]) -> RawRequestMessage:
        kept, seen = [], set[bytes]()
        for line in lines:
            if (name := line.partition(b":")[0].lower()) not in seen:
                kept.append(line)
            if name in _REPEATABLE:
                seen.add(name)
        return super().parse_message(kept)._replace(should_close=True)


class Parser:
    """Stands in for a connection's parser. It keeps the head of the request that is arriving, to read it again."""

    def __init__(self, parser: Any, new_tolerant: Callable[[], TolerantParser], has_queue: Callable[[], bool]) -> None:
        self.head = b""
        self.failed = False  # whatever comes after an error is discarded
        self._parser = parser
        self._new_tolerant = new_tolerant
        self._has_queue = has_queue
        self._body: StreamReader | None = None  # the body of the last request, until all of it has arrived

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> Any:
        if self.failed:
            return _NOTHING
        if self._body is None and not self._has_queue():
            self.head += data
        try:
            result = self._parse(data)
            if len(self.head) > MAX_HEAD and not result[0]:
                raise HeadTooLarge("")
        except HttpProcessingError:
            self.failed = True
            if self._body and not self._body.is_eof():  # aiohttp would leave its reader waiting for the rest
                self._body.set_exception(web.RequestPayloadError())
            raise
        if messages := result[0]:
            self.head, self._body = b"", messages[-1][1]
        if self._body and self._body.is_eof():
            self._body = None
        return result

    def _parse(self, data: bytes) -> Any:
        try:
            return self._parser.feed_data(data)
        except BadHttpMessage as error:
            if not (self.head and error.message.startswith("Duplicate '")) or isinstance(self._parser, TolerantParser):
                raise
        self._parser = self._new_tolerant()
        return self._parser.feed_data(self.head)
