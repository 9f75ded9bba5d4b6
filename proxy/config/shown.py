"""Turns settings into JSON that is safe to print: keys, seal keys and the Redis password are hidden."""

from typing import Any

from pydantic import BaseModel

from middleware.types import Json

HIDDEN = "***"


def shown(table: BaseModel) -> Json:
    """Returns the fields of a table that differ from their defaults. A field is a secret if it has `repr=False`."""
    values: Json = {}
    for name, field in type(table).model_fields.items():
        value = getattr(table, name)
        if not field.is_required() and value == field.get_default(call_default_factory=True):
            continue
        if name == "redis":
            values[name] = redis_url(value)
        elif field.repr:
            values[name] = _plain(value)
        else:
            values[name] = [HIDDEN] * len(value) if isinstance(value, tuple) else HIDDEN
    return values


def redis_url(url: str) -> str:
    """Returns a Redis URL without its login and its options, either of which can hold a password."""
    scheme, _, rest = url.partition("://")
    place, has_options, options = rest.partition("?")
    if "@" in options:  # a password has an unescaped ? or @, so its end is in doubt
        return f"{scheme}://{HIDDEN}"
    _, has_login, address = place.rpartition("@")
    return f"{scheme}://{f'{HIDDEN}@' if has_login else ''}{address}{f'?{HIDDEN}' if has_options else ''}"


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return shown(value)
    return [_plain(each) for each in value] if isinstance(value, tuple) else value
