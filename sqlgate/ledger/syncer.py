"""The slow half of writing: waiting for the disk, moving the head, compressing old segments."""

import logging
import os
import time
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

from sqlgate.ledger.checkpoints import Head
from sqlgate.ledger.commit_log import CommitLog
from sqlgate.ledger.files import Appender, LedgerError, locked, open_private, sync_data
from sqlgate.ledger.layout import Layout, compress

log = logging.getLogger(__name__)

# A head that lags after a power cut is harmless, so commits do not wait for it to reach the disk.
HEAD_SYNC_SECONDS = 1.0


class Worker:
    """A thread that runs jobs in order. It wakes sooner than an executor, having no futures to settle."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = Thread(target=self._run, name=name, daemon=True)

    def submit(self, job: Callable[[], None]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put(job)

    def finish(self) -> None:
        if self._thread.ident is not None:
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()


class Syncer:
    """Makes files durable. One thread uses it at a time."""

    def __init__(self, layout: Layout, chain: str) -> None:
        self._head = open_private(layout.head(chain))
        self._head_synced = 0.0
        self.log: CommitLog | None = None
        self.failure = ""

    def stage(self, segment: int, details: Appender, records: Appender) -> bool:
        """Copies what is not yet durable to the commit log, if there is one and it has room."""
        try:
            return bool(self.log and self.log.add(segment, details, records))
        except OSError as error:
            self._fail(error)

    def wait(self, details: Appender, records: Appender, *, staged: bool) -> None:
        """For the disk. The only step that is left to another thread, since each call there fights for the GIL."""
        if self.failure:
            raise LedgerError(self.failure)
        try:
            if staged and self.log:
                self.log.sync()
                return
            details.sync()
            records.sync()
            if self.log:
                self.log.clear()
            if time.monotonic() - self._head_synced > HEAD_SYNC_SECONDS:
                self.sync_head()
        except OSError as error:
            self._fail(error)

    def move_head(self, head: Head) -> None:
        try:
            os.pwrite(self._head, head.file_content, 0)
        except OSError as error:
            self._fail(error)

    def sync_head(self) -> None:
        self._head_synced = time.monotonic()
        try:
            sync_data(self._head)
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> NoReturn:
        """Linux drops the pages that a failed sync could not write, so no later success can be believed."""
        self.failure = f"cannot sync the ledger: {error}. Check the disk, then restart sqlgate"
        raise LedgerError(self.failure) from error

    def close(self) -> None:
        os.close(self._head)
        if self.log:
            self.log.close()


def compress_before(layout: Layout, chain: str, current: int) -> None:
    try:
        with locked(layout.lock(f"{chain}.archive")):
            for segment in layout.segments().get(chain, []):
                if segment < current:
                    compress(layout.details(chain, segment))
                    compress(layout.records(chain, segment))
    except OSError as error:
        log.warning("cannot compress an old ledger segment, which stays as it is: %s", error)
