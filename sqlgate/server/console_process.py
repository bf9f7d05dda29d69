"""Starts, restarts and stops the console's process as the policy file's `[console]` section comes, changes and goes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from sqlgate.errors import SqlgateError
from sqlgate.policy import file
from sqlgate.policy.file import LoadedPolicy
from sqlgate.server.supervisor import keep_running

log: Final = logging.getLogger(__name__)
_POLL_SECONDS: Final = 0.5


async def keep_console(loaded: LoadedPolicy, job: Callable[[], None]) -> None:
    """Until cancelled. Raises only if a console that was asked for at the start cannot run."""
    is_first = True
    while True:
        change = asyncio.create_task(_next_settings(loaded))
        tasks = [change, *([asyncio.create_task(_run(job, is_first))] if loaded.policy.console else [])]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[-1].done():
                tasks[-1].result()
            loaded, is_first = await change, False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        log.info("[console] has changed: the console is %s", "started with it" if loaded.policy.console else "stopped")


async def _run(job: Callable[[], None], must_start: bool) -> None:
    try:
        await keep_running("the console", job)
    except SqlgateError as error:
        if must_start:
            raise
        log.error("%s. The gate goes on without it, until [console] is changed", error)


async def _next_settings(current: LoadedPolicy) -> LoadedPolicy:
    """They must stand for two readings, since an editor may be halfway through the file."""
    latest, stamp = current, None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(SqlgateError, OSError):  # the gate says what is wrong with the file
            status = latest.path.stat()
            if stamp != (stamp := (status.st_ino, status.st_size, status.st_ctime_ns)):
                changed = await asyncio.to_thread(file.load_if_changed, latest)
                latest = changed or latest
            elif latest.policy.console != current.policy.console:
                return latest
