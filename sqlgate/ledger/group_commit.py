"""Runs one sync at a time. Whoever asks meanwhile shares the next."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sqlgate.ledger.records import Durable
from sqlgate.ledger.syncer import Worker

DiskWait = Callable[[], None]
_Futures = list[tuple[asyncio.Future[Durable], Durable]]


class GroupCommit:
    def __init__(self, prepare: Callable[[bool], DiskWait | None], finish: Callable[[], None]) -> None:
        """`prepare` is told whether the segment itself must be synced. Both run on the loop, round the wait."""
        self._prepare, self._finish = prepare, finish
        self._waiting: _Futures = []
        self._in_place = self._is_running = False
        self._disk = Worker("ledger-sync")

    def request(self, promised: Durable, *, in_place: bool) -> asyncio.Future[Durable]:
        future: asyncio.Future[Durable] = asyncio.get_running_loop().create_future()
        self._waiting.append((future, promised))
        self._in_place |= in_place
        if not self._is_running:
            self._begin()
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
        self._is_running = False
        _settle(futures, failure or _failure_of(self._finish))
        if self._waiting:
            self._begin()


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
