"""Takes the measurements. Each one loads a gateway, checks every reply, and returns its figures by name."""

import asyncio
import contextlib
import secrets
import time
from dataclasses import replace

from bench.gateways.start import Target
from bench.load import text
from bench.load.client import Recording, chat, connect, control, request_for
from bench.load.plan import Json, Plan
from bench.process import Failed

Figures = dict[str, float]
_TEXTS = 8  # The streams of a measurement share this many different prompts and replies.
_PLAIN = Plan(0)
_FEW = 20  # LiteLLM can carry about this many streams on one core.


async def paced(
    target: Target,
    streams: int,
    seconds: float,
    ramp: float,
    burst: int = 1,
    sessions: bool = False,
    like: Plan = _PLAIN,
) -> Figures:
    """Measures CPU per chunk and the delay of each token, on streams of 50 tokens a second.

    CPU is given for a time in which all streams are open, and again with their starts and ends counted in. The streams
    start over `ramp` seconds. That should be a whole number of intervals between writes, so that their writes are
    evenly spread. `like` says what they ask for, and what kind of reply they get.
    """
    streams = min(streams, _FEW) if target.kind == "litellm" else streams
    plan = replace(like, tokens=round((seconds + ramp + 0.4) * 50) + burst, rate=50, burst=burst)
    before = _cpu(target)
    run = asyncio.ensure_future(_staggered(target, plan, streams, ramp, sessions))
    await asyncio.sleep(ramp + 0.3)
    cpu, start = _cpu(target), time.monotonic()
    await asyncio.sleep(seconds)
    cpu, end = _cpu(target) - cpu, time.monotonic()
    recordings = await run
    whole = _cpu(target) - before

    notes = await control(target.engine.port, "notes")
    arrivals = {recording.plan.tag: target.verify(recording).arrivals for recording in recordings}
    figures = _percentiles("token", _delays(arrivals, notes, burst, start, end))
    if target.process:
        # This counts the chunks delivered. By those sent, a gateway that falls behind would look cheaper than it is.
        chunks = sum(
            (_delivered(each, end) - _delivered(each, start)) * notes[tag]["share"] for tag, each in arrivals.items()
        )
        if not chunks:
            raise Failed("delivered nothing while it was timed")
        figures |= {"cpu_us": cpu / chunks * 1e6, "whole_us": whole / (streams * plan.tokens) * 1e6}
        figures["busy"] = cpu / (end - start) * 100
    return {**figures, "streams": streams}


async def long_stream(target: Target, tokens: int, rounds: int) -> Figures:
    """Compares the CPU per token of one long stream with that of 1,000-token streams, all at the same pace.

    The cost of a 32-token reply is subtracted from each, which leaves only what length adds.
    """

    async def cost(length: int, times: int) -> float:
        before = _cpu(target)
        recordings = await _in_turn(target, Plan(length, rate=16_000, burst=32), times)
        spent = _cpu(target) - before
        for recording in recordings:
            target.verify(recording)
        return spent / times

    await cost(1000, 2)
    fixed = await cost(32, 4 * rounds)
    before, long, after = await cost(1000, rounds), await cost(tokens, 1), await cost(1000, rounds)
    short_us, long_us = ((before + after) / 2 - fixed) / (1000 - 32) * 1e6, (long - fixed) / (tokens - 32) * 1e6
    return {"short_us": short_us, "long_us": long_us, "ratio": long_us / short_us}


async def first_token(target: Target, requests: int) -> Figures:
    """Measures the wait for the first token, one request at a time. The first ten requests are not counted."""
    # The first write reaches the first word, so that dropping the markers costs a splitter no time.
    recordings = await _in_turn(target, Plan(16, rate=4000, burst=8), requests + 10)
    return _percentiles("first", [_first_token(target, recording) for recording in recordings][10:])


async def short_replies(target: Target, seconds: float) -> Figures:
    """Measures how many 16-token replies the gateway serves a second, and the CPU that each takes."""
    plan = Plan(16, burst=16)
    recordings: list[Recording] = []
    request = chat(plan.body())

    async def work() -> None:
        async with connect(target.port) as connection:
            while time.monotonic() < start + seconds:
                recordings.append(await connection.send(request, plan))

    cpu, start = _cpu(target), time.monotonic()
    await asyncio.gather(*(work() for _ in range(_FEW)))
    cpu, spent = _cpu(target) - cpu, time.monotonic() - start
    for recording in recordings:
        target.verify(recording)
    return {"per_second": len(recordings) / spent, "request_us": cpu / len(recordings) * 1e6, "busy": cpu / spent * 100}


async def open_streams(target: Target, streams: int) -> Figures:
    """Measures the memory of an open stream. The engine holds each one in its thinking until all are open."""
    plan, engine = Plan(32, rate=400, burst=8, hold=16), target.engine.port
    request, before = chat(plan.body()), _rss(target)
    replies: list[asyncio.Future[Recording]] = []
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(control, engine, "release")
        while len(replies) < streams:
            for _ in range(min(100, streams - len(replies))):
                replies.append((await stack.enter_async_context(connect(target.port))).send(request, plan))
            # Streams open in batches. If all came at once, this would measure a queue of requests instead.
            while await control(engine, "held") < len(replies) - 100 * (len(replies) < streams):
                for reply in filter(asyncio.Future.done, replies):
                    target.verify(reply.result())  # This reply ended early, and the check says why.
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)
        rss = _rss(target)
        await control(engine, "release")
        recordings = await asyncio.gather(*replies)
    for recording in recordings:
        target.verify(recording)
    return {"stream_kib": (rss - before) / streams / 1024, "rss_mib": rss / 2**20, "streams": streams}


async def agent_turn(target: Target, turns: int, requests: int) -> Figures:
    """Measures the wait for the first token at the end of a long conversation with tools.

    The gateway serves each earlier turn itself, and gets it back without its thinking. The figures also say in how many
    of those turns the thinking reached the engine again.
    """
    plan = Plan(256, burst=64, call=True)
    messages: list[Json] = [
        {"role": "system", "content": "Read every page."},
        {"role": "user", "content": plan.content()},
    ]
    thoughts = []
    for turn in range(1, turns + 1):
        reply = target.verify(await target.ask(plan, chat(plan.body(messages))))
        thoughts.append("".join(plan.script(target.engine.format).thinking))
        plan = replace(plan, seed=turn)
        if turn == turns:
            plan = replace(plan, prompt=1000 * (turns + 1), rate=32_000, tag="agent")
        call = {"id": reply.call_id, "type": "function", "function": {"name": "read", "arguments": reply.arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": reply.call_id, "content": plan.content(1000)})

    recordings = await _in_turn(target, plan, requests + 1, messages)
    seen = (await control(target.engine.port, "notes"))["agent"]["thoughts"]
    restored = sum((got or "").strip() == thought.strip() for got, thought in zip(seen, thoughts, strict=True))
    waits = [_first_token(target, recording) for recording in recordings][1:]
    return {"first_p50": _percentiles("first", waits)["first_p50"], "restored": restored, "turns": turns}


async def huge_prompt(target: Target, tokens: int) -> Figures:
    """Measures the longest delay of another stream's token while a request with a huge prompt is served."""
    plan = Plan(16, burst=16, prompt=tokens)
    request = chat(plan.body())
    untimed = await target.ask(plan, request)  # This makes the engine render the reply before it is timed.
    target.verify(untimed)
    others = Plan(round(50 * (1.5 + min(untimed.times[-1] - untimed.began, 3))), rate=50)
    run = asyncio.ensure_future(_staggered(target, others, _FEW, ramp=0.02))
    await asyncio.sleep(0.7)
    huge = await target.ask(plan, request)
    recordings, notes = await run, await control(target.engine.port, "notes")
    arrivals = {recording.plan.tag: target.verify(recording).arrivals for recording in recordings}
    delays = _delays(arrivals, notes, others.burst, huge.began - 0.02, huge.times[-1] + 0.1)
    return {"pause_ms": max(delays) * 1e3, "own_ms": _first_token(target, huge) * 1e3}


async def tenfold(target: Target, what: str, size: int) -> Figures:
    """Measures CPU per request at a size and at ten times that size. `what` names the thing that grows."""

    async def cost(size: int, times: int) -> float:
        plan = Plan(size, burst=256) if what == "reply tokens" else Plan(16, burst=16)
        plan = replace(plan, prompt=size) if what == "prompt tokens" else plan
        turn = [{"role": role, "content": text.prose(100, 0)} for role in ("user", "assistant")]
        earlier = turn * (size // 2) if what == "messages" else []
        request = chat(plan.body([*earlier, {"role": "user", "content": plan.content()}], what != "reply tokens"))
        target.verify(await target.ask(plan, request))
        before = _cpu(target)
        for _ in range(times):
            target.verify(await target.ask(plan, request))
        return (_cpu(target) - before) / times * 1e3

    usual, large = await cost(size, 20), await cost(10 * size, 4)
    return {"usual_ms": usual, "tenfold_ms": large, "growth": large / usual}


async def _staggered(target: Target, plan: Plan, streams: int, ramp: float, sessions: bool = False) -> list[Recording]:
    """Runs many streams at once, with their starts spread evenly over `ramp` seconds."""

    async def one(n: int, plan: Plan) -> Recording:
        await asyncio.sleep(ramp * n / streams)
        return await target.ask(plan, request_for(plan, session=secrets.token_hex(16) if sessions else ""))

    return await asyncio.gather(*(one(n, replace(plan, seed=n % _TEXTS, tag=str(n))) for n in range(streams)))


async def _in_turn(target: Target, plan: Plan, times: int, messages: list[Json] | None = None) -> list[Recording]:
    """Sends the same request several times on one connection, each after the last reply has ended."""
    request = chat(plan.body(messages))
    async with connect(target.port) as connection:
        return [await connection.send(request, plan) for _ in range(times)]


def _cpu(target: Target) -> float:
    return target.process.cpu() if target.process else 0


def _rss(target: Target) -> int:
    return target.process.rss() if target.process else 0


def _first_token(target: Target, recording: Recording) -> float:
    """Returns the seconds from sending a request to receiving the first word of its reply."""
    return min(target.verify(recording).arrivals.values()) - recording.began


def _delivered(arrivals: dict[int, float], by: float) -> int:
    """Returns how many of a stream's tokens had come by that time."""
    return max((token + 1 for token, came in arrivals.items() if came < by), default=0)


def _delays(arrivals: dict[str, dict[int, float]], notes: Json, burst: int, start: float, end: float) -> list[float]:
    """Returns the seconds from the engine's write to the client's read, for each token written in that period.

    The two processes read the same monotonic clock, so their times can be compared.
    """
    return [
        came - sent
        for tag, stream in arrivals.items()
        for token, came in stream.items()
        if start <= (sent := notes[tag]["sent"][token // burst]) < end
    ]


def _percentiles(name: str, seconds: list[float]) -> Figures:
    """Returns the 50th and 99th percentiles, in milliseconds."""
    ranked = sorted(seconds)
    return {f"{name}_p{rank}": ranked[len(ranked) * rank // 100] * 1e3 for rank in (50, 99)}
