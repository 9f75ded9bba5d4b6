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


@dataclass(slots=True)
class Service:
    settings: Settings
    backend: Backend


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
        try:
            yield Service(settings, backend)
        finally:
            backend.close()
