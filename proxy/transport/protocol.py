"""Serves HTTP on one client's connection, where aiohttp's own handling falls short."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import ContentEncodingError, HttpProcessingError, LineTooLong

from middleware.errors import ApiError
from proxy.transport import descriptors
from proxy.transport.parser import MAX_HEAD, MAX_HEADERS, HeadTooLarge, Parser, TolerantParser

_KEEP_ALIVE_SECONDS = 620
_LINGER_SECONDS = 2
_LIMITS: dict[str, Any] = {"max_line_size": MAX_HEAD, "max_field_size": MAX_HEAD, "max_headers": MAX_HEADERS}
_OPTIONS: dict[str, Any] = {**_LIMITS, "access_log": None, "keepalive_timeout": _KEEP_ALIVE_SECONDS}

# Returns the reply to a request that never reached the application, from its method, its path and what went wrong.
Refuse = Callable[[str, str, Exception], web.Response]


class Protocol(web.RequestHandler):
    """Gives errors the shape of the API, and closes a connection whenever it should not be kept."""

    def __init__(self, server: web.Server, refuse: Refuse) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **_OPTIONS)
        self._refuse = refuse
        self._give_back: Callable[[], None] | None = None
        self._parser: Any = Parser(self._parser, self._new_tolerant_parser, lambda: bool(self._messages))

    @property
    def on_reserve(self) -> bool:
        """Whether the connection has a descriptor that is only lent for a quick reply."""
        return self._give_back is not None

    def use_reserve(self, give_back: Callable[[], None]) -> None:
        """Makes the connection close after one reply, and then call `give_back`."""
        self._give_back = give_back

    def idle_seconds(self) -> float:
        """Returns how long the connection has been waiting for a request."""
        if self._waiter is None or self._waiter.done():
            return 0
        return self._loop.time() - (self._next_keepalive_close_time - _KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self._give_back:
            self._loop.call_soon(self._give_back)  # the socket is closed only after this method

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if request.writer.output_size:
            return super().handle_error(request, status, exc, message)
        method, path = request.method, request.path
        if isinstance(exc, HttpProcessingError):
            method, _, path = self._parser.head[:256].decode("latin-1").partition(" ") if self._parser else ("", "", "")
            exc = _explain(exc)
        response = self._refuse(method, path, exc if isinstance(exc, Exception) else TimeoutError())
        response.force_close()
        return response

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if isinstance(resp, web.HTTPExpectationFailed):
            error = ApiError(417, "invalid_http", "The only `Expect` header that is known is `100-continue`.")
            resp = self._refuse(request.method, request.path, error)
        # HTTP/1.0 can end a stream only by closing the connection, which aiohttp omits if the client asked to keep it.
        is_unframed = resp.prepared and request.version < HttpVersion11 and resp.content_length is None
        if is_unframed or self.on_reserve or (resp.status >= 500 and descriptors.are_scarce()):
            resp.force_close()
        result = await super().finish_response(request, resp, start_time)
        if self._parser and self._parser.failed and not resp.keep_alive:
            await self._linger()
        return result

    async def _linger(self) -> None:
        """Gives the client time to finish sending. Closing with its bytes unread could destroy the reply."""
        if self.transport:
            with contextlib.suppress(OSError, RuntimeError):
                self.transport.write_eof()
            await asyncio.sleep(_LINGER_SECONDS)  # this is cancelled when the client closes

    def _new_tolerant_parser(self) -> TolerantParser:
        return TolerantParser(
            self, self._loop, self._read_bufsize, payload_exception=web.RequestPayloadError, **_LIMITS
        )


def _explain(error: HttpProcessingError) -> ApiError:
    """Returns what a client is told of a request that cannot be parsed."""
    if isinstance(error, ContentEncodingError):
        message = "The body's `Content-Encoding` is not supported. Use gzip, deflate or none."
        return ApiError(415, "unsupported_encoding", message)
    if isinstance(error, HeadTooLarge | LineTooLong):
        return ApiError(400, "headers_too_large", f"The request's line and headers are over {MAX_HEAD >> 10} KiB.")
    problem = error.message.partition("\n")[0][:200].rstrip(":. ").encode(errors="replace").decode()
    return ApiError(400, "invalid_http", f"The request is not valid HTTP/1.1: {problem}.")
