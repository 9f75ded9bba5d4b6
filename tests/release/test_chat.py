"""Today's code answers a chat with the same bytes, headers and log line as the release did."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import pytest_asyncio

from tests.release.chat_cases import CASES, OTHER_FLAGS, engines
from tests.release.versions import request_line, side_by_side
from tests.support.harness import CHAT, chat_body

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

CORRECTED = Path(__file__).with_name("corrected.txt")
ADDED_TO_LOG = {"effort", "budget", "max_tokens", "thinking_end", "stopped"}  # a further field breaks no reader
RUNS = [(name, dialect, mode) for name, case in CASES.items() for dialect in case.dialects for mode in case.modes]


@dataclass
class Reply:
    """What a proxy did with one request, without the parts that differ from one run to the next."""

    status: int
    headers: dict
    body: str
    log: dict


class Proxies:
    """The release and today's code in front of the same engines. Processes start when a case first needs them."""

    def __init__(self, stack, release, engines):
        self._stack, self._release, self._engines, self._pairs = stack, release, engines, {}

    async def ask(self, name, dialect, mode):
        """Returns the release's reply to a case, and today's."""
        case = CASES[name]
        model = f"{case.kind}-{dialect}"
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if mode == "stream" else {}
        body = chat_body(case.question, **{"model": model, **streaming, **case.fields})
        replies = []
        for client in await self._pair(case.flags):
            if model not in client.probed:  # the probe must not meet a case's steps or failures
                assert (await client.chat(model=model, max_tokens=1)).status == 200
                client.probed.add(model)
            with contextlib.ExitStack() as patches:
                for engine in (each for each in self._engines if each.name == model):
                    patches.enter_context(mock.patch.dict(vars(engine), case.engine))
                replies.append(await _send(client, body, case))
        return replies

    async def _pair(self, other_flags):
        if other_flags not in self._pairs:
            flags = ["--health-interval", "3600", "--heartbeat", "3600", *(OTHER_FLAGS if other_flags else [])]
            flags += [f"--backend={engine.url}" for engine in self._engines]
            self._pairs[other_flags] = await side_by_side(self._stack, self._release, *flags)
            for client in self._pairs[other_flags]:
                client.probed = set()
        return self._pairs[other_flags]


async def _send(client, body, case):
    async with client.post(CHAT, body, case.headers) as response:
        text = (raw := await response.read()).decode()
    if case.cuts and body.get("stream"):
        # The proxy holds steps back before a cut, and which chunk then carries these fields of vLLM's varies.
        text = re.sub(',"(prompt_text|kv_transfer_params)":null', "", text)
    line = await request_line(client, response.headers["X-Request-Id"])
    varying = ("timestamp", "request_id")
    log = {key: "some" if key in varying or key.endswith("_ms") else value for key, value in line.items()}
    log = {key: value for key, value in log.items() if key not in ADDED_TO_LOG}
    headers = {name: masked(value) for name, value in response.headers.items() if name != "Date"}
    if body["model"].endswith("sglang") and not body.get("stream"):
        # The release had SGLang stream such a reply. One that comes whole has ids, and the engine's `metadata`.
        text = re.sub(r'"metadata":{"weight_version":.*?}]},', "", text)
        headers["Content-Length"] = str(int(headers["Content-Length"]) == len(raw))
        log["evidence"] = "ids" if log.get("evidence") == "counts" else log.get("evidence")
    return Reply(response.status, headers, masked(text), log)


def masked(text):
    """Replaces times and random ids. An id keeps its prefix and its length, and equal ids stay equal."""
    numbers = {}

    def mask(found):
        return f"<{len(found[0])} digits #{numbers.setdefault(found[0], len(numbers) + 1)}>"

    return re.sub(r"[0-9a-f]{16,}", mask, re.sub(r'"created":\d{10}\b', '"created":0', text))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def proxies(release):
    async with contextlib.AsyncExitStack() as stack:
        running = [await stack.enter_async_context(engine) for engine in engines()]
        yield Proxies(stack, release, running)


@pytest.mark.parametrize(("name", "dialect", "mode"), [run for run in RUNS if not CASES[run[0]].corrected])
async def test_a_reply_is_as_the_release_gave_it(proxies, name, dialect, mode):
    old, new = await proxies.ask(name, dialect, mode)
    assert old.status == CASES[name].status and CASES[name].shows in old.body, old.body
    assert new.body.split("\n") == old.body.split("\n")
    assert (new.status, new.headers, new.log) == (old.status, old.headers, old.log)


@pytest.mark.parametrize(("name", "dialect", "mode"), [run for run in RUNS if CASES[run[0]].corrected])
async def test_a_corrected_reply_is_as_written_down(proxies, name, dialect, mode):
    old, new = await proxies.ask(name, dialect, mode)
    written = dict(part.split("\n", 1) for part in CORRECTED.read_text().split("== ")[1:])
    assert f"{new.body}\n".split("\n") == written[f"{name} / {dialect} / {mode}"].split("\n")
    assert new.body != old.body, "the case needs no correction"
    assert (new.status, new.headers.keys(), new.log.keys()) == (old.status, old.headers.keys(), old.log.keys())
