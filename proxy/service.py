"""What a running proxy's requests share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, Headers, new_session
from backends.pool import Pool
from backends.probe import findings
from backends.probe.run import probe
from backends.profile import ModelCard, Profile
from middleware.errors import ApiError
from proxy.config.catalogue import Catalogue
from proxy.config.settings import Settings
from proxy.telemetry import metrics
from proxy.transport.connections import Connections
from state.absent import AbsentStore
from state.local.store import LocalStore
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.reporter import Reporter
from state.store import Limits, Store

T = TypeVar("T")

_LAST_WORDS = 0.5  # seconds


@dataclass(slots=True)
class Service:
    settings: Settings
    pool: Pool
    store: Store
    reporter: Reporter
    draining: bool = False  # it has been told to stop
    leaving: asyncio.Event = field(default_factory=asyncio.Event)  # and its time is up
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    arriving: int = 0  # bytes of request bodies
    connections: Connections = field(default_factory=Connections)
    _deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each request in flight
    _gauges: metrics.Gauges = field(default_factory=metrics.Gauges)

    @property
    def open_requests(self) -> int:
        """A resumable stream's generation may outlive its request."""
        return max(len(self._deadlines), len(self.tasks))

    @contextlib.asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        if self.draining:
            raise shutting_down()
        if self.open_requests >= self.settings.max_streams:
            raise ApiError(503, "too_many_streams", f"{self.settings.max_streams} requests are open (`max_streams`).")
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                raise shutting_down() from None
            raise
        finally:
            self._deadlines.discard(deadline)

    async def drain(self, sending: Callable[[], bool]) -> None:
        """Lets open requests finish and be sent, and ends those that are left at the deadline with an error."""
        self.draining, now = True, asyncio.get_running_loop().time
        await self._idle(now() + self.settings.shutdown_grace, sending)
        self.leaving.set()  # resumable streams go first, to give up their leases
        await self._idle(now() + _LAST_WORDS)
        for deadline in self._deadlines:
            deadline.reschedule(now())
        await self._idle(now() + _LAST_WORDS)

    def measure(self) -> None:
        health = {backend.url: backend.healthy for backend in self.pool.backends}
        self._gauges.set(self.open_requests, self.store.available, health)

    async def _idle(self, deadline: float, busy: Callable[[], bool] = lambda: False) -> None:
        while (self.open_requests or busy()) and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For work that outlives the connection that asked for it."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def reload(self, settings: Settings) -> None:
        """Only backends and keys change. All else needs a restart."""
        self.settings = self.settings.model_copy(update={"backends": settings.backends, "api_key": settings.api_key})
        self.pool.update({backend.url: backend.key for backend in settings.backends})


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The proxy is shutting down.")


SERVICE = web.AppKey("service", Service)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    catalogue, warnings = Catalogue(settings), findings.Warnings()

    async def probe_model(client: EngineClient, model: ModelCard, headers: Headers) -> Profile:
        profile = await probe(client, model, headers, catalogue.formats, catalogue.pin_for(model.name))
        warnings.log(client.url, profile)
        return profile

    async with new_session() as session:

        def new_backend(url: str) -> Backend:
            return Backend(EngineClient(session, url, settings.engine_timeout), probe_model, settings.probe_max_age)

        store = await _open_store(settings)
        service = Service(settings, Pool(new_backend, settings.retry_budget), store, Reporter(store))
        service.reload(settings)
        chores = [asyncio.create_task(service.pool.watch(settings.health_interval))]
        if settings.workers > 1:
            chores.append(asyncio.create_task(_keep_measuring(service)))
        try:
            yield service
        finally:
            service.leaving.set()
            await asyncio.gather(*service.tasks, return_exceptions=True)
            for chore in chores:
                chore.cancel()
            service.pool.close()
            await service.reporter.close()
            await store.close()


async def _keep_measuring(service: Service) -> None:
    """A scrape reaches only one worker."""
    while True:
        service.measure()
        await asyncio.sleep(2)


async def _open_store(settings: Settings) -> Store:
    if settings.stateless:
        return AbsentStore()
    limits = Limits(settings.state_ttl, int(settings.scope_mb * 2**20), settings.stream_ttl)
    if not settings.redis:
        return LocalStore(limits, int(settings.local_state_mb * 2**20))
    connection = Connection(settings.redis, settings.redis_timeout, metrics.REDIS_ERRORS.inc)
    await connection.start()
    return RedisStore(connection, limits)
