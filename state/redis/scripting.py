"""Runs an operation of the Lua script in `script/`, and says what the server's refusal of one means."""

import errno
import hashlib
from importlib import resources
from typing import Any

from redis.exceptions import ClusterError, NoScriptError, RedisError, ResponseError, TryAgainError

from state.redis.clients import Client
from state.store import Postponed, Rejected, Unavailable

# Each part may use the locals of those before it.
_PARTS = ("records", "sessions", "streams", "responses", "slots", "main")
_SCRIPT = b"\n".join((resources.files("state.redis") / "script" / f"{part}.lua").read_bytes() for part in _PARTS)
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class Full(Unavailable):
    """The server has reached its `maxmemory`, and may evict nothing."""


async def evaluate(client: Client, key: str, *arguments: str | bytes) -> Any:
    """Runs an operation on one key, or on the scope whose prefix `key` is. The script is sent only if it is missing.

    A scope's keys cannot be declared, since the script finds them in its indexes. While their slot moves they lie on
    two nodes, and neither may run it. So two keys are declared that never exist: the old node then redirects the call,
    and the new one refuses it until the slot is its own.
    """
    keys = (key, f"{key}absent") if key.endswith(":") else (key,)
    try:
        try:
            return await client.evalsha(_SHA, len(keys), *keys, *arguments)
        except NoScriptError:
            return await client.eval(_SCRIPT, len(keys), *keys, *arguments)
    except (ResponseError, ClusterError) as error:
        if type(error) in (TryAgainError, ClusterError):  # the second is the end of a client's redirections
            raise Postponed from None
        if str(error).startswith("DAMAGED"):
            raise Rejected from None
        if "when used memory" in str(error):
            raise Full from None
        raise
    except (RedisError, OSError) as error:
        if _lacks_descriptor(error):
            raise Postponed from None
        raise


def _lacks_descriptor(error: BaseException | None) -> bool:
    while error and getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
        error = error.__context__
    return error is not None
