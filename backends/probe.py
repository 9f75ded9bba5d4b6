"""Builds a model's profile from the engine's own routes."""

from dataclasses import replace

from backends import vocabulary
from backends.client import EngineClient, Headers
from backends.dialects import Dialect
from backends.errors import EngineError
from backends.profile import Profile
from backends.tokenizer import Tokenizer
from backends.trial import QUESTION, try_engine
from middleware.formats import Format

_CUE = 3


async def probe(client: EngineClient, model: str, dialect: Dialect | None, format: Format, headers: Headers) -> Profile:
    trial = await try_engine(client, model, dialect, headers)
    dialect = trial.wire.dialect
    profile = Profile(model, trial.wire, format)
    tokenizer = Tokenizer(client, model, headers, dialect.batch_detokenize)
    lead = await vocabulary.find_lead(tokenizer)
    if lead is None:
        return profile
    tokenizer = replace(tokenizer, lead=lead)
    profile.tokenizes, profile.lead = True, lead
    profile.token_ids = await vocabulary.find_tags(tokenizer, format)
    prompt: list[int] = []
    try:
        prompt = await tokenizer.render({"messages": [QUESTION]})
        other = await tokenizer.render({"messages": [{"role": "user", "content": "Hello"}]})
    except EngineError as error:
        if error.status not in (400, 422):
            raise
    else:
        profile.renders = True
        profile.cue = _cue(prompt, other, set(profile.token_ids.values()))
    if dialect.knows_special:
        profile.special = await vocabulary.find_special(tokenizer, [*prompt, *profile.token_ids.values()])
    return profile


def _cue(prompt: list[int], other: list[int], markers: set[int]) -> tuple[int, ...]:
    """What two prompts share after their questions, up to any marker, ends with the cue."""
    shared = next(n for n, (a, b) in enumerate(zip(prompt[::-1], other[::-1], strict=False)) if a != b)
    tail = prompt[len(prompt) - shared :]
    end = next((n for n, token in enumerate(tail) if token in markers), len(tail))
    return tuple(tail[:end][-_CUE:])
