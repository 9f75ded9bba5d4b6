"""Runs the application on a socket until it is told to stop."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from aiohttp import web

from proxy.app import create_app
from proxy.logs import log
from proxy.service import SERVICE
from proxy.settings import Settings, SettingsError

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Yields the server's URL. A handler is cancelled when its client leaves, which aborts its engine request."""
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise SettingsError(f"cannot listen on host {host}, port {port}: {error.strerror}") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def serve(settings: Settings, load: Callable[[], Settings]) -> None:
    app = create_app(settings)

    def reload() -> None:
        try:
            new = load()
            if app[SERVICE].settings.api_key and not new.api_key:
                raise SettingsError("api_key: removing every key would open the proxy, which needs a restart")
        except SettingsError as error:
            log.error("reload_failed", problem=str(error))
            return
        app[SERVICE].reload(new)
        log.info("reloaded", backends=[backend.url for backend in new.backends])

    async with listening(app, settings.host, settings.port) as url:
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
        log.info("listening", url=url, backends=[backend.url for backend in settings.backends])
        await stop_signal()


async def stop_signal() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
