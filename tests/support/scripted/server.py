"""The HTTP server: records requests, paces generations and breaks them on demand."""

import asyncio
import json
import time
from dataclasses import dataclass

import orjson
from aiohttp import web

from .model import Model, Refusal
from .sglang import Sglang
from .vllm import Vllm

GENERATING = ("/v1/chat/completions", "/v1/completions")


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: object  # the parsed JSON, or None


class Cut(Exception):
    """The connection is to be closed with no goodbye."""


def _dumps(value):
    if isinstance(value, str):
        return value.encode(errors="replace")
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer of more than 64 bits
        return _dumps(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _reply(value, status=200):
    return web.Response(body=_dumps(value), status=status, content_type="application/json" if value else None)


@dataclass(eq=False)
class Engine:
    """A server on a loopback port. Every setting may be changed while it runs."""

    dialect: str  # "vllm" or "sglang"
    model: Model = None
    name: str = "tiny-think"
    reasoning_parser: object = False  # True for <think>; on vLLM, also "harmony"
    trims_thinking: bool = False  # on vLLM, the <think> parser drops the whitespace at the end of the thinking
    tool_parser: bool = False
    excludes_tools: bool = False  # vLLM's --exclude-tools-when-tool-choice-none
    reasoning_field: str = None  # the parser's output field, if not the dialect's own
    step: object = 1  # tokens per chunk: an int, a list that repeats, or an iterator
    delay: float = 0  # seconds before each step
    api_key: str = None
    ids: bool = True  # False ignores the flags that ask for ids
    counts: bool = True  # False ignores continuous_usage_stats
    ids_on_chat: bool = True  # False ignores prompt ids on the chat route
    intervals: bool = True  # False ignores a request's stream_interval
    context: int = None  # 131,072 tokens unless given
    keepalive: float = None  # seconds of silence before an SSE comment
    idle_timeout: float = 5  # seconds before an idle connection is closed; read at start
    host: str = "127.0.0.1"
    port: int = 0
    intercept: object = None  # async (request, body) -> a response, or None to go on as usual
    fail_after: tuple = None  # (tokens, "error" | "cut" | "hang"); clearing it ends a hang

    def __post_init__(self):
        self.model = self.model or Model()
        self.requests, self.generations = [], []
        self._runner = None

    @property
    def url(self):
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    async def start(self):
        """Serve; after `stop`, on the same port again."""
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, keepalive_timeout=self.idle_timeout
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        """Die as a killed process does, dropping every connection."""
        if runner := self._runner:
            self._runner = None
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    __aenter__ = start

    async def __aexit__(self, *_):
        await self.stop()

    async def _handle(self, request):
        dialect = {"vllm": Vllm, "sglang": Sglang}[self.dialect]
        try:
            body = json.loads(await request.read())
        except ValueError:
            body = None
        self.requests.append(Request(request.method, request.path, request.headers.copy(), body))
        if self.intercept and (response := await self.intercept(request, body)) is not None:
            return response
        authorized = not self.api_key or request.headers.get("Authorization") == f"Bearer {self.api_key}"
        if dialect.needs_key(request.path) and not authorized:
            return _reply({"error": "Unauthorized"}, 401)
        try:
            if request.method == "POST" and not isinstance(body, dict):
                raise Refusal("1 validation error: JSON decode error", param="body.1", kind="Bad Request")
            try:
                exchange = dialect(self, body or {}, chat=request.path != "/v1/completions")
                if request.method != "POST" or request.path not in GENERATING:
                    found = exchange.route(request.method, request.path)
                    return _reply({"detail": "Not Found"}, 404) if found is None else _reply(found)
                exchange.begin(request.headers)
            except (AttributeError, KeyError, TypeError) as error:  # a field of the wrong type
                raise Refusal(f"1 validation error: {error!r}", kind="Bad Request") from error
            return await self._generate(request, exchange)
        except Refusal as refusal:
            return _reply(dialect.error(refusal), refusal.status)

    async def _generate(self, request, exchange):
        self.generations += exchange.generations
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        try:
            if exchange.stream:
                await self._stream(request, response, exchange)
                return response
            async for _ in self._steps(exchange):
                pass
            return _reply(exchange.whole())
        except Cut:
            request.transport.close()
            return response
        except (asyncio.CancelledError, ConnectionError) as error:
            for generation in exchange.generations:
                generation.aborted |= not generation.done
            if isinstance(error, ConnectionError):
                return response
            raise
        finally:
            for generation in exchange.generations:
                generation.done = True

    async def _stream(self, request, response, exchange):
        async def send(events):
            for event in events:
                await response.prepare(request)
                await response.write(b"data: " + _dumps(event) + b"\n\n")

        if not exchange.headers_wait:
            await response.prepare(request)
        try:
            async for generation in self._steps(exchange, response):
                if step := generation.step():
                    await send(exchange.chunks(generation, step))
            await send(exchange.closing())
        except Refusal as refusal:
            await send(exchange.error_events(refusal))
        await send(["[DONE]"])

    async def _steps(self, exchange, response=None):
        """Advance the choices in turn, and yield each one that has moved."""
        if exchange.bad_schema:
            raise Refusal("Grammar error: Invalid type: no-such-type")
        while live := [generation for generation in exchange.generations if not generation.done]:
            await self._pause(live, response)
            for generation in live:
                left, how = self._failure(generation)
                if how == "error":
                    raise Refusal("The engine has failed.", 500, kind="InternalServerError")
                if how == "cut":
                    raise Cut
                if how == "hang":
                    continue
                if not generation.finish:
                    generation.advance(left)
                yield generation
                generation.done = bool(generation.finish)

    def _failure(self, generation):
        """How many more tokens may come, and the failure that is due now."""
        if not self.fail_after or generation.finish:
            return None, None
        left = self.fail_after[0] - len(generation.tokens)
        return (left, None) if left > 0 else (0, self.fail_after[1])

    async def _pause(self, live, response):
        began = spoke = time.monotonic()
        await asyncio.sleep(0)
        while True:
            left = began + self.delay - time.monotonic()
            hung = all(self._failure(generation)[1] == "hang" for generation in live)
            if (left <= 0 and not hung) or any(generation.finish for generation in live):
                return
            await asyncio.sleep(0.005 if hung else min(left, 0.005))
            quiet = self.keepalive and time.monotonic() - spoke >= self.keepalive
            if quiet and response is not None and response.prepared:
                await response.write(b": keep-alive\n\n")
                spoke = time.monotonic()
