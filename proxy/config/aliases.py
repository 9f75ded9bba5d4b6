"""Defines the `[[aliases]]` table, and a model's sampling defaults."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, Field, JsonValue, ValidationError

from middleware.apis.base import Options
from middleware.apis.chat.decode import decode
from middleware.errors import ApiError
from middleware.request.controls import CONTROL_FIELDS
from middleware.request.preset import Preset
from proxy.config import globs
from proxy.config.table import Table

_Number = Annotated[float, Field(allow_inf_nan=False)]
# These say what a request is, or how its reply is delivered, so only the client can set them.
_CLIENTS_OWN = ("model", "messages", "stream", "stream_options", "n")
_OTHER_COMMON_FIELDS = ("max_tokens", "max_completion_tokens", "min_tokens", "chat_template_kwargs", "response_format")
# An engine would ignore these without a word. The first are settings, and the others are not Chat's names.
_MODELS_OWN = (
    *("max_budget", "effort_budgets", "wrap_up", "schema_after_thinking"),
    *("format", "tool_syntax", "thinking_sampling", "non_thinking_sampling"),
)
_CHATS_NAMES = {
    "budget": "thinking_budget",
    "budget_tokens": "thinking_budget",
    "effort": "reasoning_effort",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "stop_sequences": "stop",
}


class Sampling(Table):
    """Holds the sampling values that a model gets if a request has none."""

    temperature: Annotated[_Number, Field(ge=0)] | None = None
    top_p: Annotated[_Number, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[_Number, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[_Number, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[_Number, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[_Number, Field(gt=0)] | None = None


def _chat_fields(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Checks request fields as a request's would be. An unknown one is left to the engine, unless it looks mistyped."""
    known = {*Sampling.model_fields, *CONTROL_FIELDS, *_OTHER_COMMON_FIELDS}
    for name in fields:
        if name in _CLIENTS_OWN:
            raise ValueError(f"`{name}` can be set only by the client")
        if name in _MODELS_OWN:
            raise ValueError(f"`{name}` is not a request field; it is set for each model, under [[models]]")
        close = [_CHATS_NAMES[name]] if name in _CHATS_NAMES else difflib.get_close_matches(name, known, 1, 0.88)
        if close and name not in known:
            raise ValueError(f"`{name}` is not a request field; did you mean {close[0]}?")
    try:
        sampling = Sampling.model_validate({name: fields[name] for name in fields.keys() & Sampling.model_fields})
        decode({**fields, "messages": [{"role": "user", "content": ""}]}, Options())
    except ValidationError as error:
        raise ValueError(f"`{error.errors()[0]['loc'][0]}`: {error.errors()[0]['msg']}") from None
    except ApiError as error:
        raise ValueError(error.message) from None
    return {**fields, **sampling.model_dump(exclude_none=True)}


_ChatFields = Annotated[dict[str, JsonValue], AfterValidator(_chat_fields)]


class Alias(Table):
    """Gives a model another name, and request fields that go with that name."""

    name: str = Field(min_length=1)  # or a glob
    model: str = Field(min_length=1)
    defaults: _ChatFields = Field(default_factory=dict)
    overrides: _ChatFields = Field(default_factory=dict)

    @property
    def is_glob(self) -> bool:
        return globs.is_glob(self.name)

    @property
    def preset(self) -> Preset:
        return Preset(self.model, self.defaults, self.overrides, self.name)


def with_distinct_names(aliases: tuple[Alias, ...]) -> tuple[Alias, ...]:
    names = [alias.name for alias in aliases]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two aliases are named {repeated!r}")
    return aliases


def alias_among(aliases: Sequence[Alias], name: object) -> Alias | None:
    """Returns the alias with exactly this name, or else the first whose glob matches it."""
    if not (aliases and name and isinstance(name, str)):
        return None
    exact = next((alias for alias in aliases if alias.name == name), None)
    return exact or next((alias for alias in aliases if fnmatchcase(name, alias.name)), None)
