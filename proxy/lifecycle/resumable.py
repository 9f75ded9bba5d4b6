"""Tells the lifecycle that a reply is stored as a resumable stream."""

from dataclasses import dataclass

from middleware.output.journal import Progress


@dataclass(frozen=True, slots=True)
class Resumable:
    """Describes the resumable stream that an exchange writes."""

    name: str
    owner: str  # this proxy holds the stream's lease under that name
    inherited: Progress | None = None  # how far another proxy got
    background: bool = False  # it has no client of its own
