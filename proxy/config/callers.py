"""Defines a `[[callers]]` table, which gives a name and limits to whoever holds its keys."""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from middleware.formats.schema import OneOrMore
from proxy.config.table import Key, Table, Tokens


def digest_of(key: str) -> str:
    """Returns a key's SHA-256 hash, in the form that `key_sha256` takes."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def _name(name: str) -> str:
    """Checks that a name is fit for a log line and a metric's label.

    Its accents are composed, since an editor that saved them another way would cost the caller its state.
    """
    name = unicodedata.normalize("NFC", name)
    if not (0 < len(name) <= 64 and name.isprintable() and name == name.strip()):
        raise ValueError("must be 1 to 64 printable characters, with no space at either end")
    return name


def _digest(digest: str) -> str:
    """Checks a key's hash, and returns it in lower case."""
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
        raise ValueError("must be 64 hexadecimal digits, as `printf %s KEY | sha256sum` prints")
    if digest.lower() in (digest_of(""), digest_of("\n")):
        raise ValueError("is the hash of an empty key")
    return digest.lower()


_Text = Annotated[str, Field(min_length=1)]


class NamedCaller(Table):
    """Holds a caller's name, keys and limits. Loading the settings adds the keys of files and variables to `key`."""

    name: Annotated[str, AfterValidator(_name)]
    key: Annotated[tuple[Key, ...], OneOrMore] = Field((), repr=False)
    key_file: Annotated[tuple[_Text, ...], OneOrMore] = ()
    key_env: Annotated[tuple[_Text, ...], OneOrMore] = ()
    key_sha256: Annotated[tuple[Annotated[str, AfterValidator(_digest)], ...], OneOrMore] = Field((), repr=False)
    max_streams: int | None = Field(None, ge=1)
    max_budget: Tokens | None = None
    models: Annotated[tuple[_Text, ...] | None, OneOrMore] = None

    @model_validator(mode="after")
    def _can_be_used(self) -> Self:
        if not (self.key or self.key_file or self.key_env or self.key_sha256):
            raise ValueError("needs a key: give `key`, `key_file`, `key_env` or `key_sha256`")
        if self.models == ():
            raise ValueError("has an empty `models`; leave it out to allow every model")
        return self

    @functools.cached_property
    def digests(self) -> frozenset[str]:
        """The hashes of all the caller's keys."""
        return frozenset((*self.key_sha256, *map(digest_of, self.key)))


def check_distinct(callers: Sequence[NamedCaller], api_keys: Sequence[str]) -> None:
    """Raises a `ValueError` if two callers have one name, or if a key has two holders."""
    names, holders = set[str](), dict.fromkeys(map(digest_of, api_keys), "api_key")
    for caller in callers:
        if caller.name in names:
            raise ValueError(f"two callers have the name `{caller.name}`; one entry can hold several keys")
        names.add(caller.name)
        for digest in caller.digests:
            if digest in holders:
                raise ValueError(f"a key of `{caller.name}` is also a key of `{holders[digest]}`")
            holders[digest] = caller.name


def holder_of(callers: Sequence[NamedCaller], key: str) -> NamedCaller | None:
    """Returns the caller that has a key. Only hashes are compared, so the time taken gives no key away."""
    digest = digest_of(key)
    return next((caller for caller in callers if digest in caller.digests), None)
