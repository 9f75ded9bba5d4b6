"""What a running proxy's requests share."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, Headers, new_session
from backends.dialects import Dialect
from backends.probe import probe
from backends.profile import Profile
from proxy.catalogue import Catalogue
from proxy.settings import Settings


@dataclass(slots=True)
class Service:
    settings: Settings
    backend: Backend


SERVICE = web.AppKey("service", Service)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    catalogue = Catalogue(settings)

    async def probe_model(client: EngineClient, model: str, dialect: Dialect | None, headers: Headers) -> Profile:
        return await probe(client, model, dialect, headers, catalogue.formats, catalogue.pin_for(model))

    async with new_session() as session:
        (address,) = settings.backends
        backend = Backend(
            EngineClient(session, address.url, settings.engine_timeout),
            address.key,
            probe_model,
            settings.probe_max_age,
        )
        try:
            yield Service(settings, backend)
        finally:
            backend.close()
