"""Keeps child processes running: the gate's workers, and the console."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Final

from sqlgate.errors import SqlgateError

log: Final = logging.getLogger(__name__)
_SPAWN: Final = multiprocessing.get_context("spawn")
_STOP_SECONDS: Final = 15.0
_HEALTHY_SECONDS: Final = 10.0
_COULD_NOT_RUN: Final = 2


def log_to_stderr() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def follow_parent(how: signal.Signals) -> None:
    """In a child: gets this signal when the parent dies, even by SIGKILL. Ctrl-C is left to the parent."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), how)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _in_child(job: Callable[[], None]) -> None:
    follow_parent(signal.SIGTERM)
    log_to_stderr()
    try:
        job()
    except (SqlgateError, OSError) as error:
        log.error("%s", error)
        raise SystemExit(_COULD_NOT_RUN) from None


async def keep_running(name: str, job: Callable[[], None]) -> None:
    """Until cancelled. Raises only if the job cannot run at its first start."""
    first = True
    while True:
        process, started = _SPAWN.Process(target=_in_child, args=(job,), name=name), time.monotonic()
        process.start()
        try:
            await _exit_of(process)
        finally:
            process.terminate()
            await asyncio.to_thread(process.join, _STOP_SECONDS)
            process.kill()
        brief = time.monotonic() - started < _HEALTHY_SECONDS
        if first and process.exitcode == _COULD_NOT_RUN:
            raise SqlgateError(f"{name} could not start, for the reason above")
        log.error("%s ended with status %s, and is started again", name, process.exitcode)
        await asyncio.sleep(0 if first or not brief else 1)
        first = False


async def _exit_of(process: BaseProcess) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(process.sentinel)
