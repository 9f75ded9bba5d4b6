"""Counts each caller's open requests against its limit, in this process and in all that share a ledger with it."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass, field
from typing import Any, Protocol

from state.store import Unavailable

LEASE_SECONDS = 10.0  # how long a process's count stands in the ledger without being renewed
_RENEWALS = 4  # in the time of one lease
_SECOND_TRY_SECONDS = 0.05


class Ledger(Protocol):
    """Keeps how many slots each process holds for each caller."""

    async def settle(self, caller: str, process: str, *, held: int, wanted: int, limit: int, lease: float) -> int:
        """Notes what a process holds, and returns how many of the `wanted` slots it gets besides.

        The process sends its whole count and not a change, so the next call mends one that was lost or repeated.
        """


@dataclass(slots=True)
class _Account:
    """Holds this process's side of one caller's count."""

    limit: int | None = None
    held: int = 0
    waiting: list[asyncio.Future[bool]] = field(default_factory=list)  # for the ledger's answer, in order of arrival
    asking: int = 0  # the requests that are inside `take`
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    keeper: asyncio.Task[None] | None = None


class Slot:
    """Stands for one open request. It is free again when the request and all that it left running have ended."""

    __slots__ = ("_account", "_users")

    def __init__(self, account: _Account) -> None:
        self._account, self._users = account, 1

    def keep_for(self, task: asyncio.Task[Any]) -> None:
        self._users += 1
        task.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._account.held -= 1
            self._account.changed.set()


class Slots:
    """Gives out slots. With no ledger, or while it does not answer, a limit holds for this process's count alone."""

    def __init__(self, ledger: Ledger | None = None) -> None:
        self._ledger = ledger
        self._process = secrets.token_hex(8)
        self._accounts: dict[str, _Account] = {}
        self._closing = False

    def counts(self) -> dict[str, int]:
        """Returns the slots that this process holds for each caller that it has seen."""
        return {caller: account.held for caller, account in self._accounts.items()}

    async def take(self, caller: str, limit: int | None) -> Slot | None:
        """Returns a slot, or None if the caller has reached its limit."""
        account = self._account(caller, limit)
        if limit is not None and account.held + account.asking >= limit:
            return None
        if limit is None or self._ledger is None:
            return self.take_regardless(caller, limit)
        if slot := await self._ask(caller, account):
            return slot
        # The client may have seen its last request end on another replica, before the ledger has heard of that.
        account.asking += 1
        try:
            await asyncio.sleep(_SECOND_TRY_SECONDS)
        finally:
            account.asking -= 1
        return await self._ask(caller, account)

    def take_regardless(self, caller: str, limit: int | None) -> Slot:
        """Returns a slot even past the limit, for work that was admitted elsewhere."""
        account = self._account(caller, limit)
        account.held += 1
        if limit is not None:
            self._wake(caller, account)
        return Slot(account)

    async def close(self) -> None:
        """Tells the ledger that this process holds nothing, so that no caller has to wait for a lease to end."""
        self._closing = True
        for account in self._accounts.values():
            account.changed.set()
        await asyncio.gather(*(account.keeper for account in self._accounts.values() if account.keeper))

    def _account(self, caller: str, limit: int | None) -> _Account:
        account = self._accounts.get(caller) or self._accounts.setdefault(caller, _Account())
        account.limit = limit
        return account

    async def _ask(self, caller: str, account: _Account) -> Slot | None:
        answer = asyncio.get_running_loop().create_future()
        account.waiting.append(answer)
        account.asking += 1
        self._wake(caller, account)
        try:
            return Slot(account) if await answer else None
        except asyncio.CancelledError:
            if answer.cancelled():
                account.asking -= 1
            elif answer.result():
                Slot(account).release()
            raise

    def _wake(self, caller: str, account: _Account) -> None:
        account.changed.set()
        if self._ledger and (account.keeper is None or account.keeper.done()):
            account.keeper = asyncio.create_task(self._keep(self._ledger, caller, account))

    async def _keep(self, ledger: Ledger, caller: str, account: _Account) -> None:
        """Settles with the ledger after each change, and renews the lease, until the caller has nothing open here.

        One call is under way at a time, and it speaks for all the requests that have come or gone since the last.
        """
        while True:
            account.changed.clear()
            asked, account.waiting = [each for each in account.waiting if not each.done()], []
            held = 0 if self._closing else account.held
            limit = account.limit or held + len(asked)
            granted = limit - held
            try:
                with contextlib.suppress(Unavailable):
                    granted = await ledger.settle(
                        caller, self._process, held=held, wanted=len(asked), limit=limit, lease=LEASE_SECONDS
                    )
            finally:
                _answer(account, asked, granted)
            if account.changed.is_set():
                continue
            if self._closing or not account.held:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEASE_SECONDS / _RENEWALS):
                    await account.changed.wait()


def _answer(account: _Account, asked: list[asyncio.Future[bool]], granted: int) -> None:
    """Gives the granted slots to the first requests that are still waiting, and refuses the others."""
    for answer in asked:
        if answer.done():  # its client has left, and the ledger may have counted it
            account.changed.set()
            continue
        answer.set_result(granted > 0)
        account.asking -= 1
        account.held += granted > 0
        granted -= 1
