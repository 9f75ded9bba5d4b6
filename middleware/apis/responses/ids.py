"""Makes and reads the ids of responses and their items.

Each holds the name under which its response is stored, so an item can be found with no index. The letters `tp` tell
these ids from those of responses that an engine has made and stored itself.
"""

import re
from typing import NamedTuple

_RESPONSE = re.compile(r"resp_tp([0-9a-f]{32})")
_ENGINES_RESPONSE = re.compile(r"resp_[0-9a-f]{16,32}")
_ITEM = re.compile(r"[a-z]+_tp([0-9a-f]{32})_(in)?([0-9]{1,9})")


class ItemPlace(NamedTuple):
    """Says where a stored item is."""

    response: str
    is_input: bool
    position: int


def response_id(name: str) -> str:
    return f"resp_tp{name}"


def output_id(prefix: str, name: str, position: int) -> str:
    return f"{prefix}_tp{name}_{position}"


def input_id(name: str, position: int) -> str:
    return f"item_tp{name}_in{position}"


def name_in(response_id: object) -> str | None:
    """Returns the name of the stored response that an id stands for, or None if no proxy made that id."""
    found = _RESPONSE.fullmatch(response_id) if isinstance(response_id, str) else None
    return found[1] if found else None


def is_engines(response_id: object) -> bool:
    return isinstance(response_id, str) and bool(_ENGINES_RESPONSE.fullmatch(response_id))


def place_of(item_id: object) -> ItemPlace | None:
    found = _ITEM.fullmatch(item_id) if isinstance(item_id, str) else None
    return ItemPlace(found[1], bool(found[2]), int(found[3])) if found else None
