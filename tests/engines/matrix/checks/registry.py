"""The list of checks. A check is a coroutine that takes an `Asker`, and raises `Mismatch` if the proxy is wrong."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

CHECKS = {}


@dataclass
class Check:
    name: str
    run: Callable
    applies: Callable  # takes the set-up and its family
    needs_quiet: bool  # whether it must run alone, since an engine that is busy joins tokens into one chunk
    needs_thinking: bool  # whether it is only for families that reason
    ways: list  # pairs of an API and whether to stream

    def is_for(self, set_up, family):
        return (family.reasons or not self.needs_thinking) and self.applies(set_up, family)


def one_token_a_step(set_up, family):
    return set_up.stream_interval == 1


def check(applies=one_token_a_step, *, needs_quiet=False, needs_thinking=True, apis=("chat",), streams=(True, False)):
    """Makes a decorator that adds a check under its function's name."""

    def add(function):
        ways = list(itertools.product(apis, streams))
        CHECKS[function.__name__] = Check(function.__name__, function, applies, needs_quiet, needs_thinking, ways)
        return function

    return add


def on_vllm(set_up, family):
    """Is the `applies` of a check that chooses how many tokens a step has, which only vLLM's puppet can do."""
    return set_up.engine == "vllm"


def only_if(condition):
    """Makes a check's `applies` from a condition on the family."""
    return lambda set_up, family: set_up.stream_interval == 1 and condition(family)
