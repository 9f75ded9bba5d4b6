"""Runs the proxy in this process, or in several that share one socket."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from proxy import signals
from proxy.config import reloading, review
from proxy.config.settings import Settings
from proxy.http import server
from proxy.telemetry import logs
from proxy.telemetry.logs import log
from proxy.telemetry.registry import REGISTRY
from proxy.telemetry.tables import Tables

_RESTART_SECONDS = 1
_USUAL_LIMITS = (1 << 20, 10_240)  # Linux and macOS allow these, where the hard limit is more than can be had


def run(settings: Settings, load: Callable[[], Settings]) -> None:
    """Serves until a signal stops the proxy.

    `load` reads the settings again for a reload. It must be picklable, because each worker is sent a copy.
    """
    _raise_descriptor_limit()
    listener = server.bind(settings.host, settings.port)
    server.limit_stalls(listener, settings.send_timeout)
    logs.configure(settings.log_level, settings.log_format)
    review.log_findings(settings)
    if settings.workers == 1:
        _work(settings, load, listener)
        return
    if not settings.redis:
        off = "remembered thinking, sessions, stored responses and resumable streams"
        log.warning("state_disabled", reason=f"several workers need --redis for {off}")
        # The workers have no store through which to agree on a secret.
        generated = (reloading.GeneratedKey(secrets.token_hex(32)),)
        settings = settings.model_copy(update={"seal_key": settings.seal_key or generated})
    with listener:
        _Supervisor(settings, load, listener).run()


def _raise_descriptor_limit() -> None:
    """Raises the limit on file descriptors as far as it may go, since each stream takes two."""
    with contextlib.suppress(ImportError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (hard, *(limit for limit in _USUAL_LIMITS if limit > soft)):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return


def _work(settings: Settings, load: Callable[[], Settings], listener: socket.socket) -> None:
    """Runs one worker in this process."""
    server.run(server.serve(settings, load, listener))
    signals.ignore_all()


def _work_for_supervisor(
    settings: Settings, load: Callable[[], Settings], listener: socket.socket, tables: Tables | None, number: int
) -> None:
    """Runs a worker in a process that has just been spawned."""
    signals.guard_start_up()
    if tables:
        REGISTRY.share(tables, number)
    logs.configure(settings.log_level, settings.log_format)
    try:
        _work(settings, load, listener)
    except Exception as error:  # printing it could block, and a worker that does not end is not replaced
        logs.log_bug(error, task="worker")
        sys.exit(1)


def _share_metrics(workers: int) -> Tables | None:
    """Returns a table of metrics for each worker, and a last one for this process, or None if there is no room."""
    try:
        tables = Tables.create(workers + 1)
    except OSError as error:
        log.warning("metrics_not_shared", reason=f"a scrape shows only the worker that it reaches: {error.strerror}")
        return None
    REGISTRY.share(tables, workers)
    return tables


class _Supervisor:
    """Keeps the configured number of workers running, and passes signals on to them."""

    def __init__(self, settings: Settings, load: Callable[[], Settings], listener: socket.socket) -> None:
        self._settings = settings
        self._load = load
        self._listener = listener
        self._tables = _share_metrics(settings.workers)
        self._workers: dict[int, BaseProcess] = {}  # by the number of their table
        self._stopping = False

    def run(self) -> None:
        """Starts workers and replaces any that die, until it is told to stop and the last one has ended."""
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGHUP, self._reload)
        while not self._stopping or self._workers:
            for number in range(self._settings.workers):
                if number not in self._workers and not self._stopping:
                    self._start(number)
            wait([worker.sentinel for worker in self._workers.values()], _RESTART_SECONDS)
            if self._remove_dead() and not self._stopping:
                time.sleep(_RESTART_SECONDS)
        signals.ignore_all()

    def _remove_dead(self) -> bool:
        """Forgets the workers that have ended, and returns whether there were any."""
        dead = {number: worker for number, worker in self._workers.items() if not worker.is_alive()}
        for number, worker in dead.items():
            del self._workers[number]
            REGISTRY.forget_gauges(number)
            if not self._stopping:
                log.error("worker_died", pid=worker.pid, exit_code=worker.exitcode)
        return bool(dead)

    def _start(self, number: int) -> None:
        """Starts a worker. If the system has no room for one, the others go on and the next round tries again."""
        try:
            resource_tracker.ensure_running()  # spawning would start it, which releases the signals held below
            # The worker inherits the held signals, so one that comes as it starts waits until it can be acted on.
            signals.hold(*signals.STOP, *signals.RELOAD)
            arguments = self._settings, self._load, self._listener, self._tables, number
            # The worker is spawned and not forked, because this process has a thread for its log.
            worker = multiprocessing.get_context("spawn").Process(target=_work_for_supervisor, args=arguments)
            worker.start()
            self._workers[number] = worker
            if self._stopping:
                worker.terminate()
        except OSError as error:
            log.error("worker_not_started", reason=error.strerror)
        finally:
            signals.release(*signals.STOP, *signals.RELOAD)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._tell(signal.SIGTERM)

    def _reload(self, *_: object) -> None:
        """Tells the workers to reload, and keeps the new settings for any worker that starts later."""
        with contextlib.suppress(Exception):  # each worker will meet the same error, and log it
            self._settings = reloading.reload(self._settings, self._load).settings
        self._tell(signal.SIGHUP)

    def _tell(self, number: int) -> None:
        """Sends a signal to every running worker."""
        for worker in self._workers.values():
            if worker.pid and worker.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, number)
