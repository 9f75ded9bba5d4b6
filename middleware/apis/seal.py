"""Encrypts thinking, so that a client can carry it to its next request without being able to read or change it."""

import base64
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

# Clients keep sealed thinking in their saved conversations, so later releases must open what begins with this.
_PREFIX = "tp01"


def cipher_for(secret: bytes) -> AESSIV:
    """Returns the cipher for a secret.

    AES-SIV needs no nonce, so the same thinking always gives the same text. A proxy that takes a stream over can
    therefore repeat what the client has already been sent.
    """
    return AESSIV(HKDF(SHA256(), length=64, salt=None, info=b"thinkproxy thinking").derive(secret))


@dataclass(frozen=True, slots=True)
class Seal:
    """Seals and opens one caller's thinking. The first cipher seals, and any of them may open."""

    ciphers: Sequence[AESSIV] = ()
    scope: str = ""  # this stands for the caller

    def encrypt(self, thinking: str) -> str:
        """Returns the thinking, which must not be empty, as text that is valid base64."""
        return _PREFIX + base64.b64encode(self.ciphers[0].encrypt(thinking.encode(), [self.scope.encode()])).decode()

    def decrypt(self, sealed: str | None) -> str | None:
        """Returns the thinking, or None if the text is another provider's, another caller's, or has been changed."""
        if not (sealed and sealed.startswith(_PREFIX)):
            return None
        for cipher in self.ciphers:
            with contextlib.suppress(InvalidTag, ValueError):
                data = base64.b64decode(sealed.removeprefix(_PREFIX), validate=True)
                return cipher.decrypt(data, [self.scope.encode()]).decode()
        return None


NO_SEAL = Seal()  # for an API that seals nothing
