"""The README's comparison with each engine alone is true."""

import aiohttp
import orjson
import pytest

from tests.engines import rig
from tests.engines.puppet.scripts import Script, text_of
from tests.manual.pages import Page
from tests.support.harness import CHAT, SUM, chat_body, proxy_before

# A busy vLLM joins tokens, which changes its count, so the engines are given time between them.
STEP_SECONDS = 0.01
ANSWER = Script().answer


async def ask(url, script, **fields):
    """Returns a stream's thinking by the field that it came in, its answer, and its count of thinking tokens."""
    body = chat_body(f"{SUM} {script}", stream=True, stream_options={"include_usage": True}, **fields)
    async with aiohttp.request("POST", url + CHAT, json=body, raise_for_status=True) as response:
        chunks = [orjson.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    (field,) = {name for delta in deltas for name in ("reasoning", "reasoning_content") if delta.get(name)}
    answer = "".join(delta.get("content") or "" for delta in deltas).strip()
    return field, answer, chunks[-1]["usage"]["completion_tokens_details"]["reasoning_tokens"]


def outcome(answer):
    if answer.endswith(ANSWER) and "only text" in answer:
        return "Thinking leaks into the answer"
    return {ANSWER: "The right answer", "": "An empty answer"}[answer]


async def column(url, engine):
    """Returns the cells that the README should have for the server at this URL."""
    field, _, count = await ask(url, "script:long")
    replies = [
        await ask(url, "script:spelled"),
        await ask(url, engine.script(thought="One. So the end."), stop=["So the"]),
        await ask(url, "script:long", max_tokens=100, answer_reserve=20),
    ]
    return [str(count), *(outcome(answer) for _, answer, _ in replies), f"`{field}`"]


def true_count(engine):
    """Returns how many tokens the model itself wrote between its markers."""
    pieces = [text_of([piece]) for piece in engine.transcripts("script:long")[0].pieces]
    return pieces.index("</think>") - pieces.index("<think>") - 1


@pytest.mark.parametrize(("name", "at"), [("vllm", 1), ("sglang", 2)])
async def test_the_comparison(name, at):
    rows = Page("README.md").rows("Why not the engine's own parser\\?")
    with rig.serve_puppet(name, "qwen3", reasoning_parser=True, step_seconds=STEP_SECONDS) as engine:
        async with proxy_before(engine) as client:
            alone, proxied = await column(engine.url, engine), await column(client.url, engine)
        count = true_count(engine)
    assert f" {count} tokens" in rows[0][0] and proxied[0] == str(count)
    assert (proxied, alone[1:]) == ([row[3] for row in rows], [row[at] for row in rows[1:]])
    assert int(alone[0]) == pytest.approx(int(rows[0][at]), rel=0.1) and alone[0] != proxied[0]
