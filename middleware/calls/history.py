"""Makes the ids of tool calls, and prepares a conversation's earlier calls for the model's template."""

import hashlib
import re
import secrets
from collections import defaultdict, deque

import orjson

from middleware.calls.tools import function_of
from middleware.formats.syntax import Syntax
from middleware.types import Json

_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}")


def new_call_id(syntax: Syntax | None = None, name: str = "", index: int = 0) -> str:
    """Returns an id in the form that the template needs. `index` counts the calls of the whole conversation."""
    return fitted_id(f"call_{secrets.token_hex(12)}", syntax, name, index)


def fitted_id(given: str, syntax: Syntax | None, name: str, index: int) -> str:
    """Returns the id that the template gets for a call. It is the same on every turn, which keeps the prefix cached."""
    form = syntax.call_id if syntax else "any"
    if form == "name_and_index":
        return f"functions.{name}:{index}"
    if form == "nine_characters" and not _NINE_CHARACTERS.fullmatch(given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def as_arguments(text: str) -> str:
    """Returns a call's arguments as a JSON object. Text that is none is wrapped in one, since engines refuse it."""
    if is_json_object(text):
        return text
    return orjson.dumps({"INVALID_JSON": text} if text.strip() else {}).decode()


def count_calls(messages: list[Json]) -> int:
    return sum(len(message.get("tool_calls") or ()) for message in messages)


def with_calls_fitted(messages: list[Json], syntax: Syntax | None) -> list[Json]:
    """Returns the messages with every call's arguments an object, and its id in the form that `syntax` needs.

    A call that was cut short comes back with broken arguments on every later turn, and SGLang would refuse them all.
    """
    fitted, index = [], 0
    new_ids: defaultdict[str, deque[str]] = defaultdict(deque)  # for the last turn's calls, whose ids may repeat
    for message in messages:
        if calls := message.get("tool_calls"):
            new_ids.clear()
            new_calls = [_fitted_call(call, syntax, at) for at, call in enumerate(calls, index)]
            for call, new in zip(calls, new_calls, strict=True):
                if isinstance(call.get("id"), str):
                    new_ids[call["id"]].append(new["id"])
            index += len(calls)
            fitted.append(message if new_calls == calls else {**message, "tool_calls": new_calls})
        elif isinstance(answered := message.get("tool_call_id"), str) and (ids := new_ids.get(answered)):
            new_id = ids.popleft() if len(ids) > 1 else ids[0]
            fitted.append(message if new_id == answered else {**message, "tool_call_id": new_id})
        else:
            fitted.append(message)
    return fitted


def _fitted_call(call: Json, syntax: Syntax | None, index: int) -> Json:
    if not (function := function_of(call)):
        return call
    if isinstance(arguments := function.get("arguments"), str) and not is_json_object(arguments):
        call = {**call, "function": {**function, "arguments": as_arguments(arguments)}}
    if syntax and syntax.call_id != "any" and isinstance(call.get("id"), str):
        call = {**call, "id": fitted_id(call["id"], syntax, function["name"], index)}
    return call
