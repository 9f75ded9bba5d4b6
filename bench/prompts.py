"""Holds hundreds of long prompts open in one proxy process under a cap on its memory: `python -m bench.prompts`."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Iterator

import click
import orjson
import uvloop

from bench import process
from bench.gateways.commands import THINKPROXY, Engine
from bench.gateways.start import Target, paced_engine
from bench.load.client import Recording, chat, connect, control, get
from bench.load.plan import Plan
from bench.process import GATEWAY_CORE, ROOT, Failed, free_port, running

_MIB = 2**20
_PROMPT_BYTES = 2_000_000
_AT_ONCE = 25  # this many bodies arrive together


@contextlib.contextmanager
def capped(engine: Engine, cap: int) -> Iterator[Target]:
    """Runs the proxy with its default settings. The kernel refuses it any memory for data beyond `cap` bytes."""
    port = free_port()
    serve = [sys.executable, "-P", ROOT / "bench/gateways/checkout.py", ROOT, "serve", "--backend", engine.url]
    with running(["prlimit", f"--data={cap}", *serve, "--port", port], port, GATEWAY_CORE) as proxy:
        yield Target(THINKPROXY, port, proxy, engine)


def long_plan() -> Plan:
    """Returns a plan whose reply waits early in its thinking, and whose prompt has about `_PROMPT_BYTES` of JSON."""
    sample = Plan(0, prompt=100_000)
    return Plan(64, hold=16, prompt=sample.prompt * _PROMPT_BYTES // len(orjson.dumps(sample.content())))


async def hold_open(target: Target, prompts: int) -> None:
    """Opens that many prompts, and then more until one is refused. Checks every reply, and prints the memory."""
    assert target.process
    plan, proxy = long_plan(), target.process
    request, replies = chat(plan.body()), list[asyncio.Future[Recording]]()
    target.verify(await target.ask(Plan(32)))
    at_rest = proxy.rss()

    async with contextlib.AsyncExitStack() as stack:

        async def send(count: int) -> None:
            for _ in range(count):
                replies.append((await stack.enter_async_context(connect(target.port))).send(request, plan))
            held = -1
            while held < sum(not each.done() for each in replies):
                await asyncio.sleep(0.01)
                held = await control(target.engine.port, "held")

        async def report() -> None:
            await asyncio.sleep(0.5)
            held, rss = sum(not each.done() for each in replies), proxy.rss()
            counted = re.findall(rb"\nthinkproxy_memory_\w+ (\S+)", await get(target.port, "/metrics"))
            click.echo(
                f"{held} open: RSS {rss / _MIB:.0f} MiB, or {(rss - at_rest) / held / len(request):.2f} times each "
                f"request; counted {float(counted[0]) / _MIB:.0f} of {float(counted[1]) / _MIB:.0f} MiB"
            )

        while len(replies) < prompts:
            await send(min(_AT_ONCE, prompts - len(replies)))
        if any(each.done() for each in replies):
            raise Failed(f"fewer than {prompts} prompts fit")
        await report()
        while not (refused := [each for each in replies if each.done()]):
            await send(_AT_ONCE)
        await report()
        if not all(b'"memory_full"' in each.result().response.body() for each in refused):
            raise Failed("a request past the budget did not get `memory_full`")
        target.verify(await target.ask(Plan(32)))
        await control(target.engine.port, "release")
        for reply in set(replies).difference(refused):
            target.verify(await reply)
    click.echo(f"{len(refused)} were refused, a short request was served, and every other reply was right")


@click.command()
@click.option("--prompts", default=500, type=click.IntRange(1, 5000), show_default=True)
@click.option("--cap", default=2048, type=click.IntRange(256, 16_384), show_default=True, help="In MiB.")
@click.option("--dialect", default="vllm", type=click.Choice(["vllm", "sglang"]), show_default=True)
def main(prompts: int, cap: int, dialect: str) -> None:
    """Fails unless that many prompts of 2 MB fit under the cap, and further ones are refused with no harm."""
    process.prepare()
    try:
        with paced_engine(dialect, "think") as engine, capped(engine, cap * _MIB) as target:
            uvloop.run(hold_open(target, prompts))
    except (Failed, OSError) as error:
        sys.exit(f"Failed: {str(error) or type(error).__name__}")


if __name__ == "__main__":
    main()
