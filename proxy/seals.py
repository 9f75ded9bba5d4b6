"""Keeps the secrets with which thinking is sealed, so that any replica can open what another has sealed."""

import contextlib
import secrets
import time
from collections.abc import Sequence

from middleware.apis.seal import Seal, cipher_for
from state.store import Store, Unavailable

_RENEWAL_SECONDS = 60
_MOST_KEPT = 4


class Seals:
    """Uses the operator's secrets, or else the one that all proxies share through the store.

    Until the store answers, this process seals with a secret of its own. It offers the store its current secret each
    time, so a Redis that has lost its data gets the old one back.
    """

    def __init__(self, store: Store, configured: Sequence[str]) -> None:
        self._store = None if configured else store
        given = [secret.encode() for secret in configured] or [secrets.token_bytes(32)]
        self._secret = given[0]
        self._ciphers = [cipher_for(secret) for secret in given]
        self._renewed = float("-inf")

    async def for_scope(self, scope: str) -> Seal:
        if self._store and self._store.available and time.monotonic() - self._renewed > _RENEWAL_SECONDS:
            with contextlib.suppress(Unavailable):
                self._adopt(await self._store.shared_secret(self._secret))
        return Seal(self._ciphers, scope)

    def _adopt(self, secret: bytes) -> None:
        self._renewed = time.monotonic()
        if secret != self._secret:
            self._secret, self._ciphers = secret, [cipher_for(secret), *self._ciphers][:_MOST_KEPT]
