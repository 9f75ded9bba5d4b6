"""Speaks the Responses API to proxies in this process, with the routes of stored responses."""

import asyncio
import contextlib

from tests.faults import KEY
from tests.support.harness import SUM, connected, proxy_before, read_reply
from tests.support.replicas import replica

RESPONSES = "/v1/responses"
WEATHER_TOOL = {"type": "function", "name": "get_weather"}


class Responses:
    """Makes, reads and deletes responses as one caller. Its requests are in the API's own shape."""

    def __init__(self, client, headers=KEY):
        self.client, self.engine, self.headers = client, client.engine, headers

    def with_headers(self, headers):
        return Responses(self.client, headers)

    async def create(self, given=SUM, **fields):
        async with self.client.post(RESPONSES, {"model": "tiny-think", "input": given, **fields}, self.headers) as http:
            return await read(http)

    async def new_id(self, given=SUM, **fields):
        result = await self.create(given, **fields)
        assert result.status == 200, result.raw
        return result.final["id"]

    async def prompt_for(self, given, **fields):
        """Returns the prompt that the engine gets for a request."""
        await self.new_id(given, max_output_tokens=1, **fields)
        return self.engine.generations[-1].prompt

    def request(self, method, path):
        return self.client.session.request(method, f"{self.client.url}{RESPONSES}/{path}", headers=self.headers)

    async def ask(self, method, path):
        """Returns the body of a reply that succeeds, and otherwise the status and the error's code."""
        async with self.request(method, path) as http:
            body = await http.json()
            return body if http.status == 200 else (http.status, body["error"]["code"])

    async def get(self, path):
        return await self.ask("GET", path)

    async def ended(self, response_id):
        """Polls a response until it has ended, and returns it."""
        async with asyncio.timeout(10):
            while (await self.get(response_id))["status"] in ("queued", "in_progress"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        async with self.request("GET", response_id) as http:
            return await http.json()


async def read(http):
    return read_reply(http.status, http.headers, await http.text(), "responses")


def answer_in(response):
    return response["output"][-1]["content"][0]["text"]


@contextlib.asynccontextmanager
async def responses_before(engine, **settings):
    """A proxy that remembers no thinking, so that any in a prompt has come by the API's own means."""
    async with proxy_before(engine, remember=False, **settings) as client:
        yield Responses(client)


@contextlib.asynccontextmanager
async def responses_replica(engine, redis, **settings):
    """The same on Redis. Setting its `leaving` makes it give up its streams."""
    async with replica(engine, redis, remember=False, **settings) as (url, leaving), connected(url, engine) as client:
        api = Responses(client)
        api.leaving = leaving
        yield api
