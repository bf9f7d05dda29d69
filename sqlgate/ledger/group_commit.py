"""Runs one sync at a time. Whoever asks meanwhile shares the next.

While commits keep meeting, a sync also waits for as long as the worker has other records to write, up to a limit. The
larger group shares one signature, and reaches the server together, where it shares one flush of the WAL as well.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from sqlgate.ledger.records import Durable
from sqlgate.ledger.syncer import Worker

DiskWait = Callable[[], None]
_Futures = list[tuple[asyncio.Future[Durable], Durable]]
_LONGEST_GATHERING: Final = 0.003  # seconds


class GroupCommit:
    def __init__(
        self, prepare: Callable[[bool], DiskWait | None], finish: Callable[[], None], latest: Callable[[], int]
    ) -> None:
        """`prepare` is told whether the segment itself must be synced. It and `finish` run on the loop, round the wait.

        `latest` gives the number of the latest record.
        """
        self._prepare, self._finish, self._latest = prepare, finish, latest
        self._waiting: _Futures = []
        self._in_place = self._is_running = self._is_crowded = False
        self._disk = Worker("ledger-sync")

    def request(self, promised: Durable, *, in_place: bool) -> asyncio.Future[Durable]:
        future: asyncio.Future[Durable] = asyncio.get_running_loop().create_future()
        self._waiting.append((future, promised))
        self._in_place |= in_place
        if not self._is_running:
            self._gather()
        return future

    def run_now(self) -> bool:
        """Blocks the loop instead of waking a thread. False if a sync is under way."""
        if self._is_running:
            return False
        if wait := self._prepare(False):
            wait()
            self._is_running = True
            asyncio.get_running_loop().call_soon(self._end, [], None)  # while the server commits
        return True

    def close(self) -> None:
        self._disk.finish()

    def _gather(self, seen: int = -1, deadline: float = 0.0) -> None:
        now, latest = time.monotonic(), self._latest()
        deadline = deadline or now + _LONGEST_GATHERING
        self._is_running = self._is_crowded and latest != seen and now < deadline
        if self._is_running:
            call_soon = asyncio.get_running_loop().call_soon
            call_soon(call_soon, self._gather, latest, deadline)  # after a look at the sockets
        else:
            self._begin()

    def _begin(self) -> None:
        futures, in_place, self._waiting, self._in_place = self._waiting, self._in_place, [], False
        try:
            if wait := self._prepare(in_place):
                self._disk.submit(partial(self._off_loop, wait, futures, asyncio.get_running_loop()))
                self._is_running = True
            else:
                _settle(futures, None)
        except Exception as error:  # whatever it is, nobody may be left waiting
            _settle(futures, error)

    def _off_loop(self, wait: DiskWait, futures: _Futures, loop: asyncio.AbstractEventLoop) -> None:
        failure = _failure_of(wait)
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(self._end, futures, failure)

    def _end(self, futures: _Futures, failure: Exception | None) -> None:
        self._is_running, self._is_crowded = False, len(futures) + len(self._waiting) > 1
        _settle(futures, failure or _failure_of(self._finish))
        if self._waiting:
            self._gather()


def _failure_of(step: Callable[[], None]) -> Exception | None:
    try:
        step()
    except Exception as error:
        return error
    return None


def _settle(futures: _Futures, failure: Exception | None) -> None:
    for future, promised in futures:
        if future.cancelled():
            continue
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(promised)
