"""Looks for leaks by keeping one proxy process under a mixed load for a set time: `python -m bench.soak`."""

import asyncio
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

import click
import uvloop

from bench import process
from bench.gateways.commands import THINKPROXY, Gateway
from bench.gateways.start import Target, paced_engine, started
from bench.load.client import chat, connect, control, get
from bench.load.plan import Plan
from bench.process import Failed

_CLIENTS = 32
# Memory may grow a little, because the allocator keeps some of what a peak needed.
_ALLOWED_GROWTH = {"RSS, MiB": 8, "sockets": 0, "tasks": 0}


async def streamed(target: Target, plan: Plan) -> None:
    """Reads a streamed reply to its end."""
    target.verify(await target.ask(plan))


async def whole(target: Target, plan: Plan) -> None:
    """Reads a reply that is not streamed."""
    target.verify(await target.ask(plan, chat(plan.body(stream=False))))


async def leaving(target: Target, plan: Plan) -> None:
    """Disconnects in the middle of the upload, or during a reply that the engine would never end."""
    request = chat(replace(plan, hold=32).body(stream=random.random() < 0.7))
    async with connect(target.port) as connection:
        connection.send(request[: len(request) // 2] if random.random() < 0.2 else request)
        await asyncio.sleep(random.uniform(0, 0.1))


async def slow(target: Target, plan: Plan) -> None:
    """Stops reading a reply that is larger than the sockets' buffers, then finishes it or leaves."""
    plan = Plan(30_000, burst=256)
    async with connect(target.port) as connection:
        reply = connection.send(chat(plan.body()), plan)
        connection.transport.pause_reading()
        await asyncio.sleep(2)
        if random.random() < 0.5:
            connection.transport.resume_reading()
            target.verify(await reply)


async def cut(target: Target, plan: Plan) -> None:
    """Has the engine drop its connection during a reply, and checks that the client gets an error."""
    plan = replace(plan, cut=32)
    recording = await target.ask(plan, chat(plan.body(stream=random.random() < 0.7)))
    if not (recording.complete and b'"error"' in recording.response.body()):
        raise Failed("a reply that the engine cut did not end in an error")


async def _load(target: Target, seconds: float, counts: Counter[str]) -> None:
    """Runs the clients for that long, and counts their requests by kind. One client is always a slow reader."""
    end = time.monotonic() + seconds

    async def work(*kinds: Callable[[Target, Plan], Awaitable[None]]) -> None:
        while time.monotonic() < end:
            kind = random.choice(kinds)
            # There are few different requests, so that what the proxy remembers on purpose does not grow.
            await asyncio.wait_for(kind(target, Plan(128, rate=1000, burst=4, seed=random.randrange(8))), 60)
            counts[kind.__name__] += 1

    await asyncio.gather(work(slow), *(work(streamed, whole, leaving, cut) for _ in range(_CLIENTS - 1)))


async def _at_rest(target: Target) -> dict[str, float]:
    """Returns the idle proxy's memory, sockets and tasks, after closing its pooled connections to the engine.

    Each is the least of a few readings, since a health check may be under way.
    """
    assert target.process
    readings = []
    for _ in range(5):
        await control(target.engine.port, "close-idle")
        await asyncio.sleep(0.3)
        reading = {"RSS, MiB": round(target.process.rss() / 2**20, 1), "sockets": len(target.process.sockets())}
        if gauge := re.search(rb"^thinkproxy_tasks(?:\{.*\})? (\S+)", await get(target.port, "/metrics"), re.M):
            reading["tasks"] = round(float(gauge[1]))
        readings.append(reading)
    return {name: min(reading[name] for reading in readings) for name in readings[0]}


async def soak(target: Target, seconds: float) -> list[str]:
    """Runs the soak, prints its readings, and returns its faults. The first third of the time is a warm-up."""
    counts: Counter[str] = Counter()
    await _load(target, seconds / 3, counts)
    before = await _at_rest(target)
    await _load(target, seconds * 2 / 3, counts)
    after = await _at_rest(target)

    print("Requests:", ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items())))
    print("\n| At rest | Warm | At the end |\n|---|--:|--:|")
    for name in before:
        print(f"| {name} | {before[name]} | {after[name]} |")
    grown = [f"{name} grew" for name in before if after[name] > before[name] + _ALLOWED_GROWTH[name]]
    return grown if "tasks" in before else [*grown, "/metrics has no thinkproxy_tasks"]


@click.command()
@click.option("--seconds", default=60, type=click.IntRange(1, 3600), show_default=True)
@click.option("--dialect", default="vllm", type=click.Choice(["vllm", "sglang"]), show_default=True)
def main(seconds: int, dialect: str) -> None:
    """Fails if a reply is wrong, or if the proxy's memory, sockets or tasks grow."""
    process.prepare()
    try:
        with paced_engine(dialect, "think") as engine, started(Gateway(THINKPROXY, THINKPROXY), engine) as target:
            faults = uvloop.run(soak(target, seconds))
    except (Failed, OSError) as error:
        faults = [str(error) or type(error).__name__]
    if faults:
        sys.exit(f"Failed: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
