"""The fault run's client. It speaks every API, and follows a resumable stream from one replica to the next."""

import asyncio
import io
import itertools
import json
import time

import aiohttp
import orjson

from examples.resume import RECONNECT
from tests.support.apis import APIS
from tests.support.harness import read_reply

SILENCE = 4  # seconds after which a resumable stream's connection counts as dead; the proxies' heartbeat is 1
_DONE = "data: [DONE]"


class Visit:
    """Sends one request to the first of `replicas`, and keeps all that comes back."""

    def __init__(self, session, replicas, ask):
        self.ask, self.home = ask, replicas[0]
        self.frames, self.times = [], []  # each SSE event without its id, and when it came
        self.stream_id = None
        self._session, self._replicas, self._api = session, replicas, APIS[ask.api]
        self._response, self._last_id = None, "0"
        self.task = asyncio.create_task(self._run())

    def cut(self):
        """Drops the connection, and returns whether there was one."""
        transport = self._response and self._response.connection and self._response.connection.transport
        if transport:
            transport.abort()
        return bool(transport)

    def so_far(self):
        """Returns what has come, read as a reply that ends here."""
        return self._result("unfinished")

    async def replay(self, replica):
        """Returns the SSE events that a replica has stored for the stream, or else what went wrong."""
        url = f"{replica.url}/v1/streams/{self.stream_id}"
        try:
            async with self._session.get(url, headers=self.ask.headers, timeout=aiohttp.ClientTimeout(20)) as response:
                return [frame async for _, frame in _events(response)] if response.ok else await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            return repr(error)

    async def _run(self):
        """Returns the reply, checked against its API's contract. Only a resumable stream is tried again."""
        for replica in itertools.cycle(self._replicas):
            try:
                async with self._request(replica.url) as self._response:
                    if self.ask.delivery == "whole" and self._response.status == 200:
                        return read_reply(200, {}, await self._response.text(), self.ask.api)
                    if (code := await self._read(self._response)) is None:
                        return self._result()
            except (aiohttp.ClientError, TimeoutError):
                code = "connection_lost"
            resumable = self.ask.delivery == "resumable" and (self.stream_id or not self.frames)
            if not (resumable and code in ("connection_lost", *RECONNECT)):
                return self._result(code)
            await asyncio.sleep(0.2)
        return None

    def _request(self, url):
        headers, resumable = self.ask.headers, self.ask.delivery == "resumable"
        timeout = aiohttp.ClientTimeout(sock_read=SILENCE if resumable and not self.ask.padding else None)
        if self.stream_id:
            headers |= {"Last-Event-ID": self._last_id}
            return self._session.get(f"{url}/v1/streams/{self.stream_id}", headers=headers, timeout=timeout)
        headers |= {"X-Resumable": str(resumable).lower()}
        body = aiohttp.BytesIOPayload(io.BytesIO(orjson.dumps(self.ask.body)), content_type="application/json")
        return self._session.post(url + self._api.PATH, data=body, headers=headers, timeout=timeout)

    async def _read(self, response):
        """Reads to the stream's end and returns None, or else returns the code of what stopped it."""
        if response.status != 200:
            return str((await response.json())["error"].get("code") or response.status)
        self.stream_id = self.stream_id or response.headers.get("X-Stream-Id")
        async for event_id, frame in _events(response):
            if self.stream_id and event_id is None:  # only an error that is not part of the stream has no id
                return json.loads(frame.partition("data: ")[2])["error"]["code"]
            self._last_id = event_id
            self.frames.append(frame)
            self.times.append(time.monotonic())
            if frame.startswith(getattr(self._api, "LAST_LINES", _DONE)):
                return None
        return "connection_lost"

    def _result(self, code=None):
        """Reads the events as one stream. If the client gave up, it ends them with an error that has this code."""
        frames = list(self.frames)
        if code:
            error = {"message": "The client gave up.", "type": "api_error", "param": None, "code": code}
            named = "" if self.ask.api == "chat" else "event: error\n"
            frames.append(f"{named}data: {json.dumps({'type': 'error', 'error': error})}")
            frames += [_DONE] * (self.ask.api != "messages")
        raw = "".join(f"{frame}\n\n" for frame in frames)
        return read_reply(200, {"Content-Type": "text/event-stream"}, raw, self.ask.api)


async def _events(response):
    """Yields the id, if there is one, and the other lines of each whole SSE event."""
    rest = b""
    async for data in response.content.iter_any():
        *whole, rest = (rest + data).split(b"\n\n")
        for frame in map(bytes.decode, whole):
            first, _, others = frame.partition("\n")
            yield (first.removeprefix("id: "), others) if first.startswith("id: ") else (None, frame)
