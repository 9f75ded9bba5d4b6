"""Sends the demo's requests through the proxy and prints their replies. It then leaves the proxy running."""

import json

import aiohttp
import click

from backends.client import CHAT
from middleware.types import Json
from proxy.cli.demo.engine import NAME, create_engine
from proxy.cli.demo.model import SUM, TAG, TOOL, WEATHER
from proxy.config import sources
from proxy.http import server
from proxy.http.app import create_app
from proxy.telemetry import logs

_BUDGET = 10
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "parameters": _CITY}}]


async def show(port: int) -> None:
    """Runs the demo, with the proxy on `port`, until a signal stops it."""
    logs.configure("warning", "auto")
    async with server.listening(create_engine(), "127.0.0.1", 0) as engine:
        app = create_app(sources.load({"backend": engine}, {}))
        async with server.listening(app, "127.0.0.1", port) as proxy:
            click.echo("The real proxy is running in front of a mock engine, which has a few fixed replies.")
            await _split(engine, proxy)
            await _budget(proxy)
            await _tool_call(engine, proxy)
            await _other_apis(proxy)
            click.echo(f"\nThe proxy is at {proxy} and the mock engine at {engine}. The model's name is {NAME}.")
            click.echo("Ctrl-C stops both. Try this in another terminal, and the proxy's log will appear here:\n")
            click.echo(f"curl {proxy}{CHAT} -H 'Content-Type: application/json' -d '{json.dumps(_asking(SUM))}'\n")
            logs.configure("info", "auto")
            await server.stop_signal().wait()


async def _split(engine: str, proxy: str) -> None:
    _heading("1. The proxy separates the thinking from the answer, even if the model quotes its own closing tag.", TAG)
    _row("The engine alone", "content", await _raw_text(engine, _asking(TAG)))
    _chat_rows(await _post(proxy + CHAT, _asking(TAG)))


async def _budget(proxy: str) -> None:
    _heading("2. A budget ends the thinking early, and the model still answers.", SUM)
    _chat_rows(await _post(proxy + CHAT, _asking(SUM)), "With no budget")
    _chat_rows(await _post(proxy + CHAT, _asking(SUM, thinking_budget=_BUDGET)), f"thinking_budget: {_BUDGET}")


async def _tool_call(engine: str, proxy: str) -> None:
    _heading("3. The proxy parses tool calls, so the engine needs no tool parser.", WEATHER)
    _row("The engine alone", "content", await _raw_text(engine, _asking(WEATHER, tools=_TOOLS, tool_choice="none")))
    _chat_rows(await _post(proxy + CHAT, _asking(WEATHER, tools=_TOOLS)))


async def _other_apis(proxy: str) -> None:
    _heading("4. Those were Chat Completions requests. The Responses API and the Messages API work too.", SUM)
    response = await _post(proxy + "/v1/responses", {"model": NAME, "input": SUM})
    thinking, answer = response["output"]
    _row("POST /v1/responses", "reasoning item", thinking["summary"][0]["text"])
    _row("", "message item", answer["content"][0]["text"])
    _row("", "reasoning_tokens", response["usage"]["output_tokens_details"]["reasoning_tokens"])

    message = await _post(proxy + "/v1/messages", _asking(SUM, max_tokens=100))
    thinking, answer = message["content"]
    _row("POST /v1/messages", "thinking block", thinking["thinking"])
    _row("", "text block", answer["text"])
    _row("", "thinking_tokens", message["usage"]["output_tokens_details"]["thinking_tokens"])


def _asking(question: str, **fields: object) -> Json:
    return {"model": NAME, "messages": [{"role": "user", "content": question}], **fields}


async def _post(url: str, body: Json) -> Json:
    async with aiohttp.request("POST", url, json=body, raise_for_status=True) as response:
        reply: Json = await response.json()
        return reply


async def _raw_text(engine: str, body: Json) -> str:
    """Returns the text that the engine streams for a request that does not go through the proxy."""
    async with aiohttp.request("POST", engine + CHAT, json={**body, "stream": True}) as response:
        chunks = [json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]
    return "".join(choice["delta"]["content"] for chunk in chunks for choice in chunk["choices"])


def _heading(claim: str, question: str) -> None:
    click.secho(f"\n{claim}", bold=True)
    _row("The question", "", question)


def _chat_rows(reply: Json, source: str = "Through the proxy") -> None:
    """Prints the thinking of a Chat Completions reply, its answer or tool calls, and its count."""
    message = reply["choices"][0]["message"]
    _row(source, "reasoning_content", message["reasoning_content"])
    if calls := message.get("tool_calls"):
        _row("", "tool_calls", [call["function"] for call in calls])
    else:
        _row("", "content", message["content"])
    _row("", "reasoning_tokens", reply["usage"]["completion_tokens_details"]["reasoning_tokens"])


def _row(source: str, field: str, value: object) -> None:
    click.echo(f"   {source:21}{click.style(f'{field:19}', fg='cyan')}{json.dumps(value)}")
