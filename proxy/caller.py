"""Describes who is calling, and which of their headers an engine sees."""

import hashlib
from dataclasses import dataclass, replace

from backends.backend import Backend


@dataclass(frozen=True, slots=True)
class Caller:
    """Identifies who sent a request, and holds the headers that go on to an engine for them."""

    scope: str  # all that is stored for this caller is stored under it
    anonymous: bool  # the caller gave no key
    checked: bool  # the proxy itself has checked the key
    session: str | None  # the id that the client chose
    credential: dict[str, str]  # the headers that carry the caller's key
    forwarded: dict[str, str]  # the other headers that an engine sees
    name: str | None = None  # this and the limits come from the caller's entry in `callers`, if it has one
    tenant: str | None = None
    max_budget: int | None = None
    models: tuple[str, ...] | None = None  # globs; None allows every model

    @property
    def session_name(self) -> str | None:
        """Returns the name under which the caller's session is stored, if there is a session."""
        return session_name(self.session) if self.session else None

    def in_session(self, session: str | None) -> "Caller":
        return replace(self, session=session)

    def headers_for(self, backend: Backend) -> dict[str, str]:
        """Returns the headers for an engine request, with the backend's key or else the caller's own.

        The backend's key goes only with a caller whom the proxy has checked, or it would unlock the engine for all.
        """
        return {**self.forwarded, **(backend.credential if self.checked and backend.credential else self.credential)}


def session_name(session: str) -> str:
    """Returns the name under which a session is stored, which is a hash of the id that its client chose."""
    return hashlib.sha256(session.encode(errors="surrogateescape")).hexdigest()[:32]
