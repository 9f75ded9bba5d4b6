"""Gives the tests OpenAI's and Anthropic's own clients, and checks all that they receive against their own types.

The SDKs build their objects without validating them, so a missing or mistyped field would otherwise pass unnoticed.
"""

import contextlib
import functools
import json
import re
from typing import NamedTuple

import anthropic
import openai
from anthropic.types import beta
from openai.types import responses
from pydantic import TypeAdapter

MODEL = "tiny-think"


class _Types(NamedTuple):
    whole: object
    event: object = None
    listed: object = None  # the type of each member of a page's `data`


# The first pattern that matches the end of a request's path and query decides.
_OPENAI_TYPES = {
    r"/models": _Types(dict, listed=openai.types.Model),
    r"/models/.+": _Types(openai.types.Model),
    r"/input_items.*": _Types(responses.ResponseItemList),
    r"/responses.*": _Types(responses.Response, responses.ResponseStreamEvent),
}
_ANTHROPIC_TYPES = {
    r"/models": _Types(dict, listed=anthropic.types.ModelInfo),
    r"/models/.+": _Types(anthropic.types.ModelInfo),
    r"/messages/count_tokens": _Types(anthropic.types.MessageTokensCount),
    r"/messages": _Types(anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    r"/messages\?beta=true": _Types(beta.BetaMessage, beta.BetaRawMessageStreamEvent),
}
_adapter = functools.cache(TypeAdapter)


@contextlib.asynccontextmanager
async def checked_openai(url):
    async with _checking(openai, _OPENAI_TYPES, openai.types.ErrorObject, error_key="error") as http:
        yield openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0, http_client=http)


@contextlib.asynccontextmanager
async def checked_anthropic(url):
    async with _checking(anthropic, _ANTHROPIC_TYPES, anthropic.types.ErrorResponse) as http:
        yield anthropic.AsyncAnthropic(base_url=url, api_key="k", max_retries=0, http_client=http)


@contextlib.asynccontextmanager
async def _checking(sdk, routes, error_type, error_key=None):
    """Gives an HTTP client, and checks its replies afterwards, since an SDK would report a failure as a lost link."""
    replies = []

    async def keep(reply):
        await reply.aread()
        replies.append(reply)

    async with sdk.DefaultAsyncHttpxClient(event_hooks={"response": [keep]}) as http:
        yield http
    for reply in replies:
        if reply.is_error:
            _validate(error_type, reply.json()[error_key] if error_key else reply.json())
        elif reply.request.method != "DELETE":  # the SDK reads nothing of that reply
            _check(reply, next(types for end, types in routes.items() if re.search(f"{end}$", str(reply.url))))


def _check(reply, types):
    if not reply.headers["Content-Type"].startswith("text/event-stream"):
        _validate(types.whole, reply.json())
        for member in reply.json()["data"] if types.listed else ():
            _validate(types.listed, member)
        return
    events = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]
    assert events
    for event in events:
        if event != {"type": "ping"}:  # Anthropic's SDK skips these, and has no type for them
            _validate(types.event, event)


def _validate(expected, value):
    _adapter(expected).validate_json(json.dumps(value), strict=True)
