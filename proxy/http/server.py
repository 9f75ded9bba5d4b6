"""Runs the application on its sockets until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import multiprocessing
import os
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from aiohttp import web

from middleware import is_compiled
from proxy import chores, signals
from proxy.config import reloading, review
from proxy.config.settings import Settings, SettingsError
from proxy.http import admission
from proxy.http.app import create_app
from proxy.service import SERVICE, Service
from proxy.telemetry.logs import log
from proxy.transport.acceptor import Acceptor
from proxy.transport.connections import is_sending
from proxy.transport.protocol import Protocol

T = TypeVar("T")

_BACKLOG = 4096


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, on uvloop if that is installed."""
    try:
        import uvloop
    except ImportError:
        # The default loop on Windows cannot watch a listening socket.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            return runner.run(main)
    return uvloop.run(main)


def bind(host: str, port: int) -> socket.socket:
    """Returns a listening socket. On `::` it accepts IPv4 too, where the system allows that."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        raise SettingsError(f"cannot listen on host {host}, port {port}: {error.strerror}") from None


def limit_stalls(listener: socket.socket, seconds: float) -> None:
    """Tells the kernel to drop a client that takes no bytes for `seconds`, or it would keep its place for ever."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(round(seconds * 1000), 2**31 - 1))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[web.AppRunner]:
    """Serves an application on a socket for the length of a `with` block, and then closes the socket.

    A handler is cancelled when its client leaves, which aborts its engine request.
    """
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    with listener:
        await runner.setup()
        assert runner.server
        try:
            new_protocol = functools.partial(Protocol, runner.server, admission.refuse_unread)
            with contextlib.closing(Acceptor(listener, new_protocol)):
                yield runner
        finally:
            listener.close()
            await runner.cleanup()


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[str]:
    """Serves an application on a host and port for the length of a `with` block, and yields its URL."""
    async with serving(app, listener := bind(host, port)):
        yield url_of(listener)


async def serve(settings: Settings, load: Callable[[], Settings], listener: socket.socket) -> None:
    """Runs one worker's proxy until it is told to stop, and then lets its open requests finish."""
    app, loop, stop = create_app(settings), asyncio.get_running_loop(), stop_signal()
    app.on_response_prepare.append(_close_if_draining)
    async with serving(app, listener) as runner:
        service = app[SERVICE]
        for number in signals.RELOAD:
            loop.add_signal_handler(number, _reload, service, load)
        signals.release(*signals.RELOAD)
        if parent := multiprocessing.parent_process():  # a worker does not outlive its supervisor
            loop.add_reader(parent.sentinel, stop.set)
        sweeper = chores.start("connections", lambda: service.connections.sweep(runner, settings.upload_timeout))
        # A full garbage collection stalls every stream, so it skips what start-up made, and runs less often.
        gc.freeze()
        gc.set_threshold(10_000)
        backends = [backend.url for backend in settings.backends]
        log.info("listening", url=url_of(listener), pid=os.getpid(), backends=backends, compiled=is_compiled())
        await stop.wait()
        if parent:
            loop.remove_reader(parent.sentinel)
        log.info("draining", open_requests=service.open_requests)
        await service.drain(lambda: is_sending(runner))
        sweeper.cancel()
    signals.hold(*signals.STOP, *signals.RELOAD)  # closing the loop takes its handlers away


def stop_signal() -> asyncio.Event:
    """Returns an `asyncio.Event` that SIGINT or SIGTERM sets."""
    stop = asyncio.Event()
    for number in signals.STOP:
        with contextlib.suppress(NotImplementedError):  # the event loop has no signal handlers on Windows
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _reload(service: Service, load: Callable[[], Settings]) -> None:
    """Reads the settings again, applies those that it can, and names the rest. If any is wrong, it applies none."""
    try:
        new = reloading.reload(service.settings, load)
    except SettingsError as error:
        log.error("reload_failed", problem=str(error))
        return
    service.reload(new.settings, new.catalogue)
    review.log_findings(new.settings)
    if new.needs_restart:
        log.warning("restart_needed", settings=new.needs_restart)
    log.info("reloaded", backends=[backend.url for backend in new.settings.backends], changed=new.changed)


async def _close_if_draining(request: web.Request, response: web.StreamResponse) -> None:
    """Closes a connection after its reply during shutdown, so that the client's retry can reach another replica."""
    if request.app[SERVICE].draining:
        response.force_close()
        response.headers["Connection"] = "close"
