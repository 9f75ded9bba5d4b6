"""Provides the store for several workers that have no Redis."""

from typing import NoReturn, Self

from state.store import Unavailable


class AbsentStore:
    """Refuses every operation as unavailable.

    A client's next request may reach another worker, which would lack whatever this one had kept in its process.
    """

    available = False

    @property
    def streams(self) -> Self:
        return self

    @property
    def responses(self) -> Self:
        return self

    async def close(self) -> None:
        pass

    async def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable

    recall = write = session = erase = append = read = claim = cancel = _refuse
    shared_secret = longest_known = add = finish = get = record = delete = _refuse
