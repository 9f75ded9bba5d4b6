"""Checks the engine's behaviour that the proxy relies on, through the routes that requests will use.

Old releases, gateways and a few models' own parsers each break one of these things, and none says so.
"""

import asyncio
from dataclasses import replace

from backends.dialects import SGLANG, VLLM
from backends.probe.trial import Trial, Trials
from backends.profile import Capabilities, Profile
from middleware.types import Json

_EXTRA_TOKENS = 8
_REPEATS = 4
_INTERVAL = 64  # more tokens than a trial has


async def verify_stream(trials: Trials, profile: Profile) -> Capabilities:
    """Returns the profile's capabilities, corrected by what a reply with thinking in it shows.

    Where the stream cannot be read reliably, the engine's own parser is left in charge.
    """
    capabilities, thinking_on = profile.capabilities, profile.thinking_on()
    # With ids on the stream, requests leave special tokens out of the text, so this trial does too.
    as_sent = {**thinking_on, "skip_special_tokens": None} if capabilities.has_ids else thinking_on
    seen = await _until_a_marker(trials, profile, as_sent)
    # Old releases lose only a marker that is alone in its step, and a busy engine joins steps.
    for _ in range(_REPEATS if capabilities.has_ids and profile.table.by_id and not profile.ids_on_chat else 0):
        if not any(trial.lost_ids or _has_lone_marker(trial, profile) for trial in seen):
            seen += await _until_a_marker(trials, profile, as_sent)
    if any(trial.thinking for trial in seen):
        capabilities = replace(capabilities, splits=True, parses_thinking=True)
    elif capabilities.dialect is SGLANG and not capabilities.parses_thinking and capabilities.parses_tools is None:
        # This SGLang has not named its parsers, so only a trial can show whether it has one for thinking.
        separated = await trials.optional({**thinking_on, "separate_reasoning": True})
        capabilities = replace(capabilities, parses_thinking=bool(separated and separated.thinking))

    if capabilities.has_ids and any(trial.lost_ids for trial in seen):
        return replace(capabilities, drops_ids=True, drops_markers=True, has_ids=False, splits=True)
    if capabilities.splits:
        return capabilities
    if capabilities.has_ids:
        capabilities = replace(capabilities, delays_markers=any(_has_late_marker(trial, profile) for trial in seen))
    elif any(_lacks_marker(trial, profile) for trial in seen):
        return replace(capabilities, drops_markers=True, splits=True)
    if not profile.renders:  # only the engine's parser knows whether a reply begins inside the thinking
        return replace(capabilities, splits=capabilities.parses_thinking)
    # SGLang counts no thinking if its parser takes thinking to be off, and then lets a grammar bind at once.
    thought = capabilities.has_final_ids and any(_has_marker(trial, profile) for trial in seen)
    counted = any(trial.usage.get("reasoning_tokens") for trial in seen)
    return replace(capabilities, parses_thinking=False) if thought and not counted else capabilities


async def verify_legs(trials: Trials, profile: Profile, prompt: list[int]) -> None:
    """Finds which routes continue from token ids and whether `logit_bias` works, and writes that to the profile."""
    capabilities = profile.capabilities
    longer = [*prompt, *profile.lead[0] * _EXTRA_TOKENS]
    on_chat, on_completions, takes_bias = await asyncio.gather(
        trials.optional({**capabilities.dialect.prompt_ids(longer), "max_tokens": 1}),
        trials.unless_failing(lambda: trials.complete(longer)),
        trials.accepts({"logit_bias": {str(prompt[0]): -100}}),
    )
    # An engine that ignores the ids counts the question's own prompt. For Kimi K3, any count is a little short.
    uncounted = len(longer) - (on_chat.prompt_tokens if on_chat else 0)
    profile.ids_on_chat = 0 <= uncounted < _EXTRA_TOKENS // 2
    # The tool parsers of releases of vLLM that ignore the ids garble streamed calls, and a trial may not show it.
    profile.garbles_calls = capabilities.dialect is VLLM and not profile.ids_on_chat
    profile.capabilities = replace(
        capabilities,
        ids_on_completions=on_completions is not None,
        takes_bias=takes_bias,
        uncounted_prompt=uncounted if profile.ids_on_chat else 0,
    )


async def verify_coarse_steps(trials: Trials, capabilities: Capabilities) -> Capabilities:
    """Returns the capabilities, with the way in which a request can get many tokens at a time and all their ids."""
    if capabilities.has_ids:
        trial = await trials.optional({"stream_interval": _INTERVAL})
        # The first token comes at once, and the rest of so short a reply in one more step.
        joined = trial is not None and not trial.lost_ids and sum(bool(step.ids) for step in trial.steps) <= 2
        return replace(capabilities, takes_interval=joined)
    if capabilities.has_final_ids:
        trial = await trials.optional({"stream": False, "stream_options": None, "max_tokens": 1})
        return replace(capabilities, whole_has_ids=bool(trial and trial.final_ids))
    return capabilities


async def reads_only_guided_fields(trials: Trials, profile: Profile) -> bool:
    """Whether this is a vLLM that is older than `structured_outputs`, and so takes any value for it."""
    if profile.capabilities.dialect is not VLLM or (profile.renders and profile.ids_on_chat):
        return False
    return await trials.accepts({"structured_outputs": "not an object"})


async def _until_a_marker(trials: Trials, profile: Profile, options: Json) -> list[Trial]:
    """Runs trials until the model has written a marker, and returns them all.

    After a prompt that opens the thinking, the first marker is far off. So if the closer is a token, a second trial
    forces it with `logit_bias`, and a third allows a long reply.
    """
    format = profile.format
    attempts = [options]
    if format and (closers := [profile.token_ids[end] for end in format.end if end in profile.token_ids]):
        attempts += {**options, "logit_bias": {str(closers[0]): 100}, "max_tokens": 3}, trials.long(options)
    elif format and not profile.tokenizes and trials.capabilities.has_ids:
        attempts = [trials.long(options)]
    seen = []
    for attempt in attempts:
        if trial := await trials.optional(attempt):
            seen.append(trial)
            if trial.ended_by_itself or not trial.ids or _has_marker(trial, profile):
                break
    return seen


def _has_marker(trial: Trial, profile: Profile) -> bool:
    return not profile.table.by_id.keys().isdisjoint(trial.ids)


def _has_lone_marker(trial: Trial, profile: Profile) -> bool:
    """Whether a marker's id arrived alone in a step other than the last."""
    return any(step.ids and len(step.ids) == 1 and step.ids[0] in profile.table.by_id for step in trial.steps[:-1])


def _has_late_marker(trial: Trial, profile: Profile) -> bool:
    """Whether a step has a marker's text more often than its id.

    An engine that sends the text late may also send it in its place, if it is busy and joins tokens into one step.
    """
    markers = profile.table.by_id
    return any(
        step.text.count(markers[token].text) > (step.ids or []).count(token)
        for step in trial.steps
        for token in markers.keys() & trial.ids
    )


def _lacks_marker(trial: Trial, profile: Profile) -> bool:
    """Whether the ids hold a marker that the text does not."""
    markers = profile.table.by_id
    written = trial.ids[:-1] if trial.ended_by_itself else trial.ids  # the token that ends a turn has no text
    return any(markers[token].text not in trial.text for token in written if token in markers)
