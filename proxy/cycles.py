"""Keeps requests out of reference cycles, where their prompts would wait for a rare full collection."""

import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def weakly(method: Callable[P, T]) -> Callable[P, T]:
    """For a callback that an object gives to one of its own parts."""
    function, owner = method.__func__, weakref.proxy(method.__self__)  # type: ignore[attr-defined]
    return lambda *args, **kwargs: function(owner, *args, **kwargs)


def drop_frames(error: BaseException | None) -> None:
    """The frames in an error's traceback mostly hold the error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__, error = None, error.__cause__ or error.__context__
