"""Runs the proxy in this process, or in several that share one socket."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from prometheus_client.multiprocess import mark_process_dead

from proxy.config.settings import Settings, SettingsError
from proxy.http import server
from proxy.telemetry import logs, metrics
from proxy.telemetry.logs import log

_RESTART_SECONDS = 1


def run(settings: Settings, load: Callable[[], Settings]) -> None:
    """Serves until a signal stops the proxy.

    `load` reads the settings again for a reload. It must be picklable, because each worker is sent a copy.
    """
    # Each stream takes two file descriptors, so the limit on them is raised as far as it may go.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    listener = server.bind(settings.host, settings.port)
    server.limit_stalls(listener, settings.send_timeout)
    logs.configure(settings.log_level, settings.log_format)
    if routes := settings.routes_without_cap:
        fix = "turn them off with --disable-route, or serve them with --no-relay-fallback and no --relay-api"
        log.warning("cap_escapable", routes=routes, reason=f"`max_budget` does not hold for relayed requests; {fix}")
    if settings.workers == 1:
        _work(settings, load, listener)
        return
    if not settings.redis:
        off = "remembered thinking, sessions, stored responses and resumable streams"
        log.warning("state_disabled", reason=f"several workers need --redis for {off}")
        # The workers have no store through which to agree on a secret.
        settings = settings.model_copy(update={"seal_key": settings.seal_key or (secrets.token_hex(32),)})
    with listener, _metrics_directory() as directory:
        os.environ[metrics.DIRECTORY] = directory  # the workers inherit it
        _Supervisor(settings, load, listener).run()


def _metrics_directory() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary directory for the files in which the workers keep their metrics."""
    try:
        return tempfile.TemporaryDirectory(prefix="thinkproxy-")
    except OSError:
        raise SettingsError("--workers: several need a writable directory for their metrics; set TMPDIR") from None


def _work(settings: Settings, load: Callable[[], Settings], listener: socket.socket) -> None:
    """Runs one worker in this process."""
    logs.configure(settings.log_level, settings.log_format)
    server.run(server.serve(settings, load, listener))


class _Supervisor:
    """Keeps the configured number of workers running, and passes signals on to them."""

    def __init__(self, settings: Settings, load: Callable[[], Settings], listener: socket.socket) -> None:
        self._settings = settings
        self._load = load
        self._listener = listener
        self._workers: list[BaseProcess] = []
        self._stopping = False

    def run(self) -> None:
        """Starts workers and replaces any that die, until it is told to stop and the last one has ended."""
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGHUP, self._reload)
        while not self._stopping or self._workers:
            while not self._stopping and len(self._workers) < self._settings.workers:
                self._start()
            wait([worker.sentinel for worker in self._workers], _RESTART_SECONDS)
            for worker in [worker for worker in self._workers if not worker.is_alive()]:
                self._workers.remove(worker)
                mark_process_dead(worker.pid)  # type: ignore[no-untyped-call]
                if not self._stopping:
                    log.error("worker_died", pid=worker.pid, exit_code=worker.exitcode)
                    time.sleep(_RESTART_SECONDS)

    def _start(self) -> None:
        # The worker inherits the blocked signal, so a reload that comes as it starts waits until it can be acted on.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        # The worker is spawned and not forked, because prometheus_client decides how it counts when it is imported.
        arguments = self._settings, self._load, self._listener
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        worker.start()
        self._workers.append(worker)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        if self._stopping:
            worker.terminate()

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._tell(signal.SIGTERM)

    def _reload(self, *_: object) -> None:
        """Tells the workers to reload, and keeps the new backends and keys for any worker that starts later."""
        with contextlib.suppress(SettingsError):  # each worker will meet the same error, and log it
            new = self._load()
            keys = new.api_key or self._settings.api_key
            self._settings = self._settings.model_copy(update={"backends": new.backends, "api_key": keys})
        self._tell(signal.SIGHUP)

    def _tell(self, number: int) -> None:
        """Sends a signal to every running worker."""
        for worker in self._workers:
            if worker.pid and worker.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, number)
