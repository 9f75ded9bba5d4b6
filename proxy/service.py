"""What a running proxy's requests share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, Headers, new_session
from backends.pool import Pool
from backends.probe import probe
from backends.profile import Listed, Profile
from middleware.errors import ApiError
from proxy.catalogue import Catalogue
from proxy.settings import Settings
from state.connection import Connection
from state.local import LocalStore
from state.remote import RedisStore
from state.reporter import Reporter
from state.store import Limits, Store

T = TypeVar("T")


@dataclass(slots=True)
class Service:
    settings: Settings
    pool: Pool
    store: Store
    reporter: Reporter
    draining: bool = False  # it has been told to stop
    leaving: asyncio.Event = field(default_factory=asyncio.Event)  # and its time is up
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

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
    catalogue = Catalogue(settings)

    async def probe_model(client: EngineClient, model: Listed, headers: Headers) -> Profile:
        return await probe(client, model, headers, catalogue.formats, catalogue.pin_for(model.name))

    async with new_session() as session:

        def new_backend(url: str) -> Backend:
            return Backend(EngineClient(session, url, settings.engine_timeout), probe_model, settings.probe_max_age)

        store = await _open_store(settings)
        service = Service(settings, Pool(new_backend, settings.retry_budget), store, Reporter(store))
        service.reload(settings)
        watcher = asyncio.create_task(service.pool.watch(settings.health_interval))
        try:
            yield service
        finally:
            service.leaving.set()
            await asyncio.gather(*service.tasks, return_exceptions=True)
            watcher.cancel()
            service.pool.close()
            await service.reporter.close()
            await store.close()


async def _open_store(settings: Settings) -> Store:
    limits = Limits(settings.state_ttl, int(settings.scope_mb * 2**20), settings.stream_ttl)
    if not settings.redis:
        return LocalStore(limits, int(settings.local_state_mb * 2**20))
    connection = Connection(settings.redis, settings.redis_timeout, lambda: None)
    await connection.start()
    return RedisStore(connection, limits)
