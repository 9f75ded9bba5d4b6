"""One short generation, which shows what an engine's stream offers. Version numbers would not."""

from dataclasses import dataclass, field, replace

import orjson

from backends import errors
from backends.chunks import ChunkReader
from backends.client import EngineClient, Headers
from backends.dialects import SGLANG, VLLM, Dialect
from backends.errors import EngineError
from backends.profile import Wire
from backends.samples import QUESTION
from backends.sse import EventReader
from middleware.events import Json

_TOKENS = 12


@dataclass(slots=True)
class Trial:
    wire: Wire
    text: str = ""
    thinking: str = ""
    ids: list[int] = field(default_factory=list)
    usage: Json = field(default_factory=dict)


async def try_engine(client: EngineClient, model: str, dialect: Dialect | None, headers: Headers) -> Trial:
    """An engine that does not name itself is tried in both dialects."""
    trial = None
    for candidate in (dialect,) if dialect else (VLLM, SGLANG):
        try:
            attempt = await generate(client, model, Wire(candidate), {}, headers)
        except EngineError as error:
            if error.status not in (400, 422):
                raise
            continue
        if trial is None or attempt.ids:
            trial = attempt
        if trial.ids:
            break
    trial = trial or await generate(client, model, Wire(dialect or VLLM, asks_for_ids=False), {}, headers)

    splits = gates = bool(trial.thinking)
    if trial.wire.dialect is SGLANG:
        gates = splits or await _has_parser(client, trial, headers)
    elif dialect is VLLM and isinstance(trial.usage.get("completion_tokens_details"), dict):
        splits = gates = True
    trial.wire = replace(trial.wire, splits=splits, gates=gates, details_prompt="prompt_tokens_details" in trial.usage)
    return trial


async def generate(client: EngineClient, model: str, wire: Wire, options: Json, headers: Headers) -> Trial:
    body = {
        "model": model,
        "messages": [QUESTION],
        "max_tokens": _TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **options,
    }
    if wire.asks_for_ids:
        body.update(wire.dialect.stream_flags, skip_special_tokens=False)
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    response = await client.generate("/v1/chat/completions", orjson.dumps(body), headers)
    events = EventReader().feed(await client.read(response, 16 << 20))

    trial, reader, finished = Trial(wire), ChunkReader(asked={}), False
    for update in (reader.read(data) for data in events if data != b"[DONE]"):
        if update.output_ids:
            trial.ids, wire = update.output_ids[0], replace(wire, has_final_ids=True)
        if update.usage and not update.steps:
            trial.usage = update.usage
        for step in update.steps:
            trial.text += step.text
            trial.thinking += step.thinking
            finished |= step.finish not in (None, "abort")
            if step.ids:
                trial.ids += step.ids
                wire = replace(wire, has_ids=True)
            elif update.usage and (step.text or step.thinking) and not step.finish:
                wire = replace(wire, has_counts=True)
    if not finished:
        raise errors.lost()
    trial.wire = wire
    return trial


async def _has_parser(client: EngineClient, trial: Trial, headers: Headers) -> bool:
    try:
        info = await client.ask("/model_info", None, headers)
    except EngineError as error:
        if error.status >= 500:
            raise
        info = {}
    return bool(info.get("reasoning_parser", trial.usage.get("reasoning_tokens")))
