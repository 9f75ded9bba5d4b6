"""Prints the engine's stream beside the proxy's, then leaves the proxy running."""

import json

import aiohttp
import click

from middleware.types import Json
from proxy.cli.demo.engine import MODEL, QUESTION, create_engine
from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.telemetry import logs

_REQUEST = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]}
_WIDTH = 38


async def show(port: int) -> None:
    """Runs the demo, with the proxy on `port`, until a signal stops it."""
    logs.configure("warning", "auto")
    async with server.listening(create_engine(), "127.0.0.1", 0) as engine:
        app = create_app(sources.load({"backend": engine}, {}))
        async with server.listening(app, "127.0.0.1", port) as proxy:
            click.echo(f"A mock engine answers every question with one recorded reply, to: {QUESTION}\n")
            _compare(await _stream(engine), await _stream(proxy))
            click.echo(f"\nThe proxy is running at {proxy}/v1 (Ctrl-C stops it). Try:\n")
            click.echo(
                f"curl {proxy}/v1/chat/completions -H 'Content-Type: application/json' -d '{json.dumps(_REQUEST)}'\n"
            )
            logs.configure("info", "auto")
            await server.stop_signal().wait()


async def _stream(url: str) -> list[Json]:
    """Returns the chunks of one streamed reply. It asks for token ids, so that the two streams can be lined up."""
    body = {**_REQUEST, "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{url}/v1/chat/completions", json=body) as response,
    ):
        return [json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]


def _compare(raw: list[Json], split: list[Json]) -> None:
    """Prints a row for each token, with the engine's delta and the proxy's, and then a row for the usage."""
    click.secho(f"{'id':>6}  {'the engine sends':{_WIDTH}}the proxy sends", bold=True)
    ours = [choice for chunk in split for choice in chunk["choices"] if choice.get("token_ids")]
    # Each of the proxy's chunks goes beside the last token that it carries.
    beside = [choice if n == 1 else None for choice in ours for n in range(len(choice["token_ids"]), 0, -1)]
    theirs = (choice for chunk in raw for choice in chunk["choices"] if choice.get("token_ids"))
    for choice, own in zip(theirs, beside, strict=True):
        colour = "cyan" if own and "reasoning_content" in own["delta"] else "green"
        click.echo(f"{choice['token_ids'][0]:>6}  {_delta(choice):{_WIDTH}}{click.style(_delta(own), fg=colour)}")
    usage = split[-1]["usage"]
    total = f"completion_tokens: {usage['completion_tokens']}"
    thinking = usage["completion_tokens_details"]["reasoning_tokens"]
    click.echo(f"{'usage':>6}  {total:{_WIDTH}}{total}, reasoning_tokens: {thinking}")


def _delta(choice: Json | None) -> str:
    """Returns a choice's delta as the text of one cell."""
    return ", ".join(f"{name}: {json.dumps(text)}" for name, text in choice["delta"].items()) if choice else ""
