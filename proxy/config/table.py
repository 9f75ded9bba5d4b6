"""Defines what all the tables of settings share: their base class, and the types of their common values."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _key(key: str) -> str:
    """Checks that a key can be sent in a header."""
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("must be printable ASCII, not empty and without spaces")
    return key


Key = Annotated[str, AfterValidator(_key)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Mebibytes = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Tokens = Annotated[int, Field(ge=0)]


class Table(BaseModel):
    """Makes a table of settings read-only, and makes an unknown key in it an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")
