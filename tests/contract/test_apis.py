"""A second API needs only an entry in `APIS`. The toy API here shares no field, event or error shape with Chat."""

import json
import re

import pytest

from middleware.apis import APIS
from middleware.apis.base import GAP, NOTHING_TO_SEND, Api, Stencil
from middleware.errors import invalid
from middleware.events import ChoiceEnd, Ended, Failed, PartDelta, PartEnd, PartStart
from middleware.request.controls import Controls
from middleware.request.model import Request, View
from tests.faults import KEY
from tests.support.harness import CHAT, SUM, SUM_ANSWER, SUM_THOUGHT, connected, proxy_before, scripted, user
from tests.support.lanes import watch
from tests.support.replicas import RESUMABLE, after, refusal, replica, shared, stream_keys
from tests.support.scripted import Engine

ROUTE = "/v1/toy"
# Each case is a request's fields, with the thinking that it gets and the count of that thinking.
CASES = {"plain": ({}, SUM_THOUGHT, 25), "cut": ({"effort": 4}, "Start at", 4)}


def decode(given, _options):
    if not isinstance(given.get("ask"), str):
        raise invalid("ask", "must be a string")
    body = {"messages": [user(given["ask"])], "temperature": 0}
    return Request(body, View(usage=True), given.get("live", False), 1, Controls(budget=given.get("effort")))


def frame(name, data):
    return f"event: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def error_body(error):
    return {"problem": error.code}


def stream_error(error):
    return frame("failed", error_body(error))


class ToyEncoder:
    """Streams each part between two events, and ends with a summary of them all, which is also the whole reply.

    The summary is right only if the encoder has absorbed what the fast lane, or another proxy, has sent.
    """

    def __init__(self, request, request_id):
        self._live = request.stream
        self._summary = {"id": request_id, "parts": []}

    def encode(self, events):
        data = b"".join([self._take(event) for event in events])
        if self._live:
            return data
        return json.dumps(self._summary).encode() if events and isinstance(events[-1], Ended) else b""

    def absorb(self, events):
        self.encode(events)

    def stencil(self, sample):
        if not self._live:
            return NOTHING_TO_SEND
        (part,) = (event.part for event in sample if isinstance(event, PartDelta))
        return Stencil(*frame("more", [part.number, GAP]).split(GAP.encode()))

    def heartbeat(self, choice):
        return frame("ping", None)

    def checkpoint(self):
        return {"id": self._summary["id"]}

    def restore(self, checkpoint):
        self._summary.update(checkpoint)

    def _take(self, event):
        match event:
            case PartStart(part):
                self._summary["parts"].append([part.kind.value, ""])
                return frame("open", [part.number, part.kind.value])
            case PartDelta(part, text):
                self._summary["parts"][part.number][1] += text
                return frame("more", [part.number, text])
            case PartEnd(part):
                return frame("close", [part.number, None])
            case ChoiceEnd(reason=reason):
                self._summary["why"] = reason.value
            case Ended(usage):
                self._summary["pondered"] = usage.reasoning_tokens
                return frame("summary", self._summary)
            case Failed(error):
                return stream_error(error)
        return b""


@pytest.fixture(autouse=True)
def toy_api(monkeypatch):
    monkeypatch.setitem(APIS, "toy", Api("toy", ROUTE, decode, ToyEncoder, error_body, stream_error))


def events_of(raw):
    events = re.findall(r"(?:id: \d+\n)?event: (\w+)\ndata: (.*)\n\n", raw)
    assert len(events) == raw.count("\n\n"), raw
    return [(name, json.loads(data)) for name, data in events]


def summary_of(raw):
    """Returns a stream's summary, having checked it against the parts, each of which must open and close once."""
    *events, (last, summary) = (event for event in events_of(raw) if event[0] != "ping")
    parts, is_open = [], False
    for name, (number, value) in events:
        if name == "open":
            parts.append([value, ""])
        elif name == "more":
            parts[-1][1] += value
        assert (number, is_open) == (len(parts) - 1, name != "open")
        is_open = name != "close"
    assert (last, is_open, summary["parts"]) == ("summary", False, parts)
    return summary


def expected(thinking, tokens):
    return {"id": "one", "parts": [["thinking", thinking], ["text", SUM_ANSWER]], "why": "stop", "pondered": tokens}


def ask(client, headers=(), **fields):
    return client.post(ROUTE, {"ask": SUM, **fields}, {"X-Request-Id": "one", **dict(headers)})


async def test_it_is_served_streamed_and_whole_beside_chat(dialect, subtests):
    async with scripted(dialect) as client:
        for name, (fields, thinking, tokens) in CASES.items():
            with subtests.test(name), watch() as seen:
                assert summary_of(await (await ask(client, live=True, **fields)).text()) == expected(thinking, tokens)
                assert seen.carried
                assert await (await ask(client, **fields)).json() == expected(thinking, tokens)
        assert (await client.both()).split == (SUM_THOUGHT, SUM_ANSWER)


async def test_its_errors_have_its_own_shape():
    async with scripted(settings={"api_key": ["key"]}) as client:
        refusals = [await ask(client), await ask(client, KEY, ask=None)]
        assert [(each.status, await each.json()) for each in refusals] == [
            (401, {"problem": "invalid_api_key"}),
            (400, {"problem": "invalid_value"}),
        ]
        await ask(client, KEY)
        client.engine.fail_after = 8, "error"
        raw = await (await ask(client, KEY, live=True)).text()
        assert events_of(raw)[-1] == ("failed", {"problem": "engine_error"})
        assert await refusal(client.post(CHAT, {})) == (401, "invalid_api_key")


@pytest.mark.parametrize(("case", "until_text"), [("plain", "Start"), ("cut", "The")])
async def test_its_stream_is_taken_over(redis, case, until_text, log):
    fields, thinking, tokens = CASES[case]
    async with Engine("vllm") as engine, proxy_before(engine, **shared(redis)) as heir:
        async with replica(engine, redis) as (url, leaving), connected(url) as owner:
            await owner.chat()
            # With a cut, the first leg must get past the budget, and it is the second that hangs.
            engine.intercept = hang_a_leg(engine, later=case == "cut")
            response = await ask(owner, RESUMABLE, live=True, **fields)
            seen = (await response.content.readuntil(until_text.encode())).decode()
            leaving.set()
            seen, _, goodbye = (seen + await response.text()).rpartition("event: failed")
        assert json.loads(goodbye.removeprefix("\ndata: ")) == {"problem": "shutting_down"}
        engine.intercept = engine.fail_after = None
        last = re.findall(r"^id: (\d+)", seen, re.M)[-1]
        rest = await heir.get(f"/v1/streams/{response.headers['X-Stream-Id']}", after(last))
        assert summary_of(seen + await rest.text()) == expected(thinking, tokens)
    assert [line["route"] for line in log if line.get("taken_over")] == [ROUTE]


def hang_a_leg(engine, *, later):
    """Returns an interceptor that hangs the first leg, or else a later one, after four tokens."""

    async def intercept(request, body):
        if request.path == CHAT:
            engine.fail_after = (4, "hang") if ("kv_transfer_params" in body) == later else None

    return intercept


async def test_its_stream_is_kept_where_a_proxy_without_it_does_not_look(redis, monkeypatch):
    async with scripted(settings=shared(redis)) as client:
        response = await ask(client, RESUMABLE, live=True)
        raw, name = await response.text(), response.headers["X-Stream-Id"]
        # The release that had only Chat looks for no name but 32 hex digits.
        assert re.fullmatch("toy_[0-9a-f]{32}", name)
        (key,) = stream_keys(redis)
        assert key.decode().endswith(f":stream:{name}")
        assert json.loads(redis.client.hget(key, "request"))["api"] == "toy"

        with monkeypatch.context() as patch:
            patch.delitem(APIS, "toy")
            for method in ("GET", "DELETE"):
                for given in (name, name.removeprefix("toy_")):
                    request = client.session.request(method, f"{client.url}/v1/streams/{given}", headers=KEY)
                    assert await refusal(request) == (404, "stream_not_found")
        assert await (await client.get(f"/v1/streams/{name}", KEY)).text() == raw
