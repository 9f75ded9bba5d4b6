"""A real proxy on a socket, and a client that checks the contract on every reply that it reads."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

from proxy.cli.check import examine
from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from tests.support.apis import APIS
from tests.support.apis.result import Result
from tests.support.scripted import Engine

CHAT = "/v1/chat/completions"
COMMAND = str(Path(sys.executable).with_name("thinkproxy"))
DIALECTS = ["vllm", "sglang"]

SUM = "What is 2 + 3?"
JSON_SUM = "Reply in JSON: what is 2 + 3?"
CHINESE = "Say hello in Chinese."
SPELLED = "Which tag ends your thinking?"
WEATHER = "What is the weather in Paris?"
FOREVER = "Think forever."
SUM_THOUGHT, SUM_ANSWER = "Start at 2 and count: 3, 4, 5. So the sum is 5.", "The answer is 5."

OPENED = {"chat_template_kwargs": {"open_think": True}}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": CITY}}]
ANSWER = {
    "type": "object",
    "properties": {"answer": {"type": "integer"}},
    "required": ["answer"],
    "additionalProperties": False,
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": ANSWER}}
# For a tokenizer whose thinking markers are special tokens.
SPECIAL = {
    "added": ("<tool_call>", "</tool_call>"),
    "special": ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def chat_body(question=SUM, **fields):
    return {"model": "tiny-think", "messages": [user(question)], "temperature": 0, **fields}


def read_reply(status, headers, raw, api=None):
    """Checks a reply against the contract of an API, which by default is the one that the test is about."""
    result, reader = Result(status, headers, raw), APIS[api or Client.api]
    if headers.get("Content-Type", "").startswith("text/event-stream"):
        reader.read_stream(result)
        return result
    result.events = [body := json.loads(raw)]
    if status == 200:
        assert body.get("error") is None
        reader.read_whole(result, body)
    else:
        result.error = reader.read_error(body)
        assert result.error
    return result


class Client:
    """Takes requests in Chat's shape, and sends them in the API that `api` names: chat, responses or messages."""

    api = "chat"

    def __init__(self, url, session, engine=None):
        self.url, self.session, self.engine = url, session, engine

    def post(self, path, body, headers=None):
        return self.session.post(self.url + path, json=body, headers=headers)

    def get(self, path, headers=None):
        return self.session.get(self.url + path, headers=headers)

    @property
    def path(self):
        return APIS[self.api].PATH

    def body(self, question=SUM, *, stream=False, **fields):
        """Returns the request that `chat` would send."""
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        return APIS[self.api].write({**streaming, **chat_body(question, **fields)})

    async def send(self, body, headers=None):
        """Sends a request that is in the API's own shape already."""
        async with self.post(self.path, body, headers) as response:
            return read_reply(response.status, response.headers, await response.text(), self.api)

    async def chat(self, question=SUM, *, headers=None, **fields):
        return await self.send(self.body(question, **fields), headers)

    async def both(self, question=SUM, **fields):
        """Asks for a stream and for a whole reply, which must agree."""
        streamed = await self.chat(question, stream=True, **fields)
        whole = await self.chat(question, **fields)
        assert (streamed.error, whole.error) == (None, None)
        assert streamed.choices == whole.choices
        assert _counts(streamed) == _counts(whole)
        return streamed


def heartbeats(events):
    """Returns how many of a stream's events are heartbeats."""
    return sum(map(APIS[Client.api].is_heartbeat, events))


def _counts(result):
    return result.usage["prompt_tokens"], result.usage["completion_tokens"], result.reasoning_tokens


@contextlib.asynccontextmanager
async def connected(url, engine=None):
    timeout = aiohttp.ClientTimeout(total=120)
    async with aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Client(url, session, engine)


@contextlib.asynccontextmanager
async def proxy_before(*engines, **settings):
    """A proxy in this process. The engines are running already."""
    app = create_app(
        sources.load({"backend": [engine.url for engine in engines], "health_interval": 3600, **settings}, {})
    )
    async with server.listening(app, "127.0.0.1", 0) as url, connected(url, engines[0]) as client:
        yield client


@contextlib.asynccontextmanager
async def scripted(dialect="vllm", model=None, *, settings=None, **options):
    """A proxy before a new scripted engine, which is `client.engine`."""
    async with Engine(dialect, model, **options) as engine, proxy_before(engine, **(settings or {})) as client:
        yield client


@contextlib.asynccontextmanager
async def proxy_process(*flags, env=None):
    """`thinkproxy serve` as an operator runs it. The client has its `process`, and its log as `lines`."""
    process = await asyncio.create_subprocess_exec(
        COMMAND, "serve", "--port", "0", *flags, stderr=asyncio.subprocess.PIPE, env=env
    )
    lines = []

    async def collect():
        async for line in process.stderr:
            lines.append(json.loads(line))

    collector = asyncio.create_task(collect())
    try:
        await until(lambda: collector.done() or any(line["event"] == "listening" for line in lines), 30)
        url = next(line["url"] for line in lines if line["event"] == "listening")
        async with connected(url) as client:
            client.process, client.lines = process, lines
            yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await collector


async def checked(engine, path=None, **settings):
    """The report of `thinkproxy check`."""
    return await examine(sources.load({"backend": engine.url, **settings}, {}, path))


async def until(condition, seconds=10):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def answering(engine, *parts):
    """Makes the engine answer chats with these events, or raw bytes."""

    async def intercept(request, _):
        if request.path != CHAT:
            return None
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await response.write(
                part if isinstance(part, bytes) else f"data: {json.dumps(part, separators=(',', ':'))}\n\n".encode()
            )
        return response

    engine.intercept = intercept


def sent(engine, path=CHAT):
    """The body of the last request that the engine got on a route."""
    return [request for request in engine.requests if request.path == path][-1].body


def thinking_ids(ids, opener=3, closer=4, end_of_turn=2, opened=False):
    """The tokens inside the thinking, worked out apart from the proxy."""
    if ids[:1] == [opener]:
        ids = ids[1:]
    elif not opened:
        return []
    return ids[: ids.index(closer)] if closer in ids else ids[: -1 if ids[-1:] == [end_of_turn] else None]
