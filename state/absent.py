"""The store of a worker that has no Redis: state kept in one worker would be missing from the next request's."""

from typing import NoReturn, Self

from state.store import Unavailable


class AbsentStore:
    available = False

    @property
    def streams(self) -> Self:
        return self

    async def close(self) -> None:
        pass

    async def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable

    recall = write = session = erase = append = read = claim = cancel = _refuse
