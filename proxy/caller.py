"""Describes who is calling, what they may use, and which of their headers an engine sees."""

import hashlib
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from backends.backend import Backend
from middleware.errors import ApiError
from state.slots import Slot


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
    max_streams: int | None = None
    max_budget: int | None = None
    models: tuple[str, ...] | None = None  # globs; None allows every model
    slot: Slot | None = None  # what counts this request against the caller's `max_streams`

    @property
    def session_name(self) -> str | None:
        """Returns the name under which the caller's session is stored, if there is a session."""
        return session_name(self.session) if self.session else None

    def in_session(self, session: str | None) -> "Caller":
        return replace(self, session=session)

    def may_use(self, model: str | None, alias: str | None, served: str | None = None) -> bool:
        """Whether `models` allows a request for `model`, or for the `alias` that stands for it.

        `served` is the model that would answer, once that is known. It must be allowed too, since an engine picks a
        model for a request that names none, and SGLang takes any name.
        """
        return self._lists(alias) or all(self._lists(name) for name in (model, served) if name)

    def check_model(self, model: str | None, alias: str | None, served: str | None = None) -> None:
        """Raises a 403 error unless `may_use` is true."""
        if not self.may_use(model, alias, served):
            asked = f"the model that serves `{(alias or model or '')[:256]}`" if model else "the default model"
            message = f"The caller `{self.name}` may not use {asked}. GET /v1/models lists the models it may use."
            raise ApiError(403, "model_not_allowed", message, param="model", kind="permission_error")

    def _lists(self, name: str | None) -> bool:
        return self.models is None or (name is not None and any(fnmatchcase(name, glob) for glob in self.models))

    def headers_for(self, backend: Backend) -> dict[str, str]:
        """Returns the headers for an engine request, with the backend's key or else the caller's own.

        The backend's key goes only with a caller whom the proxy has checked, or it would unlock the engine for all.
        """
        return {**self.forwarded, **(backend.credential if self.checked and backend.credential else self.credential)}


def session_name(session: str) -> str:
    """Returns the name under which a session is stored, which is a hash of the id that its client chose."""
    return hashlib.sha256(session.encode(errors="surrogateescape")).hexdigest()[:32]
