"""The backends together: which serve a model, which are well, and which should take a conversation."""

import asyncio
import hashlib
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

import structlog

from backends import errors
from backends.backend import Backend
from backends.client import Headers
from middleware.errors import ApiError

log = structlog.get_logger()

_LOAD_FACTOR = 1.25  # of the mean, past which a backend's conversations spill over
_LOAD_FLOOR = 4
_LISTING_SECONDS = 3
_RETRY_WINDOW = 10
_RETRY_FLOOR = 10


class Pool:
    def __init__(self, new_backend: Callable[[str], Backend], retry_budget: float) -> None:
        self.backends: list[Backend] = []
        self._new_backend = new_backend
        self._retry_budget = retry_budget
        self._ended: deque[float] = deque()
        self._retried: deque[float] = deque()

    def update(self, keys: Mapping[str, str | None]) -> None:
        """By URL. A backend that is left out gets no new request, and keeps those that it has."""
        known = {backend.url: backend for backend in self.backends}
        self.backends = [known.get(url) or self._new_backend(url) for url in keys]
        for backend in self.backends:
            backend.use_key(keys[backend.url])

    async def choose(
        self, model: str | None, affinity: bytes, caller: Headers, avoid: Collection[Backend] = ()
    ) -> Backend:
        """Rendezvous hashing with a bound on load, so that replicas agree without talking."""
        backends = self.backends
        if len(backends) > 1:
            backends = await self._serving(model, caller)
        backends = [backend for backend in backends if backend not in avoid]
        backends = [backend for backend in backends if backend.healthy] or backends
        if not backends:
            raise errors.Unreachable()
        bound = max(math.ceil(_LOAD_FACTOR * (sum(each.load for each in backends) + 1) / len(backends)), _LOAD_FLOOR)
        roomy = (backend for backend in backends if backend.load < bound)
        return max(roomy, key=lambda backend: hashlib.sha256(affinity + backend.url.encode()).digest())

    def has_other(self, model: str | None, tried: Collection[Backend]) -> bool:
        """Whether a retry may have anywhere to go. One that has not must not spend other models' budget."""
        serving = self._listing(model) or [each for each in self.backends if each.match(model)]
        return any(each not in tried and (each in serving or not each.models) for each in self.backends)

    def note_ended(self) -> None:
        self._recent(self._ended).append(time.monotonic())

    def may_retry(self) -> bool:
        """One engine's loss fits the budget. The next wave, from a request that crashes engines, does not."""
        requests = sum(backend.load for backend in self.backends) + len(self._recent(self._ended))
        if len(self._recent(self._retried)) >= _RETRY_FLOOR + self._retry_budget * requests:
            return False
        self._retried.append(time.monotonic())
        return True

    async def check(self) -> bool:
        """Whether any backend answers."""
        return any(await asyncio.gather(*(backend.check() for backend in self.backends)))

    async def watch(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.check()

    def close(self) -> None:
        for backend in self.backends:
            backend.close()

    async def _serving(self, model: str | None, caller: Headers) -> list[Backend]:
        unknown = [backend for backend in self.backends if backend.healthy and not backend.models]
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                failures = await self._list(unknown, caller)
        except TimeoutError:  # the slow ones are waited for only if no other has the model
            failures, unknown = [], []
        if not model:
            await self._find_chat_models(caller, enough=1)
        if not (serving := self._listing(model)):
            others = [each for each in self.backends if each not in unknown and (each.healthy or not each.models)]
            failures += await self._list(others, caller)
            serving = self._listing(model)
        if serving:
            return serving
        if failures:
            raise min(failures, key=lambda failure: failure.status)
        if model and (serving := await self._serving_unlisted(model, caller)):
            return serving
        raise errors.NoSuchModel(model)

    async def _serving_unlisted(self, model: str, caller: Headers) -> list[Backend]:
        """Returns the backends that take a name which none of them lists."""
        strict = [backend for backend in self.backends if backend.healthy and not backend.match(model)]
        await asyncio.gather(*(backend.takes_unlisted(model, backend.credential or caller) for backend in strict))
        if serving := self._listing(model):
            return serving
        # SGLang takes any name, which is unambiguous as long as the pool has one model for chat.
        lenient = [backend for backend in self.backends if backend.match(model)]
        if lenient:
            await self._find_chat_models(caller, enough=2)
        return [backend for backend in lenient if backend.chat_models()] if len(self._chat_models()) == 1 else []

    async def _find_chat_models(self, caller: Headers, enough: int) -> None:
        """Probes the listed models in turn until `enough` of them chat, which sets embedding models aside."""
        names = self._chat_models()
        for name in names if len(names) > 1 else ():
            probes = (backend.profile(name, caller) for backend in self._listing(name) if backend.healthy)
            await asyncio.gather(*probes, return_exceptions=True)
            enough -= name in self._chat_models()
            if not enough:
                return

    def _chat_models(self) -> list[str]:
        return list(dict.fromkeys(name for backend in self.backends for name in backend.chat_models()))

    def _listing(self, model: str | None) -> list[Backend]:
        name = model or next(iter(self._chat_models()), "")
        exact = [backend for backend in self.backends if name in backend.models]
        # SGLang picks an adapter by `base:adapter`.
        return exact or [each for each in self.backends if name.partition(":")[0] in each.models and each.match(name)]

    async def _list(self, backends: list[Backend], caller: Headers) -> list[ApiError]:
        async def ask(backend: Backend) -> ApiError | None:
            try:
                await backend.list_models(backend.credential or caller)
            except ApiError as error:
                if error.status >= 500:
                    backend.set_health(False)
                    return None if backend.models else error  # its last list still says what it serves
                return error
            return None

        return [error for error in await asyncio.gather(*map(ask, backends)) if error] if backends else []

    @staticmethod
    def _recent(times: deque[float]) -> deque[float]:
        while times and times[0] < time.monotonic() - _RETRY_WINDOW:
            times.popleft()
        return times
