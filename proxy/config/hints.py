"""Tells an operator what a wrong name or shape in the settings was probably meant to be."""

import difflib
from collections.abc import Iterable, Sequence
from typing import get_args

from pydantic import BaseModel

from proxy.config.settings import ModelRule, Settings

PER_MODEL = "it is set for each model, under [[models]] in the config file"
_AS_ALIAS = "give the model a name under [[aliases]], and set this in its `defaults`"
_ELSEWHERE = {
    "thinking_budget": "it is `budget`, under [[models]] in the config file",
    "alias": "an alias is an entry of its own, under [[aliases]]",
    **dict.fromkeys(("enable_thinking", "reasoning_effort", "temperature", "top_p", "max_tokens"), _AS_ALIAS),
}
# What to write instead, where a table was given for a plain value or the reverse.
_OTHER_SHAPE = {
    ("backends", "model_type"): "must be a table with a `url`; did you mean backend?",
    ("backends", "tuple_type"): "must be tables, each headed [[backends]]; did you mean backend?",
    ("backend", "string_type"): "must be a URL; did you mean [[backends]]?",
    ("api_key", "string_type"): "must be a key in quotes; a key with a name goes under [[callers]]",
}


def for_unknown(place: Sequence[str | int]) -> str | None:
    """Returns advice on a key that does not exist. `place` is its path from the top of the file."""
    *outer, name = map(str, place)
    if not outer:
        if name in ModelRule.model_fields:
            return PER_MODEL
        close = _closest(name, (*Settings.model_fields, *ModelRule.model_fields))
        if close and close not in Settings.model_fields and name not in _ELSEWHERE:
            return f"did you mean {close}, under [[models]]?"
        return _ELSEWHERE.get(name) or (close and f"did you mean {close}?")
    if (table := _table_of(outer[0])) is None or len(outer) != 2:
        return None
    close = _closest(name, table.model_fields)
    if name in Settings.model_fields:  # in TOML, a key that follows a table's heading is in that table
        return f"{f'did you mean {close}? If not, ' if close else ''}move it above the first table of the file"
    return (_ELSEWHERE.get(name) if table is ModelRule else None) or (close and f"did you mean {close}?")


def for_wrong_shape(place: Sequence[str | int], kind: str) -> str | None:
    """Returns a message to use in place of pydantic's, whose type of error is `kind`, if a better one is known."""
    if not place or any(isinstance(part, str) for part in place[1:]):
        return None
    name = str(place[0])
    if _table_of(name) and kind in ("model_type", "tuple_type"):
        return _OTHER_SHAPE.get((name, kind), f"must be tables, each headed [[{name}]]")
    return _OTHER_SHAPE.get((name, kind))


def _closest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1)), None)


def _table_of(setting: str) -> type[BaseModel] | None:
    """Returns the class of a setting's entries, if it is an array of tables."""
    field = Settings.model_fields.get(setting)
    entry = next(iter(get_args(field.annotation)), None) if field else None
    return entry if isinstance(entry, type) and issubclass(entry, BaseModel) else None
