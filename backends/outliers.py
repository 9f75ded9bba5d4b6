"""Ejects the backends that fail or hang while others of the same model work.

One failed request proves nothing, since the fault may be the request's. So a backend that comes under suspicion gets a
*test*, which asks it for one token of a plain question. It is ejected only if another backend passes the same test with
the same key. A bad request, or a fault that strikes the whole pool, therefore ejects nobody.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import structlog

from backends import errors
from backends.backend import Backend
from backends.client import Headers
from middleware.errors import ApiError

log = structlog.get_logger()

_FRESH = 0.25  # seconds for which a test's result is reused, so that many failures cause few tests
_SCREENING = 1  # seconds that a retry waits for some backend to pass
_MOST_TESTED = 8  # backends at a time
_MOST_KEYS = 8  # callers' keys that are tried in turn, while the backends refuse them
_NO_CHAT = (400, 404, 501)  # the statuses with which engines say that a model cannot chat
_TICKS = 20  # how often in each `hang_timeout` a backend is looked at
_SILENT_WHILE_DOWN = 3  # seconds of silence that suffice if the backend fails its health check too
# An engine may send nothing while it reads a long prompt. It is given time for that at this rate, up to a limit.
_PROMPT_BYTES_PER_SECOND, _LONGEST_PROMPT_SECONDS = 20_000, 120


class Result(Enum):
    """Says how a test went."""

    PASSED = auto()
    FAILED = auto()
    SILENT = auto()
    NO_CHAT = auto()  # the engine refused the question, as it does if its model only embeds or completes
    UNKNOWN = auto()  # the engine refused the key or was not asked, which says nothing of its health


_BAD = (Result.FAILED, Result.SILENT)


class _Test(NamedTuple):
    task: asyncio.Task[Result]
    began: float


class _Waiter(NamedTuple):
    """A request that is waiting for a backend."""

    caller: Headers
    size: int  # of its body, in bytes
    may_move: Callable[[], bool]


class Outliers:
    """Judges the backends of one pool. With `eject_seconds` of zero, it ejects none."""

    def __init__(self, backends: Callable[[], Sequence[Backend]], eject_seconds: float, hang_timeout: float) -> None:
        self._backends = backends
        self._ejects = eject_seconds > 0
        self._hang_timeout = hang_timeout
        self._tests: dict[tuple[Backend, frozenset[tuple[str, str]]], _Test] = {}  # by backend and key
        self._waiters: dict[Backend, dict[asyncio.Timeout, _Waiter]] = {}
        self._jobs: dict[tuple[str, Backend], asyncio.Task[None]] = {}  # at most one of each kind for each backend

    def suspect(self, backend: Backend, caller: Headers) -> None:
        """Has a backend examined in the background, because it has failed a request."""
        backend.standing.failed_at = time.monotonic()
        for key, test in list(self._tests.items()):
            if key[0] is backend and test.task.done() and test.task.result() is Result.PASSED:
                del self._tests[key]  # it passed before this failure
        if self._ejects and not backend.standing.ejected and self._peers(backend):
            self._start("examine", backend, lambda: self._examine(backend, caller))

    def note_served(self, backend: Backend, failed: Sequence[Backend]) -> None:
        """Notes that a backend has served a request, which counts against those that had `failed` the same one.

        That catches a backend which passes tests. It counts only between engines of one kind, since the two kinds do
        not take the same requests.
        """
        backend.standing.note(failed=False)
        for other in failed:
            if other.dialect is backend.dialect and not other.standing.ejected:
                other.standing.note(failed=True)
                if other.standing.fails_often:
                    self._let_back(backend)
                    self._eject(other, "errors")

    def recall_if_due(self, backend: Backend, caller: Headers) -> None:
        """Tests a backend whose ejection has run out, in the background, and lets it back unless it fails."""
        if backend.standing.is_due_back:
            self._start("recall", backend, lambda: self._recall(backend, caller))

    async def screen(self, backends: Sequence[Backend], caller: Headers) -> Backend | None:
        """Returns the first of the backends that passes a test soon. Those that fail it come under suspicion."""
        working, results = await self._first_working(backends, caller, _SCREENING)
        for backend, result in results.items():
            if result is Result.FAILED:
                self.suspect(backend, caller)
        return working

    async def is_silent(self, backend: Backend, caller: Headers) -> bool:
        """Whether a backend leaves a test unanswered."""
        return await self._result(backend, caller) is Result.SILENT

    @contextlib.asynccontextmanager
    async def watching(
        self, backend: Backend, caller: Headers, size: int, may_move: Callable[[], bool]
    ) -> AsyncIterator[None]:
        """Ends the block with `Hung` if the backend is found to hang, and `may_move` says that there is a way on."""
        waiters = self._waiters.setdefault(backend, {})
        self._start("watch", backend, lambda: self._watch(backend))
        alarm = asyncio.timeout(None)
        try:
            async with alarm:
                waiters[alarm] = _Waiter(caller, size, may_move)
                yield
        except TimeoutError:
            if alarm.expired():
                raise errors.Hung() from None
            raise
        finally:
            waiters.pop(alarm, None)

    def close(self) -> None:
        for task in (*self._jobs.values(), *(test.task for test in self._tests.values())):
            task.cancel()

    async def _examine(self, backend: Backend, caller: Headers) -> None:
        fails = await self._result(backend, caller) is Result.FAILED and backend.healthy
        if fails and await self._find_better(backend, [caller], (Result.PASSED,)):
            self._eject(backend, "errors")

    async def _recall(self, backend: Backend, caller: Headers) -> None:
        if await self._result(backend, caller) in _BAD:
            backend.standing.eject()
        else:
            self._let_back(backend)

    async def _watch(self, backend: Backend) -> None:
        """Runs while requests wait for a backend, and moves them if it sends nothing for any of them or for a test."""
        waiters, client, tick = self._waiters[backend], backend.client, self._hang_timeout / _TICKS
        quiet = 0.0
        client.heard = False
        await asyncio.sleep(tick)
        while waiters:
            quiet, client.heard = 0 if client.heard else quiet + tick, False
            if quiet >= self._patience(backend, quiet):
                if await self._hangs_alone(backend):
                    self._eject(backend, "hanging")
                    for alarm, waiter in waiters.items():
                        if not alarm.expired() and waiter.may_move():
                            alarm.reschedule(0)
                quiet = 0
            await asyncio.sleep(tick)
        del self._waiters[backend], self._jobs["watch", backend]  # the next request must start another watch

    def _patience(self, backend: Backend, quiet: float) -> float:
        """Returns how long a backend may be silent before it is tested. The test takes the other half of the time."""
        usual = self._hang_timeout / 2
        if not backend.healthy:
            return min(usual, _SILENT_WHILE_DOWN)
        largest = max(waiter.size for waiter in self._waiters[backend].values()) if quiet >= usual else 0
        return usual + min(largest // _PROMPT_BYTES_PER_SECOND, _LONGEST_PROMPT_SECONDS)

    async def _hangs_alone(self, backend: Backend) -> bool:
        """Whether a silent backend hangs while another works."""
        first = next(iter(self._waiters[backend].values()))
        if backend.healthy and backend.silent_requests:
            self._start("listen", backend, lambda: self._listen(backend, first.caller))
        if backend.healthy and await self._result(backend, first.caller) not in _BAD:
            return False
        # A frozen engine holds the requests with wrong keys too, so the first key may prove nothing.
        waiters = (first, *self._waiters[backend].values())
        callers = {frozenset(waiter.caller.items()): waiter.caller for waiter in waiters}
        # No engine passes a test if the model cannot chat. One that answers is still better than one that is down.
        enough = (Result.PASSED,) if backend.healthy else (Result.PASSED, Result.NO_CHAT)
        return (
            not backend.client.heard
            and await self._find_better(backend, list(callers.values())[-_MOST_KEYS:], enough)
            and not backend.client.heard
        )

    async def _listen(self, backend: Backend, caller: Headers) -> None:
        """Asks an engine if it generates. One that is full of whole replies sends nothing, and keeps a test waiting."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._hang_timeout / 2):
                if await backend.shows_progress(backend.credential or caller):
                    backend.client.heard = True

    async def _find_better(self, backend: Backend, callers: Sequence[Headers], enough: Collection[Result]) -> bool:
        """Returns whether another backend of the same model works while this one does not, and lets that one back."""
        for caller in callers:
            peers = self._peers(backend)
            working, results = await self._first_working(peers, caller, _SCREENING, enough)
            if not working and Result.SILENT in results.values():
                working, results = await self._first_working(peers, caller, self._hang_timeout / 2, enough)
            if working:
                # The fault may have struck both and have just ended, so the suspect gets a last, short test.
                recovered, _ = await self._first_working([backend], caller, self._hang_timeout / _TICKS)
                if not recovered:
                    self._let_back(working)  # the only one that works must not be ejected
                return not recovered
            if Result.UNKNOWN not in results.values():
                break
        return False

    async def _first_working(
        self,
        backends: Sequence[Backend],
        caller: Headers,
        seconds: float,
        enough: Collection[Result] = (Result.PASSED,),
    ) -> tuple[Backend | None, dict[Backend, Result]]:
        """Returns the first of the backends whose test goes well `enough` in time, and the results up to that one."""
        tests = {backend: self._test(backend, caller) for backend in backends[:_MOST_TESTED]}
        deadline, results = time.monotonic() + seconds, {}
        for backend, test in tests.items():
            await asyncio.wait([test], timeout=max(deadline - time.monotonic(), 0))
            results[backend] = test.result() if test.done() else Result.SILENT
            if results[backend] in enough:
                return backend, results
        return None, results

    def _peers(self, backend: Backend) -> list[Backend]:
        """Returns the other healthy backends that serve one of a backend's models, with any ejected ones last."""
        peers = (each for each in self._backends() if each is not backend and each.healthy)
        sharing = (each for each in peers if not backend.models.keys().isdisjoint(each.models))
        return sorted(sharing, key=lambda each: each.standing.ejected)

    def _eject(self, backend: Backend, reason: str) -> None:
        if self._ejects and not backend.standing.ejected:
            log.error("backend_ejected", backend=backend.url, reason=reason, seconds=backend.standing.eject())

    def _let_back(self, backend: Backend) -> None:
        if backend.standing.ejected:
            backend.standing.let_back()
            backend.cancel_probes()  # one that began while the engine hung may never end
            log.info("backend_returned", backend=backend.url)

    async def _result(self, backend: Backend, caller: Headers) -> Result:
        return await asyncio.shield(self._test(backend, caller))

    def _test(self, backend: Backend, caller: Headers) -> asyncio.Task[Result]:
        """Returns a test of the backend with this caller's key: one that is running or fresh, or else a new one."""
        now, headers = time.monotonic(), backend.credential or caller
        self._tests = {
            each: test for each, test in self._tests.items() if not test.task.done() or now - test.began < _FRESH
        }
        if (key := (backend, frozenset(headers.items()))) not in self._tests:
            self._tests[key] = _Test(asyncio.create_task(self._run_test(backend, headers)), now)
        return self._tests[key].task

    async def _run_test(self, backend: Backend, headers: Headers) -> Result:
        if not (models := backend.chat_models()):
            return Result.NO_CHAT if backend.models else Result.UNKNOWN
        try:
            async with asyncio.timeout(self._hang_timeout / 2):
                await backend.ask_for_one_token(models[0], headers)
        except TimeoutError:
            return Result.SILENT
        except ApiError as error:
            if isinstance(error, errors.Unreachable):
                backend.set_health(False)
            if error.status in _NO_CHAT:
                return Result.NO_CHAT
            return Result.FAILED if isinstance(error, errors.BackendFailed) else Result.UNKNOWN
        return Result.PASSED

    def _start(self, kind: str, backend: Backend, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts a job unless the same one is running. If it fails, the next request that needs it starts it again."""
        key = kind, backend

        def ended(task: asyncio.Task[None]) -> None:
            if self._jobs.get(key) is task:
                del self._jobs[key]
            if not task.cancelled() and (error := task.exception()):
                log.error("internal_error", error_type=type(error).__name__)  # its message may hold a user's text

        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(job())
            self._jobs[key].add_done_callback(ended)
