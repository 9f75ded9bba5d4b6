"""Lists what is measured, at what size, and on which gateways."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from bench import measures
from bench.gateways.commands import COMMANDS, DIRECT
from bench.gateways.start import Target
from bench.load.plan import Plan
from bench.process import most_streams

_DIALECTS = ("vllm", "sglang")
_ALL = (DIRECT, *COMMANDS)
_FAST = tuple(name for name in COMMANDS if name != "litellm")  # Twenty streams already fill LiteLLM's core.


@dataclass(frozen=True)
class Case:
    """One measurement, to be taken for each gateway and dialect. It makes a table of the report, or rows of one."""

    scenario: str
    title: str
    measure: Callable[[Target], Awaitable[measures.Figures]]
    kinds: tuple[str, ...] = _ALL  # It is measured on these kinds of gateway.
    dialects: tuple[str, ...] = _DIALECTS
    format: str = "think"
    redis: bool = False
    fresh: bool = False  # It needs a process that has carried no other load.
    parsers: str = "tools"  # The engine has these. See `paced_engine`.
    row: str = ""  # Cases with the same title share a table, in which each is compared with the first.


def cases(quick: bool) -> list[Case]:
    """Returns every case, in the report's order. With `quick`, they are too small to give useful figures."""
    streams, seconds = (20, 0.64) if quick else (200, 3.2)
    long, rounds = (5000, 3) if quick else (100_000, 12)
    crowds = (200,) if quick else (min(2000, most_streams()), min(10_000, most_streams()))
    turns = 9 if quick else 99
    huge = 50_000 if quick else 1_000_000
    sizes = {"prompt tokens": huge // 10, "messages": 2 * turns + 2, "reply tokens": long // 10}
    paced = partial(measures.paced, streams=streams, seconds=seconds, ramp=0.1 if quick else 0.64)
    # Bursts are timed for four times as long, since a stream would otherwise have only five writes in that time.
    bursts = partial(paced, burst=32, seconds=seconds * (1 if quick else 4), ramp=0.64)
    brief = partial(paced, seconds=1.6)
    # A quick run gives each of the slowest scenarios only one dialect.
    first, second = (("vllm",), ("sglang",)) if quick else (_DIALECTS, _DIALECTS)
    return [
        Case("paced", "Streams of 50 tokens/s", paced),
        Case("burst", "The same, 32 events at a time", bursts, tuple(COMMANDS), second),
        *_kinds_of_stream(partial(paced, streams=4, seconds=0.6, ramp=0.02) if quick else brief, quick),
        Case("redis", "Without Redis", paced, ("thinkproxy",), first, fresh=True),
        Case("redis", "With Redis and a session id", partial(paced, sessions=True), ("thinkproxy",), first, redis=True),
        *(
            Case(
                "long",
                f"A {long:,}-token stream against 1,000-token ones, {format}",
                partial(measures.long_stream, tokens=long, rounds=rounds),
                ("thinkproxy",),
                format=format,
            )
            for format in ("think", "harmony")
        ),
        Case(
            "first", "First token, one request at a time", partial(measures.first_token, requests=20 if quick else 200)
        ),
        Case(
            "short",
            "Replies of 16 tokens, 20 at a time",
            partial(measures.short_replies, seconds=0.3 if quick else 2),
            tuple(COMMANDS),
            dialects=("vllm",),
        ),
        *(
            Case(
                "memory",
                f"{crowd:,} open streams",
                partial(measures.open_streams, streams=crowd),
                _FAST,
                dialects=("vllm",),
                fresh=True,
            )
            for crowd in dict.fromkeys(crowds)
        ),
        Case(
            "agent",
            f"An agent's turn of {1000 * (turns + 1):,} tokens in {2 * turns + 2} messages",
            partial(measures.agent_turn, turns=turns, requests=3 if quick else 20),
            (DIRECT, *_FAST),
        ),
        Case(
            "huge",
            f"Other streams while a prompt of {huge:,} tokens arrives",
            partial(measures.huge_prompt, tokens=huge),
            (DIRECT, *_FAST),
            first,
        ),
        *(
            Case(
                "linear",
                f"{size:,} {what}, and ten times as many",
                partial(measures.tenfold, what=what, size=size),
                ("thinkproxy",),
            )
            for what, size in sizes.items()
        ),
    ]


def _kinds_of_stream(paced: Callable[..., Awaitable[measures.Figures]], quick: bool) -> list[Case]:
    """Returns the cases that compare other kinds of stream with plain text, on thinkproxy alone."""

    def case(row: str, like: Plan, dialects: tuple[str, ...] = _DIALECTS, **options: Any) -> Case:
        measure, dialects = partial(paced, like=like), tuple(each for each in dialects if each == "vllm" or not quick)
        return Case("kinds", "Kinds of stream, at 50 tokens/s", measure, ("thinkproxy",), dialects, row=row, **options)

    plain, code = Plan(0), Plan(0, call=True, kind="code")
    return [
        case("Plain text", plain),
        case("Arguments that the proxy parses", code, parsers="none"),
        case("Arguments that the engine parses", code),
        case("Chinese and emoji", Plan(0, kind="chinese")),
        case("The engine's reasoning parser", plain, parsers="both"),
        case("Chinese and emoji, with that parser", Plan(0, kind="chinese"), parsers="both"),
        case("Responses", Plan(0, api="responses")),
        case("Messages", Plan(0, api="messages")),
        case("Resumable, with Redis", Plan(0, asks="resumable"), redis=True),
        case("Token ids", Plan(0, asks="ids"), ("vllm",)),
        case("Token ids", Plan(0, asks="final_ids"), ("sglang",)),  # Its streams can give them only at the end.
        case("Logprobs", Plan(0, asks="logprobs")),
    ]
