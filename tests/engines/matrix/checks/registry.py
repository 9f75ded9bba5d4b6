"""The list of checks. A check is a coroutine that takes an `Asker`, and raises `Mismatch` if the proxy is wrong."""

from collections.abc import Callable
from dataclasses import dataclass

CHECKS = {}


@dataclass
class Check:
    name: str
    run: Callable
    applies: Callable  # takes the set-up and its family
    needs_quiet: bool  # whether it must run alone, since an engine that is busy joins tokens into one chunk


def check(applies=lambda set_up, family: set_up.stream_interval == 1, needs_quiet=False):
    """Makes a decorator that adds a check under its function's name."""

    def add(function):
        CHECKS[function.__name__] = Check(function.__name__, function, applies, needs_quiet)
        return function

    return add


def on_vllm(set_up, family):
    """Is the `applies` of a check that chooses how many tokens a step has, which only vLLM's puppet can do."""
    return set_up.engine == "vllm"


def only_if(condition):
    """Makes a check's `applies` from a condition on the family."""
    return lambda set_up, family: set_up.stream_interval == 1 and condition(family)
