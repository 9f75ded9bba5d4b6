"""Describes who is calling, and which of their headers an engine sees."""

import hashlib
from dataclasses import dataclass, replace

from backends.backend import Backend


@dataclass(frozen=True, slots=True)
class Caller:
    scope: str  # all that is stored for this caller is stored under it
    anonymous: bool
    checked: bool  # by the proxy itself
    session: str | None
    credential: dict[str, str]
    forwarded: dict[str, str]

    @property
    def session_name(self) -> str | None:
        return session_name(self.session) if self.session else None

    def in_session(self, session: str | None) -> "Caller":
        return replace(self, session=session)

    def headers_for(self, backend: Backend) -> dict[str, str]:
        """The backend's key goes only with a caller whom we have checked, or we would unlock the engine for all."""
        return {**self.forwarded, **(backend.credential if self.checked and backend.credential else self.credential)}


def session_name(session: str) -> str:
    return hashlib.sha256(session.encode(errors="surrogateescape")).hexdigest()[:32]
