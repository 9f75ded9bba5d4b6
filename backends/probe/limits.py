"""Finds how long an output may really be, which is often less than the listed context allows.

No route tells these limits, but each engine names them when it refuses a request that asks for too much.
"""

import re

from backends.dialects import SGLANG
from backends.probe.trial import Trials
from backends.profile import Profile
from middleware.errors import ApiError
from middleware.types import Json

_VLLM_LIMIT = re.compile(r"max_tokens=(\d+)")
_SGLANG_LIMIT = re.compile(r"context length (?:is|of) (\d+) tokens.* (\d+) tokens from the input", re.DOTALL)


async def find_limits(trials: Trials, profile: Profile, prompt_tokens: int) -> None:
    """Corrects the profile's limits. `prompt_tokens` is the length of the sample question's prompt."""
    if not (profile.context and prompt_tokens):
        return
    if profile.capabilities.dialect is SGLANG:
        # It is bound by its KV pool too, and counts a speculative decoder's draft tokens as input.
        if found := _SGLANG_LIMIT.search(await _refusal(trials, {"max_tokens": profile.context})):
            profile.context = min(int(found[1]) - max(int(found[2]) - prompt_tokens, 0), profile.context)
        return

    room = profile.context - prompt_tokens

    async def limit_for(max_tokens: int | None) -> int | None:
        found = _VLLM_LIMIT.search(await _refusal(trials, {"max_tokens": max_tokens, "min_tokens": room + 1}))
        return int(found[1]) if found and int(found[1]) < room else None

    # `max_new_tokens` in vLLM's generation config is a default, or a cap if the operator has overridden it.
    if default := await limit_for(None):
        profile.default_limit, profile.hard_limit = default, await limit_for(room)


async def _refusal(trials: Trials, options: Json) -> str:
    """Returns the engine's message if it refuses these options."""
    try:
        await trials.chat({**options, "stop": [" ", "\n"]})  # an engine that accepts it must not generate for long
    except ApiError as error:
        return error.message
    return ""
