"""Holds what differs between kinds of engine: their fields, their routes and their faults.

To add an engine, subclass `Dialect` in a file of its own, and list it in `DIALECTS`.
"""

from backends.dialects.base import Dialect
from backends.dialects.sglang import Sglang
from backends.dialects.vllm import Vllm

VLLM: Dialect = Vllm()
SGLANG: Dialect = Sglang()
DIALECTS = (VLLM, SGLANG)  # an engine that does not name itself is tried in this order


def dialect_of(owner: object) -> Dialect | None:
    """Returns the dialect that a model's `owned_by` names, if it names one."""
    return next((dialect for dialect in DIALECTS if str(owner).startswith(dialect.name)), None)
