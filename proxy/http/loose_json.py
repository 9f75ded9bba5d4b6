"""Rewrites what Python's `json` module reads and JSON forbids, since the engines parse bodies with that module."""

import re

_MOST = 10_000  # the most rewrites of each kind, since each is a call that holds up other streams
_HIGH, _LOW = rb"u[dD][89abAB][0-9a-fA-F]{2}", rb"u[dD][c-fC-F][0-9a-fA-F]{2}"
# Each pattern skips ahead to the next thing to rewrite, or else takes the rest, so that no byte is read twice.
_HALF_PAIR = re.compile(
    rb"((?:[^\\]++|\\%b\\%b|\\(?!%b|%b).)*+)(?:(\\u....)|.*)" % (_HIGH, _LOW, _HIGH, _LOW), re.DOTALL
)
_CONSTANT = re.compile(rb'((?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+)(?:(NaN|-?Infinity)|.*)', re.DOTALL)


def as_json(raw: bytes) -> bytes:
    """Returns a body with U+FFFD for each half of a surrogate pair, and with `NaN` and `Infinity` as strings.

    The engines convert such a string back wherever they expect a number.
    """
    raw = _HALF_PAIR.sub(lambda found: found[1] + rb"\ufffd" if found[2] else found[0], raw, _MOST)
    return _CONSTANT.sub(lambda found: b'%b"%b"' % (found[1], found[2]) if found[2] else found[0], raw, _MOST)
