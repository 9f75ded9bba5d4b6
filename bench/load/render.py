"""Renders each reply once, as the bytes that an engine would send.

It uses the tests' scripted engine, which is checked against recordings of the real engines.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from bench.load import http1, text
from bench.load.plan import MODEL, TOOL, Json, Plan
from tests.support.scripted import Engine, Model, Tokenizer, harmony
from tests.support.scripted.sglang import Sglang
from tests.support.scripted.vllm import Vllm

_FIRST_ID = 100_000  # The benchmark's words get ids above the scripted tokenizer's own.
_IDS = {piece: _FIRST_ID + n for n, piece in enumerate(text.VOCABULARY)}
# These fields of a request change the layout of its reply.
_OPTIONS = (
    "stream", "stream_interval", "stream_options", "logprobs", "skip_special_tokens", "separate_reasoning",
    "return_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext",
)  # fmt: skip


class _Tokenizer(Tokenizer):
    """The scripted tokenizer, which can also decode the ids of the benchmark's words."""

    def piece(self, token: int, skip_special: bool = False) -> bytes:
        if 0 <= token - _FIRST_ID < len(text.VOCABULARY):
            return text.VOCABULARY[token - _FIRST_ID].encode(errors="surrogateescape")
        piece: bytes = super().piece(token, skip_special)
        return piece


def scripted(dialect: str, format: str, tools: bool = False, reasoning: bool = False) -> Engine:
    """Returns a scripted engine, not yet started, whose model thinks in that format. It may have either parser."""
    if format == "harmony":
        tokenizer = _Tokenizer(added=(), special=harmony.MARKERS)
        model = Model(harmony.TEMPLATE, tokenizer, eos="<|return|>", reply=harmony.harmony_model().reply)
    else:
        model = Model(tokenizer=_Tokenizer())
    return Engine(dialect, model, name=MODEL, tool_parser=tools, reasoning_parser=reasoning, context=1 << 21)


@dataclass(frozen=True, slots=True)
class Rendered:
    """A streamed reply, in which each SSE event is framed as one HTTP chunk."""

    first_chunk: bytes  # This chunk gives the role, and comes before any token.
    steps: list[bytes]  # There is one for each token. The last one also holds the end of the stream.
    id: bytes  # Each stream replaces this ending of the reply's id with its own.


def render(dialect: str, format: str, parsers: str, plan: Plan, body: Json) -> Rendered:
    """Returns the reply to a streaming request."""
    return _render(dialect, format, parsers, *_essentials(plan, body))


def render_whole(dialect: str, format: str, parsers: str, plan: Plan, body: Json) -> bytes:
    """Returns the body of the reply to a non-streaming request."""
    return _render_whole(dialect, format, parsers, *_essentials(plan, body))


def output_ids(format: str, plan: Plan) -> list[int]:
    """Returns the ids of a plan's reply."""
    return list(_output_ids(scripted("vllm", format).model, plan.script(format)))


def _essentials(plan: Plan, body: Json) -> tuple[Plan, bytes]:
    """Returns what decides a reply's bytes, so that requests which differ only in pace or tag share one rendering."""
    options = orjson.dumps({name: body[name] for name in _OPTIONS if body.get(name) is not None})
    return Plan(plan.tokens, prompt=plan.prompt, seed=plan.seed, call=plan.call, kind=plan.kind), options


def _exchange(dialect: str, format: str, parsers: str, plan: Plan, options: bytes) -> Any:
    """Returns the scripted engine's exchange for a plan, before its first token."""
    parses_call = plan.call and parsers != "none"
    engine = scripted(dialect, format, tools=parses_call, reasoning=parsers == "both")
    body = {"model": MODEL, **orjson.loads(options), "tools": [TOOL] if parses_call else None}
    body["messages"] = [{"role": "user", "content": ""}]  # SGLang's parser looks for a message that is being continued.
    exchange: Any = {"vllm": Vllm, "sglang": Sglang}[dialect](engine, body)
    exchange.read_prompt = lambda: _prompt_ids(engine.model, plan.prompt)
    engine.model.generate = lambda *_: _output_ids(engine.model, plan.script(format))  # type: ignore[method-assign]
    exchange.begin({})
    return exchange


@functools.cache
def _render_whole(dialect: str, format: str, parsers: str, plan: Plan, options: bytes) -> bytes:
    exchange = _exchange(dialect, format, parsers, plan, options)
    while not exchange.generations[0].finish:
        exchange.generations[0].advance()
    return orjson.dumps(exchange.whole())


@functools.cache
def _render(dialect: str, format: str, parsers: str, plan: Plan, options: bytes) -> Rendered:
    exchange = _exchange(dialect, format, parsers, plan, options)
    (generation,), steps = exchange.generations, list[list[bytes]]()
    while not generation.finish:
        generation.advance()
        steps += [[] for _ in range(len(generation.tokens) - len(steps) - 1)]  # these tokens wait for a later chunk
        steps.append([_sse_event(chunk) for chunk in exchange.chunks(generation, generation.step())])
    first_chunk = steps[0].pop(0)
    steps[-1] += *map(_sse_event, exchange.closing()), http1.chunk(b"data: [DONE]\n\n"), http1.LAST_CHUNK
    return Rendered(first_chunk, [b"".join(step) for step in steps], exchange.id[-16:].encode())


def _sse_event(chunk: Json) -> bytes:
    for choice in chunk["choices"]:
        for entry in (choice.get("logprobs") or {}).get("content", ()):
            entry["logprob"] = text.logprob(entry["token"])
    return http1.chunk(b"data: %s\n\n" % orjson.dumps(chunk))


def _prompt_ids(model: Model, tokens: int) -> list[int]:
    """Returns the ids of a prompt of that many tokens: the model's template around one message of prose."""
    before, after = map(model.tokenizer.script, model.render([{"role": "user", "content": "@"}]).split("@"))
    return [*before, *(_IDS[word] for word in text.words(tokens - len(before) - len(after), 0)), *after]


def _output_ids(model: Model, script: text.Script) -> Iterator[int]:
    """Yields the ids that the model generates for a script, including the one that ends its turn."""
    for piece in script.pieces + script.call:
        yield from [_IDS[piece]] if piece in _IDS else model.tokenizer.script(piece)
    if script.arguments and not script.call:
        yield from model.tokenizer.script(
            f'<tool_call>\n{{"name": "read", "arguments": {script.arguments}}}\n</tool_call>'
        )
    yield model.eos_ids[0]
