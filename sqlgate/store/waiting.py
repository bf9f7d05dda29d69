"""Lets plain calls wait for the shared store while the event loop goes on.

The store is asked in the middle of a verdict or a result, far below any `await`. So a worker runs such code in a
greenlet, which `wait` suspends. Anywhere else, as in a command, `wait` blocks.

Other sessions run during each call of the store. What they share must be whole at that point, or under a `Mutex`.
"""

import asyncio
import contextlib
import threading
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, Final, TypeVar

from greenlet import getcurrent, greenlet

from sqlgate.store.model import StoreError

T = TypeVar("T")
Job = Callable[[], object]


class _Suspendable(greenlet):  # type: ignore[misc]
    """It switches to its parent with the future that it waits for."""


class _Idle(threading.local):
    def __init__(self) -> None:
        self.workers: list[greenlet] = []
        """Kept, since a new greenlet costs as much as a read."""


_IDLE: Final = _Idle()


def wait(future: "Future[T]") -> T:
    if isinstance(current := getcurrent(), _Suspendable) and current.parent is not None and not future.done():
        current.parent.switch(future)
    return future.result()


def start(job: Job) -> None:
    """Runs the job until it ends or waits. The event loop runs the rest."""
    _resume(_IDLE.workers.pop() if _IDLE.workers else _Suspendable(_work), [job])


def _work(jobs: list[Job]) -> None:
    current = getcurrent()
    while current.parent is not None:
        jobs.pop()()  # so that an idle worker keeps no connection alive
        _IDLE.workers.append(current)
        jobs = current.parent.switch(None)


def _resume(worker: greenlet, jobs: list[Job] | None = None) -> None:
    worker.parent = getcurrent()
    if future := worker.switch(jobs):
        _when_done(future, partial(_resume, worker))


def _when_done(future: "Future[Any]", job: Job) -> None:
    loop = asyncio.get_running_loop()

    def hand_over(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the worker has stopped
            loop.call_soon_threadsafe(job)

    future.add_done_callback(hand_over)


async def bridged(coroutine: Coroutine[Any, Any, T]) -> T:
    """Awaits a coroutine whose plain calls may wait."""
    return await _step_through(coroutine)


@types.coroutine
def _step_through(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
    """A cancellation is kept for the coroutine's next `await`, so that it never lands inside a call of the store."""
    error: BaseException | None = None
    while True:
        step, argument, error = _Suspendable(coroutine.throw if error else coroutine.send), error, None
        try:
            awaited = step.switch(argument)
            while not step.dead:
                _when_done(awaited, (answered := asyncio.Event()).set)
                while not answered.is_set():
                    try:
                        yield from answered.wait().__await__()
                    except asyncio.CancelledError as cancellation:
                        error = cancellation
                awaited = step.switch()
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        if error is None:
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown


class Strand:
    """Runs jobs one after another: while one waits, those that come are put off."""

    def __init__(self) -> None:
        self._backlog = deque[Job]()
        self._worker: greenlet | None = None

    @property
    def is_waiting(self) -> bool:
        return self._worker is not None and self._worker is not getcurrent()

    def run(self, job: Callable[..., object], *arguments: object, is_urgent: bool = False) -> None:
        if self._worker is getcurrent():
            job(*arguments)
            return
        self._backlog.insert(0 if is_urgent else len(self._backlog), partial(job, *arguments))
        if self._worker is None:
            start(self._drain)

    def _drain(self) -> None:
        self._worker = getcurrent()
        try:
            while self._backlog:
                self._backlog.popleft()()
        finally:
            self._worker = None


class Mutex:
    """For one thread's greenlets; its holder can enter again. If the store fails the holder, it fails all who wait."""

    def __init__(self) -> None:
        self._holder: greenlet | None = None
        self._depth = 0
        self._waiters = deque[tuple[greenlet, Future[None]]]()

    def __enter__(self) -> None:
        current = getcurrent()
        if self._holder is None or self._holder is current:
            self._holder = current
        elif isinstance(current, _Suspendable):
            self._waiters.append((current, turn := Future[None]()))
            wait(turn)
        else:  # to block would be to stop the holder too
            raise StoreError("the store is busy")
        self._depth += 1

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._holder = None
        while self._waiters and isinstance(error, StoreError):
            self._waiters.popleft()[1].set_exception(StoreError(str(error)))
        if self._waiters:
            self._holder, turn = self._waiters.popleft()
            turn.set_result(None)
