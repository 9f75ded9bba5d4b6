"""What a running proxy's requests share."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, Headers, new_session
from backends.probe import probe
from backends.profile import Listed, Profile
from proxy.catalogue import Catalogue
from proxy.settings import Settings
from state.connection import Connection
from state.local import LocalStore
from state.remote import RedisStore
from state.reporter import Reporter
from state.store import Limits, Store


@dataclass(slots=True)
class Service:
    settings: Settings
    backend: Backend
    store: Store
    reporter: Reporter


SERVICE = web.AppKey("service", Service)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    catalogue = Catalogue(settings)

    async def probe_model(client: EngineClient, model: Listed, headers: Headers) -> Profile:
        return await probe(client, model, headers, catalogue.formats, catalogue.pin_for(model.name))

    async with new_session() as session:
        (address,) = settings.backends
        backend = Backend(
            EngineClient(session, address.url, settings.engine_timeout),
            address.key,
            probe_model,
            settings.probe_max_age,
        )
        store = await _open_store(settings)
        reporter = Reporter(store)
        try:
            yield Service(settings, backend, store, reporter)
        finally:
            backend.close()
            await reporter.close()
            await store.close()


async def _open_store(settings: Settings) -> Store:
    limits = Limits(settings.state_ttl, int(settings.scope_mb * 2**20))
    if not settings.redis:
        return LocalStore(limits, int(settings.local_state_mb * 2**20))
    connection = Connection(settings.redis, settings.redis_timeout, lambda: None)
    await connection.start()
    return RedisStore(connection, limits)
