"""Finds the effort levels that a model really has, and how a request must give them."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import groupby

from backends.probe.template import Prompt, Template
from backends.probe.trial import Trials
from middleware.request.switches import ANY_EFFORT, EFFORTS, Efforts
from middleware.types import Json

_LEVELS = EFFORTS[1:]
_COMMON = ("low", "medium", "high")  # every release of both engines accepts these


async def find_efforts(
    template: Template, trials: Trials, thinking_on: Json, off: Prompt | None, trained: Collection[str]
) -> Efforts:
    """Returns the effort levels that the template tells apart and that the chat route accepts too.

    `thinking_on` is a sample request with thinking on, and `off` is the prompt with thinking off, if there is one. If
    the template prints whatever word it is given, `trained` has the only levels that the model knows.

    The request's own field is preferred to a template variable. It is the only one that vLLM reads for gpt-oss, and the
    only one that it accepts for Mistral's tokenizers.
    """
    known = [level for level in _LEVELS if level in trained or not trained]

    async def rendered(way: Efforts) -> dict[str, Prompt]:
        prompts = await asyncio.gather(*(template.render(way.set(thinking_on, level)) for level in known))
        # A template refuses a level that it does not know, or takes it for off.
        pairs = zip(known, prompts, strict=True)
        return {level: prompt for level, prompt in pairs if prompt and not (off and off.shape == prompt.shape)}

    async def accepted(way: Efforts, levels: list[str]) -> tuple[str, ...]:
        verdicts = await asyncio.gather(*(trials.accepts(way.set(thinking_on, level)) for level in levels))
        return tuple(level for level, verdict in zip(levels, verdicts, strict=True) if verdict)

    if _differ(by_field := await rendered(ANY_EFFORT), known):
        return Efforts(as_field=await accepted(ANY_EFFORT, real_levels(by_field)), distinct=True)
    variable = Efforts(as_variable=_LEVELS)
    if _differ(by_variable := await rendered(variable), known):
        levels = real_levels(by_variable)
        as_field, as_variable = await asyncio.gather(accepted(ANY_EFFORT, levels), accepted(variable, levels))
        return Efforts(as_field, as_variable, distinct=True)
    # The template ignores the effort. It is still passed on, since the engine's parsers may read it.
    return Efforts(as_field=_COMMON if by_field and await accepted(ANY_EFFORT, ["high"]) else ())


def _differ(prompts: dict[str, Prompt], tried: list[str]) -> bool:
    """Whether the template treats any two levels differently, if only by refusing one."""
    return 0 < len(prompts) < len(tried) or len({prompt.shape for prompt in prompts.values()}) > 1


def real_levels(prompts: dict[str, Prompt]) -> list[str]:
    """Returns the levels in `prompts`, without those for which the template only falls back to another level.

    With such a fallback, several levels give one prompt. The real one is the one that this prompt alone names. Failing
    that, the real ones are those next to the middle of the scale, since that is where a default lies.
    """
    levels_by_shape: defaultdict[str, list[str]] = defaultdict(list)
    for level, prompt in prompts.items():
        levels_by_shape[prompt.shape].append(level)

    def mentions(shape: str, level: str) -> bool:
        return bool(re.search(rf"\b{level}\b", shape, re.IGNORECASE))

    real: list[str] = []
    for shape, levels in levels_by_shape.items():
        named = [level for level in levels if [each for each in levels_by_shape if mentions(each, level)] == [shape]]
        neighbours = [list(run) for inside, run in groupby(prompts, levels.__contains__) if inside]
        real += named or max(neighbours, key=lambda run: ("medium" in run, "high" in run, len(run)))
    return sorted(real, key=_LEVELS.index)
