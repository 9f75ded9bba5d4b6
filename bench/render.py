"""Renders each reply once, with the tests' scripted engine, which is checked against recordings of the real ones."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from bench import text, wire
from bench.plan import MODEL, TOOL, Json, Plan
from tests.support.scripted import Engine, Model, Tokenizer, harmony
from tests.support.scripted.sglang import Sglang
from tests.support.scripted.vllm import Vllm

_FIRST_ID = 100_000  # past the scripted tokenizer's own
_IDS = {piece: _FIRST_ID + n for n, piece in enumerate(text.VOCABULARY)}
_OPTIONS = (
    "stream_options", "skip_special_tokens", "separate_reasoning",
    "return_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext",
)  # fmt: skip


class _Tokenizer(Tokenizer):
    def piece(self, token: int, skip_special: bool = False) -> bytes:
        if 0 <= token - _FIRST_ID < len(text.VOCABULARY):
            return text.VOCABULARY[token - _FIRST_ID].encode()
        return super().piece(token, skip_special)


def scripted(dialect: str, format: str, tools: bool = False) -> Engine:
    if format == "harmony":
        tokenizer = _Tokenizer(added=(), special=harmony.MARKERS)
        model = Model(harmony.TEMPLATE, tokenizer, eos="<|return|>", reply=harmony.harmony_model().reply)
    else:
        model = Model(tokenizer=_Tokenizer())
    return Engine(dialect, model, name=MODEL, tool_parser=tools, context=1 << 21)


@dataclass(frozen=True, slots=True)
class Rendered:
    """As HTTP chunks, one for each event."""

    greeting: bytes
    steps: list[bytes]  # one for each token; the last has the closing events too
    id: bytes  # the end of the reply's id, for each stream to replace with its own


def render(dialect: str, format: str, plan: Plan, body: Json) -> Rendered:
    options = orjson.dumps({name: body[name] for name in _OPTIONS if body.get(name) is not None})
    return _render(dialect, format, Plan(plan.tokens, prompt=plan.prompt, seed=plan.seed, call=plan.call), options)


@functools.cache
def _render(dialect: str, format: str, plan: Plan, options: bytes) -> Rendered:
    engine = scripted(dialect, format, tools=plan.call)
    body = {"model": MODEL, "stream": True, **orjson.loads(options), "tools": [TOOL] if plan.call else None}
    exchange = {"vllm": Vllm, "sglang": Sglang}[dialect](engine, body)
    exchange.read_prompt = lambda: _prompt_ids(engine.model, plan.prompt)
    engine.model.generate = lambda *_: _output_ids(engine.model, plan.script(format))
    exchange.begin({})

    (generation,), steps = exchange.generations, []
    while not generation.finish:
        generation.advance()
        steps.append([_event(chunk) for chunk in exchange.chunks(generation, generation.step())])
    greeting = steps[0].pop(0)
    steps[-1] += *map(_event, exchange.closing()), wire.chunk(b"data: [DONE]\n\n"), wire.LAST_CHUNK
    return Rendered(greeting, [b"".join(step) for step in steps], exchange.id[-16:].encode())


def _event(chunk: Json) -> bytes:
    return wire.chunk(b"data: %s\n\n" % orjson.dumps(chunk))


def _prompt_ids(model: Model, tokens: int) -> list[int]:
    before, after = map(model.tokenizer.script, model.render([{"role": "user", "content": "@"}]).split("@"))
    return before + [_IDS[word] for word in text.words(tokens - len(before) - len(after), 0)] + after


def _output_ids(model: Model, script: text.Script) -> Iterator[int]:
    for piece in script.pieces:
        yield from [_IDS[piece]] if piece in _IDS else model.tokenizer.script(piece)
    if script.arguments:
        yield from model.tokenizer.script(
            f'<tool_call>\n{{"name": "read", "arguments": {script.arguments}}}\n</tool_call>'
        )
    yield model.eos_ids[0]
