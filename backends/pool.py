"""Chooses among the backends by the models that they serve, their health and their load."""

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
from backends.discovery import Discovery
from backends.outliers import Outliers
from middleware.errors import ApiError

log = structlog.get_logger()

_LOAD_FACTOR = 1.25  # a backend with this multiple of the mean load takes no more requests
_LOAD_FLOOR = 4  # a backend with fewer requests than this always takes another
_LISTING_SECONDS = 3
_READY_WAITS = {True: 0.1, False: 0.5}  # seconds to wait for fresh checks, by whether a backend is known to be up
_RETRY_WINDOW = 10  # seconds over which retries and ended requests are counted
_RETRY_FLOOR = 10  # retries that each window allows on top of its share of the requests


class Pool:
    """All the configured backends, and the budget for retries that they share."""

    def __init__(
        self, new_backend: Callable[[str], Backend], retry_budget: float, eject_seconds: float, hang_timeout: float
    ) -> None:
        self.backends: list[Backend] = []
        self.outliers = Outliers(lambda: self.backends, eject_seconds, hang_timeout)
        self.discovery = Discovery(self._rebuild)
        self._keys: Mapping[str, str | None] = {}
        self._new_backend = new_backend
        self._retry_budget = retry_budget
        self._ended: deque[float] = deque()
        self._retried: deque[float] = deque()

    def update(self, keys: Mapping[str, str | None]) -> None:
        """Sets the backends, from a mapping of each URL to its key. A `dns+` URL stands for all its addresses.

        A backend that is left out gets no new request, and keeps those that it has.
        """
        self._keys = keys
        self.discovery.follow(keys)
        self._rebuild()

    def require_backend(self) -> None:
        """Raises if the pool is empty, as it is until one of its names has had an address."""
        if not self.backends:
            raise errors.NoAddress()

    def _rebuild(self) -> None:
        """Makes the list of backends from the configured URLs and the addresses that are known."""
        keys = self.discovery.expand(self._keys)
        known = {backend.url: backend for backend in self.backends}
        # Those that a new name replaces serve until it has been looked up, so that a reload leaves no gap.
        urls = {**keys, **known} if self.discovery.pending else keys
        self.backends = [known.get(url) or self._new_backend(url) for url in urls]
        for backend in self.backends:
            if backend.url in keys:
                backend.use_key(keys[backend.url])

    async def choose(
        self,
        model: str | None,
        affinity: bytes,
        caller: Headers,
        avoid: Collection[Backend] = (),
        *,
        screen: bool = False,
    ) -> Backend:
        """Returns the backend for a request, leaving out those in `avoid`.

        With `screen`, it prefers a backend that has failed no request lately, and that passes a test. That is for a
        request which has spent a retry, since the fault that it met may have struck other backends in the same moment.
        """
        self.require_backend()
        backends = self.backends
        if len(backends) > 1:
            backends = await self._serving(model, caller)
        backends = [backend for backend in backends if backend not in avoid]
        backends = [backend for backend in backends if backend.healthy] or backends
        if not backends:
            raise errors.Unreachable()
        for backend in backends:
            self.outliers.recall_if_due(backend, caller)
        if len(backends) == 1:
            return backends[0]
        ranked = _ranked(backends, affinity)
        if not screen:
            return ranked[0]
        long_ago = time.monotonic() - _RETRY_WINDOW
        ranked.sort(key=lambda backend: (backend.standing.ejected, max(backend.standing.failed_at, long_ago)))
        return await self.outliers.screen(ranked, caller) or ranked[0]

    def has_other(self, model: str | None, tried: Collection[Backend]) -> bool:
        """Whether a backend that has not been tried may serve the model.

        A retry with nowhere to go must not spend the budget, which other models need too.
        """
        serving = self._backends_that_list(model) or [each for each in self.backends if each.match(model)]
        return any(each not in tried and (each in serving or not each.models) for each in self.backends)

    def note_ended(self) -> None:
        """Counts a request that has ended, since the budget for retries is a share of the recent requests."""
        self._recent(self._ended).append(time.monotonic())

    @property
    def has_retry(self) -> bool:
        """Whether the budget has a retry left.

        The budget is enough for the loss of half the engines. It is not enough for the second wave of retries that
        follows when a request crashes each engine that it reaches.
        """
        requests = sum(backend.load for backend in self.backends) + len(self._recent(self._ended))
        return len(self._recent(self._retried)) < _RETRY_FLOOR + self._retry_budget * requests

    def take_retry(self) -> None:
        self._retried.append(time.monotonic())

    async def check(self) -> None:
        """Checks the health of every backend."""
        await asyncio.gather(*(asyncio.shield(backend.start_check()) for backend in self.backends))

    async def is_ready(self) -> bool:
        """Whether any backend is up. Fresh checks count only if they answer at once, so no hung backend delays this."""
        self.require_backend()
        was_ready = any(backend.is_ready for backend in self.backends)
        await asyncio.wait([backend.start_check() for backend in self.backends], timeout=_READY_WAITS[was_ready])
        return any(backend.is_ready for backend in self.backends)

    async def watch(self, interval: float) -> None:
        """Checks the backends' health every `interval` seconds, until it is cancelled.

        An unexpected error is logged and the checks go on. Without them, a backend that is down might never be seen to
        recover.
        """
        while True:
            await asyncio.sleep(interval)
            try:
                await self.check()
            except Exception as error:
                # The message is left out, since it may hold a user's text.
                log.error("internal_error", error_type=type(error).__name__)

    def close(self) -> None:
        self.discovery.close()
        self.outliers.close()
        for backend in self.backends:
            backend.close()

    async def _serving(self, model: str | None, caller: Headers) -> list[Backend]:
        """Returns the backends that serve the model, fetching their lists of models if need be. Raises if none does."""
        unknown = [backend for backend in self.backends if backend.healthy and not backend.models]
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                failures = await self._fetch_models(unknown, caller)
        except TimeoutError:  # slow backends are waited for only if no other has the model
            failures, unknown = [], []
        if not model:
            await self._find_chat_models(caller, enough=1)
        if not (serving := self._backends_that_list(model)):
            others = [each for each in self.backends if each not in unknown and (each.healthy or not each.models)]
            failures += await self._fetch_models(others, caller)
            serving = self._backends_that_list(model)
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
        if serving := self._backends_that_list(model):
            return serving
        # SGLang takes any name, which is unambiguous as long as the pool has one model for chat.
        lenient = [backend for backend in self.backends if backend.match(model)]
        if lenient:
            await self._find_chat_models(caller, enough=2)
        return [backend for backend in lenient if backend.chat_models()] if len(self._chat_models()) == 1 else []

    async def _find_chat_models(self, caller: Headers, enough: int) -> None:
        """Probes the listed models in turn until `enough` of them accept a chat, which rules out embedding models."""
        names = self._chat_models()
        for name in names if len(names) > 1 else ():
            probes = (backend.profile(name, caller) for backend in self._backends_that_list(name) if backend.healthy)
            await asyncio.gather(*probes, return_exceptions=True)
            enough -= name in self._chat_models()
            if not enough:
                return

    def _chat_models(self) -> list[str]:
        return list(dict.fromkeys(name for backend in self.backends for name in backend.chat_models()))

    def _backends_that_list(self, model: str | None) -> list[Backend]:
        """Returns the backends whose last list has the model, or has the first chat model if none is named."""
        name = model or next(iter(self._chat_models()), "")
        exact = [backend for backend in self.backends if name in backend.models]
        # SGLang picks an adapter by `base:adapter`.
        return exact or [each for each in self.backends if name.partition(":")[0] in each.models and each.match(name)]

    async def _fetch_models(self, backends: list[Backend], caller: Headers) -> list[ApiError]:
        """Fetches these backends' lists of models, and returns the errors. A 5xx error marks its backend as down."""

        async def ask(backend: Backend) -> ApiError | None:
            try:
                await backend.list_models(backend.credential or caller)
            except ApiError as error:
                if error.status >= 500 and not isinstance(error, errors.OutOfDescriptors):
                    backend.set_health(False)
                    return None if backend.models else error  # its last list still says what it serves
                return error
            return None

        return [error for error in await asyncio.gather(*map(ask, backends)) if error] if backends else []

    @staticmethod
    def _recent(times: deque[float]) -> deque[float]:
        """Drops the times that are older than the retry window, and returns the same queue."""
        while times and times[0] < time.monotonic() - _RETRY_WINDOW:
            times.popleft()
        return times


def _ranked(backends: list[Backend], affinity: bytes) -> list[Backend]:
    """Returns the backends in a request's order of preference.

    Requests with the same `affinity` go to the same backend unless its load is too high. The order comes from
    rendezvous hashing, so replicas of the proxy agree on it without talking. A backend that is returning from an
    ejection gets only its share of the conversations and of the load, and one that is ejected comes last.
    """
    shares = {backend: backend.standing.share for backend in backends}
    load = sum(backend.load for backend, share in shares.items() if share) + 1
    bound = max(math.ceil(_LOAD_FACTOR * load / (sum(shares.values()) or 1)), _LOAD_FLOOR)

    def preference(backend: Backend) -> tuple[bool, bool, bytes]:
        digest, share = hashlib.sha256(affinity + backend.url.encode()).digest(), shares[backend]
        return share > 0, backend.load < bound * share and digest[-1] < 256 * share, digest

    return sorted(backends, key=preference, reverse=True)
