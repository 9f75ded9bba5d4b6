"""Reads the many request fields that control thinking into one `Controls` value.

Every provider has its own names for these fields, and clients send those of the provider that they were written for.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from middleware.errors import ApiError, invalid
from middleware.request.coercion import coerced, required
from middleware.request.switches import EFFORTS
from middleware.types import Json

_UNLIMITED = -1
_BLANK: tuple[object, ...] = (None, "", [])
_SWITCH_WORDS = {"enabled": True, "enable": True, "adaptive": True, "disabled": False, "disable": False}
_EFFORT_WORDS = {**{level: level for level in EFFORTS}, "off": "none", "ultra": "max", "auto": None, "default": None}
# These switches must agree with an effort or a budget. The others override both, as `thinking.type` does on SGLang.
_STRICT_SWITCHES = ("enable_thinking", "reasoning.enabled")


@dataclass(frozen=True, slots=True)
class Controls:
    """What a request asks of the model's thinking. None means that the request does not say."""

    on: bool | None = None  # whether the model should think
    effort: str | None = None
    budget: int | None = None  # the most tokens that the thinking may have
    unlimited: bool = False  # the caller declines the operator's default budget
    reserve: int | None = None  # tokens of the output limit that are kept for the answer
    hide: bool = False  # the reply leaves the thinking out
    on_field: str | None = None  # the request's field that decided `on`, so that an error can name it
    budget_field: str | None = None  # the field that decided `budget`
    keep: bool | None = None  # whether the template is to render the thinking of turns before the last question
    stop_loops: bool | None = None  # whether thinking that repeats itself is closed
    by_default: frozenset[str] = frozenset()  # the controls that only an alias's defaults have set
    restore: bool = True  # remembered thinking may be put back; a header says this, and no field


_NO_CONTROLS = Controls()
Wishes = dict[str, dict[str, Any]]  # for each control, the fields that set it, with their settings

# A parser takes a field's value and name. It returns the control that the field sets, and the setting.
# The setting is None if the value expresses no preference.
_FieldParser = Callable[[Any, str], tuple[str, object]]


def _flag(control: str, *, inverted: bool = False) -> _FieldParser:
    """Returns a parser of a boolean field. With `inverted`, true in the field means false in the control."""
    return lambda value, name: (control, required(value, bool, name) != inverted)


def _choice(control: str, **settings: bool) -> _FieldParser:
    """Returns a parser of a field that holds one of several words.

    It ignores unknown words, since providers keep adding new ones.
    """
    return lambda value, _: (control, settings.get(_word(value)))


def _switch_type(value: object, name: str) -> tuple[str, bool]:
    """Reads `thinking.type`. As on SGLang, any type that does not say off is a kind of thinking."""
    word = _word(value)
    return "on", word != "none" and _SWITCH_WORDS.get(word, coerced(value, bool)) is not False


def _effort(value: object, name: str) -> tuple[str, str | None]:
    """Reads an effort, which is the name of a level or a number from 0 to 1."""
    if _word(value) in _EFFORT_WORDS:
        return "effort", _EFFORT_WORDS[_word(value)]
    share = None if isinstance(value, bool) else coerced(value, float)
    if share is None or not 0 <= share <= 1:
        raise invalid(name, f"must be one of {', '.join(EFFORTS)}, or a number from 0 to 1")
    levels = EFFORTS[1:]  # on SGLang, even an effort of 0 turns thinking on
    return "effort", levels[min(int(share * len(levels)), len(levels) - 1)]


def _budget(value: object, name: str) -> tuple[str, int]:
    if isinstance(value, bool) or (tokens := required(value, int, name)) < _UNLIMITED:
        raise invalid(name, "must be a number of tokens, or -1 for no limit")
    return "budget", tokens


def _reserve(value: object, name: str) -> tuple[str, int]:
    if isinstance(value, bool) or (tokens := required(value, int, name)) < 0:
        raise invalid(name, "must be a number of tokens")
    return "reserve", tokens


def _shorthand(value: object, name: str) -> tuple[str, object]:
    """Reads a bare value as whichever control it fits: `true`, `"high"` or `2048`."""
    if isinstance(value, dict):
        return "on", None  # its members have parsers of their own
    if (on := _SWITCH_WORDS.get(_word(value), coerced(value, bool))) is not None:
        return "on", on
    return _effort(value, name) if coerced(value, int) is None else _budget(value, name)


def _gemini(prefix: str) -> dict[str, _FieldParser]:
    """Returns the parsers of Gemini's `thinking_config`, for the object at the path `prefix`."""
    members = {"thinking_level": _effort, "thinking_budget": _budget, "include_thoughts": _flag("shown")}
    return {f"{prefix}.thinking_config.{name}": parser for name, parser in members.items()}


# This maps each field's name to its parser. A dot in a name leads to a member of an object.
_PARSERS: dict[str, _FieldParser] = {
    "enable_thinking": _flag("on"),  # DashScope
    "reasoning.enabled": _flag("on"),  # OpenRouter, Together
    "reasoning.enable": _flag("on"),  # SGLang
    "thinking.type": _switch_type,  # Anthropic, DeepSeek, Moonshot, Z.ai
    "thinking.enabled": _flag("on"),
    "enable_reasoning": _flag("on"),
    "disable_reasoning": _flag("on", inverted=True),  # Cerebras
    "reasoning_effort": _effort,  # OpenAI
    "reasoning.effort": _effort,  # OpenRouter
    "reasoning.reasoning_effort": _effort,  # SGLang
    "thinking.effort": _effort,  # SGLang
    "output_config.effort": _effort,  # Anthropic
    "thinking_budget": _budget,  # DashScope
    "thinking_token_budget": _budget,  # vLLM
    "reasoning.max_tokens": _budget,  # OpenRouter
    "thinking.budget_tokens": _budget,  # Anthropic, Fireworks
    "thinking.token_budget": _budget,  # Cohere
    "thinking_budget_tokens": _budget,  # llama.cpp
    "reasoning_budget_tokens": _budget,  # llama.cpp
    "reasoning_budget": _budget,  # NVIDIA
    "max_thinking_tokens": _budget,  # NVIDIA, SGLang
    "nvext.max_thinking_tokens": _budget,  # NVIDIA
    "custom_params.thinking_budget": _budget,  # SGLang
    "think": _shorthand,  # Ollama
    "thinking": _shorthand,
    "reasoning": _shorthand,
    "answer_reserve": _reserve,
    "stop_loops": _flag("stop_loops"),
    "include_reasoning": _flag("shown"),  # vLLM, Groq
    "reasoning.exclude": _flag("shown", inverted=True),  # OpenRouter
    "reasoning_format": _choice("shown", hidden=False),  # Groq, Cerebras
    "thinking.display": _choice("shown", omitted=False),  # Anthropic
    "preserve_thinking": _flag("keep"),  # DashScope
    "clear_thinking": _flag("keep", inverted=True),  # Cerebras
    "thinking.clear_thinking": _flag("keep", inverted=True),  # Z.ai
    "thinking.keep": _choice("keep", all=True),  # Moonshot
    "reasoning_history": _choice("keep", preserved=True, interleaved=False, disabled=False),  # Fireworks
    "reasoning.context": _choice("keep", all_turns=True, current_turn=False),  # OpenAI
    **_gemini("google"),
    **_gemini("extra_body.google"),
}
_PATHS = [(name, *name.split(".")) for name in _PARSERS]
CONTROL_FIELDS = frozenset(path[1] for path in _PATHS)
# A bad value in one of these, or a contradiction between two, gets a 400. The other fields are some provider's own,
# which an engine would ignore. So they yield to these, and a value that we do not know is ignored.
_CHECKED = frozenset({
    "enable_thinking", "reasoning.enabled", "thinking.type", "reasoning_effort", "reasoning.effort", "thinking.effort",
    "thinking_budget", "thinking_token_budget", "reasoning.max_tokens", "thinking.budget_tokens", "thinking",
    "reasoning", "answer_reserve", "include_reasoning", "reasoning.exclude", "stop_loops",
})  # fmt: skip
_SHARED_WITH_ENGINE = ("custom_params", "nvext")  # objects in which an engine would act on a control itself


def read_controls(body: Json) -> Controls:
    """Returns the controls that a request's fields add up to.

    Raises a 400 if a field in `_CHECKED` has a bad value, or if two such fields contradict each other.
    """
    if CONTROL_FIELDS.isdisjoint(body):
        return _NO_CONTROLS
    return controls_from(wishes_of(body))


def wishes_of(body: Json) -> Wishes:
    """Returns what a request's fields say about each control. A field that expresses no preference is left out."""
    wishes: Wishes = {}
    for name, *path in _PATHS:
        if (value := _value_at(body, path)) not in _BLANK and not _is_for_engine(body, name):
            try:
                control, setting = _PARSERS[name](value, name)
            except ApiError:
                if name in _CHECKED:
                    raise
                continue
            if setting is not None:
                wishes.setdefault(control, {})[name] = setting
    return wishes


def controls_from(wishes: Wishes) -> Controls:
    settings = defaultdict[str, dict[str, Any]](dict, wishes)
    effort_field, effort = _deciding_field(settings["effort"])
    budget_field, budget = _deciding_field(settings["budget"])
    on_field, on = _deciding_field(settings["on"])
    if on is None or on_field in _STRICT_SWITCHES:
        implied = {
            effort_field or "effort": None if effort is None else effort != "none",
            budget_field or "budget": True if budget and budget > 0 else None,
        }
        on_field, on = _deciding_field({**settings["on"], **implied})
    elif not on:
        effort = budget = budget_field = None
    elif effort == "none":
        effort = None
    if budget == 0:  # a budget of zero turns thinking off, whatever else was asked for
        on_field, on = budget_field, False
    return Controls(
        on=on,
        effort=effort,
        budget=None if budget == _UNLIMITED else budget,
        unlimited=budget == _UNLIMITED,
        reserve=_deciding_field(settings["reserve"])[1],
        hide=_deciding_field(settings["shown"])[1] is False or False in settings["shown"].values(),
        on_field=on_field,
        budget_field=budget_field,
        keep=_deciding_field(settings["keep"])[1],
        stop_loops=_deciding_field(settings["stop_loops"])[1],
    )


def without_controls(body: Json) -> Json:
    """Returns a copy without the controls that the proxy applies, so that no engine applies one a second time."""
    rest = {name: value for name, value in body.items() if name not in _PARSERS}
    for name in _SHARED_WITH_ENGINE:
        if isinstance(members := rest.get(name), dict):
            rest[name] = {
                member: value
                for member, value in members.items()
                if f"{name}.{member}" not in _PARSERS or _is_for_engine(body, f"{name}.{member}")
            }
    return rest


def asks_for_inline(body: Json) -> bool:
    """Whether the request asks for its thinking inside `content`, with SGLang's field or with Groq's."""
    separate = coerced(body.get("separate_reasoning", True), bool)
    return separate is False or _word(body.get("reasoning_format")) == "raw"


def _is_for_engine(body: Json, name: str) -> bool:
    """Whether the field is an argument of a logit processor that the caller sent."""
    return name.startswith("custom_params.") and bool(body.get("custom_logit_processor"))


def _value_at(value: object, path: list[str]) -> object:
    """Returns the value at a path of nested objects, or None if there is none."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _word(value: object) -> str:
    """Returns a string trimmed and in lower case, or an empty string for any other value."""
    return value.strip().lower() if isinstance(value, str) else ""


def _deciding_field(settings: dict[str, Any]) -> tuple[str | None, Any]:
    """Returns the name and setting of the field that decides one control, or two Nones if no field sets it.

    A field in `_CHECKED` wins over any other. Raises a 400 if two such fields differ.
    """
    given = [(name, value) for name, value in settings.items() if value is not None]
    given.sort(key=lambda pair: pair[0] not in _CHECKED)
    for name, value in given[1:]:
        if value != given[0][1] and name in _CHECKED:
            raise ApiError(400, "contradiction", f"`{name}` contradicts `{given[0][0]}`.", param=name)
    return given[0] if given else (None, None)
