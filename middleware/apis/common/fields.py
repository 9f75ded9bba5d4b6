"""Checks the objects of a request one at a time, so that an error can name the very field that is wrong."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from middleware.errors import invalid
from middleware.types import Json

M = TypeVar("M", bound=BaseModel)

# Both APIs take a string wherever they take a list of content parts.
Content = Annotated[
    list[Json], BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)
]
TokenLimit = Annotated[int, Field(ge=1, lt=2**63)]


class Text(BaseModel):
    text: str = ""


def checked(model: type[M], value: object, path: str = "") -> M:
    """Returns an object of the request as a model, or raises a 400. `path` says where the object is in the request.

    A null counts as a missing field, since many clients send one for each field that they know.
    """
    given = {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else None
    if given is None:
        raise invalid(path, "must be an object")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    name = (path + "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in problem["loc"])).lstrip(".")
    raise invalid(name, "is required" if problem["type"] == "missing" else problem["msg"].removeprefix("Input "))


def type_of(value: Json) -> str:
    """Returns an object's `type`, or an empty string if it has none that is a string."""
    kind = value.get("type")
    return kind if isinstance(kind, str) else ""


def objects_in(value: object) -> list[Json]:
    """Returns the objects in a list that has not been checked yet."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
