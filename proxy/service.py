"""What a running proxy's requests share."""

import contextlib
import tomllib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import resources

from aiohttp import web

from backends.backend import Backend
from backends.client import EngineClient, new_session
from backends.probe import probe
from middleware.formats import Format
from proxy.settings import Settings


@dataclass(slots=True)
class Service:
    settings: Settings
    backend: Backend


SERVICE = web.AppKey("service", Service)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Service]:
    table = tomllib.loads(resources.files("middleware").joinpath("formats.toml").read_text("utf-8"))
    format = Format(name="think", **table["formats"]["think"])
    async with new_session() as session:
        (address,) = settings.backends
        backend = Backend(
            EngineClient(session, address.url, settings.engine_timeout),
            address.key,
            lambda client, model, dialect, headers: probe(client, model, dialect, format, headers),
            settings.probe_max_age,
        )
        try:
            yield Service(settings, backend)
        finally:
            backend.close()
