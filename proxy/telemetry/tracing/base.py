"""Defines what the rest of the proxy sees of tracing. These classes are also what runs when it is off."""

from collections.abc import Mapping, Sequence
from typing import Self

from middleware.events import Usage
from middleware.output.choice import Choice
from middleware.types import Json


class Unusable(Exception):
    """The variables ask for tracing that cannot be had. The message names the variable, and holds no secret."""


class LegSpan:
    """Stands for one request to an engine. As a context manager, it ends with its block."""

    def headers(self, given: Mapping[str, str]) -> dict[str, str]:
        """Returns a copy of the headers for the engine, which name this span as the parent of the engine's own."""
        return dict(given)

    def note_output(self, choices: Sequence[Choice], usage: Usage | None) -> None:
        """Takes the choices as the leg has left them, and the engine's usage."""

    def note_status(self, status: int) -> None:
        """Takes the status of a relayed reply. The span ends here if that is an error, and else with its request."""

    def end(self, error: BaseException | None = None) -> None:
        """Ends the span, unless it has ended already."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(error)


class RequestSpan:
    """Stands for one request, from its arrival until its log line is written."""

    trace_id: str | None = None

    def as_parent(self) -> dict[str, str]:
        """Returns the headers with which another proxy can begin a child of this span."""
        return {}

    def note_request(self, body: Json) -> None:
        """Takes the sampling parameters from a body in Chat's shape."""

    def leg(self, backend: str, path: str, body: Json) -> LegSpan:
        """Begins the span of a request to an engine. The body is not kept."""
        return NO_LEG

    def end(self, fields: Json, served_model: str | None) -> None:
        """Ends the span with the fields of the request's log line, and with it any leg that is still open."""


class Tracer:
    """Begins the spans of one worker's requests."""

    def begin(self, method: str, route: str | None, headers: Mapping[str, str]) -> RequestSpan:
        """Begins a request's span, as a child of the span that its headers name, if there is one."""
        return NO_SPAN

    async def close(self) -> None:
        """Sends the spans that are waiting, and gives up after a short time."""


NO_LEG = LegSpan()
NO_SPAN = RequestSpan()
