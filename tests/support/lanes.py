"""Shows what the fast lane of a proxy in this process has carried, and shuts it so that both paths can be compared.

It touches none of the classes on a token's path, so it works on a compiled build too.
"""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field

import orjson
import pytest
from aiohttp import web

from backends.engine_request import EngineRequest
from proxy.lifecycle.exchange import Exchange
from proxy.lifecycle.leg import Leg
from tests.support.scripted.server import GENERATING

_MADE_UP = re.compile(
    r'(_tp|"msg_)[0-9a-f]{32}|call_[0-9a-f]{24}|"(created|completed)_at":\d+|"(signature|encrypted_content)":"[^"]*"'
)


def comparable(text):
    """Returns text without the ids, times and seals that the proxy makes up for each reply."""
    return _MADE_UP.sub("", text)


class Repeater:
    """Makes an engine generate each distinct stream once, and send the same events whenever it is asked again.

    It is a scripted engine's `intercept`. With an `origin`, that engine only stands in front of another.
    """

    def __init__(self, client, origin=None):
        self.paced = True  # each event has a write of its own
        self.streams = {}
        self._session, self._url, self._forwards_all = client.session, (origin or client.engine).url, bool(origin)

    async def __call__(self, request, body):
        if "X-Original" in request.headers:
            return None
        if request.path not in GENERATING or not body.get("stream"):
            return await self._ask(request, body) if self._forwards_all else None
        key = orjson.dumps({**body, "rid": None}, option=orjson.OPT_SORT_KEYS)
        if key not in self.streams:
            if (original := await self._ask(request, body)).status != 200:
                return original
            self.streams[key] = original.body
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for data in re.findall(b".+\n\n", self.streams[key]) if self.paced else [self.streams[key]]:
                await response.write(data)
                await asyncio.sleep(0)
        return response

    async def _ask(self, request, body):
        url, headers = self._url + request.path, {"X-Original": "true"}
        async with self._session.request(request.method, url, json=body, headers=headers) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)


@dataclass
class Seen:
    """What the proxy did for the requests of one `watch`."""

    carried: int = 0  # the chunks that took the lane
    journal: list = field(default_factory=list)
    # After each leg, this gets each choice's counts and ids, and all from which its thinking is stored.
    choices: list = field(default_factory=list)

    @property
    def state(self):
        return comparable(orjson.dumps([self.journal, self.choices], option=orjson.OPT_INDENT_2).decode())


@contextlib.contextmanager
def watch(*, lane=True):
    """Yields a `Seen`, which is complete once the client has the end of its reply."""
    seen, run, take_progress = Seen(), Leg.run, Exchange.take_progress

    async def watched_run(leg, *arguments):
        try:
            await run(leg, *arguments)
        finally:
            seen.carried += leg._pipeline.carried
            for choice in leg._pipeline.choices:
                transcript = leg._output.transcripts.get(choice.index)
                kept = choice.thought.decode(), transcript and transcript.message(), ascii(choice.reader.text())
                seen.choices.append([choice.tokens, choice.thinking_tokens, list(choice.ids), *kept])

    def watched_progress(exchange):
        progress = take_progress(exchange)
        seen.journal += progress.entries
        return progress

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Leg, "run", watched_run)
        patch.setattr(Exchange, "take_progress", watched_progress)
        if not lane:
            patch.setattr(EngineRequest, "has_plain_chunks", False)
        yield seen


async def on_both_paths(client, *arguments, **fields):
    """Sends a request with the lane and without it, and checks that nothing differs. The engine must repeat itself.

    Returns the reply, and how many of its chunks the lane carried.
    """
    with watch() as fast:
        reply = await client.chat(*arguments, **fields)
    with watch(lane=False) as general:
        expected = await client.chat(*arguments, **fields)
    assert (reply.error, general.carried) == (None, 0)
    assert comparable(reply.raw).splitlines() == comparable(expected.raw).splitlines()
    assert fast.state.splitlines() == general.state.splitlines()
    return reply, fast.carried
