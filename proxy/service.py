"""Holds what a running proxy's requests share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, Headers, new_session
from backends.pool import Pool
from backends.probe import findings
from backends.probe.run import probe
from backends.profile import ModelCard, Profile
from middleware.errors import ApiError
from proxy import chores
from proxy.budget import MIB, Budget, default_limit
from proxy.config.catalogue import Catalogue
from proxy.config.settings import Settings
from proxy.seals import Seals
from proxy.telemetry import metrics
from proxy.telemetry.tracing.base import Tracer
from proxy.telemetry.tracing.start import start_tracer
from proxy.transport.connections import Connections
from state.absent import AbsentStore
from state.local.store import LocalStore
from state.redis.connection import Connection
from state.redis.store import RedisStore
from state.reporter import Reporter
from state.slots import Slot, Slots
from state.store import Limits, Store

T = TypeVar("T")

_LAST_WORDS = 0.5  # seconds that requests get to send their error at a shutdown


@dataclass(slots=True)
class Service:
    """Holds one worker's settings, backends and store, and keeps count of its open requests."""

    settings: Settings
    pool: Pool
    store: Store
    reporter: Reporter
    seals: Seals
    budget: Budget
    catalogue: Catalogue
    slots: Slots = field(default_factory=Slots)  # the open requests of each named caller
    draining: bool = False  # the proxy has been told to stop
    leaving: asyncio.Event = field(default_factory=asyncio.Event)  # this is set when its time is up
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    tracer: Tracer = field(default_factory=Tracer)
    arriving: int = 0  # the bytes of the request bodies that are being received
    connections: Connections = field(default_factory=Connections)
    _deadlines: set[asyncio.Timeout] = field(default_factory=set)  # one for each request in flight
    _readers: int = 0  # how many of those only read or cancel a stream
    _detached: set[asyncio.Task[Any]] = field(default_factory=set)  # the tasks that no open request waits for
    _gauges: metrics.Gauges = field(default_factory=metrics.Gauges)

    @property
    def open_requests(self) -> int:
        """The number of requests in flight, and of resumable streams that go on without theirs."""
        return len(self._deadlines) + len(self._detached)

    @contextlib.asynccontextmanager
    async def admitted(self, *, reader: bool = False) -> AsyncIterator[None]:
        """Counts a request as open, or refuses it. A shutdown ends the block with an error once its time is up.

        A `reader` only reads or cancels a stream. Readers have a limit of their own, or a client that comes back would
        be refused because of its own stream.
        """
        if self.draining:
            raise shutting_down()
        if (self._readers if reader else self.open_requests - self._readers) >= self.settings.max_streams:
            message = f"The proxy is at its limit of {self.settings.max_streams} open requests (`max_streams`)."
            raise ApiError(503, "too_many_streams", message)
        deadline = asyncio.timeout(None)
        self._readers += reader
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if deadline.expired():
                raise shutting_down() from None
            raise
        finally:
            self._readers -= reader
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
        ejected = {backend.url for backend in self.pool.backends if backend.standing.ejected}
        self._gauges.set(self.open_requests, self.store.available, health, ejected)
        for caller, count in self.slots.counts().items():
            metrics.CALLER_OPEN.labels(caller).set(count)
        metrics.MEMORY_HELD.set(self.budget.measure())
        metrics.MEMORY_BUDGET.set(self.budget.limit)

    async def _idle(self, deadline: float, busy: Callable[[], bool] = lambda: False) -> None:
        while (self.open_requests or busy()) and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts work that may outlive the connection that asked for it. A shutdown waits for it."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def count_as_request(self, task: asyncio.Task[Any], slot: Slot | None) -> None:
        """Counts a spawned task against `max_streams`, and its caller's, until it ends. No request stands for it."""
        if slot:
            slot.keep_for(task)
        self._detached.add(task)
        task.add_done_callback(self._detached.discard)

    def reload(self, settings: Settings, catalogue: Catalogue) -> None:
        """Goes on with new settings. A model whose format or tool syntax they may change is probed again."""
        old, self.settings, self.catalogue = self.catalogue, settings, catalogue
        for backend in self.pool.backends:
            backend.forget_profiles(lambda model: catalogue.differs_for(model, old))
        self.pool.update({backend.url: backend.key for backend in settings.backends})


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The proxy is shutting down.")


SERVICE = web.AppKey("service", Service)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    """Starts a service with its store and its background tasks, and stops them all at the end of the block."""
    catalogue = Catalogue(settings)

    async def probe_model(
        warnings: findings.Warnings, client: EngineClient, model: ModelCard, headers: Headers
    ) -> Profile:
        catalogue = service.catalogue
        pin, syntaxes = catalogue.pin_for(model.name), catalogue.syntaxes_for(model.name)
        profile = await probe(client, model, headers, catalogue.formats, pin, syntaxes)
        warnings.log(client.url, profile)
        return profile

    async with new_session() as session:

        def new_backend(url: str) -> Backend:
            return Backend(
                EngineClient(session, url, settings.engine_timeout),
                partial(probe_model, findings.Warnings()),  # what was logged of a backend is forgotten with it
                settings.probe_max_age,
                settings.eject_seconds,
            )

        store = await _open_store(settings)
        pool = Pool(new_backend, settings.retry_budget, settings.eject_seconds, settings.hang_timeout)
        budget = Budget(int(settings.memory_mb * MIB) if settings.memory_mb else default_limit(settings.workers))
        service = Service(settings, pool, store, Reporter(store), Seals(store, settings.seal_key), budget, catalogue)
        service.reload(settings, catalogue)
        await pool.discovery.refresh()
        if isinstance(store, RedisStore):
            service.slots = Slots(store.ledger)
        service.tracer = start_tracer()
        background = [chores.start("health_checks", lambda: service.pool.watch(settings.health_interval))]
        background.append(chores.start("lookups", lambda: pool.discovery.watch(settings.health_interval)))
        if settings.workers > 1:
            background.append(chores.start("gauges", lambda: _keep_measuring(service)))
        try:
            yield service
        finally:
            service.leaving.set()
            await asyncio.gather(*service.tasks, return_exceptions=True)
            for chore in background:
                chore.cancel()
            service.pool.close()
            await service.slots.close()
            await service.reporter.close()
            await store.close()
            await service.tracer.close()


async def _keep_measuring(service: Service) -> None:
    """Keeps this worker's gauges fresh, since a scrape reaches only one of the workers."""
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
