"""Decides how many tokens the proxy can wait for at a time, when the client sees none of them before the end.

Each chunk of a stream costs an engine's front end several times as much as a token does. So the engine is asked for
steps that are no finer than the request needs.
"""

from typing import NamedTuple

_UNWATCHED = 128  # tokens; larger steps save little more
_WATCHED = 32  # for a session's live counts, and for the watch on loops
_BEFORE_CUT = 8  # for a cut that any token may cause, which wastes the rest of its step
_SHARE_OF_BUDGET = 16  # a step is at most this fraction of a budget, which bounds what the cut wastes
_SLOWEST_TOKEN = 10  # seconds; no step of a generation that keeps this pace outlasts `engine_timeout`
_HANGING_RATE = 3  # tokens a second; no step of a generation that is faster outlasts `hang_timeout`
_SHORT_TIMEOUT = 60  # seconds; an operator who sets less wants a silent request noticed, which takes a stream


class Pace(NamedTuple):
    """Says how coarse the engine's reply may be."""

    step: int = 1  # the most tokens in a step, for an engine that lets a request choose
    whole: bool = False  # nothing needs any token before the end


class Patience(NamedTuple):
    """Holds the operator's limits on an engine's silence, in seconds."""

    engine_timeout: float
    hang_timeout: float


EACH_TOKEN = Pace()


def pace_for(
    patience: Patience, *, in_session: bool, in_pool: bool, budget: int | None, may_cut: bool, cuts_anywhere: bool
) -> Pace:
    """Returns the pace for a reply that is not streamed.

    `budget` is the number of thinking tokens at which a cut is expected. `cuts_anywhere` says that a stop string or the
    start of an answer may end a leg.
    """
    steps = [_WATCHED if in_session or may_cut else _UNWATCHED, int(patience.engine_timeout / _SLOWEST_TOKEN)]
    if in_pool:
        steps.append(int(patience.hang_timeout * _HANGING_RATE))
    if budget is not None:
        steps.append(budget // _SHARE_OF_BUDGET)
    if cuts_anywhere:
        steps.append(_BEFORE_CUT)
    return Pace(max(min(steps), 1), whole=not (in_session or may_cut) and patience.engine_timeout >= _SHORT_TIMEOUT)
